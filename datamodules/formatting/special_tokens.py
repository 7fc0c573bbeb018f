"""Which special tokens the user means as tokens when a row spells them."""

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
    """The names to read as tokens: those that are ``named``, and those that the user added to the tokenizer.

    An added token that frames the text, such as a new end token or a new chat template's markers, is not among them.
    """
    added = tokenizer.added_tokens_decoder
    known = [token.content for token in added.values()]
    if unknown := [name for name in named or () if name not in known]:
        raise InputError(
            f"data.special_tokens has {unknown[0]!r}, which is no special token of {tokenizer.name_or_path}. It has "
            f"{listing(map(repr, known), 10) or 'none'}.{suggestion(unknown[0], known)}"
        )
    size = _base_vocabulary_size(module)
    own = {token.content for index, token in added.items() if token.special and size is not None and index >= size}
    if own:
        with_roles = {name for name in tokenizer.special_tokens_map.values() if isinstance(name, str)}
        own -= with_roles | ChatFraming(tokenizer).turn_names
    return sorted(own | set(named or ())) or None


def _base_vocabulary_size(module: object) -> int | None:
    """A module that is not ours may have grown its embeddings, so its base's tokenizer is asked first."""
    if isinstance(module, TextModel):
        return module.base_vocabulary_size()
    config = getattr(module, "config", None)
    if isinstance(config, PreTrainedConfig) and config.name_or_path:
        with suppress(InputError):
            return len(load_tokenizer(config.name_or_path, "The module's base"))
    return None
