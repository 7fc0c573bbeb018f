"""Where the queries come from, and what the model has to say to them."""

import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_choice
from lightning_lora.datamodules.batching.loaders import loader_rows
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.queries import QueryTable
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.collection import row_losses
from lightning_lora.influence.analyzer import EXPLAINED_QUERIES, QuerySet
from lightning_lora.influence.result import InfluenceResult, QueryRole
from lightning_lora.models.inspection import adapter_off, has_base

QueryKind = Literal["trusted", "unwanted"]

_SHOWN_TOKENS = 64
"""The report shows only so much of an answer that is not itself a query."""
_LEAST_ANSWER_TOKENS = 32
_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class QuerySource:
    """``given`` is a source of rows or a ``DataLoader``, and ``typed`` one query. With neither: the validation rows."""

    given: Any
    typed: Mapping[str, str]
    kind: QueryKind

    def __post_init__(self) -> None:
        require_choice("influence.query_kind", self.kind, get_args(QueryKind))
        if self.typed and not self.typed.get("prompt", "").strip():
            raise InputError("influence.prompt is empty or not set, and a typed query needs one. Set it.")
        if self.typed and self.given is not None:
            raise InputError("influence.prompt is set together with influence.queries. Drop one.")
        if self.kind == "unwanted" and self.is_validation:
            raise InputError(
                "influence.query_kind is 'unwanted', and influence.queries is not set. "
                "Give a file of the unwanted answers: validation rows are right ones."
            )

    @property
    def is_validation(self) -> bool:
        return self.given is None and not self.typed

    def read_table(self, datamodule: Any) -> QueryTable | None:
        """Those that have to be read."""
        if isinstance(self.given, DataLoader) or self.is_validation:
            return None
        if not isinstance(datamodule, TextDataModule):
            option = "prompt is set" if self.typed else f"queries is {self.given!r:.80}"
            raise InputError(
                f"influence.{option}, but the Trainer has no datamodule of ours that reads rows. Give the queries as "
                "the validation rows, or as a DataLoader."
            )
        if self.typed:
            return datamodule.typed_query(self.typed)
        return datamodule.read_queries(self.given, is_unwanted=self.kind == "unwanted")

    def count(self, runner: LightningRunner) -> int:
        table = self.read_table(runner.datamodule)
        if table is not None and len(table.unanswered) and not hasattr(runner.module, "row_answers"):
            raise InputError(
                f"{table.table.name} has a query with no answer, and {type(runner.module).__name__} has no "
                "row_answers method to give one. Add the response."
            )
        return len(table or self._ready(runner) or ())

    def doubt(self, runner: LightningRunner) -> str | None:
        """What is known to be amiss before any work."""
        table, train = self.read_table(runner.datamodule), runner.train
        if table is not None:
            first = table.describe(0)
        elif (rows := self._ready(runner)) is not None:
            first = rows.describe(rows.ids[0])
        else:
            return (
                "There are no queries, so rows are ranked by self-influence, which misses a consistent fault. "
                "Set data.validation or influence.queries to rows that you trust."
            )
        file = train.describe(train.ids[0]).file
        if self.kind == "trusted" and None not in (file, first.file) and _is_same(str(file), str(first.file)):
            return (
                "The queries come from the training file. They share its faults, and can make a consistent "
                "fault look helpful. Set influence.queries to rows that you trust."
            )
        if first.group is None and train.has_groups and table is None:
            return "The first query has no group. top1, cover and auc count only queries with a data.group_column."
        return None

    def warn(self, runner: LightningRunner) -> None:
        if (doubt := self.doubt(runner)) and runner.trainer.is_global_zero:
            warnings.warn(doubt, InputWarning, stacklevel=1)

    def ask(self, runner: LightningRunner) -> QuerySet:
        """At the present weights. All ranks must call this."""
        table, answers, corrections = self.read_table(runner.datamodule), {}, None
        if table is None:
            rows = self._ready(runner)
        else:
            answers = _own_answers(table, runner) if len(table.unanswered) else {}
            rows, corrections = table.completed(answers), table.corrections
        if rows is None:
            return QuerySet()
        roles: dict[int, QueryRole] = {row: "own" if row in answers else self.kind for row in rows.ids}
        roles |= dict.fromkeys(corrections.ids if corrections else (), "corrected")
        base_losses = None
        if has_base(runner.module):
            with adapter_off(runner.module):
                base_losses = row_losses(runner, rows, rows.ids, "Queries with the adapter off")
        return QuerySet(rows, roles, corrections, answers, base_losses)

    def _ready(self, runner: LightningRunner) -> Rows | None:
        if self.given is None:
            return runner.validation
        return loader_rows(self.given, "influence.queries", runner.tokenizer, runner.ranks)


def with_answers(
    findings: InfluenceResult, asked: QuerySet, runner: LightningRunner, known: dict[int, str]
) -> InfluenceResult:
    """What the model itself says: to every query if it classifies, else to the worst. ``known`` gets them by id."""
    queries = findings.queries
    field = queries.rows.text(0).answer_field if len(queries) else None
    if asked.rows is None or field is None or not hasattr(runner.module, "row_answers"):
        return findings
    ids = queries.rows.ids.tolist()
    wanted = ids if field == "label" else [ids[index] for index in queries.worst_first()[:EXPLAINED_QUERIES]]
    known |= asked.answers
    if wanted := [row for row in wanted if row not in known]:
        shown = runner.answers(asked.rows, wanted, min(_SHOWN_TOKENS, _answer_limit(runner.train)))
        known |= {row: f"{answer} [...]" if is_cut else answer for row, (answer, is_cut) in shown.items()}
    answers = {index: known[row] for index, row in enumerate(ids) if row in known}
    return replace(findings, queries=replace(queries, answers=answers))


def _own_answers(table: QueryTable, runner: LightningRunner) -> dict[int, str]:
    """What the model says to the queries that have no answer."""
    answers = runner.answers(table.unanswered, table.unanswered.ids, _answer_limit(runner.train))
    cut = sorted(row for row, (_, is_cut) in answers.items() if is_cut)
    if cut:
        rank_zero_info(
            f"{table.table.name}: the model did not end its answer to {counted(len(cut), 'row')}, so the query is "
            f"about the start of it: {listing(map(table.table.place, cut), 3)}."
        )
    return {row: answer for row, (answer, _) in answers.items()}


def _answer_limit(train: Rows) -> int:
    """An answer that is twice as long as the longest in a sample of the training rows has run away."""
    if not isinstance(train, TokenizedRows) or train.layout.name == "text":
        return sys.maxsize
    sample = (train.tokens[row] for row in train.ids[:: 1 + len(train) // _SAMPLED_ROWS])
    longest = max(len(row.second) or len(row.ids) - row.prompt_length for row in sample)
    return max(_LEAST_ANSWER_TOKENS, 2 * longest)


def _is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
