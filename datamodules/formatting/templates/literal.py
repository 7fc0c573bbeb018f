"""Tokenising so that the user's text stays text, even where it spells a special token such as ``</s>``.

A template joins its own special tokens with the user's text, and a tokenizer cannot tell the two apart. So the names
in the user's text are escaped before the template sees them. A text with such escapes goes to a copy of the
tokenizer that knows each special token by an alias alone: the template's names are replaced by their aliases, and
the user's are unescaped. All other texts go to the tokenizer as it is.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from lightning_lora.compat.transformers import only_wraps_backend
from lightning_lora.datamodules.formatting.templates.framing import ChatFraming, name_pattern
from lightning_lora.errors import InputError

# Unicode keeps these code points for a program's own use, so no text should have them.
_ESCAPE = "\ufdd0\ufdd1"
_ALIAS = "\ufdd2\ufdd3"

_CHARACTERS_AT_ONCE = 2**18
_WORD_END = re.compile(r"(?<=\w) (?=\w)")
_SENTINEL = re.compile(r"<extra_id_\d+>")
"""Matches the tokens that mark gaps in T5's data. They structure nothing, and T5 cannot spell them as text."""
_ANCHORS = ("\n", "0", ".")
"""Texts to put before a continuation while it is tokenised. The first whose tokens do not merge with it is used."""

Span = tuple[int, int]


class LiteralTokenizer:
    """A wrapper around a tokenizer that can keep the names of its special tokens as ordinary text.

    Args:
        tokenizer: The tokenizer to wrap. It is not changed.
        special_tokens: The names that are read as their tokens wherever they occur in the user's text.

    Attributes:
        framing: How the tokenizer's chat template starts a conversation and opens a reply.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, special_tokens: Iterable[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.framing = ChatFraming(tokenizer)
        self._read_as_tokens = {*special_tokens, *filter(_SENTINEL.fullmatch, self.framing.control_names)}
        self._names = name_pattern(self.framing.control_names)

    def names_in(self, text: str) -> list[str]:
        """Return the names of special tokens in a text, other than those that the user wants read as tokens."""
        return [name for name in self._names.findall(text) if name not in self._read_as_tokens]

    def escape(self, text: str) -> str:
        """Mark the names of special tokens in the user's text, so that they will be tokenised as text."""

        def escaped(match: re.Match[str]) -> str:
            name = match.group()
            return name if name in self._read_as_tokens else escape_name(name)

        return self._names.sub(escaped, text)

    def __call__(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, as_targets: bool = False, **options: Any
    ) -> list[dict[str, Any]]:
        """Tokenise texts that may have escapes, and return the tokenizer's output for each."""
        columns = [list(texts)] if pairs is None else [list(texts), list(pairs)]
        rows = _tokenize(self.tokenizer, [list(map(unescape, column)) for column in columns], as_targets, options)
        for index, row in enumerate(zip(*columns, strict=True)):
            if any(_ESCAPE in text for text in row):
                # Tokenise this row again with the aliases, and then turn their ids back into those of the real tokens.
                aliased, original_ids = self._aliased
                (rows[index],) = _tokenize(aliased, [[self._with_aliases(text)] for text in row], as_targets, options)
                rows[index]["input_ids"] = [original_ids.get(token, token) for token in rows[index]["input_ids"]]
        return rows

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, with no special tokens added around them."""
        if not only_wraps_backend(self.tokenizer) or any(_ESCAPE in text for text in texts):
            return [row["input_ids"] for row in self(texts, add_special_tokens=False)]
        # The backend alone is about twice as fast, since it computes no offsets and builds no dictionaries. Calling the
        # tokenizer once first clears any truncation and padding that an earlier call has left in the backend.
        self.tokenizer("", add_special_tokens=False)
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def long_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return what :meth:`ids` does, but tokenise a very long text in parts, which bounds the memory."""
        if all(len(text) <= _CHARACTERS_AT_ONCE for text in texts):
            return self.ids(texts)
        return [[token for part in _split_at_words(text) for token in self.ids([part])[0]] for text in texts]

    def continuation_ids(self, text: str) -> list[int]:
        """Return the ids of a text that continues another, without the space that SentencePiece puts before a text."""
        for anchor in _ANCHORS:
            anchor_ids, joined = self.ids([anchor, anchor + text])
            if anchor_ids and joined[: len(anchor_ids)] == anchor_ids:
                return joined[len(anchor_ids) :]
        return self.ids([text])[0]

    def offset(self, text: str, position: int) -> int:
        """Convert a position in a text with escapes to the character offset that the tokenizer reports for it."""
        return len(self._with_aliases(text[:position])) if _ESCAPE in text else position

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a text."""
        return start_ids(self.tokenizer)

    def _with_aliases(self, text: str) -> str:
        """Replace the template's special tokens by their aliases, and unescape the user's."""

        def aliased(match: re.Match[str]) -> str:
            name = match.group()
            if text.startswith(_ESCAPE, match.end()):  # An escape leaves a name of one character whole.
                return name
            if not self.tokenizer.is_fast:
                raise InputError(
                    f"the text spells a special token, and this tokenizer cannot keep that apart from {name!r}. "
                    "Name one that has a tokenizer.json in data.tokenizer."
                )
            return _ALIAS + name

        return unescape(self._names.sub(aliased, text))

    @cached_property
    def _aliased(self) -> tuple[PreTrainedTokenizerBase, dict[int, int]]:
        """The copy of the tokenizer that knows special tokens by their aliases, and each alias's original id."""
        aliased = copy.deepcopy(self.tokenizer)
        aliased.split_special_tokens = True
        if not aliased.is_fast:
            return aliased, {}
        backend = aliased.backend_tokenizer
        original_ids = {}
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.content in self.framing.control_names:
                stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                # The real name is made special, so that `split_special_tokens` reads it as text. The alias is an
                # ordinary added token, which stays whole.
                backend.add_special_tokens([AddedToken(token.content, special=True, normalized=False)])
                backend.add_tokens([AddedToken(_ALIAS + token.content, normalized=False, **stripping)])
                original_ids[backend.token_to_id(_ALIAS + token.content)] = token_id
        _remove_from_vocabulary(backend, self.framing.control_names)
        return aliased, original_ids


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids that a tokenizer puts before a text, such as that of ``<s>``."""
    with_special = tokenizer.encode("a")
    (bare,) = tokenizer(["a"], add_special_tokens=False)["input_ids"]
    return with_special[: with_special.index(bare[0])] if bare else []


def unescape(text: str) -> str:
    """Return the text as the user wrote it."""
    return text.replace(_ESCAPE, "")


def escape_name(name: str) -> str:
    """Return a token's name in a form that templates do not recognise, and that is tokenised as text."""
    return "".join(character + _ESCAPE for character in name)


