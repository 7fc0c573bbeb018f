"""Loading the tokenizer that a module and its data share."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lightning_lora.compat.transformers import bytes_to_unicode
from lightning_lora.errors import InputError
from lightning_lora.models.hub import explain_failure, split_revision

BYTES = "bytes"
"""The name of the built-in tokenizer, which has a token for each byte."""


def load_tokenizer(name_or_path: str, option: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    """Load a tokenizer from a folder, or from the Hub as ``NAME`` or ``NAME@REVISION``. Errors name ``option``."""
    if name_or_path == BYTES:
        return _byte_tokenizer()
    fix = "Give a model that was saved with its tokenizer, or name one in data.tokenizer."
    name, named_revision = split_revision(name_or_path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision or named_revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{option} is {name_or_path!r}, whose tokenizer could not be loaded. {explain_failure(error, name, fix)}"
        ) from error
    # From a folder with no tokenizer files, transformers may build one that knows its special tokens and no others.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{option} is {name_or_path!r}, which has no tokenizer. {fix}")
    if named_revision is not None:
        tokenizer.name_or_path = name_or_path  # Checkpoints and token files record this, to load the same one again.
    return tokenizer


def padding_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id that pads a classifier's rows.

    A decoder finds a row's last token by looking for this id, so the model and the data have to use the same one.
    """
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer whose ids are the bytes of UTF-8, with 256 as the end token."""
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", name_or_path=BYTES)
