"""The ``audit`` command, which finds the wrong rows of a file without any training."""

import pkgutil
from contextlib import ExitStack
from functools import partial

import yaml
from jsonargparse import Namespace

from lightning_lora.auditing import DEFAULT_MODELS, audits_pairs, choose_preset
from lightning_lora.callbacks import DataAudit
from lightning_lora.cli.arguments import normalize_arguments
from lightning_lora.cli.checks import require_rows_of_text
from lightning_lora.cli.classes import given_options
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.configs import presets
from lightning_lora.datamodules.row import RowDataModule


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    preset = _choose_preset(normalize_arguments(args, switches=()))
    # The preset's options end up in the run's config.yaml, so that `retrain` trains as that preset does.
    run_command(COMMAND, args, None if preset is None else yaml.safe_load(presets()[preset].read_bytes()))


def _choose_preset(args: list[str]) -> str | None:
    """Return the preset that suits the training data, or ``None`` if the options already decide the model's class."""
    model = given_options("model", args)
    data = given_options("data", args)
    has_checkpoint = any(arg.startswith("--ckpt_path") for arg in args)
    if has_checkpoint or model.keys() & {"class_path", "teacher"} or "class_path" in data:
        return None
    if not isinstance(data.get("train"), str | list):
        return None
    if "adapter" in model:  # An adapter decides the class, except that one from fine-tuning may judge pairs too.
        return "preference" if audits_pairs(data) else None
    return choose_preset(data, model.get("model_name_or_path"))


def _prepare_config(config: Namespace) -> None:
    config.update(Namespace(active_learning=None, federated=None))
    if config.trainer.limit_val_batches == 0:  # The audit follows the validation loop, so that loop has to run.
        config.trainer.limit_val_batches = None
    kind = getattr(pkgutil.resolve_name(config.model.class_path), "kind", None)
    weights = (
        config.ckpt_path,
        config.get("model.init_args.adapter"),
        config.get("model.init_args.model_name_or_path"),
    )
    if not any(weights) and kind in DEFAULT_MODELS and "init_args.model_name_or_path" in config.model:
        config.model.init_args.model_name_or_path = DEFAULT_MODELS[kind]


def _audit(session: Session) -> None:
    with ExitStack() as contexts:
        if isinstance(session.data, RowDataModule):
            contexts.enter_context(session.data.skipping_validation())
        session.trainer.validate(**session.loop_arguments(), verbose=False)


COMMAND = Command(
    name="audit",
    prepare_config=_prepare_config,
    prepare_session=partial(require_rows_of_text, "audit"),
    run=_audit,
    needed_split="train",
    needed_callbacks=(DataAudit,),
    base_alone="expect",
    audits_rows=True,
    uses_pretrained_model_as_base=True,
)
