"""Reading the queries, and getting the model's own answers to them.

A *query* is an example that the user asks about: every training row is scored for its effect on the query's loss. A
query's *correction* is the right answer, given beside a wrong one.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from pandas import DataFrame
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_choice
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.queries import QueryTable
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import row_losses
from lightning_lora.influence.analyzer import EXPLAINED_QUERIES, QuerySet
from lightning_lora.influence.result import InfluenceResult, QueryRole
from lightning_lora.models.inspection import adapter_off, has_base

QueryKind = Literal["trusted", "unwanted"]

_SHOWN_ANSWER_TOKENS = 64
"""The most tokens that are generated for an answer which is only shown in the report, and is not scored."""
_MIN_ANSWER_TOKENS = 32
_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class QuerySource:
    """Where the queries come from. If neither ``given`` nor ``typed`` is set, they are the validation rows.

    Attributes:
        given: A ``DataLoader``, or any source of rows that the datamodule can read, such as a file.
        typed: A single query that was typed as options: its ``prompt``, and any ``response`` and ``correction``.
        kind: Whether the queries' answers are right ones, or ones that the model should not give.
    """

    given: Any
    typed: Mapping[str, str]
    kind: QueryKind

    def __post_init__(self) -> None:
        require_choice("influence.query_kind", self.kind, get_args(QueryKind))
        if self.typed and not self.typed.get("prompt", "").strip():
            raise InputError("influence.prompt is empty or not set, and a response or a correction needs one. Set it.")
        if self.typed and self.given is not None:
            raise InputError("influence.prompt is set together with influence.queries. Drop one.")
        if self.kind == "unwanted" and self.is_validation:
            raise InputError(
                "influence.query_kind is 'unwanted', and influence.queries is not set. The validation rows, which are "
                "the default queries, show right answers. Give a file of the unwanted answers."
            )

    @property
    def is_validation(self) -> bool:
        """Whether the queries are the validation rows."""
        return self.given is None and not self.typed

    def read_table(self, datamodule: LightningDataModule | None) -> QueryTable | None:
        """Read the queries through the datamodule. Return ``None`` for validation rows or a ``DataLoader``."""
        if isinstance(self.given, DataLoader) or self.is_validation:
            return None
        if not isinstance(datamodule, TextDataModule):
            given = "a DataFrame" if isinstance(self.given, DataFrame) else f"{self.given!r:.80}"
            setting = "influence.prompt is set" if self.typed else f"influence.queries is {given}"
            raise InputError(
                f"{setting}, but the Trainer has no lightning_lora datamodule that reads text. Give the queries as "
                "the validation rows, or as a DataLoader."
            )
        if self.typed:
            return datamodule.typed_query(self.typed)
        return datamodule.read_queries(self.given, is_unwanted=self.kind == "unwanted")

    def frames(self, splits: Mapping[str, DataFrame]) -> dict[str, DataFrame]:
        """Return the DataFrames of the training rows and of the queries, given those of the datamodule's splits."""
        queries = splits.get("validation") if self.is_validation else self.given
        frames = {"train": splits.get("train"), "queries": queries}
        return {role: frame for role, frame in frames.items() if isinstance(frame, DataFrame)}

    def count(self, runner: LightningRunner) -> int:
        """Return the number of queries. Raise ``InputError`` if one has no answer and the module cannot give one."""
        table = self.read_table(runner.datamodule)
        if table is not None and len(table.unanswered) and not runner.adapter.can_answer:
            raise InputError(
                f"{table.table.name} has a query with no answer, and {type(runner.module).__name__} has no "
                "row_answers method to give one. Add the response."
            )
        queries = self._loaded_rows(runner) if table is None else table
        return 0 if queries is None else len(queries)

    def caveat(self, runner: LightningRunner) -> str | None:
        """Return a warning about the choice of queries, if a weakness can be seen before any scoring."""
        table = self.read_table(runner.datamodule)
        train = runner.train
        first_query = self._first_query(runner)
        if first_query is None:
            return (
                "There are no queries, so the column harm has the rows ranked by self-influence, which only finds "
                "unusual rows. To measure harm, set data.validation or influence.queries to rows that you trust."
            )
        if self._role(runner) == "held_out":
            return (
                "The queries come from the training file. If many rows share a fault, the queries have it too, and "
                "those rows then look helpful. Set influence.queries to rows that you trust."
            )
        # Queries from a file of their own seldom have groups, so only the others are expected to.
        if first_query.group is None and train.has_groups and table is None:
            return (
                "The first query has no group. The metrics top1, cover and auc count only the queries that have a "
                "value in data.group_column."
            )
        return None

    def prepare(self, runner: LightningRunner) -> QuerySet:
        """Return the queries, in which a missing answer is replaced by the model's. All ranks must call this."""
        table = self.read_table(runner.datamodule)
        answers: dict[int, str] = {}
        corrections = None
        if table is None:
            rows = self._loaded_rows(runner)
        else:
            if len(table.unanswered):
                answers = _answer_unanswered_queries(table, runner)
            rows = table.completed(answers)
            corrections = table.corrections
        if rows is None:
            return QuerySet()

        # A query's role says where its answer is from. It is "own" if the model wrote it, "corrected" if the user gave
        # a wrong answer with its correction, and otherwise the same for all the queries.
        given_role = self._role(runner)
        roles: dict[int, QueryRole] = {row: "own" if row in answers else given_role for row in rows.ids}
        if corrections:
            roles |= dict.fromkeys(corrections.ids, "corrected")
        base_losses = None
        # A pair's loss is measured against a reference, and says nothing about what the base model prefers.
        if has_base(runner.module) and not rows.describe(rows.ids[0]).is_pair:
            with adapter_off(runner.module):
                base_losses = row_losses(runner, rows, rows.ids, "Queries with the adapter off")
        return QuerySet(rows=rows, roles=roles, corrections=corrections, answers=answers, base_losses=base_losses)

    def asks_about_behaviour(self, datamodule: LightningDataModule | None) -> bool:
        """Return whether the user asks where particular answers come from, and not which rows are wrong."""
        if self.typed or self.kind == "unwanted":
            return True
        table = self.read_table(datamodule)
        return table is not None and bool(len(table.unanswered) or len(table.corrections))

    def _first_query(self, runner: LightningRunner) -> RowText | None:
        if (table := self.read_table(runner.datamodule)) is not None:
            return table.describe(0)
        rows = self._loaded_rows(runner)
        return None if rows is None else rows.describe(rows.ids[0])

    def _role(self, runner: LightningRunner) -> QueryRole:
        """Return the role of the answers that the queries come with. A part of the training file is never trusted."""
        train = runner.train
        first_query = self._first_query(runner) or RowText()
        is_split_off = self.is_validation and isinstance(train, TokenizedRows) and train.held_out > 0
        is_from_training_file = is_split_off or _is_same_file(train.describe(train.ids[0]).file, first_query.file)
        return "held_out" if self.kind == "trusted" and is_from_training_file else self.kind

    def _loaded_rows(self, runner: LightningRunner) -> Rows | None:
        """Return the queries that need no reading: the validation rows, or those of the user's ``DataLoader``."""
        if self.given is None:
            return runner.validation
        return runner.rows_of_loader(self.given, "influence.queries")


