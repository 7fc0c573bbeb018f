"""Getting the user's own template through a command line unchanged."""

import json
from collections.abc import Sequence

_OPTIONS = ("--data.template", "--data.init_args.template")


def with_whole_templates(args: Sequence[str]) -> list[str]:
    """Move the value of ``--data.template`` into JSON.

    jsonargparse reads a nested option as YAML before it looks at its type. ``Q: {prompt}`` would become a mapping,
    and ``### {prompt}`` a comment.
    """
    rewritten, rest = [], iter(args)
    for arg in rest:
        option, equals, value = arg.partition("=")
        template = (value if equals else next(rest, None)) if option in _OPTIONS else None
        if template is None:
            rewritten.append(arg)
        else:
            setting = {"template": "auto" if template == "null" else template}
            rewritten += ["--data", json.dumps({"init_args": setting}, ensure_ascii=False)]
    return rewritten
