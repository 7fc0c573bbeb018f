"""Whose answers each batch is trained on, and what has to be remembered for that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.distillation.collation import Sample
from lightning_lora.distillation.divergences import Name
from lightning_lora.distillation.rules import Freshness, OffPolicy, Source, balance
from lightning_lora.distillation.samples import ReplayBuffer, packed, unpacked
from lightning_lora.errors import InputError

ScheduleName = Literal["dataset", "sequence", "gkd", "distillm", "distillm2"]
SampleSource = Literal["teacher", "student"]


@dataclass
class SamplingOptions:
    """How a schedule samples answers. Each schedule has its own defaults, and refuses what it has no use for.

    Args:
        temperature: Of sampling.
        top_p: Keep the likeliest tokens that add up to this probability.
        student_share: Of the batches that the student writes: gkd's lambda, or distillm's first phi.
        from_teacher: For gkd: the teacher writes the other batches.
        buffer_size: For distillm: how many samples each process keeps to replay.
        tolerance: For distillm: by how much the validation loss has to rise, for the share to rise.
        increment: For distillm: by how much the share then rises.
        freshness: For distillm: how the part of the student's batches that is newly sampled changes over training.
        balance_curriculum: For distillm2: move weight to the student's answers over the first half of training.
        skew_curriculum: For distillm2: lower the skew of an answer on which the two models agree.
        batch_size: For sequence and distillm2: prompts in each batch that is sampled ahead of an epoch.
    """

    temperature: float | None = None
    top_p: float | None = None
    student_share: float | None = None
    from_teacher: bool | None = None
    buffer_size: int | None = None
    tolerance: float | None = None
    increment: float | None = None
    freshness: Freshness | None = None
    balance_curriculum: bool | None = None
    skew_curriculum: bool | None = None
    batch_size: int | None = None


class Step(NamedTuple):
    """What a schedule knows of a batch.

    Attributes:
        rows: The ids of those that have a prompt; -1 where the batch has no ids.
        write: Samples an answer to each prompt.
        in_step: The ranks that share a sharded model, and so have to sample at the same time.
    """

    rows: Sequence[int]
    progress: float
    random: np.random.Generator
    write: Callable[[SampleSource], list[Sample]]
    in_step: DistributedContext


class SampleBatch(NamedTuple):
    """Samples to train on. With a ``weight``, each counts as much, whatever its length."""

    author: SampleSource
    samples: Sequence[Sample]
    weight: float | None = None


class Schedule:
    """The data set's own answers. The others derive from it.

    Attributes:
        sampled_ahead: Who answers each row before an epoch starts.
    """

    name: ClassVar[ScheduleName] = "dataset"
    divergence: ClassVar[Name] = "skew_reverse_kl"
    defaults: ClassVar[Mapping[str, Any]] = {}
    sampled_ahead: ClassVar[Sequence[SampleSource]] = ()

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.defaults.keys():
            takes = ", ".join(self.defaults) or "no sampling options"
            raise InputError(f"model.sampling.{name} is set, and the schedule {self.name} takes {takes}. Unset it.")
        self.options = options = {**self.defaults, **given}
        for name in {"top_p", "student_share", "increment"} & options.keys():
            require_between(f"model.sampling.{name}", options[name], 0, 1)
        for name in {"temperature", "tolerance"} & options.keys():
            require_between(f"model.sampling.{name}", options[name], 0, 100)
        for name in ("buffer_size", "batch_size"):
            require_positive(f"model.sampling.{name}", options.get(name))
        require_choice("model.sampling.freshness", options.get("freshness", "constant"), get_args(Freshness))

    def lessons(self, step: Step) -> tuple[Source, list[SampleBatch]]:
        """No lessons stand for the batch as it is."""
        return "dataset", []

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        """A collective."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        pass


class GKD(Schedule):
    """Some batches get fresh answers from the student (Agarwal et al., arXiv 2306.13649)."""

    name, divergence = "gkd", "jsd"
    defaults: ClassVar = {"temperature": 0.9, "top_p": 1.0, "student_share": 0.5, "from_teacher": False}

    def lessons(self, step: Step) -> tuple[Source, list[SampleBatch]]:
        if step.in_step.all_gather_object(step.random.random() < self.options["student_share"])[0]:
            return "generated", [SampleBatch("student", step.write("student"))]
        if self.options["from_teacher"]:
            return "generated", [SampleBatch("teacher", step.write("teacher"))]
        return "dataset", []


