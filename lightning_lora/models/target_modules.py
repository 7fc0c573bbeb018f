"""Which of a model's modules get an adapter, and which are trained whole."""

import re
from collections.abc import Iterable

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError

# Layers that some batches of text never reach, which DDP refuses, and the routers that choose among them.
_PASSED_OVER = re.compile(r"vision|visual|image|audio|multi_?modal|pooler|\.experts\.|router|\.gate$")


def default_targets(base: PreTrainedModel) -> list[str] | str:
    """peft's choice for the architecture. Without one, every linear layer that all text runs through."""
    usual = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(base.config.model_type)
    if isinstance(usual, str):
        return usual
    layers, head = _linear_layers(base), head_modules(base)
    fitting = [
        path
        for path in layers
        if not (_PASSED_OVER.search(path) or is_inside(path, head) or _is_read_directly(path, base))
    ]
    chosen = [path for path in fitting if _last(path) in (usual or ())] or fitting
    names = list(dict.fromkeys(map(_last, chosen)))
    return names if chosen == [path for path in layers if _last(path) in names] else chosen


def head_modules(base: PreTrainedModel) -> list[str]:
    """The modules that turn the backbone's hidden states into logits."""
    if (layer := base.get_output_embeddings()) is not None:
        return [path for path, module in base.named_modules() if module is layer]
    children = base.named_children()
    return [
        name for name, child in children if child is not base.base_model and next(child.parameters(), None) is not None
    ]


def inner_poolers(base: PreTrainedModel) -> list[str]:
    """BERT keeps the first layer of its head in the backbone, often untrained. An adapter on it learns slowly."""
    has_pooler = isinstance(getattr(base.base_model, "pooler", None), nn.Module)
    return [f"{base.base_model_prefix}.pooler"] if has_pooler else []


def is_inside(path: str, modules: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def is_named(path: str, name: str) -> bool:
    """Return whether peft takes ``name`` for the module at ``path``."""
    return f".{path}".endswith(f".{name}")


def as_names(targets: list[str] | str) -> list[str] | None:
    """The names in a list or between commas; ``None`` for a pattern, which is what peft takes any string for."""
    if not isinstance(targets, str):
        return list(targets)
    names = [name.strip() for name in targets.split(",")]
    return names if all(name.isidentifier() for name in names) else None


def require_modules(option: str, names: list[str], base: PreTrainedModel) -> None:
    """peft passes over names that match nothing."""
    paths = [path for path, _ in base.named_modules(remove_duplicate=False)]
    if unmatched := [name for name in names if not any(is_named(path, name) for path in paths)]:
        raise InputError(f"{option} has {listing(map(repr, unmatched))}, which matches nothing. {choices(base)}")


def choices(base: PreTrainedModel) -> str:
    return f"The model's linear layers are {listing(dict.fromkeys(map(_last, _linear_layers(base))), 12)}."


def _linear_layers(base: PreTrainedModel) -> list[str]:
    return [path for path, module in base.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def _is_read_directly(path: str, base: PreTrainedModel) -> bool:
    """A state-space mixer hands the weights of all but its first layer to a kernel, which would miss an adapter."""
    parent = base.get_submodule(path.rpartition(".")[0])
    return hasattr(parent, "conv1d") and not _last(path).startswith("in_proj")


def _last(path: str) -> str:
    return path.rpartition(".")[2]
