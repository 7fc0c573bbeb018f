"""Checks that a Trainer can run federated rounds, and that a checkpoint belongs to a run."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_lora.callbacks.common.compatibility import require_compatible_callbacks
from lightning_lora.callbacks.federated.outputs import FOLDER, LAST_CHECKPOINT, VERSION
from lightning_lora.compat.lightning import is_spawned
from lightning_lora.core.manifest import require_version
from lightning_lora.core.rows import DATA_SAMPLE, is_same_content
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.server import has_same_clients
from lightning_lora.gradients.identity import BASE_SAMPLE, is_base_of
from lightning_lora.training.monitoring import require_right_direction


def require_suitable_trainer(trainer: Trainer, module: LightningModule) -> None:
    """Raise ``InputError`` if the Trainer's strategy, limits or callbacks do not allow federated rounds."""
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy) or is_spawned(trainer):
        raise InputError(
            "Federated rounds cannot run in spawned processes or on a sharded model. Set trainer.strategy to ddp."
        )
    # The float 1.0 means all batches, while the integer 1 means a single batch.
    if not isinstance(trainer.limit_train_batches, float) or trainer.limit_train_batches != 1:
        raise InputError("trainer.limit_train_batches is set, and would cut the rounds short. Unset it.")
    require_right_direction(trainer)
    if not module.automatic_optimization:
        raise InputError(
            f"{type(module).__name__} uses manual optimization, and federated rounds have to control the optimizer. "
            "Set automatic_optimization to True."
        )
    require_compatible_callbacks(trainer)


def require_readable(state: Mapping[str, Any]) -> None:
    """Raise ``InputError`` if the callback's saved state is from a later version of the package."""
    require_version("The checkpoint's federated state", state["version"], VERSION)


def require_same_base(state: Mapping[str, Any], module: LightningModule) -> None:
    """Raise ``InputError`` if the module's frozen weights differ from those on which the saved rounds were run."""
    if not is_base_of(module, state.get(BASE_SAMPLE)):
        raise InputError(
            f"The rounds were run on a base with other weights than this {type(module).__name__} has. Give it the "
            "base of that run."
        )


def require_resumable(state: Mapping[str, Any]) -> None:
    """Raise ``InputError`` unless the state was saved between rounds."""
    if not state["is_between_rounds"]:
        raise InputError(
            f"The checkpoint is from within a round, with one client's weights. Give {FOLDER}/{LAST_CHECKPOINT}."
        )


def require_rounds_left(state: Mapping[str, Any], rounds: int) -> None:
    """Raise ``InputError`` if the saved state has finished all ``rounds``."""
    if len(state["rounds"]) >= rounds:
        raise InputError(
            f"The checkpoint has finished {len(state['rounds'])} rounds already. Raise federated.rounds, or export it."
        )


def require_same_run(
    state: Mapping[str, Any], aggregator: Aggregator, identity: Mapping[str, str], data_sample: str | None
) -> None:
    """Raise ``InputError`` if the saved state has another aggregator, or other clients, clusters or rows."""
    has_same_rows = state["identity"] == identity and is_same_content(state.get(DATA_SAMPLE), data_sample)
    if not has_same_rows or not has_same_clients(aggregator, state["server"]):
        clients = len(state["server"]["clients"]) - 1  # The last entry is the global model, and not a client.
        raise InputError(
            f"The checkpoint has {state['identity']['aggregator']} with {clients} clients, and this run has another "
            "aggregator, or other clients, clusters or rows. Give its run's config.yaml."
        )
