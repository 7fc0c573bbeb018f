"""The stored form of privacy ledgers, in ``privacy.json`` and in checkpoints. Each is under the name of its rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lora.core.files import write_json
from lightning_lora.core.manifest import read_manifest, reporting_damage, require_version
from lightning_lora.privacy.accounting import Ledger, Updates, highest_spending

LEDGER_FILE = "privacy.json"
FORMAT = "lightning_lora.privacy"
VERSION = 1
_REPAIR = "Restore it from a copy. Without it, the privacy that has been spent is not known."


def ledgers_as_json(ledgers: Mapping[str, Ledger]) -> dict[str, Any]:
    """Return the ledgers as plain values, with their format's name and version."""
    entries = {
        owner: {"delta": ledger.delta, "history": [updates._asdict() for updates in ledger.history]}
        for owner, ledger in ledgers.items()
    }
    return {"format": FORMAT, "version": VERSION, "ledgers": entries}


def ledgers_from_json(content: Mapping[str, Any]) -> dict[str, Ledger]:
    """Undo :func:`ledgers_as_json`."""
    require_version("The privacy ledger", content["version"], VERSION)
    return {
        owner: Ledger(entry["delta"], tuple(Updates(**updates) for updates in entry["history"]))
        for owner, entry in dict(content["ledgers"]).items()
    }


def write_ledgers(path: Path, ledgers: Mapping[str, Ledger]) -> None:
    """Write the ledgers to a JSON file, which starts with the highest epsilon and delta among them."""
    write_json(path, highest_spending(ledgers.values()) | ledgers_as_json(ledgers))


def read_ledgers(path: Path) -> dict[str, Ledger]:
    """Read a file of :func:`write_ledgers`."""
    with reporting_damage(path, _REPAIR):
        return ledgers_from_json(read_manifest(path, newest_version=VERSION, repair=_REPAIR, formats=[FORMAT]))