class DistiLLM(Schedule):
    """The student's answers are kept and replayed, more often as its validation loss rises (Ko et al.)."""

    name = "distillm"
    defaults: ClassVar = {"temperature": 1.0, "top_p": 1.0, "student_share": 0.0, "buffer_size": 1000}
    defaults |= {"tolerance": 0.1, "increment": 0.1, "freshness": "decreasing"}

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.policy, self.buffer = OffPolicy(self.options["student_share"]), ReplayBuffer(self.options["buffer_size"])

    def lessons(self, step: Step) -> tuple[Source, list[SampleBatch]]:
        is_full = all(step.in_step.all_gather_object(self.buffer.is_full))
        own = self.policy.source(step.random.random(), step.progress, is_full, self.options["freshness"])
        if (source := step.in_step.all_gather_object(own)[0]) == "dataset":
            return source, []
        if source == "replayed":
            return source, [SampleBatch("student", self.buffer.drawn(len(step.rows), step.random))]
        self.buffer.samples += (samples := step.write("student"))
        return source, [SampleBatch("student", samples)]

    def validated(self, loss: float) -> None:
        self.policy = self.policy.after_validation(loss, self.options["tolerance"], self.options["increment"])

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        return {
            "policy": asdict(self.policy),
            "buffers": list(map(packed, ranks.all_gather_object(list(self.buffer.samples)))),
        }

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        self.policy, buffers = replace(self.policy, **state["policy"]), state["buffers"]
        self.buffer.samples.clear()
        self.buffer.samples += unpacked(buffers[ranks.rank % len(buffers)])


class SequenceLevel(Schedule):
    """The teacher answers each prompt once (Kim and Rush, arXiv 1606.07947).

    Attributes:
        samples: By author and row. Every rank has them all.
        epoch: The one that the student's are from.
    """

    name: ClassVar[ScheduleName] = "sequence"
    divergence: ClassVar[Name] = "forward_kl"
    defaults: ClassVar[Mapping[str, Any]] = {"temperature": 0.9, "top_p": 1.0, "batch_size": 32}
    sampled_ahead: ClassVar[Sequence[SampleSource]] = ("teacher",)

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.samples: dict[SampleSource, dict[int, Sample]] = {author: {} for author in self.sampled_ahead}
        self.epoch, self._made_from = 0, ""

    def keep_if_from(self, made_from: str) -> None:
        for known in self.samples.values() if made_from != self._made_from else ():
            known.clear()
        self._made_from = made_from

    def begin(self, epoch: int) -> None:
        """The teacher would answer as before, and the student has learnt."""
        if epoch != self.epoch:
            self.samples.get("student", {}).clear()
        self.epoch = epoch

    def lessons(self, step: Step) -> tuple[Source, list[SampleBatch]]:
        return "replayed", [SampleBatch("teacher", [self.samples["teacher"][row] for row in step.rows])]

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        kept = {author: packed(own.values()) | {"rows": list(own)} for author, own in self.samples.items()}
        return {"epoch": self.epoch, "made_from": self._made_from, "samples": kept}

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        self.epoch, self._made_from = state["epoch"], state["made_from"]
        for author, kept in state["samples"].items():
            self.samples[author] = dict(zip(kept["rows"], unpacked(kept), strict=True))


class DistiLLM2(SequenceLevel):
    """Each prompt has an answer from either model: the teacher's draws the student in, and its own is corrected."""

    name, divergence = "distillm2", "skew_kl"
    defaults: ClassVar = {"temperature": 0.8, "top_p": 0.95, "batch_size": 32}
    defaults |= {"balance_curriculum": False, "skew_curriculum": False}
    sampled_ahead = ("teacher", "student")

    def lessons(self, step: Step) -> tuple[Source, list[SampleBatch]]:
        weight = balance(step.progress) if self.options["balance_curriculum"] else 1.0
        weights: dict[SampleSource, float] = {"teacher": 2 - weight, "student": weight}
        return "replayed", [
            SampleBatch(by, [self.samples[by][row] for row in step.rows], weights[by]) for by in weights
        ]


SCHEDULES = {kind.name: kind for kind in (Schedule, SequenceLevel, GKD, DistiLLM, DistiLLM2)}
