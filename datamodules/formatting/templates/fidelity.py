"""Finding what a template or a tokenizer lost or changed, by comparing its output with the row."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.datamodules.formatting.example import (
    REASONING,
    Example,
    Turn,
    is_target,
    join_paragraphs,
    nested_strings,
)
from lightning_lora.datamodules.formatting.row_warnings import RowWarning
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, unescape

_EARLIER_REASONING = "untrained reasoning"
_SHOWN_CHARACTERS = 20
_TWO_SPACES = "  "
_UNKNOWN_TOKEN_ADVICE = "To keep them, add them to the tokenizer as tokens, or choose a model whose tokenizer has them."


def template_warnings(example: Example, rendered: str) -> list[RowWarning]:
    """Return a warning for each part of an example that is missing from the text that a template made of it.

    White space around a text does not count, since most templates trim it, but the indentation of a reply does.
    """
    if example.is_rendered:
        return []
    named_texts = [named for turn in example.turns for named in _named_texts(turn, example.is_answered)]
    if example.parts:  # A template may put the instruction and its input apart, so each is looked for by itself.
        joined_prompt = join_paragraphs(*example.parts).strip()
        named_texts = [(what, text) for what, text in named_texts if text != joined_prompt]
        named_texts += [("prompt", text.strip()) for text in example.parts]
    for tool in example.tools:
        named_texts += [("tools", str(tool["function"].get(key) or "")) for key in ("name", "description")]
    rendered = unescape(rendered)
    lost = dict.fromkeys(what for what, text in named_texts if text and not _occurs_in(unescape(text), rendered))
    sentence = "the template left out or changed part of the {} of {{}}"
    return [RowWarning(sentence.format(what), is_minor=what == _EARLIER_REASONING) for what in lost]


def _named_texts(turn: Turn, is_answered: bool) -> Iterator[tuple[str, str]]:
    """Yield each text of a turn, after the name that a warning gives it."""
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
    # Two spaces or a tab are indentation, which has to survive. A single leading space need not.
    yield "response", answer if answer.startswith((_TWO_SPACES, "\t")) else answer.lstrip()
    for call in turn.get("tool_calls", ()):
        yield from (("response", text.strip()) for text in nested_strings(call["function"]))


def _occurs_in(text: str, rendered: str) -> bool:
    """Return whether a text occurs in a rendering, as it is or as a JSON or Python string literal."""
    if text in rendered:
        return True
    forms = json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)
    return any(form[1:-1] in rendered for form in forms)


class TokenizerCheck:
    """Finds the characters that do not survive being tokenised and decoded again.

    Each character is tried once, by itself. A row's words are tried only if its ids hold the unknown token.
    """

    def __init__(self, literal: LiteralTokenizer) -> None:
        self._literal = literal
        tokenizer = literal.tokenizer
        # If the unknown token is also the start or the end token, as in GPT-2, finding it among the ids says nothing.
        is_also_start_or_end = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self._unknown_id = None if is_also_start_or_end else tokenizer.unk_token_id
        self._tested: set[str] = {" "}
        self._without_token: set[str] = set()
        self._changed: dict[str, str] = {}

    def find_changes(
        self, texts: Iterable[str], ids: Sequence[int], is_target: bool, where: str = ""
    ) -> list[RowWarning]:
        """Return warnings about the characters that the tokenizer loses or changes in a row's targets or inputs.

        Args:
            texts: The targets or the inputs, which may have escapes.
            ids: The tokens that they became, perhaps among others.
            is_target: Whether the texts are targets. A change of case, accents or white space is minor in an input.
            where: What the warnings call the texts. By default it is the response or the input.
        """
        texts = [each.strip() for each in texts]
        where = where or ("response" if is_target else "input")
        changed = self._changed_characters(unescape("".join(texts)))
        warnings = []
        if self._unknown_id is not None and self._unknown_id in ids and (unknown := self._unknown_characters(texts)):
            text = f"the tokenizer has no token for part of the {where} of {{}}"
            warnings.append(RowWarning(text, unknown, _UNKNOWN_TOKEN_ADVICE))
        minor = (
            [] if is_target else [character for character in changed if _is_minor(character, self._changed[character])]
        )
        if major := [character for character in changed if character not in minor]:
            warnings.append(RowWarning(f"the tokenizer drops or changes characters in the {where} of {{}}", major))
        if minor:
            warnings.append(
                RowWarning("the tokenizer changes case, accents or white space in the input of {}", is_minor=True)
            )
        return warnings

    def _unknown_characters(self, texts: list[str]) -> list[str]:
        """Return the characters that become the unknown token, or the word if each of its characters is known."""
        words = list(dict.fromkeys(word for text in texts for word in text.split()))
        missing: dict[str, None] = {}
        for word, ids in zip(words, self._literal.ids(words), strict=True):
            if self._unknown_id in ids and str(self._literal.tokenizer.unk_token) not in word:
                characters = [character for character in unescape(word) if character in self._without_token]
                missing |= dict.fromkeys(characters or [unescape(word)[:_SHOWN_CHARACTERS]])
        return list(missing)

    def _changed_characters(self, text: str) -> list[str]:
        characters = set(text)
        if _TWO_SPACES in text:  # Some tokenizers collapse runs of spaces.
            characters.add(_TWO_SPACES)
        for character in characters - self._tested:
            self._test_character(character)
        return sorted(characters & self._changed.keys()) if self._changed else []

    def _test_character(self, character: str) -> None:
        """Record what becomes of a character. White space is put between two letters, as it may be trimmed."""
        self._tested.add(character)
        probe = f"a{character}a" if character.isspace() else character
        (ids,) = self._literal.ids([self._literal.escape(probe)])
        decoded = self._decode(ids)
        is_kept = unicodedata.normalize("NFC", character) in unicodedata.normalize("NFC", decoded)
        if self._unknown_id in ids and not character.isspace():
            self._without_token.add(character)
        elif not is_kept:
            self._changed[character] = decoded.strip()

    def _decode(self, ids: list[int]) -> str:
        return str(self._literal.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _is_minor(character: str, decoded: str) -> bool:
    return character.isspace() or (
        bool(decoded) and _fold_case_and_accents(character) == _fold_case_and_accents(decoded)
    )


def _fold_case_and_accents(text: str) -> str:
    """Return the text in lower case and without accents."""
    return "".join(part for part in unicodedata.normalize("NFD", text.lower()) if not unicodedata.combining(part))
