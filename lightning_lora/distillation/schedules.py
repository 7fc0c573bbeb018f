"""Distillation schedules, which decide whose answers each batch is trained on, and keep the samples that they need.

A *sample* is a prompt with an answer that the teacher or the student wrote.

A *skew* KL divergence compares one model with a mixture of both, in which that model's own share is the skew. GKD is
generalised knowledge distillation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.distillation.collation import Sample
from lightning_lora.distillation.divergences import DivergenceName
from lightning_lora.distillation.rules import BatchOrigin, Freshness, OffPolicy, student_term_weight
from lightning_lora.distillation.samples import ReplayBuffer, pack_samples, unpack_samples
from lightning_lora.errors import InputError

ScheduleName = Literal["dataset", "sequence", "gkd", "distillm", "distillm2"]
SampleSource = Literal["teacher", "student"]
"""The model that writes an answer."""
SAMPLE_SOURCES: Sequence[SampleSource] = get_args(SampleSource)


@dataclass
class SamplingOptions:
    """How a schedule samples answers. Each schedule has its own defaults, and refuses options that it does not use.

    Args:
        temperature: Temperature at which answers are sampled.
        top_p: When sampling, keep only the likeliest tokens that add up to this probability.
        student_share: Fraction of the batches whose answers the student writes. For distillm it is the starting value.
        from_teacher: For gkd: the teacher writes the answers of the other batches, in place of the data set's.
        buffer_size: For distillm: number of the student's answers that each process keeps for replay.
        tolerance: For distillm: rise in the validation loss at which the student's share of the batches is raised.
        increment: For distillm: amount by which the student's share is then raised.
        freshness: For distillm: how the newly sampled fraction of the student's batches changes over training. The
            other batches are replayed.
        balance_curriculum: For distillm2: move weight to the student's answers over the first half of training.
        skew_curriculum: For distillm2: lower the skew of an answer on which the two models agree.
        batch_size: For sequence and distillm2: number of prompts per batch, when answers are sampled before an epoch.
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


class StepContext(NamedTuple):
    """What a schedule knows about a training step.

    Attributes:
        rows: The ids of the batch's rows that have a prompt, or -1 for each if the batch has no ids.
        progress: The number of the update, counted from 1, divided by the number of updates.
        random: The step's random generator.
        sample: A function that makes the given model write an answer to each of the batch's prompts.
        shard_ranks: The ranks over which the models are sharded, which have to sample at the same time.
    """

    rows: Sequence[int]
    progress: float
    random: np.random.Generator
    sample: Callable[[SampleSource], list[Sample]]
    shard_ranks: DistributedContext


class SampleBatch(NamedTuple):
    """Sampled answers to train on.

    Attributes:
        source: The model that wrote them.
        samples: The prompts with their answers.
        weight: If set, each answer's mean loss gets this weight, whatever its length. Otherwise each token counts once.
    """

    source: SampleSource
    samples: Sequence[Sample]
    weight: float | None = None


