"""The ``presets`` command."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from lightning_lora.configs import presets
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError


def run_presets(args: Sequence[str]) -> None:
    parser = ArgumentParser("lightning-lora presets", description="List, show or copy the presets of --config.")
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="Name every preset. This is the default.")
    actions.add_parser("show", help="Print a preset.").add_argument("name")
    copying = actions.add_parser("copy", help="Copy a preset to a file of your own.")
    copying.add_argument("name")
    copying.add_argument("file", nargs="?", help="By default NAME.yaml.")
    chosen = parser.parse_args(args)

    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    if chosen.action in (None, "list"):
        for name, text in texts.items():
            print(f"{name:<17}{text.splitlines()[0].removeprefix('# ')}")
        return
    require_choice("The preset", chosen.name, list(texts))
    if chosen.action == "show":
        print(texts[chosen.name], end="")
        return
    path = Path(chosen.file or ".")
    path = path / f"{chosen.name}.yaml" if path.is_dir() else path
    if path.exists():
        raise InputError(f"{path} exists. Name another file: lightning-lora presets copy {chosen.name} FILE.")
    path.write_text(texts[chosen.name], encoding="utf-8")
    print(f"Wrote {path}. Use it with --config {path}.")
