"""The ``presets`` command, which lists, shows or copies the presets."""

from pathlib import Path

from lightning_lora.cli.usage import USAGE
from lightning_lora.configs import presets
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    parser = USAGE["presets"].parser()
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="Name every preset. This is the default.")
    showing = actions.add_parser("show", help="Print a preset.")
    showing.add_argument("name", help="Name of the preset.")
    copying = actions.add_parser("copy", help="Copy a preset to a file of your own.")
    copying.add_argument("name", help="Name of the preset.")
    copying.add_argument("file", nargs="?", default=".", help="New file to write. By default it is NAME.yaml.")
    options = parser.parse_args(args)

    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    if options.action in (None, "list"):
        for name, text in texts.items():
            description = text.splitlines()[0].removeprefix("# ")
            print(f"{name:<17}{description}")
        return
    require_choice("The preset", options.name, list(texts))
    if options.action == "show":
        print(texts[options.name], end="")
    else:
        _copy(options.name, texts[options.name], Path(options.file))


def _copy(name: str, text: str, path: Path) -> None:
    if path.is_dir():
        path /= f"{name}.yaml"
    if path.exists():
        raise InputError(f"{path} exists. Name another file: lightning-lora presets copy {name} FILE.")
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}. Use it with --config {path}.")