class DistillationSchedule:
    """Trains on the data set's own answers. The schedules that sample derive from this one.

    Attributes:
        name: The value of ``model.schedule`` that selects it.
        divergence: The default divergence.
        divergence_weight: The divergence's default share of the loss. The cross-entropy has the rest.
        defaults: The sampling options that it takes, with their defaults.
        sampled_ahead: The models that answer each row before an epoch starts.
        is_sampling: Whether it trains on any sampled answers.
        is_on_policy: Whether it trains on the student's own answers.
        keeps_samples: Whether it uses a sample in a later step than the one that sampled it.
        options: The sampling options, with the defaults filled in.
    """

    name: ClassVar[ScheduleName] = "dataset"
    divergence: ClassVar[DivergenceName] = "skew_reverse_kl"
    divergence_weight: ClassVar[float] = 0.5
    defaults: ClassVar[Mapping[str, Any]] = {}
    sampled_ahead: ClassVar[Sequence[SampleSource]] = ()
    is_sampling: ClassVar[bool] = False
    is_on_policy: ClassVar[bool] = False
    keeps_samples: ClassVar[bool] = False

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.defaults.keys():
            takes = ", ".join(self.defaults) or "no sampling options"
            raise InputError(f"model.sampling.{name} is set, and the schedule {self.name} takes {takes}. Unset it.")
        options = {**self.defaults, **given}
        for name in {"top_p", "student_share", "increment"} & options.keys():
            require_between(f"model.sampling.{name}", options[name], 0, 1)
        for name in {"temperature", "tolerance"} & options.keys():
            require_between(f"model.sampling.{name}", options[name], 0, 100)
        for name in ("buffer_size", "batch_size"):
            require_positive(f"model.sampling.{name}", options.get(name))
        require_choice("model.sampling.freshness", options.get("freshness", "constant"), get_args(Freshness))
        self.options = options

    @property
    def needs_baseline_loss(self) -> bool:
        """Whether the schedule has to be told the student's validation loss before training starts."""
        return False

    def choose_samples(self, step: StepContext) -> tuple[BatchOrigin, list[SampleBatch]]:
        """Return where the step's answers come from, and the samples. With none, the batch is trained as it is."""
        return "dataset", []

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        """Return what a resumed run needs. All ranks must call this."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        """Restore what :meth:`state_dict` returned."""


class GKD(DistillationSchedule):
    """Some batches get fresh answers from the student (Agarwal et al., arXiv 2306.13649)."""

    name = "gkd"
    divergence = "jsd"
    divergence_weight = 1.0
    defaults: ClassVar = {"temperature": 0.9, "top_p": 1.0, "student_share": 0.5, "from_teacher": False}
    is_sampling = True
    is_on_policy = True

    def choose_samples(self, step: StepContext) -> tuple[BatchOrigin, list[SampleBatch]]:
        is_students_turn = step.random.random() < self.options["student_share"]
        if step.shard_ranks.all_gather_object(is_students_turn)[0]:  # Ranks that share a model follow rank 0's draw.
            return "generated", [SampleBatch("student", step.sample("student"))]
        if self.options["from_teacher"]:
            return "generated", [SampleBatch("teacher", step.sample("teacher"))]
        return "dataset", []


class DistiLLM(DistillationSchedule):
    """The student's answers are kept and replayed, more often as its validation loss rises (Ko et al.)."""

    name = "distillm"
    divergence_weight = 1.0
    defaults: ClassVar = {
        "temperature": 1.0,
        "top_p": 1.0,
        "student_share": 0.0,
        "buffer_size": 1000,
        "tolerance": 0.1,
        "increment": 0.1,
        "freshness": "decreasing",
    }
    is_sampling = True
    is_on_policy = True
    keeps_samples = True

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.policy = OffPolicy(self.options["student_share"])
        self.buffer = ReplayBuffer(self.options["buffer_size"])

    @property
    def needs_baseline_loss(self) -> bool:
        return self.policy.baseline is None

    def choose_samples(self, step: StepContext) -> tuple[BatchOrigin, list[SampleBatch]]:
        is_full = all(step.shard_ranks.all_gather_object(self.buffer.is_full))
        own_choice = self.policy.choose_origin(step.random.random(), step.progress, is_full, self.options["freshness"])
        origin = step.shard_ranks.all_gather_object(own_choice)[0]  # Ranks that share a model follow rank 0's draw.
        if origin == "dataset":
            return origin, []
        if origin == "replayed":
            return origin, [SampleBatch("student", self.buffer.draw(len(step.rows), step.random))]
        samples = step.sample("student")
        self.buffer.samples += samples
        return origin, [SampleBatch("student", samples)]

    def record_validation_loss(self, loss: float) -> None:
        """Raise the student's share of the batches if the validation loss has risen."""
        self.policy = self.policy.after_validation(loss, self.options["tolerance"], self.options["increment"])

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        buffers = ranks.all_gather_object(list(self.buffer.samples))
        return {"policy": asdict(self.policy), "buffers": [pack_samples(samples) for samples in buffers]}

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        self.policy = replace(self.policy, **state["policy"])
        buffers = state["buffers"]
        self.buffer.samples.clear()
        # A run that resumes on more ranks than it was saved on uses the saved buffers more than once.
        self.buffer.samples += unpack_samples(buffers[ranks.rank % len(buffers)])


