"""Learning from a teacher with another tokenizer, which shares only the text of its answers with the student."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.formatting.conversations import trim_to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.datamodules.tokenization.encoders.generative import shorten_prompt
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.distillation.collation import Sample
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding, continue_prompts


class _TextAnswer(NamedTuple):
    """The text of a teacher's answer, and whether generation stopped at its length limit before the answer ended."""

    text: str
    is_cut: bool


class TextTeacher:
    """Asks a teacher about rows in its own tokens, through the template that it was tuned with, or else its default."""

    def __init__(self, teacher: Teacher) -> None:
        settings = teacher.data_settings()
        self._teacher = teacher
        self._prompter = make_prompter(teacher.tokenizer, settings.template, "causal", settings)

    def samples(
        self, rows: TokenizedRows, ids: Sequence[int], decoding: Decoding, shard_ranks: DistributedContext, end_id: int
    ) -> list[Sample]:
        """Return these rows' prompts with the teacher's answers, in the student's tokens. ``end_id`` ends a reply."""
        answers = self._answers(rows, ids, decoding, shard_ranks)
        return [_student_sample(rows, row, answer, end_id) for row, answer in zip(ids, answers, strict=True)]

    def texts(self, rows: Rows, ids: Sequence[int], decoding: Decoding, shard_ranks: DistributedContext) -> list[str]:
        """Return the teacher's answers to these rows. They are empty for token files, which it cannot read."""
        if not isinstance(rows, TokenizedRows):
            return [""] * len(ids)
        return [answer.text for answer in self._answers(rows, ids, decoding, shard_ranks)]

    def _answers(
        self, rows: TokenizedRows, ids: Sequence[int], decoding: Decoding, shard_ranks: DistributedContext
    ) -> list[_TextAnswer]:
        """Return the loaded teacher's answer to the last prompt of each of these rows."""
        prompts = [self._prompt_ids(_example(rows, row), decoding.max_new_tokens) for row in ids]
        stops = self._prompter.stop_ids
        vocabulary = min(len(self._teacher.tokenizer), self._teacher.config.get_text_config().vocab_size)
        decoding = replace(decoding, vocabulary=vocabulary, keeps_stop=True)
        answers = []
        for tokens in continue_prompts(self._teacher.model, prompts, stops, decoding, shard_ranks):
            is_cut = not tokens or tokens[-1] not in stops
            answers.append(_TextAnswer(self._prompter.answer(tokens if is_cut else tokens[:-1], is_cut), is_cut))
        return answers

    def _prompt_ids(self, example: Example, max_new_tokens: int) -> list[int]:
        """Return a row's prompt. If it leaves the teacher no room to answer, it loses its start."""
        ids = self._prompter.example_ids(example.without_answer())
        limit = max_tokens(self._teacher.config)
        if limit is None:
            return ids
        room = max(limit - max_new_tokens, limit // 2)
        return shorten_prompt(ids, len(ids), room, self._prompter.template.tokenizer.start_ids)


def require_no_comparison(difference: str, schedule: str | None, loss_options: Mapping[str, Any]) -> None:
    """Raise ``InputError`` for an option that compares the two models' distributions, which needs one vocabulary.

    ``difference`` is a clause on how the teacher's tokenizer differs from the student's.
    """
    harmless = {"schedule": "sequence", "temperature": 1, "divergence_weight": 0}
    for name, value in {"schedule": schedule, **loss_options}.items():
        if value not in (None, harmless.get(name)):
            raise InputError(
                f"{difference}. Such a teacher can teach only by the text of its answers, and model.{name} is "
                f"{value}. Unset it, or choose a teacher and a student with one tokenizer."
            )


def require_suitable_fit(trainer: Trainer, has_plain_texts: bool, is_federated: bool) -> None:
    """Raise ``InputError`` in federated rounds, or unless the training rows are prompts whose text is known."""
    if is_federated:
        raise InputError(
            "model.teacher has another tokenizer than the student, which does not work in federated rounds. Choose a "
            "teacher and a student with one tokenizer."
        )
    rows = getattr(getattr(trainer, "datamodule", None), "splits", {}).get("train")
    if has_plain_texts or not isinstance(rows, TokenizedRows):
        raise InputError(
            "model.teacher has another tokenizer than the student, so it teaches by answering the text of each row's "
            "prompt. Give data.train as a file of prompts and responses, and not as plain texts or token ids."
        )


def _student_sample(rows: TokenizedRows, row: int, answer: _TextAnswer, end_id: int) -> Sample:
    """Return a row's prompt with a teacher's answer in the student's tokens, of which ``end_id`` ends a reply."""
    own = rows.tokens[row]
    prompt = list(own.ids[: own.prompt_length])
    if not prompt:  # The row is a conversation that was cut before its last reply.
        return Sample([], [])
    if not answer.text.strip():
        return Sample(prompt, [] if answer.is_cut else [end_id])
    encoded = rows.encode(_example(rows, row).with_answer(answer.text))
    _, stop = list(encoded.spans)[-1]
    tokens = list(encoded.ids[encoded.prompt_length : stop])
    if answer.is_cut and tokens[-1:] == [end_id]:  # The student must not learn to end in the middle of an answer.
        tokens.pop()
    return Sample(list(encoded.ids[: encoded.prompt_length]), tokens)


def _example(rows: TokenizedRows, row: int) -> Example:
    return trim_to_last_trained_reply(rows.example(row))
