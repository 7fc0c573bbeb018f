"""The file ``federation.json``, which tells the coordinator and each site who takes part, and under which rules."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lightning_lora.core.files import write_json
from lightning_lora.core.manifest import read_manifest, reporting_damage
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.federated.partition import participant_count

FILE = "federation.json"
FORMAT = "lightning_lora.federation"
VERSION = 1

_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_ADDRESS = re.compile(r"(?P<host>[A-Za-z0-9][A-Za-z0-9.-]*):(?P<port>[0-9]{1,5})")
_EDITED_ENTRIES: dict[str, tuple[tuple[type, ...], str]] = {
    "min_sites": ((int,), "a whole number"),
    "round_timeout": ((int, float), "a number of seconds"),
    "secure_aggregation": ((bool,), "true or false"),
}
"""The entries that people change by hand, each with its types and the words for them."""
_REPAIR = "Copy it again from the folder that lightning-lora deploy wrote."


@dataclass(frozen=True, kw_only=True)
class Federation:
    """The contents of ``federation.json``.

    Attributes:
        address: The host and port at which the sites reach the coordinator.
        sites: The sites' names, in the order of their indices as clients.
        min_sites: The fewest valid updates with which a round counts.
        round_timeout: The seconds that the coordinator waits for a round's updates, and for sites to connect.
        secure_aggregation: Whether the coordinator sees only the sum of the updates.
        data_settings: How rows become tokens, as in ``DataSettings``. The coordinator has no rows to infer it from.
        site: The name of the site whose copy this is, or ``None`` in the coordinator's.
    """

    address: str
    sites: Sequence[str]
    min_sites: int
    round_timeout: float
    secure_aggregation: bool
    data_settings: Mapping[str, Any] = field(default_factory=dict)
    site: str | None = None

    def __post_init__(self) -> None:
        for name, (kinds, wanted) in _EDITED_ENTRIES.items():
            if not isinstance(value := getattr(self, name), kinds):
                raise InputError(f"{name} is {value!r} in {FILE}; give {wanted}, without quotes.")
        if _ADDRESS.fullmatch(self.address) is None or not 0 < self.port < 2**16:
            raise InputError(
                f"--address is {self.address!r}; give a host name or an IPv4 address with a port, such as "
                "coordinator.example.org:9092."
            )
        for name in self.sites:
            if _SITE_NAME.fullmatch(name) is None:
                raise InputError(f"A site's name is {name!r}; give --sites names of letters, digits, - and _.")
        # A site's name is also that of its folder, and some file systems ignore case.
        if len(self.sites) < 2 or len({name.lower() for name in self.sites}) < len(self.sites):
            raise InputError(f"--sites is {list(self.sites)}; give two or more names, each once.")
        fewest = 2 if self.secure_aggregation else 1  # The sum of a single update would be that update.
        if not fewest <= self.min_sites <= len(self.sites):
            raise InputError(f"--min_sites is {self.min_sites}; give a number from {fewest} to {len(self.sites)}.")
        require_positive("--round_timeout", self.round_timeout)

    @property
    def host(self) -> str:
        """The host of ``address``."""
        return self.address.rpartition(":")[0]

    @property
    def port(self) -> int:
        """The port of ``address``."""
        return int(self.address.rpartition(":")[2])

    @classmethod
    def read(cls, folder: Path, *, is_site: bool) -> Self:
        """Read the file in a folder that has to be a site's, or else the coordinator's."""
        path = folder / FILE
        wanted = "one of the folders in sites/" if is_site else "the folder coordinator/"
        advice = f"Give {wanted} that lightning-lora deploy wrote."
        if not path.is_file():
            raise InputError(f"{folder} has no {FILE}. {advice}")
        entries = read_manifest(path, newest_version=VERSION, repair=_REPAIR, formats=[FORMAT], other_format=advice)
        del entries["format"], entries["version"]
        with reporting_damage(path, _REPAIR):
            federation = cls(**entries)
        if (federation.site in federation.sites) != is_site:
            raise InputError(f"{folder} is not {'a site' if is_site else 'the coordinator'}'s folder. {advice}")
        return federation

    def require_enough_drawn(self, sample_rate: float) -> None:
        """Raise ``InputError`` if the rounds draw fewer sites than ``min_sites``."""
        if (drawn := participant_count(len(self.sites), sample_rate)) < self.min_sites:
            raise InputError(
                f"federated.sample_rate is {sample_rate}, which draws {drawn} of the sites, and a round needs "
                f"{self.min_sites}. Raise it, or lower --min_sites."
            )

    def write(self, folder: Path) -> None:
        """Write the file into a folder."""
        write_json(folder / FILE, {"format": FORMAT, "version": VERSION, **asdict(self)})
