"""Writes api.md from the public names' signatures and docstrings. A test checks that it is up to date."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("", "datamodules", "callbacks", "influence", "gradients", "retraining", "selection", "federated", "errors")
_MODEL = ("export", "row_losses", "row_features", "row_answers", "restart_optimization")
METHODS = {
    "LoRACausalLM": ("generate", *_MODEL),
    "CATLanguageModel": ("generate",),
    "DistillationDataModule": ("write_tokens",),
    "RowDataModule": ("wrap", "plan"),
    "FederatedRounds": ("export", "from_checkpoint"),
    "Candidates": ("features", "disagreement", "losses", "highest"),
    "Run": ("top_rows", "repaired"),
    "Top1": ("update",),
    "Aggregator": ("aggregate", "model", "start", "download", "upload", "client_state", "setup", "receive"),
}
_ONLY_GIVEN = ("Candidates", "Run")
"""Classes that users are handed, and do not make."""
_OPENING = """# API reference

This page lists the public classes and functions, which keep working in later releases with the arguments shown here.
Any other name may change. The arguments of models, datamodules and callbacks are also the options of
[the command line](command-line.md). `make format` generates this page from the docstrings.

Every model has the attributes `model` and `tokenizer`, and the methods that are listed under `LoRACausalLM`, except
that a classifier has no `generate`. Every callback has `results`, which is a `Run`. If several models or several
datamodules share an argument with the same meaning, the argument is described only under the first of them."""


def entry(name: str, thing: Any, described: set[str]) -> Iterator[str]:
    """Its paragraphs. An argument's line that is in ``described`` is left out, and the others are added to that."""
    (prose, sections), arguments = parsed(thing), list[inspect.Parameter]()
    yield f"### `{name}`"
    if name not in _ONLY_GIVEN and not (inspect.isclass(thing) and issubclass(thing, Exception)):
        given = inspect.signature(thing).parameters.values()
        arguments = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
        yield f"`{name}{inspect.Signature(arguments)}`"
    yield prose
    meanings = {}
    for owner in reversed(getattr(thing, "__mro__", [thing])):
        meanings |= items(parsed(owner)[1].get("Args", ""))
    lines = [meanings[each.name] for each in arguments if each.name in meanings]
    yield "\n".join(line for line in lines if line not in described)
    described.update(lines)
    if "Attributes" in sections:
        yield "Attributes:\n\n" + "\n".join(items(sections["Attributes"]).values())
    if "Returns" in sections:
        yield f"Returns: {' '.join(sections['Returns'].split())}"


def parsed(thing: Any) -> tuple[str, dict[str, str]]:
    text = re.sub(r":\w+:`|``", "`", inspect.getdoc(thing) or "")
    prose, *sections = re.split(r"\n\n(?=[A-Z]\w+:\n|>>>)", text)
    return prose, dict(section.partition(":\n")[::2] for section in sections)


def items(section: str) -> dict[str, str]:
    found = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in found}


def page() -> str:
    parts = [_OPENING]
    for name in PACKAGES:
        package, described = import_module(f"lightning_lora.{name}".rstrip(".")), set[str]()
        parts.append(f"## `{package.__name__}`")
        for public in sorted(package.__all__, key=lambda public: not public.startswith(("LoRA", "Prompt"))):
            parts += entry(public, thing := getattr(package, public), described if name in PACKAGES[:2] else set())
            for method in METHODS.get(public, ()):
                parts += entry(f"{public}.{method}", getattr(thing, method), set())
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
