"""Templates that are a string around each prompt: plain, Alpaca's, and the user's own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from lightning_lora.core.text import suggestion
from lightning_lora.datamodules.formatting.example import Example, paragraphs
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, started, without
from lightning_lora.datamodules.formatting.templates.framing import marker_pattern
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.rewriting import Rewriter
from lightning_lora.datamodules.formatting.templates.thinking import Thinking
from lightning_lora.errors import InputError

NAMES = ("chat", "alpaca", "plain")
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_PROMPTS = ("prompt", "instruction", "input")

# Stanford Alpaca's own words (Taori et al., 2023; Apache-2.0), which models trained on its data expect.
_PREAMBLE = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
_PREAMBLE_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)


class StringTemplate(ABC):
    """A conversation is a series of exchanges. Each one's prompt is all that was said since the reply before.

    A prompt has the very ids that it has in generation: where a token would span the boundary, the reply is
    tokenised apart.
    """

    def __init__(self, tokenizer: LiteralTokenizer, gap: str = "", tail: str = "") -> None:
        """A reply is trained between ``gap`` and ``tail``. A tail that is one special token ends it."""
        self.tokenizer, self.end = tokenizer, end_token(tokenizer.tokenizer)
        if marker_pattern(tokenizer.tokenizer, special_only=True).fullmatch(tail.strip()):
            self.end, tail = tail.strip(), ""
        self._gap, self._tail = gap, without(tail, self.end).rstrip()
        self.terminator = tokenizer.ids([self.end])[0][-1]

    @property
    def stop_ids(self) -> list[int]:
        return [self.terminator]

    @abstractmethod
    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        """The text before a reply."""

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        rows = [self._exchanges(example) for example in examples]
        exchanges = [exchange for row in rows for exchange in row]
        openings = self.tokenizer.ids([opening for opening, _ in exchanges])
        wholes = self.tokenizer.ids([opening + (reply or "") for opening, reply in exchanges])
        tokenized, dialogues = zip(openings, wholes, strict=True), []
        for row in rows:
            ids: list[int] = []
            spans = []
            for (_, reply), (opening, whole) in zip(row, tokenized, strict=False):
                ids += opening if ids else started(opening, self.tokenizer.start_ids)
                if reply is not None:
                    is_apart = whole[: len(opening)] != opening
                    rest = self.tokenizer.continuation_ids(reply) if is_apart else whole[len(opening) :]
                    spans.append((len(ids), len(ids) + len(rest) + 1))
                    ids += [*rest, self.terminator]
            dialogues.append(Dialogue(ids, spans, "".join(opening + (reply or "") for opening, reply in row)))
        return dialogues

    def source(self, example: Example) -> str:
        *earlier, (last, _) = self._exchanges(example)
        return ("".join(opening + (reply or "") for opening, reply in earlier) + last).removesuffix("\n")

    def unframed(self, generated: str, is_cut: bool) -> str:
        return generated.removeprefix(self._gap).rstrip().removesuffix(self._tail)

    def _exchanges(self, example: Example) -> list[tuple[str, str | None]]:
        """Each reply with the text that opens it."""
        turns, _ = Rewriter().rewrite([Thinking().placed(turn) for turn in example.turns], example.tools)
        exchanges: list[tuple[str, str | None]] = []
        said: list[str] = []

        def close(reply: str | None) -> None:
            prompt = paragraphs(*said[-1:])
            instruction, context = (
                example.parts if example.parts and paragraphs(*example.parts) == prompt else (prompt, "")
            )
            opening = self._opening(paragraphs(*said[:-1], instruction), context, is_first=not exchanges)
            exchanges.append((f"\n\n{opening}" if exchanges else opening, reply))
            said.clear()

        for turn in turns:
            if turn["role"] == "assistant":
                close(self._gap + without(turn["content"], self.end) + self._tail)
            else:
                said.append(turn["content"])
        if said:
            close(None)
        return exchanges


class PlainTemplate(StringTemplate):
    """The prompt, a newline, the response and the end token."""

    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        return paragraphs(instruction, context).removesuffix("\n") + "\n"


class AlpacaTemplate(StringTemplate):
    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        preamble = _PREAMBLE_WITH_INPUT if context else _PREAMBLE
        blocks = f"### Instruction:\n{instruction}", context and f"### Input:\n{context}", "### Response:"
        return paragraphs(preamble if is_first else "", *blocks)


class OwnTemplate(StringTemplate):
    """The user's string. Spaces before ``{response}`` belong to the reply, whose first token usually takes them in."""

    def __init__(self, tokenizer: LiteralTokenizer, pattern: str) -> None:
        # A shell passes on a backslash and an n where a newline is meant.
        head, _, tail = pattern.replace(r"\n", "\n").replace(r"\t", "\t").partition("{response}")
        self._head = head.rstrip(" ")
        names = set(_PLACEHOLDER.findall(head))
        self._splits_prompt = "input" in names and len(names) > 1
        super().__init__(tokenizer, head[len(self._head) :], tail)

    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        def filling(placeholder: re.Match[str]) -> str:
            if not self._splits_prompt:
                return paragraphs(instruction, context)
            return context if placeholder[1] == "input" else instruction

        return _PLACEHOLDER.sub(filling, self._head)


def check_template(template: str | None) -> None:
    """Refuse what is neither a template's name nor a usable string."""
    if template is None or template in NAMES:
        return
    head, _, tail = template.partition("{response}")
    names = _PLACEHOLDER.findall(head)
    if unknown := [name for name in names if name not in _PROMPTS]:
        raise InputError(
            f"data.template has the placeholder {{{unknown[0]}}}. Use {{prompt}}, or {{instruction}} and {{input}}; "
            "and then {response}."
        )
    if not names or _PLACEHOLDER.search(tail):
        raise InputError(
            f"data.template is {template!r}; choose from {', '.join(NAMES)}, or give a string that has {{prompt}} "
            f"and, as its last placeholder, {{response}}.{suggestion(template, NAMES)}"
        )
