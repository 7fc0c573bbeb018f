"""Sharding a model with FSDP2, under Lightning's ``ModelParallelStrategy``.

Only frozen weights are sharded. The adapter is small and stays whole on every rank, so the optimiser, the export
and gradient capture see ordinary tensors. The output head stays whole too, because the loss reads its weight directly.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from peft import PeftModel
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from lightning_lora.cat.config import DenseConfig
from lightning_lora.compat.lightning import saves_distributed_checkpoints
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.errors import InputError
from lightning_lora.models.builder import ModelBuilder
from lightning_lora.models.target_modules import head_modules
from lightning_lora.runtime.run_folder import is_shared


def is_sharded(trainer: Trainer) -> bool:
    """Return whether the Trainer shards the model over its processes."""
    return isinstance(trainer.strategy, ModelParallelStrategy)


def require_supported_strategy(trainer: Trainer) -> None:
    """Raise ``InputError`` for FSDP1, DeepSpeed, tensor parallelism, and checkpoints spread over separate disks."""
    strategy = trainer.strategy
    fix = f"ModelParallelStrategy with data_parallel_size={trainer.world_size} and tensor_parallel_size=1"
    if isinstance(strategy, FSDPStrategy | DeepSpeedStrategy):
        raise InputError(f"trainer.strategy is {type(strategy).__name__}, which is not supported. Use ddp, or {fix}.")
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        raise InputError(f"trainer.strategy asks for tensor parallelism, which is not supported. Use {fix}.")
    saves_in_parts = saves_distributed_checkpoints(trainer) and trainer.state.fn == TrainerFn.FITTING
    if saves_in_parts and not is_shared(trainer, Path(trainer.default_root_dir)):
        raise InputError(
            "trainer.strategy has each process save a part of a checkpoint, and the machines do not share "
            "trainer.default_root_dir. Name a shared folder, or set save_distributed_checkpoint to false."
        )


def require_shardable(builder: ModelBuilder, config: PreTrainedConfig) -> None:
    """Raise ``InputError`` unless the model is an adapter on an unquantised base from transformers."""
    if isinstance(config, DenseConfig):
        raise InputError("A CAT or its dense baseline does not work with ModelParallelStrategy. Use ddp.")
    is_quantized = builder.is_quantized(config)
    if is_quantized or builder.train_all_weights:
        option = "model.quantization" if is_quantized else "model.train_all_weights"
        raise InputError(f"{option} does not work with ModelParallelStrategy. Set trainer.strategy to ddp.")


def shard(network: nn.Module, strategy: ModelParallelStrategy, ranks: DistributedContext, dtype: torch.dtype) -> None:
    """Shard each transformer layer as a unit of its own, and the rest of the backbone as one more.

    The frozen weights of ``network`` are still mapped from their files, in the type that they were stored in. They are
    read and converted to ``dtype`` one unit at a time, so that no process ever has a copy of them all.
    """
    model: Any = network.get_base_model() if isinstance(network, PeftModel) else network
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trained:  # All ranks start from the same values even if their seeds differ, as under DDP.
        parameter.detach().copy_(ranks.broadcast(parameter.detach()))
    head = [parameter for path in head_modules(model) for parameter in model.get_submodule(path).parameters()]
    unsharded = {*trained, *head}
    layers = [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    # Every rank must call every unit. A rank may skip some experts inside a mixture-of-experts layer, so only the outer
    # layers become units.
    inner = {module for layer in layers for module in layer.modules() if module is not layer}
    units = [layer for layer in layers if layer not in inner]
    # An encoder and a decoder are called separately, and share their embeddings, which then stay whole.
    if not model.config.is_encoder_decoder:
        units.append(model.get_decoder() if model.can_generate() else model.base_model)
    mesh = strategy.device_mesh["data_parallel"]
    for parameter in unsharded:
        parameter.data = parameter.data.to(strategy.root_device, _held_dtype(parameter, dtype), copy=True)
    for unit in units:
        _convert_unsharded(unit, dtype)
        # By default the outermost unit stays gathered after a forward pass. Saving the adapter on rank 0 would then
        # shard it again on that rank alone.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=unsharded)
    _convert_unsharded(network, dtype)
    network.to(strategy.root_device)
    model.config.dtype = dtype


def _convert_unsharded(module: nn.Module, dtype: torch.dtype) -> None:
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(_held_dtype(parameter, dtype))


def _held_dtype(parameter: nn.Parameter, base_dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a parameter is held: the base's if it is frozen, and float32 at least if not."""
    if not parameter.is_floating_point():
        return parameter.dtype
    return torch.promote_types(base_dtype, torch.float32) if parameter.requires_grad else base_dtype


def sum_gradients(parameters: Sequence[nn.Parameter], ranks: DistributedContext) -> None:
    """Sum the adapter's gradients over ranks, in one collective. FSDP2 leaves alone what it does not shard."""
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = ranks.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
    for parameter, part in zip(parameters, total.split([gradient.numel() for gradient in gradients]), strict=True):
        parameter.grad = part.view_as(parameter).to(parameter.dtype)
