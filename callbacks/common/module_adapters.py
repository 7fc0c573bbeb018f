"""One interface to any LightningModule, whether it comes from this package or from elsewhere.

"Adapter" means the design pattern here, and not a LoRA adapter. A *row* is one example, and its *targets* are the
tokens or labels on which its loss is computed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.collection import Reduction
from lightning_lora.models.hf_features import HookedOutputs
from lightning_lora.models.hf_losses import (
    LOSS_FN_ADVICE,
    losses_from_labels,
    move_padding_right,
    self_answered,
    target_counts,
)
from lightning_lora.models.inspection import tuned_model
from lightning_lora.modules.base import RowLossModule
from lightning_lora.modules.preference_lm import LoRAPreferenceLM
from lightning_lora.modules.transformers_module import TransformersModule

LossFunction = Callable[[LightningModule, Any], Tensor]
"""A user's function of a module and a batch, which returns one loss per row."""

StepLoss = Literal["mean", "sum"]
"""Whether a module's ``training_step`` returns the mean or the sum over the targets of its batch."""

Answer = tuple[str, bool]
"""A model's answer to a row, and whether it was cut off at the limit of new tokens."""

ForwardContext = Callable[[], AbstractContextManager[Any]]
MicroBatchHook = Callable[[Sequence[int], RowLosses], None]

_MAX_NEW_TOKENS = 256


