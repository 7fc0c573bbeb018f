"""Turning a row's text into token ids, and telling which of them are trained."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_lora.errors import InputError, first_line


@dataclass(frozen=True)
class Encoded:
    """A row's ``ids``, of which those from ``start`` up to ``stop`` are targets. The first token is never one."""

    ids: list[int]
    start: int
    stop: int
    is_whole: bool = True
    """False if the template left out part of the response."""

    @property
    def targets(self) -> int:
        return max(0, self.stop - self.start)

    def cut(self, length: int) -> "Encoded":
        return replace(self, ids=self.ids[:length], stop=min(self.stop, length))


class Template(Protocol):
    name: str

    def encode(self, fields: Mapping[str, str]) -> Encoded:
        """Raises ``InputError`` with a message that goes on from the row's place."""


def choose_template(tokenizer: PreTrainedTokenizerBase, has_prompts: bool) -> Template:
    if tokenizer.eos_token_id is None:
        raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token; name another in data.tokenizer.")
    return ChatTemplate(tokenizer) if has_prompts and tokenizer.chat_template else PlainTemplate(tokenizer)


class PlainTemplate:
    """The prompt, a newline, the response and the end token; or a text and the end token, all of it trained.

    The prompt has the very ids that it has in generation: where a token would span the boundary, the response is
    tokenised apart.
    """

    name = "plain"

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._end = tokenizer, str(tokenizer.eos_token)
        marked, bare = tokenizer.encode("a"), self._encode("a")
        self._start: list[int] = marked[: marked.index(bare[0])] if bare else []

    def encode(self, fields: Mapping[str, str]) -> Encoded:
        if "text" in fields:
            ids = self._started(self._encode(_without(fields["text"], self._end)))
            return Encoded([*ids, self._tokenizer.eos_token_id], 1, len(ids) + 1)
        text, response = fields["prompt"].removesuffix("\n") + "\n", _without(fields["response"], self._end)
        prompt, ids = (self._started(self._encode(part)) for part in (text, text + response))
        if ids[: len(prompt)] != prompt:
            ids = prompt + self._encode(response)
        return Encoded([*ids, self._tokenizer.eos_token_id], max(1, len(prompt)), len(ids) + 1)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids


class ChatTemplate:
    """The tokenizer's own template over a user's turn and the assistant's reply.

    The reply and the token that ends its turn are trained. They are found by character offsets, from where the
    template puts a stand-in for the reply: never by searching for the reply's text, which the prompt may hold too.
    """

    name = "chat"
    _STAND_IN = "\ue000reply\ue000"

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} gives no character offsets, which a chat template needs. "
                "Name one that has a tokenizer.json in data.tokenizer."
            )
        self._tokenizer = tokenizer
        self._markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

    def encode(self, fields: Mapping[str, str]) -> Encoded:
        prompt = fields["prompt"]
        before, stand_in, after = self._render(prompt, self._STAND_IN).rpartition(self._STAND_IN)
        terminator, terminator_end = self._terminator(after)
        response = _without(fields["response"], terminator)
        text = self._render(prompt, response)
        if not text.startswith(before):  # The template looks inside the reply, as those of reasoning models do.
            before = self._render(prompt, None)
        if not (stand_in and text.startswith(before) and text.endswith(after)):
            raise InputError("the chat template does not show where the response lies. Name another data.tokenizer.")

        end = len(text) - len(after) + terminator_end
        if terminator_end == 0:
            text, end = text[:end] + terminator, end + len(terminator)
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoding["offset_mapping"]
        trained = [index for index, (first, last) in enumerate(spans) if last > len(before) and first < end]
        is_whole = "".join(response.split()) in "".join(text[len(before) :].split())
        return Encoded(encoding["input_ids"], max(1, trained[0]), trained[-1] + 1, is_whole)

    def _render(self, prompt: str, response: str | None) -> str:
        turns = [{"role": "user", "content": prompt}]
        if response is not None:
            turns.append({"role": "assistant", "content": response})
        try:
            return str(
                self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=response is None)
            )
        except TemplateError as error:
            raise InputError(f"the chat template refuses the row: {first_line(error)}") from error

    def _terminator(self, after: str) -> tuple[str, int]:
        """The first marker token after a reply and where it ends; or the end token and 0, if there is none."""
        found = [(after.index(marker), -len(marker), marker) for marker in self._markers if marker in after]
        if not found or after[: min(found)[0]].strip():
            return str(self._tokenizer.eos_token), 0
        position, _, marker = min(found)
        return marker, position + len(marker)


def _without(text: str, end_token: str) -> str:
    """A row that spells out its own end token must not get two."""
    return text.rstrip().removesuffix(end_token) if text.rstrip().endswith(end_token) else text
