"""Writing the folders of a federation: the coordinator's, with the Flower app, and one for each site."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_lora.core.files import atomic_path, write_text
from lightning_lora.flower.credentials import CERTIFICATE, write_certificate, write_site_key
from lightning_lora.flower.superlink import APP_FOLDER
from lightning_lora.runtime.run_folder import CONFIG_FILE
from lightning_lora.sites.configs import MODEL_FOLDER_OPTIONS, coordinator_config, site_config
from lightning_lora.sites.federation import Federation

_TEMPLATES = Environment(
    loader=PackageLoader("lightning_lora.flower", ""),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)


def write_folders(output: Path, federation: Federation, config: Mapping[str, Any]) -> None:
    """Write ``coordinator/`` and ``sites/<name>/`` into ``output``, from the options of a simulated run."""
    own_config = site_config(config, federation.data_settings)
    facts = {
        "federation": federation,
        "version": version("lightning-lora"),
        "privacy": (config["privacy"] or {}).get("init_args"),
        "local_options": _local_options(own_config),
        "holds_out_rows": own_config["data"]["init_args"].get("validation") is not None,
    }
    with atomic_path(output) as root:
        root.mkdir(0o700)
        coordinator = root / "coordinator"
        _write_party(coordinator, federation, coordinator_config(config, federation.data_settings))
        write_text(coordinator / "README.md", _TEMPLATES.get_template("coordinator.md.jinja").render(facts))
        # Flower sends the app's folder to every site, so the keys and the runs are kept out of it.
        write_text(coordinator / APP_FOLDER / "pyproject.toml", _TEMPLATES.get_template("app.toml.jinja").render(facts))
        write_certificate(coordinator, federation.host)
        for site in federation.sites:
            folder = root / "sites" / site
            _write_party(folder, replace(federation, site=site), own_config)
            write_text(folder / "README.md", _TEMPLATES.get_template("site.md.jinja").render(facts, site=site))
            shutil.copyfile(coordinator / CERTIFICATE, folder / CERTIFICATE)
            write_site_key(folder, coordinator, site)


def _write_party(folder: Path, federation: Federation, config: Mapping[str, Any]) -> None:
    federation.write(folder)
    write_text(folder / CONFIG_FILE, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))


def _local_options(config: Mapping[str, Any]) -> list[str]:
    """Return the options that name a folder on this machine, which a site has to get a copy of."""
    values = {f"{group}.{name}": config[group]["init_args"].get(name) for group, name in MODEL_FOLDER_OPTIONS}
    return [option for option, value in values.items() if value and Path(value).is_absolute()]