def _tokenize(
    tokenizer: PreTrainedTokenizerBase, columns: list[list[str]], as_targets: bool, options: dict[str, Any]
) -> list[dict[str, Any]]:
    if not columns[0]:
        return []
    texts = {"text_target": columns[0]} if as_targets else dict(zip(("text", "text_pair"), columns, strict=False))
    encoding = tokenizer(**texts, return_attention_mask=False, verbose=False, **options)
    return [dict(zip(encoding, row, strict=True)) for row in zip(*encoding.values(), strict=True)]


def _remove_from_vocabulary(backend: Tokenizer, names: set[str]) -> None:
    """Stop a tokenizer's model from making special tokens by itself, as T5's does from ``</s>``."""
    description = json.loads(backend.to_str())
    model = description["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[_ESCAPE + piece if piece in names else piece, score] for piece, score in model["vocab"]]
    elif model["type"] == "BPE" and any("".join(merge) in names for merge in model["merges"]):
        model["merges"] = [merge for merge in model["merges"] if "".join(merge) not in names]
    else:
        return
    backend.model = Tokenizer.from_str(json.dumps(description)).model


def _split_at_words(text: str) -> Iterator[str]:
    """Split a long text into parts where a word ends and a space follows, which changes no token."""
    start = 0
    while match := _WORD_END.search(text, start + _CHARACTERS_AT_ONCE):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]
