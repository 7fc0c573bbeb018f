"""The ``export`` command, which writes an adapter for plain peft, or a merged model for plain transformers."""

from jsonargparse import Namespace

from lightning_lora.callbacks import FederatedRounds
from lightning_lora.cli.checkpoints import load_weights, read_checkpoint
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.defaults import base_without_adapter
from lightning_lora.cli.parser import run_command
from lightning_lora.errors import InputError
from lightning_lora.models.export import read_metadata
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_safely


def _export_whole_model_if_trained_here(config: Namespace) -> None:
    """Export all the weights, and not a new adapter, if the options name only a model that this package saved."""
    base = base_without_adapter(config)
    if base is not None and read_metadata(base):
        config.model.init_args.train_all_weights = True


def _export(session: Session) -> None:
    model = session.model
    config = session.config
    if not isinstance(model, TransformersModule):
        raise InputError(f"model is a {type(model).__name__}, which cannot be exported.")
    model.check_export(config.output, config.merge)
    if config.client is None and config.cluster is None:
        load_weights(session.trainer, model, config.ckpt_path)
        model.export(config.output, merge=config.merge)
    elif config.ckpt_path is None:
        raise InputError("A client or a cluster comes from a checkpoint. Set --ckpt_path to federated/round.ckpt.")
    else:
        configured = find_callback(session.trainer, FederatedRounds)
        rounds = FederatedRounds.from_checkpoint(read_checkpoint(config.ckpt_path), callback=configured)
        load_weights(session.trainer, model, config.ckpt_path)
        rounds.export(model, config.output, client=config.client, cluster=config.cluster, merge=config.merge)
    print_safely(f"Wrote {config.output}")


COMMAND = Command(
    name="export",
    prepare_config=_export_whole_model_if_trained_here,
    run=_export,
    reads_rows=False,
    runs_model=False,
    base_alone="refuse",
    writes_run=False,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
