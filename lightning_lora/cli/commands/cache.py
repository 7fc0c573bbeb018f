"""The ``cache`` command, which shows or clears the cache of parsed and tokenised rows."""

from collections.abc import Sequence

from lightning_lora.cache import entries
from lightning_lora.cli.usage import USAGE
from lightning_lora.core.text import size


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    parser = USAGE["cache"].parser()
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("show", help="Print the cache's folder, size and limit. This is the default.")
    actions.add_parser("clear", help="Remove every entry that no running job needs.")
    options = parser.parse_args(args)

    entries.close_to_others()
    if options.action == "clear":
        _clear()
    else:
        _show()


def _show() -> None:
    print(f"The cache in {entries.cache_folder()} holds {_amount(entries.find_entries())}.")
    print(f"Beyond {size(entries.size_limit())}, the least recently used entries are removed.")
    print(f"{entries.VARIABLE} sets the folder, and {entries.LIMIT_VARIABLE} the limit.")
    print("To empty it, run: lightning-lora cache clear")


def _clear() -> None:
    removed = []
    in_use = []
    for entry in entries.find_entries():
        if entries.remove(entry.path, entry.files):
            removed.append(entry)
        else:
            in_use.append(entry)
    print(f"Removed {_amount(removed)} from {entries.cache_folder()}.")
    if in_use:
        print(f"Kept {_amount(in_use)}, which running jobs need.")


def _amount(found: Sequence[entries.Entry]) -> str:
    noun = "entry" if len(found) == 1 else "entries"
    return f"{size(sum(entry.size for entry in found))} in {len(found):,} {noun}"
