"""LoRA fine-tuning of a classifier or a regressor, on an encoder or a decoder."""

import copy
import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.compat.lightning import attached_trainer
from lightning_lora.core.classification_metrics import (
    class_metrics,
    multi_label_counts,
    multi_label_losses,
    multi_label_metrics,
    regression_metrics,
)
from lightning_lora.core.data_settings import DataSettings, has_multi_label_head, head_classes
from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.models.builder import PretrainedBuilder
from lightning_lora.models.classifier_head import original_output_layer, output_layer, output_order, reorder_outputs
from lightning_lora.models.lora_options import LoRAOptions
from lightning_lora.models.modes import evaluating, without_waiting
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.tokenizer import padding_id
from lightning_lora.models.uncertainty import (
    as_binary_choices,
    collect_row_features,
    multi_label_uncertainty,
    uncertainty,
)
from lightning_lora.modules.base import Batch
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.tensorboard import restrict_logs


class LoRAClassifier(TransformersModule):
    """A Hugging Face sequence classifier with a LoRA adapter. Its head is trained whole.

    Batches hold ``input_ids``, ``attention_mask`` and ``labels``. A label is a class's index, or in regression a
    number. A row without a label has -100, or in regression NaN. Where a row may have several classes, ``labels`` is
    ``(rows, classes)``, with a 1 or a 0 for each.

    Args:
        labels: Names of the classes, in the order of the logits. By default the adapter's, or else the training rows'.
        regression: Predict one number, under the squared error. By default as the adapter or the training rows say.
        multi_label: Give a row any number of classes, under the binary cross-entropy. By default as the adapter or the
            training rows say.
    """

    kind = "classifier"

    def __init__(
        self,
        model_name_or_path: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
        *,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        labels: list[str | int] | None = None,
        regression: bool | None = None,
        multi_label: bool | None = None,
    ) -> None:
        builder = PretrainedBuilder.from_options(
            self.kind,
            model_name_or_path,
            adapter=adapter,
            lora=lora,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
        )
        super().__init__(
            builder, learning_rate=learning_rate, weight_decay=weight_decay, warmup_fraction=warmup_fraction
        )
        self.save_hyperparameters(builder.hyperparameters())
        self._evaluated: list[tuple[Tensor, Tensor]] = []  # The predictions and labels of each evaluation batch.
        self._has_named_labels = labels is not None  # The user's names may stand for those of the base's own head.
        if self.adapter is None:  # New training is not bound to the classes that the base was trained on.
            self.data_settings = replace(self.data_settings, labels=None, regression=None, multi_label=None)
        elif self.data_settings.labels:  # An adapter that does not say that it is multi-label gives a row one class.
            self.data_settings = replace(self.data_settings, multi_label=bool(self.data_settings.multi_label))
        if regression and (labels is not None or multi_label):
            option = "model.multi_label" if labels is None else "model.labels"
            raise InputError(f"{option} is set together with model.regression, which has no classes. Drop one.")
        if multi_label is not None:
            self._set_task(replace(self.data_settings, multi_label=multi_label))
        if labels is not None or regression:
            names = None if labels is None else [str(label) for label in labels]
            self._set_task(replace(self.data_settings, labels=names, regression=bool(regression)))
        elif regression is not None:
            self.data_settings = replace(self.data_settings, regression=False)
        self._given_settings = self.data_settings
        self._save_task_hyperparameters()

    @property
    def has_given_task(self) -> bool:
        """Whether the module's options or its adapter have settled the task, and left nothing to the rows."""
        given = self._given_settings
        if self.data_settings.regression:
            return bool(given.regression)
        return given.labels is not None and bool(given.multi_label) == bool(self.data_settings.multi_label)

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        self._set_task(settings)
        super().set_data_settings(tokenizer, settings)
        self._save_task_hyperparameters()

    def require_trained_head(self, fix: str) -> None:
        """Raise ``InputError``, ending in ``fix``, unless the base has a trained head for these classes."""
        base_classes = head_classes(self.config)
        classes = self.data_settings.labels
        if base_classes is None:
            raise InputError(f"{self.model_name_or_path} has no trained head. {fix}")
        outputs = len(classes) if classes else 1
        is_same = classes is None or self._has_named_labels or output_order(classes, base_classes) is not None
        if len(base_classes) != outputs or not is_same:
            raise InputError(
                f"The head of {self.model_name_or_path} is for {listing(base_classes)}, and the rows have "
                f"{listing(classes or ['numbers'])}. Name its classes, in its order, in --model.labels. {fix}"
            )

    def on_validation_start(self) -> None:
        # The logged hyperparameters name the classes, so the logs get the permissions of the data. Lightning writes
        # them after `setup`, so each loop restricts them as it starts.
        restrict_logs(self.trainer)

    on_test_start = on_predict_start = on_validation_start

    def on_train_start(self) -> None:
        super().on_train_start()
        restrict_logs(self.trainer)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Return the logits, ``(rows, classes)``, or in regression the predictions as ``(rows, 1)``."""
        return self._model_output(input_ids, attention_mask, token_type_ids).logits

    def row_losses(self, batch: Batch) -> RowLosses:
        return self._losses(self._logits(batch), batch["labels"])

    @torch.no_grad()
    def row_features(self, batch: Batch) -> RowFeatures:
        """Return each row's features. ``hidden`` is the output layer's input, and a regressor's uncertainty is NaN."""
        # Of the linear layers that have one output for each class, the one that runs last is the output layer.
        inputs: list[Tensor] = []
        # The last states come from a hook, because transformers' `output_hidden_states` finds none in a sharded model.
        outputs: list[Any] = []
        backbone: Any = (self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model).base_model
        with ExitStack() as hooks:
            hooks.enter_context(backbone.register_forward_hook(lambda _layer, _args, output: outputs.append(output)))
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear) and layer.out_features == self.model.config.num_labels:
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
            output = self._model_output(*_forward_arguments(batch))
        hidden = inputs[-1]
        mask = batch["attention_mask"]
        if hidden.ndim == 3:  # A decoder scores every position, and keeps the last.
            # The index of each row's last token is negative, because prompt tuning may put positions in front.
            last_from_end = mask.sum(1) - 1 - mask.shape[1]
            hidden = hidden[torch.arange(len(hidden), device=hidden.device), last_from_end]
        states = output.encoder_last_hidden_state if self.config.is_encoder_decoder else outputs[-1][0]
        states = states[:, -mask.shape[1] :]  # Prompt tuning puts positions of its own in front.
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        logits = at_least_float32(output.logits)
        uncertainties = multi_label_uncertainty(logits) if self.data_settings.multi_label else uncertainty(logits)
        one_position_per_row = mask[:, :1].bool()
        return collect_row_features(hidden, pooled, uncertainties, one_position_per_row)

    @torch.no_grad()
    def row_logits(self, batch: Batch) -> RowLogits:
        """Return each row's logits as one position. With multi-label rows, each class is a position with no and yes."""
        logits = self._logits(batch)
        mask = batch["attention_mask"][:, :1].bool()
        if self.data_settings.multi_label:
            return RowLogits(as_binary_choices(logits), mask.expand_as(logits))
        return RowLogits(logits, mask)

    def row_answers(self, batch: Batch) -> list[str]:
        """Return each row's likeliest class, its classes as a JSON list, or its predicted number."""
        with evaluating(self), torch.no_grad():
            predictions = [result["prediction"] for result in self._predictions(batch)]
        if self.data_settings.multi_label:
            return [json.dumps(names, ensure_ascii=False) for names in predictions]
        return [value if isinstance(value, str) else f"{value:.4g}" for value in predictions]

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        predictions = zip(batch["rows"].tolist(), self._predictions(batch), strict=True)
        # A process that has run out of rows gets a placeholder row with the id -1.
        return [{"row": row, **result} for row, result in predictions if row >= 0]

    def _predictions(self, batch: Batch) -> list[dict[str, Any]]:
        """Return each row's ``prediction``, with a ``probability`` or ``probabilities`` unless it is a number."""
        logits = self._logits(batch)
        names = self.data_settings.labels
        if names is None:
            return [{"prediction": value} for value in logits[:, 0].tolist()]
        if self.data_settings.multi_label:
            rows = [dict(zip(names, row, strict=True)) for row in logits.sigmoid().tolist()]
            return [{"prediction": [name for name in row if row[name] > 0.5], "probabilities": row} for row in rows]
        probabilities, classes = logits.softmax(1).max(1)
        likeliest = zip(classes.tolist(), probabilities.tolist(), strict=True)
        return [{"prediction": names[index], "probability": probability} for index, probability in likeliest]

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        logits = self._logits(batch)
        labels = batch["labels"]
        losses = self._losses(logits, labels)
        if self.data_settings.multi_label:
            predicted = (logits > 0).to(torch.uint8)
        elif self.data_settings.regression:
            predicted = logits[:, 0]
        else:
            predicted = logits.argmax(1)
        is_labelled = losses.targets.bool()
        self._evaluated.append((predicted[is_labelled].cpu(), labels[is_labelled].to("cpu", predicted.dtype)))
        return losses

    def _log_evaluation(self, split: str) -> None:
        super()._log_evaluation(split)
        ranks = distributed_context(self.trainer)
        predicted, labels = (ranks.concatenate(torch.cat(part)) for part in zip(*self._evaluated, strict=True))
        self._evaluated.clear()
        if not len(labels):
            return
        if self.data_settings.multi_label:
            metrics = multi_label_metrics(multi_label_counts(predicted, labels))
        elif self.data_settings.labels:
            metrics = class_metrics(predicted, labels, len(self.data_settings.labels))
        else:
            metrics = regression_metrics(predicted, labels)
        self._log_reduced({f"{split}/{name}": value for name, value in metrics.items()})

    def _model_output(self, input_ids: Tensor, attention_mask: Tensor | None, token_type_ids: Tensor | None) -> Any:
        options = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        with self._autocast(), without_waiting(self.model):
            return self.model(input_ids=input_ids, attention_mask=attention_mask, **options)

    def _logits(self, batch: Batch) -> Tensor:
        return at_least_float32(self(*_forward_arguments(batch)))

    def _losses(self, logits: Tensor, labels: Tensor) -> RowLosses:
        if self.data_settings.multi_label:
            return RowLosses(multi_label_losses(logits, labels), (~labels[:, 0].isnan()).long())
        if not self.data_settings.regression:
            return RowLosses(cross_entropy(logits, labels, reduction="none"), (labels != IGNORE_INDEX).long())
        is_labelled = ~labels.isnan()
        return RowLosses((logits[:, 0] - labels.nan_to_num()).square() * is_labelled, is_labelled.long())

    def _set_task(self, settings: DataSettings) -> None:
        """Take over the settings' classes or regression, unless the head was already trained for something else."""
        names = settings.labels
        before = self.data_settings
        if names is not None and (len(names) < 2 or len(set(names)) < len(names)):
            raise InputError(f"The classes are {listing(map(repr, names))}; give two or more, each once.")
        is_trained = self.adapter is not None or hasattr(self, "model")
        if is_trained and (before.labels or before.regression) and names != before.labels:
            trained_for = f"the classes {listing(before.labels)}" if before.labels else "regression"
            raise InputError(
                f"The model's head was trained for {trained_for}, and cannot take {listing(names or ['numbers'])}. "
                "Leave out model.labels, model.regression and data.regression, or start without model.adapter."
            )
        if is_trained and before.labels and bool(settings.multi_label) != bool(before.multi_label):
            how_many = "any number of classes" if before.multi_label else "one class"
            raise InputError(
                f"The model's head was trained to give a row {how_many}. Leave out model.multi_label and "
                "data.multi_label, or start without model.adapter."
            )
        self.data_settings = settings

    def _prepare_weights(self) -> None:
        """Put the outputs of the base's own head in the order of the classes, or reset them if the classes differ."""
        base_classes = head_classes(self.config)
        classes = self.data_settings.labels
        if not base_classes or (classes is None and len(base_classes) == 1):
            return  # The base has no trained head, or both it and the task are regression.
        order = output_order(classes or [], base_classes)  # None means that the head has other classes.
        outputs = self.model.config.num_labels
        # peft keeps the base's own layer beside the trained copy, and uses it while the adapter is off.
        if order is not None and (original := original_output_layer(self.model, outputs)) is not None:
            reorder_outputs(original, order)
        if self.adapter is not None:  # A saved adapter brings its own trained head.
            return
        trainer = attached_trainer(self)
        if order is None and (trainer is None or trainer.state.fn != TrainerFn.FITTING):
            return  # The user has renamed the classes of a head that is used as it stands.
        if order is None:
            rank_zero_info(f"The base's head is for {listing(base_classes)}, so its last layer is trained anew.")
        if (layer := output_layer(self.model, outputs)) is not None:
            reorder_outputs(layer, order)  # Without an order, this sets the layer to zero.

    def _tokenizer_to_save(self) -> PreTrainedTokenizerBase | None:
        """Return a tokenizer that pads as training did, so that other programs can classify a batch with it."""
        tokenizer = self._tokenizer_if_any()
        if tokenizer is not None and tokenizer.pad_token is None:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _save_task_hyperparameters(self) -> None:
        """Save the task with the hyperparameters, so that loading a checkpoint builds a head of the right size."""
        task = ("labels", "regression", "multi_label")
        self.save_hyperparameters({name: getattr(self.data_settings, name) for name in task})

    def _task_config(self) -> PreTrainedConfig:
        """Return the base's configuration with this task. If no task was given, adopt that of the base's own head."""
        if self.data_settings.labels is None and not self.data_settings.regression:
            if (base_classes := head_classes(self.config)) is None:
                raise InputError(
                    "The classes are not known. Give labelled rows as data.train, or set model.labels or "
                    "model.regression."
                )
            is_regressor = len(base_classes) == 1
            self.data_settings = replace(
                self.data_settings,
                labels=None if is_regressor else base_classes,
                regression=is_regressor,
                multi_label=self.data_settings.multi_label or has_multi_label_head(self.config) or None,
            )
        config = copy.deepcopy(self.config)
        names = self.data_settings.labels
        config.id2label = dict(enumerate(names or ["value"]))
        config.label2id = {name: index for index, name in config.id2label.items()}
        config.problem_type = "single_label_classification" if names else "regression"
        if self.data_settings.multi_label:
            config.problem_type = "multi_label_classification"
        if (tokenizer := self._tokenizer_if_any()) is not None:
            config.get_text_config().pad_token_id = padding_id(tokenizer)
        return config


def _forward_arguments(batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return batch["input_ids"], batch.get("attention_mask"), batch.get("token_type_ids")
