"""Rendering a template as one page that holds its own style sheet, script and data.

Templates, style sheets and scripts are named by their paths in the ``lightning_lora`` package.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lightning_lora.core.text import counted, listing, one_line
from lightning_lora.pages.excerpts import ROW_CHARACTERS, shorten

_PACKAGE = "lightning_lora"
_DATA_TAG = b'<script type="application/json" id="data">'
_COMMON_ASSETS = ("pages/page.css", "pages/elements.js", "pages/search.js", "pages/table.js")


def render_page(template: str, assets: Sequence[str], data: Mapping[str, Any], **variables: Any) -> str:
    """Return the HTML of a template that extends ``pages/page.html.jinja``.

    Args:
        template: The template's path.
        assets: The paths of the page's own ``.css`` and ``.js`` files. They are joined in this order, after the files
            that every page has.
        data: What the script finds in its constant ``data``.
        variables: The template's variables.
    """
    style, script = (_join_assets([*_COMMON_ASSETS, *assets], suffix) for suffix in (".css", ".js"))
    # The Content Security Policy lets the browser use this style sheet and this script, and nothing else.
    policy = (
        f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'"
    )
    page = _environment().get_template(template).render(style=style, script=script, policy=Markup(policy), **variables)
    # The data is most of a large page, and a string with one emoji takes four bytes for every character. So the data
    # does not pass through the template, which would copy it several times, but is put in as UTF-8.
    before, tag, after = _encode(page).partition(_DATA_TAG)
    return b"".join([before, tag, _script_json(data), after]).decode()


def _script_json(data: Mapping[str, Any]) -> bytes:
    """Return JSON in which every ``<`` is escaped, so that no row's text can close the script element that holds it."""
    encoded = _encode(json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    return encoded.replace(b"<", b"\\u003c")


def _encode(text: str) -> bytes:
    """Encode a text as UTF-8. A lone surrogate in a row, which has no such form, becomes a question mark."""
    return text.encode(errors="replace")


def _join_assets(paths: Sequence[str], suffix: str) -> Markup:
    texts = [(files(_PACKAGE) / path).read_text(encoding="utf-8") for path in paths if path.endswith(suffix)]
    return Markup("\n".join(texts))


def _policy_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
    )
    environment.filters.update(
        counted=counted,
        listing=listing,
        one_line=one_line,
        shorten=partial(shorten, characters=ROW_CHARACTERS),
        thousands="{:,}".format,
    )
    return environment
