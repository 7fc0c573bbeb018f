"""Templates that put a fixed string around each prompt: plain, Alpaca's, and the user's own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from lightning_lora.core.text import suggestion
from lightning_lora.datamodules.formatting.example import Example, join_paragraphs
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, strip_end_token, with_start_ids
from lightning_lora.datamodules.formatting.templates.framing import marker_pattern
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.rewriting import Rewriter
from lightning_lora.datamodules.formatting.templates.thinking import ThinkingFormat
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
    """Lays out a conversation as a series of exchanges, each a reply and all that was said since the reply before.

    A prompt gets exactly the ids that it has in generation. If a token would span the boundary, the reply is
    tokenised separately.

    Args:
        tokenizer: The tokenizer that makes the ids.
        gap: Text that is trained before each reply.
        tail: Text that is trained after each reply. If it is one special token, it replaces the end token.
    """

    def __init__(self, tokenizer: LiteralTokenizer, gap: str = "", tail: str = "") -> None:
        self.tokenizer = tokenizer
        self.end = end_token(tokenizer.tokenizer)
        if marker_pattern(tokenizer.tokenizer, special_only=True).fullmatch(tail.strip()):
            self.end = tail.strip()
            tail = ""
        self._gap = gap
        self._tail = strip_end_token(tail, self.end).rstrip()
        (end_ids,) = tokenizer.ids([self.end])
        self.end_id = end_ids[-1]

    @property
    def stop_ids(self) -> list[int]:
        return [self.end_id]

    @abstractmethod
    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        """Return the text that precedes a reply. ``is_first`` says whether it is the conversation's first."""

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        rows = [self._exchanges(example) for example in examples]
        exchanges = [exchange for row in rows for exchange in row]
        openings = self.tokenizer.ids([opening for opening, _ in exchanges])
        wholes = self.tokenizer.ids([opening + (reply or "") for opening, reply in exchanges])
        tokenized = zip(openings, wholes, strict=True)
        dialogues = []
        for row in rows:
            ids: list[int] = []
            spans = []
            # `tokenized` runs over the exchanges of all rows, so each row continues where the one before stopped.
            for (_, reply), (opening, whole) in zip(row, tokenized, strict=False):
                ids += opening if ids else with_start_ids(opening, self.tokenizer.start_ids)
                if reply is not None:
                    token_spans_boundary = whole[: len(opening)] != opening
                    rest = self.tokenizer.continuation_ids(reply) if token_spans_boundary else whole[len(opening) :]
                    spans.append((len(ids), len(ids) + len(rest) + 1))
                    ids += [*rest, self.end_id]
            dialogues.append(Dialogue(ids, spans, "".join(opening + (reply or "") for opening, reply in row)))
        return dialogues

    def source(self, example: Example) -> str:
        """Return everything that precedes the last reply, as the input text of a sequence-to-sequence model."""
        *earlier, (last, _) = self._exchanges(example)
        return ("".join(opening + (reply or "") for opening, reply in earlier) + last).removesuffix("\n")

    def strip_frame(self, generated: str, is_cut: bool) -> str:
        """Return a generated reply without the ``gap`` before it and the ``tail`` after it."""
        return generated.removeprefix(self._gap).rstrip().removesuffix(self._tail)

    def _exchanges(self, example: Example) -> list[tuple[str, str | None]]:
        """Return pairs of the text that precedes a reply and that reply, which is ``None`` if it is yet to come."""
        # With their defaults, these two write reasoning, tools and tool calls into the text of plain turns.
        turns, _ = Rewriter().rewrite([ThinkingFormat().place_reasoning(turn) for turn in example.turns], example.tools)
        exchanges: list[tuple[str, str | None]] = []
        pending: list[str] = []

        def finish_exchange(reply: str | None) -> None:
            prompt = join_paragraphs(*pending[-1:])
            # `example.parts` is the instruction and the input, if the row has its prompt in those two columns.
            if example.parts and join_paragraphs(*example.parts) == prompt:
                instruction, context = example.parts
            else:
                instruction, context = prompt, ""
            opening = self._opening(join_paragraphs(*pending[:-1], instruction), context, is_first=not exchanges)
            exchanges.append((f"\n\n{opening}" if exchanges else opening, reply))
            pending.clear()

        for turn in turns:
            if turn["role"] == "assistant":
                finish_exchange(self._gap + strip_end_token(turn["content"], self.end) + self._tail)
            else:
                pending.append(turn["content"])
        if pending:
            finish_exchange(None)
        return exchanges


class PlainTemplate(StringTemplate):
    """The template that gives the prompt, a newline, the response and the end token."""

    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        return join_paragraphs(instruction, context).removesuffix("\n") + "\n"


class AlpacaTemplate(StringTemplate):
    """Stanford Alpaca's template, with its preamble and its ``### Instruction:`` and ``### Response:`` headings."""

    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        preamble = _PREAMBLE_WITH_INPUT if context else _PREAMBLE
        input_block = f"### Input:\n{context}" if context else ""
        blocks = [f"### Instruction:\n{instruction}", input_block, "### Response:"]
        return join_paragraphs(preamble if is_first else "", *blocks)


class CustomTemplate(StringTemplate):
    """The user's own string. Spaces before ``{response}`` go to the reply, whose first token usually includes them."""

    def __init__(self, tokenizer: LiteralTokenizer, pattern: str) -> None:
        # A shell passes on a backslash and an n where a newline is meant.
        head, _, tail = pattern.replace(r"\n", "\n").replace(r"\t", "\t").partition("{response}")
        self._head = head.rstrip(" ")
        names = set(_PLACEHOLDER.findall(head))
        # The input gets a place of its own only if the string has {input} and another placeholder.
        self._splits_prompt = "input" in names and len(names) > 1
        super().__init__(tokenizer, head[len(self._head) :], tail)

    def _opening(self, instruction: str, context: str, is_first: bool) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            if not self._splits_prompt:
                return join_paragraphs(instruction, context)
            return context if placeholder[1] == "input" else instruction

        return _PLACEHOLDER.sub(fill, self._head)


def check_template(template: str | None) -> None:
    """Raise ``InputError`` unless ``template`` is ``None``, a template's name, or a string with valid placeholders."""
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
