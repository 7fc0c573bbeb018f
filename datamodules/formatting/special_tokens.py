"""Deciding which names of special tokens are read as those tokens, and not as text, when a row contains them."""

from collections.abc import Sequence
from contextlib import suppress

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import TextModel
from lightning_lora.core.text import listing, suggestion
from lightning_lora.datamodules.formatting.templates.framing import ChatFraming
from lightning_lora.errors import InputError
from lightning_lora.models.tokenizer import load_tokenizer


def resolve_special_tokens(
    tokenizer: PreTrainedTokenizerBase, module: object, named: Sequence[str] | None
) -> list[str] | None:
    """Return the names to read as tokens: those in ``named``, and the special tokens that the user added.

    An added token that structures the text, such as a new end token or a new chat template's marker, is left out.
    The result is ``None`` if there are no such names.

    Args:
        tokenizer: The tokenizer in use.
        module: The model, whose base tells which tokens were added later.
        named: The value of ``data.special_tokens``.
    """
    added = tokenizer.added_tokens_decoder
    known = [token.content for token in added.values()]
    if unknown := [name for name in named or () if name not in known]:
        raise InputError(
            f"data.special_tokens has {unknown[0]!r}, which is no special token of {tokenizer.name_or_path}. It has "
            f"{listing(map(repr, known), 10) or 'none'}.{suggestion(unknown[0], known)}"
        )
    size = _base_vocabulary_size(module)
    user_added = set()
    if size is not None:
        user_added = {token.content for index, token in added.items() if token.special and index >= size}
    if user_added:
        # The map holds the tokens that have a job in the tokenizer, such as `eos_token` and `pad_token`.
        structural = {name for name in tokenizer.special_tokens_map.values() if isinstance(name, str)}
        user_added -= structural | ChatFraming(tokenizer).turn_names
    return sorted(user_added | set(named or ())) or None


def _base_vocabulary_size(module: object) -> int | None:
    """Return the number of tokens that the base model came with, or ``None`` if that is not known.

    The number comes from the base model's tokenizer, since the module's embeddings may have been enlarged.
    """
    if isinstance(module, TextModel):
        return module.base_vocabulary_size()
    config = getattr(module, "config", None)
    if isinstance(config, PreTrainedConfig) and config.name_or_path:
        with suppress(InputError):
            return len(load_tokenizer(config.name_or_path, "The module's base"))
    return None
