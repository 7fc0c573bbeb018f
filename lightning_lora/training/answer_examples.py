"""Showing a few of a student's answers beside its teacher's, in TensorBoard."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.markdown import table
from lightning_lora.runtime.tensorboard import tensorboard_writers

_ROWS = 4
_CHARACTERS = 1000


class AnswerExample(NamedTuple):
    """A row's id, the token ids of its prompt, and the student's answer."""

    row: int
    prompt: list[int]
    answer: str


class AnswerExamples:
    """Keeps the examples with the lowest row ids during an evaluation."""

    def __init__(self) -> None:
        self._examples: list[AnswerExample] = []

    def add(self, examples: Iterable[AnswerExample]) -> None:
        """Consider a batch's examples."""
        self._examples = sorted([*self._examples, *examples])[:_ROWS]

    def pop_first(self, ranks: DistributedContext) -> list[AnswerExample]:
        """Return the first examples of all ranks, and start afresh. All ranks must call this."""
        by_rank = ranks.all_gather_object(self._examples)
        self._examples = []
        return sorted(example for part in by_rank for example in part)[:_ROWS]


def log_examples(
    trainer: Trainer,
    tag: str,
    examples: Sequence[AnswerExample],
    teacher_answers: Sequence[str],
    decode: Callable[[Sequence[int]], str],
) -> None:
    """Write a table of the examples with the teacher's answers. ``decode`` turns a prompt's ids into text."""
    lines = [
        (str(example.row), decode(example.prompt), teacher_answer, example.answer)
        for example, teacher_answer in zip(examples, teacher_answers, strict=True)
    ]
    text = table(["row", "prompt", "teacher", "student"], lines, _CHARACTERS)
    for writer in tensorboard_writers(trainer):
        writer.add_text(tag, text, trainer.global_step)
