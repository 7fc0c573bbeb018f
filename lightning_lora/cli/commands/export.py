"""The ``export`` command, which writes an adapter or a merged model for peft, transformers, Ollama or the Hub."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from jsonargparse import Namespace

from lightning_lora.callbacks import FederatedRounds
from lightning_lora.cli.checkpoints import load_weights, read_checkpoint
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.defaults import base_without_adapter
from lightning_lora.cli.parser import run_command
from lightning_lora.core.files import atomic_path
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError
from lightning_lora.models.hub import model_metadata
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_safely
from lightning_lora.serving.hub import HubUpload
from lightning_lora.serving.ollama import MODELFILE, OllamaExport


def _prepare_config(config: Namespace) -> None:
    require_choice("--format", config.format, ("huggingface", "ollama"))
    if config.output == "" or (config.output is None and config.push_to_hub is None):
        raise InputError("--output is not set. Give export a new folder to write to, or a name as --push_to_hub.")
    if config.public and config.push_to_hub is None:
        raise InputError("--public is set without --push_to_hub. Name the repository, or leave --public out.")
    if config.format == "ollama" and config.push_to_hub is not None:
        raise InputError("--push_to_hub is set together with --format ollama, whose files suit Ollama alone. Drop one.")
    if (config.client is not None or config.cluster is not None) and config.ckpt_path is None:
        raise InputError("A client or a cluster comes from a checkpoint. Set --ckpt_path to federated/round.ckpt.")
    config.merge = config.merge or config.format == "ollama"
    # If the options name only a model that this package saved, all its weights are exported, and not a new adapter.
    base = base_without_adapter(config)
    if base is not None and model_metadata(base):
        config.model.init_args.train_all_weights = True


def _export(session: Session) -> None:
    model = session.model
    config = session.config
    if not isinstance(model, TransformersModule):
        raise InputError(f"model is a {type(model).__name__}, which cannot be exported.")
    with ExitStack() as cleanup:
        output = config.output or cleanup.enter_context(TemporaryDirectory())
        model.check_export(output, config.merge)
        folder = Path(output).expanduser().resolve()
        if config.format == "ollama":
            _export_for_ollama(session, model, folder)
            return
        upload = None
        if config.push_to_hub is not None:
            is_adapter = model.has_adapter and not config.merge
            upload = HubUpload(config.push_to_hub, config.public, model.model_name_or_path if is_adapter else None)
        _write(session, model, folder)
        if config.output is not None:
            print_safely(f"Wrote {config.output}")
        if upload is not None:
            print_safely(f"Uploaded {upload.upload(folder)}, which is {'public' if config.public else 'private'}.")


def _export_for_ollama(session: Session, model: TransformersModule, folder: Path) -> None:
    if not isinstance(model, LanguageModel) or model.kind != "causal":
        raise InputError(
            f"--format is ollama, which serves causal language models, and the model is a {type(model).__name__}. "
            "Leave --format out."
        )
    ollama = OllamaExport(model.config, model.prompter(), model.data_settings)
    with atomic_path(folder) as temporary:
        _write(session, model, temporary)
        ollama.write(temporary)
    modelfile = shlex.quote(str(Path(session.config.output, MODELFILE)))
    print_safely(f"Wrote {session.config.output}. To serve it, run:\n\n  ollama create my-model --file {modelfile}")


def _write(session: Session, model: TransformersModule, folder: Path) -> None:
    config = session.config
    if config.client is None and config.cluster is None:
        load_weights(session.trainer, model, config.ckpt_path)
        model.export(folder, merge=config.merge)
        return
    configured = find_callback(session.trainer, FederatedRounds)
    rounds = FederatedRounds.from_checkpoint(read_checkpoint(config.ckpt_path), callback=configured)
    load_weights(session.trainer, model, config.ckpt_path)
    rounds.export(model, folder, client=config.client, cluster=config.cluster, merge=config.merge)


COMMAND = Command(
    name="export",
    prepare_config=_prepare_config,
    run=_export,
    reads_rows=False,
    runs_model=False,
    base_alone="refuse",
    writes_run=False,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
