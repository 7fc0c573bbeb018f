"""The ``ServerApp`` and the ``ClientApp``, for a SuperLink and SuperNodes that are run by Flower's own commands.

The run's config gives the server its ``folder`` and any further ``options``. Each node's config gives its site the same
two, where ``options`` has to name ``--data.train``.
"""

import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from lightning_lora.cli.commands.coordinate import coordinate
from lightning_lora.cli.commands.join import open_site
from lightning_lora.errors import InputError
from lightning_lora.flower.client import make_client_app
from lightning_lora.flower.server import make_server_app

__all__ = ["client_app", "server_app"]


def _folder_and_options(config: Mapping[str, object]) -> tuple[Path, list[str]]:
    if not config.get("folder"):
        raise InputError("Flower's config has no folder. Set it to a folder that lightning-lora deploy wrote.")
    return Path(str(config["folder"])), shlex.split(str(config.get("options", "")))


server_app = make_server_app(
    lambda grid, context: coordinate(*_folder_and_options(context.run_config), nullcontext((grid, context)))
)
client_app = make_client_app(lambda context: open_site(*_folder_and_options(context.node_config)))