class ModuleAdapter(ABC):
    """What the callbacks need of a module. :func:`adapt_module` chooses the implementation.

    Any module may define ``row_features``, ``row_logits``, ``row_answers``, ``short_answers``, ``self_answered`` and
    ``token_masks``, in any combination. These methods are looked up once. If the module lacks one, the adapter derives
    the result from the Hugging Face model that the module wraps.

    Args:
        module: The module.
        loss_fn: The user's loss per row, which takes the place of the module's.
        reduction: Whether a row's loss is the sum or the mean over its targets.
        forward_context: Returns the context for a forward pass, such as the Trainer's autocast.

    Attributes:
        saves_best_weights: Whether the module itself saves its best weights when training ends.
    """

    saves_best_weights = False

    def __init__(
        self,
        module: LightningModule,
        loss_fn: LossFunction | None,
        reduction: Reduction,
        forward_context: ForwardContext,
    ) -> None:
        self.module = module
        self._loss_fn = loss_fn
        self._reduction = reduction
        self._forward_context = forward_context
        self._row_features: Callable[[Any], RowFeatures] | None = getattr(module, "row_features", None)
        self._row_logits: Callable[[Any], RowLogits] | None = getattr(module, "row_logits", None)
        self._row_answers: Callable[[Any], Sequence[str]] | None = getattr(module, "row_answers", None)
        self._short_answers: Callable[[Any, int], Sequence[Answer | None]] | None = getattr(
            module, "short_answers", None
        )
        self._self_answered: Callable[[Any], Any] | None = getattr(module, "self_answered", None)
        self._token_masks: Callable[[Any], Sequence[Tensor]] | None = getattr(module, "token_masks", None)

    @cached_property
    def hf_model(self) -> Any:
        """The transformers or peft model that is tuned, or ``None`` if the module does not have exactly one.

        A module may build its model in a hook, so this must not be read before the module has been set up.
        """
        return tuned_model(self.module)

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the model is an encoder-decoder."""
        return bool(self.hf_model is not None and self.hf_model.config.is_encoder_decoder)

    @property
    def generates(self) -> bool:
        """Whether the model may generate text. This is false only for a Hugging Face model that cannot generate."""
        return self.hf_model is None or self.hf_model.can_generate()

    @property
    def is_language_model(self) -> bool:
        """Whether the model is a Hugging Face model that generates text."""
        return self.hf_model is not None and self.generates

    @property
    def is_classifier(self) -> bool:
        """Whether the model is a Hugging Face model that generates no text, such as a classifier or a regressor."""
        return not self.generates

    @property
    def can_answer(self) -> bool:
        """Whether the module can give its own answer to a row."""
        return self._row_answers is not None

    @property
    def limits_answers(self) -> bool:
        """Whether :meth:`answers` generates text token by token, and stops at the limit that it is given."""
        return self._short_answers is not None

    @property
    def trains_on_row_losses(self) -> bool:
        """Whether a training step learns only from the rows of its batch, and not also from other text.

        A module from outside this package is assumed to do so.
        """
        return True

    @property
    def backward_scale(self) -> Tensor | float:
        """The factor by which the module itself multiplies the present step's loss for the backward pass."""
        return 1.0

    @abstractmethod
    def require_losses(self) -> None:
        """Raise ``InputError`` if there is no way to get a loss per row from the module."""

    @abstractmethod
    def prepare_batch(self, batch: Any) -> Any:
        """Return a batch, which is already on the device, in the form that :meth:`losses` needs."""

    @abstractmethod
    def optimized_parameters(self) -> list[nn.Parameter]:
        """Return the parameters in the order in which the module's optimisers, and so its checkpoints, list them."""

    @abstractmethod
    def report_micro_batches(self, hook: MicroBatchHook) -> AbstractContextManager[Any]:
        """Return a context in which the module calls ``hook`` after each forward pass of a step, if it is able to."""

    @abstractmethod
    def step_scale(self, batch: Any, targets: Tensor, step_loss: StepLoss) -> tuple[Tensor, Tensor | int]:
        """Work out how the loss of a training step relates to the losses of its rows.

        Args:
            batch: The step's batch.
            targets: Each row's number of targets as the module reported it, or ones if it reported nothing.
            step_loss: What the user says that the step returns.

        Returns:
            Each row's number of targets, and the number by which the step divided the sum of the rows' losses.
        """

    @abstractmethod
    def _summed_losses(self, batch: Any) -> RowLosses:
        """Return each row's loss, summed over its targets, when the user gave no ``loss_fn``."""

    def losses(self, batch: Any) -> RowLosses:
        """Return each row's loss and its number of targets, both of shape ``(rows,)``."""
        self.require_losses()
        # cuDNN cannot differentiate a recurrent layer in evaluation mode.
        kernels = torch.backends.cudnn.flags(enabled=False) if self._is_recurrent else nullcontext()
        with self._forward_context(), kernels:
            if self._loss_fn is not None:
                return _user_losses(self._loss_fn(self.module, batch))
            loss, targets = self._summed_losses(batch)
        if self._reduction == "mean":
            loss = loss / targets.clamp(min=1)
        return RowLosses(loss, targets)

    def hidden(self, batch: Any) -> Tensor:
        """Return the last hidden state at the position that predicts the first target, of shape ``(rows, width)``."""
        if self._row_features is None:
            return self._hooked_outputs(batch).hidden()
        return self.features(batch).hidden

    def features(self, batch: Any) -> RowFeatures:
        """Return each row's hidden states and the model's uncertainty about it."""
        if self._row_features is None:
            return self._hooked_outputs(batch).features()
        with self._forward_context():
            return self._row_features(batch)

    def logits(self, batch: Any) -> RowLogits:
        """Return the logits that predict each row's targets."""
        if self._row_logits is None:
            return self._hooked_outputs(batch).logits()
        with self._forward_context():
            return self._row_logits(batch)

    def self_answered(self, batch: Any) -> Any:
        """Return the batch with a language model's own generated answers in place of its targets.

        If the model is not a language model, the batch is returned unchanged.
        """
        with self._forward_context():
            if self._self_answered is not None:
                return self._self_answered(batch)
            if not (self.is_language_model and isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
                return batch
            max_new_tokens = getattr(self.module, "max_new_tokens", _MAX_NEW_TOKENS)
            return self_answered(self.hf_model, move_padding_right(batch, self.is_encoder_decoder), max_new_tokens)

    def answers(self, batch: Any, max_new_tokens: int) -> Sequence[Answer | None]:
        """Return the model's own answer to each row, or ``None`` for a row that it cannot answer."""
        if self._short_answers is not None:
            return self._short_answers(batch, max_new_tokens)
        if self._row_answers is not None:
            return [(answer, False) for answer in self._row_answers(batch)]
        raise InputError(f"{type(self.module).__name__} has no row_answers method, so it cannot answer a query.")

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        """Return a mask of shape ``(rows, tokens)``, false on padding, for each sequence that the model reads."""
        if self._token_masks is not None:
            return self._token_masks(batch)
        entries = batch if isinstance(batch, Mapping) else {}
        masks = [entries["attention_mask"]] if "attention_mask" in entries else []
        if self.is_encoder_decoder and "labels" in entries and entries["labels"].ndim == 2:
            masks.append(entries["labels"] != IGNORE_INDEX)
        return masks

    @cached_property
    def _is_recurrent(self) -> bool:
        return any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())

    def _hooked_outputs(self, batch: Any) -> HookedOutputs:
        # Forward hooks capture the hidden states and the logits while the losses are computed.
        return HookedOutputs(self.module, partial(self.losses, batch), self.hf_model, batch)