class ModelAnswers:
    """The model's own answers to the queries, for the report. Each is generated once, however many results show it."""

    def __init__(self, query_set: QuerySet, runner: LightningRunner) -> None:
        self._rows = query_set.rows
        self._runner = runner
        self._answers_by_id = dict(query_set.answers)

    def add_to(self, result: InfluenceResult) -> InfluenceResult:
        """Return the result with the model's answers added.

        A classifier answers all queries. A language model answers only the few on which it does worst.
        """
        queries = result.queries
        # This is "label" for a classifier, "response" for a language model, and None for rows with no answer.
        answer_field = queries.rows.text(0).answer_field if len(queries) else None
        if self._rows is None or answer_field is None or not self._runner.adapter.can_answer:
            return result
        ids = queries.rows.ids.tolist()
        shown = ids if answer_field == "label" else [ids[index] for index in queries.worst_first()[:EXPLAINED_QUERIES]]
        known = self._answers_by_id
        if missing := [row for row in shown if row not in known]:
            limit = min(_SHOWN_ANSWER_TOKENS, _max_answer_tokens(self._runner.train))
            for row, (answer, is_cut) in self._runner.answers(self._rows, missing, limit).items():
                known[row] = f"{answer} [...]" if is_cut else answer
        answers = {index: known[row] for index, row in enumerate(ids) if row in known}
        return replace(result, queries=replace(queries, answers=answers))


def _answer_unanswered_queries(table: QueryTable, runner: LightningRunner) -> dict[int, str]:
    """Return the model's answers, by id, to the queries that came without one."""
    source = table.table
    answers = runner.answers(table.unanswered, table.unanswered.ids, _max_answer_tokens(runner.train))
    cut_ids = sorted(row for row, (_, is_cut) in answers.items() if is_cut)
    if cut_ids:
        rank_zero_info(
            f"{source.name}: the model did not end its answer to {counted(len(cut_ids), 'row')}, so only the "
            f"start of the answer is scored: {listing(map(source.place, cut_ids), 3)}."
        )
    return {row: answer for row, (answer, _) in answers.items()}


def _max_answer_tokens(train: Rows) -> int:
    """Return the length at which generation is stopped: twice the longest answer in a sample of the training rows.

    Plain texts and custom data sets have no answers to measure. Only the module's ``max_new_tokens`` limits those.
    """
    if not isinstance(train, TokenizedRows) or train.layout.name == "text":
        return sys.maxsize
    stride = 1 + len(train) // _SAMPLED_ROWS
    sample = (train.tokens[row] for row in train.ids[::stride])
    # An encoder-decoder's row has its answer in `second`. A causal model's row has it after the prompt.
    longest = max(len(row.second) or len(row.ids) - row.prompt_length for row in sample)
    return max(_MIN_ANSWER_TOKENS, 2 * longest)


def _is_same_file(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    return os.path.realpath(str(first)) == os.path.realpath(str(second))
