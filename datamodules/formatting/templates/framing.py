"""Finding the tokens that structure a model's conversations, and telling whether a text already has that structure.

A *marker* is the name of a token that was added to the vocabulary, such as ``<|im_start|>``. An *opening* is the text
with which a rendered conversation starts, after any start token. A *reply opening* is the header of the assistant's
turn.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.answer_metrics import THINK, THINK_END
from lightning_lora.datamodules.formatting.example import Turn
from lightning_lora.datamodules.formatting.templates.rendering import PROBE_PROMPT, PROBE_REPLY, Renderer

_PROBE_SYSTEM: Turn = {"role": "system", "content": "\ue000system\ue000"}
_PLACEHOLDER = re.compile("\ue000[a-z]+\ue000")
_OPENING_CHARACTERS = 24
_FIRST_TURN = re.compile(
    r"\s*(\[INST\]|(<[^<>]*>|#*\s?|<\W)(system|developer|user|human|instruction)\b)", re.IGNORECASE
)
"""How the first turn starts in the usual chat formats, as in ``<|im_start|>user`` or ``<|system|>``."""


def name_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these names, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")  # (?!) never matches.


def marker_pattern(tokenizer: PreTrainedTokenizerBase, special_only: bool = False) -> re.Pattern[str]:
    """Return a pattern that matches the name of any token that was added to the vocabulary."""
    added = tokenizer.added_tokens_decoder.values()
    return name_pattern(
        token.content for token in added if token.content.strip() and (token.special or not special_only)
    )


class ChatFraming:
    """The tokens and headers that the tokenizer and its chat template, if it has one, put around a text.

    Attributes:
        turn_names: The names of the tokens with which the chat template starts and ends turns.
        control_names: ``turn_names`` together with the names of all special tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._markers = marker_pattern(tokenizer)
        self._start = tokenizer.bos_token or ""
        self._openings: set[str] = set()
        self._reply_openings: set[str] = set()
        self.turn_names: set[str] = set()
        if tokenizer.chat_template:
            with suppress(ValueError):  # It has several templates, and none is the default.
                self._probe(Renderer(tokenizer))
        added = tokenizer.added_tokens_decoder.values()
        self.control_names = self.turn_names | {token.content for token in added if token.special}
        self._controls = name_pattern(self.control_names)

    def is_rendered(self, text: str, is_prompt: bool) -> bool:
        """Return whether a text starts as the model's conversations do. A prompt must also end in a reply's turn."""
        follows_start = bool(self._start) and text.lstrip().startswith(self._start)
        # DeepSeek's template puts the system prompt right after the start token, so the first opening comes later.
        has_bare_system = follows_start and any(opening in text for opening in self._openings)
        if has_bare_system or self._without_start(text).startswith(tuple(self._openings)):
            return not is_prompt or self._ends_in_reply(text)
        if is_prompt and self._openings:  # The model's format is known, and the prompt is not in it.
            return False
        return self._is_framed(text.strip(), is_prompt)

    def _ends_in_reply(self, text: str) -> bool:
        """Return whether no turn starts or ends after the last reply's header. Reasoning or words may follow it."""
        ends = [text.rfind(header) + len(header) for header in self._reply_openings if header in text]
        return bool(ends) and not self.turn_names.intersection(self._markers.findall(text, max(ends)))

    def _is_framed(self, text: str, is_prompt: bool) -> bool:
        """Return whether a text uses special tokens as common chat templates do.

        This is the fallback for a text that does not start as the model's own template would start it.
        """
        first = self._controls.match(text)
        if first is None:
            return False
        if _FIRST_TURN.match(text):
            return True
        if first[0] == self._tokenizer.cls_token:  # BERT's inputs have the form [CLS] text [SEP].
            return text.endswith(str(self._tokenizer.sep_token))
        if first[0] != self._tokenizer.bos_token:
            return False
        rest = text[first.end() :]
        if is_prompt or _FIRST_TURN.match(rest):
            return bool(_FIRST_TURN.match(rest))
        # Each end token has to end the text or to come before a new start, unlike HTML's <s> and </s>.
        after_ends = rest.split(str(self._tokenizer.eos_token))[1:]
        return all(not later or later.lstrip().startswith(first[0]) for later in after_ends)

    def _probe(self, renderer: Renderer) -> None:
        """Render some short conversations to learn how turns and replies begin."""
        conversations = [[PROBE_PROMPT, PROBE_REPLY, PROBE_PROMPT], [_PROBE_SYSTEM, PROBE_PROMPT]]
        if self._start and renderer.try_render([PROBE_PROMPT], to_generate=True).count(self._start) > 1:
            self._start = ""  # The start token is the one that opens every turn, as in SmolLM2.
        for text in filter(None, (renderer.try_render(turns, to_generate=True) for turns in conversations)):
            # The text before the first message is an opening, and the text after the last one is a reply opening.
            first, *_, last = _PLACEHOLDER.split(text) if _PLACEHOLDER.search(text) else ("", "")
            self.turn_names |= set(self._markers.findall(text)) - {THINK, THINK_END}
            self._add_opening(first)
            # A reply opening may go on to open the reasoning, so it is recorded both with and without that.
            header = last.partition(THINK)[0].strip()
            self._reply_openings |= set(filter(None, [last.strip(), header]))
        # A conversation may also lack the default system prompt, and start as a later prompt does.
        _, reply, after = renderer.try_render(conversations[0]).partition(PROBE_REPLY["content"])
        between = after.partition(PROBE_PROMPT["content"])[0].lstrip()
        if reply and (end_marker := self._markers.match(between)):
            self._add_opening(between[end_marker.end() :])

    def _add_opening(self, text: str) -> None:
        text = self._without_start(text)
        marker = self._markers.match(text)
        opening = marker[0] if marker else text.partition("\n")[0][:_OPENING_CHARACTERS].strip()
        if opening:
            self._openings.add(opening)

    def _without_start(self, text: str) -> str:
        return text.lstrip().removeprefix(self._start).lstrip()