class SequenceLevel(DistillationSchedule):
    """The teacher answers each prompt once (Kim and Rush, arXiv 1606.07947).

    Attributes:
        samples: The samples by the model that wrote them and by row id. Every rank has them all.
        epoch: The epoch that the student's samples are from.
    """

    name: ClassVar[ScheduleName] = "sequence"
    divergence: ClassVar[DivergenceName] = "forward_kl"
    divergence_weight = 1.0
    defaults: ClassVar[Mapping[str, Any]] = {"temperature": 0.9, "top_p": 1.0, "batch_size": 32}
    sampled_ahead: ClassVar[Sequence[SampleSource]] = ("teacher",)
    is_sampling = True
    keeps_samples = True

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.samples: dict[SampleSource, dict[int, Sample]] = {source: {} for source in self.sampled_ahead}
        self.epoch = 0
        self._fingerprint = ""

    def discard_samples(self) -> None:
        """Forget all samples, so that they are sampled again."""
        for samples in self.samples.values():
            samples.clear()

    def discard_stale_samples(self, fingerprint: str) -> None:
        """Forget the samples unless they were made under this fingerprint of the rows, the teacher and the options."""
        if fingerprint != self._fingerprint:
            self.discard_samples()
        self._fingerprint = fingerprint

    def begin_epoch(self, epoch: int) -> None:
        """Forget the student's samples from another epoch, since the student has changed. The teacher's stay valid."""
        if epoch != self.epoch:
            self.samples.get("student", {}).clear()
        self.epoch = epoch

    def choose_samples(self, step: StepContext) -> tuple[BatchOrigin, list[SampleBatch]]:
        return "replayed", [self._kept_samples("teacher", step.rows)]

    def state_dict(self, ranks: DistributedContext) -> dict[str, Any]:
        samples = {source: pack_samples(kept.values()) | {"rows": list(kept)} for source, kept in self.samples.items()}
        return {"epoch": self.epoch, "made_from": self._fingerprint, "samples": samples}

    def load_state_dict(self, state: Mapping[str, Any], ranks: DistributedContext) -> None:
        self.epoch = state["epoch"]
        self._fingerprint = state["made_from"]
        for source, kept in state["samples"].items():
            self.samples[source] = dict(zip(kept["rows"], unpack_samples(kept), strict=True))

    def _kept_samples(self, source: SampleSource, rows: Sequence[int], weight: float | None = None) -> SampleBatch:
        return SampleBatch(source, [self.samples[source][row] for row in rows], weight)


class DistiLLM2(SequenceLevel):
    """Both models answer each prompt (Ko et al., arXiv 2503.07067).

    The teacher's answer is trained with the skew KL, and the student's own with the skew reverse KL.
    """

    name = "distillm2"
    divergence = "skew_kl"
    defaults: ClassVar = {
        "temperature": 0.8,
        "top_p": 0.95,
        "batch_size": 32,
        "balance_curriculum": False,
        "skew_curriculum": False,
    }
    sampled_ahead = ("teacher", "student")
    is_on_policy = True

    def choose_samples(self, step: StepContext) -> tuple[BatchOrigin, list[SampleBatch]]:
        # This is the weight of the student's answer. The two answers' weights always add up to 2.
        weight = student_term_weight(step.progress) if self.options["balance_curriculum"] else 1.0
        return "replayed", [
            self._kept_samples("teacher", step.rows, 2 - weight),
            self._kept_samples("student", step.rows, weight),
        ]


SCHEDULES = {kind.name: kind for kind in (DistillationSchedule, SequenceLevel, GKD, DistiLLM, DistiLLM2)}
"""The schedule classes, by the value of ``model.schedule``."""


def create_schedule(name: ScheduleName, options: Mapping[str, Any]) -> DistillationSchedule:
    """Return the named schedule, with the sampling options that the user has set."""
    require_choice("model.schedule", name, list(SCHEDULES))
    return SCHEDULES[name](options)
