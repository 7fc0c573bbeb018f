"""FSDP2, under Lightning's ``ModelParallelStrategy``.

Only frozen weights are sharded. The adapter is small and stays whole on every rank, so the optimiser, the export
and gradient capture see ordinary tensors. So does the output head, whose weight the chunked loss reads directly.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.errors import InputError
from lightning_lora.models.target_modules import head_modules
from lightning_lora.runtime.run_folder import is_shared


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, ModelParallelStrategy)


def require_supported_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    fix = f"ModelParallelStrategy with data_parallel_size={trainer.world_size} and tensor_parallel_size=1"
    if isinstance(strategy, FSDPStrategy | DeepSpeedStrategy):
        raise InputError(f"trainer.strategy is {type(strategy).__name__}, which is not supported. Use ddp, or {fix}.")
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        raise InputError(f"trainer.strategy asks for tensor parallelism, which is not supported. Use {fix}.")
    # Lightning has no public way to ask for this option.
    is_scattered = getattr(strategy, "_save_distributed_checkpoint", False) and trainer.state.fn == TrainerFn.FITTING
    if is_scattered and not is_shared(trainer, Path(trainer.default_root_dir)):
        raise InputError(
            "trainer.strategy has each process save a part of a checkpoint, and the machines do not share "
            "trainer.default_root_dir. Name a shared folder, or set save_distributed_checkpoint to false."
        )


def shard(model: PreTrainedModel, strategy: ModelParallelStrategy, ranks: DistributedContext) -> None:
    """Shard each transformer layer as a unit of its own, and the rest of the backbone as one more."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:  # DDP would do this for ranks that were not seeded alike.
        parameter.detach().copy_(ranks.broadcast(parameter.detach()))
    whole = {
        *trained,
        *(parameter for path in head_modules(model) for parameter in model.get_submodule(path).parameters()),
    }
    layers = [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    # Only outermost layers: every rank must call every unit, which does not hold for the experts inside one.
    inner = {module for layer in layers for module in layer.modules() if module is not layer}
    units = [layer for layer in layers if layer not in inner]
    # An encoder and a decoder are called apart, and share their embeddings, which then stay whole.
    if not model.config.is_encoder_decoder:
        units.append(model.get_decoder() if model.can_generate() else model.base_model)
    for unit in units:
        # The outermost would stay whole after a forward pass, until one rank's saving of the adapter shards it there.
        fully_shard(unit, mesh=strategy.device_mesh["data_parallel"], reshard_after_forward=True, ignored_params=whole)


def sum_gradients(parameters: Sequence[nn.Parameter], ranks: DistributedContext) -> None:
    """Sum the adapter's gradients over ranks, in one collective. FSDP2 leaves alone what it does not shard."""
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = ranks.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
    for parameter, part in zip(parameters, total.split([gradient.numel() for gradient in gradients]), strict=True):
        parameter.grad = part.view_as(parameter).to(parameter.dtype)