class NativeModuleAdapter(ModuleAdapter):
    """The adapter for this package's modules, which give a loss per row and report what their steps do."""

    module: RowLossModule

    def __init__(
        self, module: RowLossModule, loss_fn: LossFunction | None, reduction: Reduction, forward_context: ForwardContext
    ) -> None:
        super().__init__(module, loss_fn, reduction, forward_context)
        self.saves_best_weights = isinstance(module, TransformersModule)

    @property
    def trains_on_row_losses(self) -> bool:
        return self.module.trains_on_row_losses

    @property
    def backward_scale(self) -> Tensor | float:
        return self.module.backward_scale

    def require_losses(self) -> None:
        pass

    def prepare_batch(self, batch: Any) -> Any:
        return batch

    def optimized_parameters(self) -> list[nn.Parameter]:
        # `configure_optimizers` cannot be asked, because its schedule needs a Trainer that is about to train.
        return list(trainable_parameters(self.module).values())

    def report_micro_batches(self, hook: MicroBatchHook) -> AbstractContextManager[Any]:
        return self.module.register_micro_batch_hook(hook)

    def step_scale(self, batch: Any, targets: Tensor, step_loss: StepLoss) -> tuple[Tensor, Tensor | int]:
        # These modules differentiate the sum of the rows' losses, and divide the gradients afterwards.
        return targets, 1

    def _summed_losses(self, batch: Any) -> RowLosses:
        return self.module.row_losses(batch)


class PairAttributionAdapter(NativeModuleAdapter):
    """The adapter through which the influence of preference pairs is scored."""

    module: LoRAPreferenceLM

    def _summed_losses(self, batch: Any) -> RowLosses:
        return self.module.attribution_losses(batch)


class ExternalModuleAdapter(ModuleAdapter):
    """The adapter for any other module.

    The loss per row comes from the user's ``loss_fn``, or else from the module's ``row_losses`` method, or else from
    running the Hugging Face model that the module wraps on the batch's ``labels``.
    """

    def __init__(
        self,
        module: LightningModule,
        loss_fn: LossFunction | None,
        reduction: Reduction,
        forward_context: ForwardContext,
    ) -> None:
        super().__init__(module, loss_fn, reduction, forward_context)
        self._row_losses: Callable[[Any], RowLosses] | None = getattr(module, "row_losses", None)
        self._computes_loss_from_labels = loss_fn is None and self._row_losses is None

    def require_losses(self) -> None:
        if self._computes_loss_from_labels and self.hf_model is None:
            raise InputError(
                f"{type(self.module).__name__} has no row_losses method, and does not wrap exactly one Hugging Face "
                f"model that is tuned. {LOSS_FN_ADVICE}"
            )

    def prepare_batch(self, batch: Any) -> Any:
        return move_padding_right(batch, self.is_encoder_decoder) if self._computes_loss_from_labels else batch

    def optimized_parameters(self) -> list[nn.Parameter]:
        optimizers = self.module.trainer.optimizers or _find_optimizers(self.module.configure_optimizers())
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def report_micro_batches(self, hook: MicroBatchHook) -> AbstractContextManager[Any]:
        return nullcontext()

    def step_scale(self, batch: Any, targets: Tensor, step_loss: StepLoss) -> tuple[Tensor, Tensor | int]:
        loss_is_from_labels = self._loss_fn is None and isinstance(batch, Mapping) and "labels" in batch
        if loss_is_from_labels and self.hf_model is not None:
            targets = target_counts(self.hf_model, batch)
        return targets, targets.sum() if step_loss == "mean" else 1

    def _summed_losses(self, batch: Any) -> RowLosses:
        if self._row_losses is not None:
            return self._row_losses(batch)
        return losses_from_labels(self.hf_model, batch)


def adapt_module(
    module: LightningModule,
    loss_fn: LossFunction | None = None,
    reduction: Reduction = "sum",
    forward_context: ForwardContext = nullcontext,
    for_attribution: bool = False,
) -> ModuleAdapter:
    """Return the adapter for a module. The first arguments are those of :class:`ModuleAdapter`.

    ``for_attribution`` says that the gradients are to tell what each row has taught, and not what it would teach next.
    """
    if for_attribution and isinstance(module, LoRAPreferenceLM):
        return PairAttributionAdapter(module, loss_fn, reduction, forward_context)
    if isinstance(module, RowLossModule):
        return NativeModuleAdapter(module, loss_fn, reduction, forward_context)
    return ExternalModuleAdapter(module, loss_fn, reduction, forward_context)


def _user_losses(loss: Tensor) -> RowLosses:
    """Check what a user's ``loss_fn`` returned. Each row counts as one target."""
    if loss.ndim != 1:
        raise InputError(f"loss_fn returned shape {tuple(loss.shape)}; return one loss per row, not reduced.")
    return RowLosses(loss, torch.ones_like(loss, dtype=torch.int64))


def _find_optimizers(configured: Any) -> list[Optimizer]:
    """Return the optimisers in what ``configure_optimizers`` returned, which may be nested lists and dictionaries."""
    if isinstance(configured, Optimizer):
        return [configured]
    if isinstance(configured, Mapping):
        return _find_optimizers(configured.get("optimizer"))
    if isinstance(configured, list | tuple):
        return [optimizer for part in configured for optimizer in _find_optimizers(part)]
    return []
