"""Finding what a template or a tokenizer lost or changed, by comparing its output with the row."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.example import REASONING, Example, Turn, is_target, paragraphs, strings_in
from lightning_lora.datamodules.formatting.remarks import Remark
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, unescape

_EARLIER_REASONING = "untrained reasoning"
_SHOWN_CHARACTERS = 20
_TWO_SPACES = "  "
_OTHER_TOKENIZER = "To keep them, add them to the tokenizer as tokens, or choose a model whose tokenizer has them."


def template_losses(example: Example, rendered: str) -> list[Remark]:
    """Remark on each part of an example that is missing from the text that a template made of it.

    White space around a text does not count, since most templates trim it, but the indentation of a reply does.
    """
    if example.is_rendered:
        return []
    parts = [part for turn in example.turns for part in _parts(turn, example.is_answered)]
    if example.parts:  # A template may put the instruction and its input apart.
        parts = [part for part in parts if part[1] != paragraphs(*example.parts).strip()]
        parts += [("prompt", text.strip()) for text in example.parts]
    for tool in example.tools:
        parts += [("tools", str(tool["function"].get(key) or "")) for key in ("name", "description")]
    rendered = unescape(rendered)
    lost = dict.fromkeys(what for what, text in parts if not _is_shown(unescape(text), rendered))
    sentence = "the template left out or changed part of the {} of {{}}"
    return [Remark(sentence.format(what), is_minor=what == _EARLIER_REASONING) for what in lost]


def _parts(turn: Turn, is_answered: bool) -> Iterator[tuple[str, str]]:
    """Each text of a turn, with what a message calls it."""
    content = turn["content"]
    if "name" in turn and turn["role"] != "tool":
        yield "speakers' names", str(turn["name"])
    if turn["role"] != "assistant":
        yield "prompt", content.strip()
        yield "reasoning", turn.get(REASONING, "").strip()
        return
    reasoning, answer = split_reasoning(content)
    what = "reasoning" if is_answered and is_target(turn) else _EARLIER_REASONING
    yield what, turn.get(REASONING, "").strip()
    yield what, reasoning.strip()
    answer = answer.lstrip("\n").rstrip()
    yield "response", answer if answer.startswith((_TWO_SPACES, "\t")) else answer.lstrip()
    for call in turn.get("tool_calls", ()):
        yield from (("response", text.strip()) for text in strings_in(call["function"]))


def _is_shown(text: str, rendered: str) -> bool:
    """A template may write a text as it is, or as a string of JSON or of Python."""
    if text in rendered:
        return True
    forms = json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)
    return any(form[1:-1] in rendered for form in forms)


class TokenizerCheck:
    """Finds the characters that do not survive being tokenised and decoded again.

    Each character is tried once, by itself. A row's words are tried only if its ids hold the unknown token.
    """

    def __init__(self, literal: LiteralTokenizer) -> None:
        self._literal, tokenizer = literal, literal.tokenizer
        is_also_framing = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self._unknown = None if is_also_framing else tokenizer.unk_token_id
        self._tried: set[str] = {" "}
        self._without_token: set[str] = set()
        self._changed: dict[str, str] = {}

    def losses(self, texts: Iterable[str], ids: Sequence[int], is_target: bool, where: str = "") -> list[Remark]:
        """Remark on what the tokenizer makes of a row's targets, or of its inputs.

        Args:
            texts: The targets or the inputs, which may have escapes.
            ids: The tokens that they became, perhaps among others.
            is_target: Whether the texts are targets. A change of case, accents or white space is minor in an input.
            where: What the remarks call the texts. By default it is the response or the input.
        """
        texts = [text.strip() for text in texts]
        where = where or ("response" if is_target else "input")
        changed = self._changed_characters(unescape("".join(texts)))
        remarks = []
        if self._unknown is not None and self._unknown in ids and (unknown := self._unknown_characters(texts)):
            remarks.append(
                Remark(f"the tokenizer has no token for part of the {where} of {{}}", unknown, _OTHER_TOKENIZER)
            )
        minor = [] if is_target else [found for found in changed if _is_minor(found, self._changed[found])]
        if major := [found for found in changed if found not in minor]:
            remarks.append(Remark(f"the tokenizer drops or changes characters in the {where} of {{}}", major))
        if minor:
            remarks.append(
                Remark("the tokenizer changes case, accents or white space in the input of {}", is_minor=True)
            )
        return remarks

    def _unknown_characters(self, texts: list[str]) -> list[str]:
        """The characters of the words that hold the unknown token; or such a word, if its characters are all known."""
        words = list(dict.fromkeys(word for text in texts for word in text.split()))
        missing: dict[str, None] = {}
        for word, ids in zip(words, self._literal.ids(words), strict=True):
            if self._unknown in ids and str(self._literal.tokenizer.unk_token) not in word:
                characters = [character for character in unescape(word) if character in self._without_token]
                missing |= dict.fromkeys(characters or [unescape(word)[:_SHOWN_CHARACTERS]])
        return list(missing)

    def _changed_characters(self, text: str) -> list[str]:
        characters = set(text) | ({_TWO_SPACES} if _TWO_SPACES in text else set())
        for character in characters - self._tried:
            self._try(character)
        return sorted(characters & self._changed.keys())

    def _try(self, character: str) -> None:
        """White space is tried between two letters, since a tokenizer may trim it."""
        self._tried.add(character)
        probe = f"a{character}a" if character.isspace() else character
        (ids,) = self._literal.ids([self._literal.escape(probe)])
        decoded = self._decoded(ids)
        is_kept = unicodedata.normalize("NFC", character) in unicodedata.normalize("NFC", decoded)
        if self._unknown in ids and not character.isspace():
            self._without_token.add(character)
        elif not is_kept:
            self._changed[character] = decoded.strip()

    def _decoded(self, ids: list[int]) -> str:
        return str(self._literal.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _is_minor(character: str, decoded: str) -> bool:
    return character.isspace() or (bool(decoded) and _folded(character) == _folded(decoded))


def _folded(text: str) -> str:
    """The text in lower case and without accents."""
    return "".join(part for part in unicodedata.normalize("NFD", text.lower()) if not unicodedata.combining(part))
