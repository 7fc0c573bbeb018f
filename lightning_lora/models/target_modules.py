"""Which of a model's modules get an adapter, and which are trained whole."""

import re
from collections.abc import Iterable

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError

# These names mark layers that get no adapter by default: the routers of a mixture-of-experts model, and layers that
# some batches of text never reach. DDP refuses trained parameters that get no gradient.
_CONDITIONAL_LAYERS = re.compile(r"vision|visual|image|audio|multi_?modal|pooler|\.experts\.|router|\.gate$")


def default_targets(base: PreTrainedModel) -> list[str] | str:
    """Return peft's target modules for the architecture, or else every linear layer that all text runs through."""
    usual = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(base.config.model_type)
    if isinstance(usual, str):  # For some architectures peft has a pattern in place of a list of names.
        return usual
    layers = _linear_layers(base)
    head = head_modules(base)
    fitting = [
        path
        for path in layers
        if not (_CONDITIONAL_LAYERS.search(path) or is_inside(path, head) or _is_read_directly(path, base))
    ]
    chosen = [path for path in fitting if _leaf_name(path) in (usual or ())] or fitting
    names = list(dict.fromkeys(map(_leaf_name, chosen)))
    # Short names such as q_proj are easier to read, but are used only if they match no further layers.
    matched_by_names = [path for path in layers if _leaf_name(path) in names]
    return names if matched_by_names == chosen else chosen


def head_modules(base: PreTrainedModel) -> list[str]:
    """Return the paths of the modules that turn the backbone's hidden states into logits."""
    if (layer := base.get_output_embeddings()) is not None:
        return [path for path, module in base.named_modules() if module is layer]
    # A classifier has no output embeddings. Its head is every child with parameters, other than the backbone.
    children = base.named_children()
    return [
        name for name, child in children if child is not base.base_model and next(child.parameters(), None) is not None
    ]


def inner_poolers(base: PreTrainedModel) -> list[str]:
    """Return the path of the backbone's pooler, if it has one.

    BERT's pooler is really the first layer of its head. It is often untrained, and LoRA on it would learn slowly.
    """
    has_pooler = isinstance(getattr(base.base_model, "pooler", None), nn.Module)
    return [f"{base.base_model_prefix}.pooler"] if has_pooler else []


def is_inside(path: str, modules: Iterable[str]) -> bool:
    """Return whether ``path`` names one of the ``modules``, or something within one."""
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def is_named(path: str, name: str) -> bool:
    """Return whether ``name`` matches the module at ``path`` by peft's rule: it is the path's last components."""
    return f".{path}".endswith(f".{name}")


def parse_module_names(targets: list[str] | str) -> list[str] | None:
    """Return the module names in a list or a comma-separated string, or ``None`` if the string is a pattern.

    >>> parse_module_names("q_proj, v_proj")
    ['q_proj', 'v_proj']
    >>> parse_module_names(".*_proj") is None
    True
    """
    if not isinstance(targets, str):
        return list(targets)
    names = [name.strip() for name in targets.split(",")]
    return names if all(name.isidentifier() for name in names) else None


def require_modules(option: str, names: list[str], base: PreTrainedModel) -> None:
    """Raise ``InputError`` if a name matches none of the modules. peft would ignore it."""
    paths = [path for path, _ in base.named_modules(remove_duplicate=False)]
    if unmatched := [name for name in names if not any(is_named(path, name) for path in paths)]:
        raise InputError(
            f"{option} has {listing(map(repr, unmatched))}, which matches nothing. {describe_linear_layers(base)}"
        )


def describe_linear_layers(base: PreTrainedModel) -> str:
    """Return a sentence for error messages that lists the names of the linear layers."""
    names = dict.fromkeys(map(_leaf_name, _linear_layers(base)))
    return f"The model's linear layers are {listing(names, 12)}."


def _linear_layers(base: PreTrainedModel) -> list[str]:
    return [path for path, module in base.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def _is_read_directly(path: str, base: PreTrainedModel) -> bool:
    """Return whether a kernel reads the layer's weight and so bypasses an adapter, as in a state-space mixer."""
    parent = base.get_submodule(path.rpartition(".")[0])
    # A mixer such as Mamba's is recognised by its conv1d. It calls only its input projection as a module.
    return hasattr(parent, "conv1d") and not _leaf_name(path).startswith("in_proj")


def _leaf_name(path: str) -> str:
    return path.rpartition(".")[2]
