"""The ``cache`` command."""

from argparse import ArgumentParser
from collections.abc import Sequence

from lightning_lora.cache import entries
from lightning_lora.core.text import size


def run_cache(args: Sequence[str]) -> None:
    parser = ArgumentParser("lightning-lora cache", description="Show or clear the cache of parsed and tokenised rows.")
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("show", help="Print the cache's folder, size and limit. This is the default.")
    actions.add_parser("clear", help="Remove every entry that no running job needs.")
    action = parser.parse_args(args).action

    entries.close_to_others()
    folder, found = entries.cache_folder(), entries.find_entries()
    if action != "clear":
        print(f"The cache in {folder} holds {_amount(found)}.")
        print(f"Beyond {size(entries.size_limit())}, the least recently used entries are removed.")
        print(f"{entries.VARIABLE} sets the folder, and {entries.LIMIT_VARIABLE} the limit.")
        print("To empty it, run: lightning-lora cache clear")
        return
    removed, in_use = list[entries.Entry](), list[entries.Entry]()
    for entry in found:
        (removed if entries.remove(entry.path, entry.files) else in_use).append(entry)
    print(f"Removed {_amount(removed)} from {folder}.")
    if in_use:
        print(f"Kept {_amount(in_use)}, which running jobs need.")


def _amount(found: Sequence[entries.Entry]) -> str:
    return f"{size(sum(entry.size for entry in found))} in {len(found):,} {'entry' if len(found) == 1 else 'entries'}"
