"""The ``tokenize`` command, which writes the rows as indexed token files."""

from jsonargparse import Namespace

from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS
from lightning_lora.errors import InputError
from lightning_lora.runtime.console import print_safely


def _name_model_after_tokenizer(config: Namespace) -> None:
    """Let ``--data.tokenizer`` stand in for a model that is not named. The model's weights are never loaded."""
    # The value is None only if the module has this option and it is not set. A module without the option gives "".
    if config.get("model.init_args.model_name_or_path", "") is not None:
        return
    tokenizer = config.get("data.init_args.tokenizer")
    if tokenizer is None:
        raise InputError("data.tokenizer is not set; name a tokenizer or its model, or give bytes.")
    config.model.init_args.model_name_or_path = tokenizer


def _tokenize(session: Session) -> None:
    data = session.data
    config = session.config
    if data is None or not hasattr(data, "write_tokens"):
        raise InputError(f"data is a {type(data).__name__}, which writes no token files. Drop --config.")
    data.trainer = session.trainer
    shard_tokens = SHARD_TOKENS if config.shard_tokens is None else config.shard_tokens
    data.write_tokens(config.output, session.model, shard_tokens)
    print_safely(f"Wrote {config.output}")


COMMAND = Command(
    name="tokenize",
    prepare_config=_name_model_after_tokenizer,
    run=_tokenize,
    loads_weights=False,
    writes_run=False,
    writes_token_files=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
