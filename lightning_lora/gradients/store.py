"""The files of ``gradients/``: one safetensors shard per rank, and a manifest that is written last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from lightning_lora.files import atomic_path, write_json
from lightning_lora.gradients.collection import RowGradients
from lightning_lora.ranks import Ranks

VERSION = 1


def save_gradients(folder: Path, gradients: RowGradients, provenance: Mapping[str, Any], ranks: Ranks) -> None:
    """Write this rank's shard. All ranks must call this."""
    name = f"shard_{ranks.index}.safetensors"
    tensors = {"rows": gradients.rows, "losses": gradients.losses, "targets": gradients.targets}
    tensors |= {f"blocks/{block}": values for block, values in gradients.blocks.items()}
    with atomic_path(folder / name) as temporary:
        save_file(tensors, temporary, {"format": "lightning_lora.gradients", "version": str(VERSION)})
    shards = ranks.gather({"file": name, "rows": len(gradients.rows)})
    if ranks.index == 0:
        manifest = {
            "format": "lightning_lora.gradients",
            "version": VERSION,
            **provenance,
            "blocks": {block: list(values.shape[1:]) for block, values in gradients.blocks.items()},
            "shards": shards,
            "non_finite_rows": gradients.non_finite,
        }
        write_json(folder / "manifest.json", manifest)
