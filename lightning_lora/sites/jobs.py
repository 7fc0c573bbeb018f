"""A site's work for one request, in a Trainer of its own. The rounds' options and the rows are the site's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.federated.checks import require_suitable_trainer
from lightning_lora.callbacks.federated.evaluation import metric_sums
from lightning_lora.callbacks.federated.export import export_model
from lightning_lora.callbacks.federated.local_training import ClientCallback, LocalTraining, LocalUpdates
from lightning_lora.callbacks.federated.rounds import FederatedRounds
from lightning_lora.callbacks.federated.sampler import ClientSchedule, client_batches
from lightning_lora.callbacks.privacy.differential_privacy import DifferentialPrivacy
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.core.files import back_up_existing
from lightning_lora.datamodules.batching.plans import Plan
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.federated.arrays import Arrays, Client
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.server import set_up_aggregator
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.privacy.ledger_files import LEDGER_FILE, read_ledgers, write_ledgers
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.sites.agreement import describe, differences
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.metric_sums import pack_sums
from lightning_lora.sites.payloads import Payload, Request, under


class _DifferentModelError(Exception):
    """The site's model is not the coordinator's. The argument lists the aspects that differ."""


@dataclass
class Job:
    """One request at a site, with the objects that the site's options have built for it.

    Attributes:
        rounds: The callback that holds the aggregator and the options of local training. It is not run.
        folder: The site's folder, which holds its privacy ledger and gets the final adapter.
    """

    trainer: Trainer
    module: TransformersModule
    data: TextDataModule
    rounds: FederatedRounds
    federation: Federation
    folder: Path
    payload: Payload

    def run(self, request: Request) -> Payload:
        """Do what is asked, and return the reply. Under DDP, only rank 0's reply is whole."""
        callbacks = callbacks_of(self.trainer)
        callbacks.remove(self.rounds)
        privacy = find_callback(self.trainer, DifferentialPrivacy)
        ledger = self.folder / LEDGER_FILE
        if privacy is not None and ledger.exists():
            privacy.ledgers = read_ledgers(ledger)
        try:
            if request is Request.TRAIN:
                training = _SiteTraining(self)
                callbacks.append(training)
                self.trainer.fit(self.module, self.data)
                arrays = training.arrays
            else:
                work = _WithModel(self, {Request.EVALUATE: self._evaluate, Request.FINISH: self._save}.get(request))
                callbacks.append(work)
                with self.data.skipping_validation():
                    self.trainer.validate(self.module, self.data, verbose=False)
                arrays = work.arrays
        except _DifferentModelError as error:
            return Payload({"differences": error.args[0]})
        counts = {"rows": len(self.data.rows("train")), "validation_rows": len(self.data.splits.get("validation", ()))}
        if privacy is None or request is not Request.TRAIN:
            return Payload(counts, arrays)
        if self.trainer.is_global_zero:
            write_ledgers(ledger, privacy.ledgers)  # The budget is recorded as spent before the update can leave.
        return Payload({**counts, "epsilon": privacy.spent["epsilon"]}, arrays)

    @property
    def client(self) -> Client:
        """The site as its aggregator knows it, once :meth:`open_model` has been called."""
        return next(client for client in self.rounds.aggregator.clients if client.name == self.federation.site)

    def open_model(self) -> LoRAView:
        """Check the built model against the coordinator's, set the aggregator up, and return a view of the weights."""
        self.module.mark_training_start()  # The coordinator's weights are about to replace these.
        aggregator = self.rounds.aggregator
        options = self.rounds.training
        if aspects := differences(describe(self.module, aggregator, options), self.payload.values["description"]):
            raise _DifferentModelError(aspects)
        view = LoRAView(self.module)
        # The other sites' sizes are not known here, and only the coordinator uses them.
        sizes = dict.fromkeys(self.federation.sites, len(self.data.rows("train")))
        set_up_aggregator(aggregator, sizes, view, options.client_ranks, self.data.seed)
        aggregator.state = self.payload.group("state")
        return view

    def validation_sums(self) -> Arrays:
        """Return the metric sums of the module's weights. A site that names no validation rows sends none."""
        if (rows := self.data.splits.get("validation")) is None:
            return {}
        return pack_sums(metric_sums(LightningRunner(self.trainer, on_this_rank_only=True), rows, rows.ids))

    def _evaluate(self, view: LoRAView) -> Arrays:
        sums: dict[str, Any] = {}
        for name, scales in {"personalised": self.client.scales, "global": view.scales}.items():
            if model := self.payload.group(name):
                view.write(model, scales)
                sums |= under(name, self.validation_sums())
        return sums

    def _save(self, _view: LoRAView) -> Arrays:
        if find_callback(self.trainer, DifferentialPrivacy) is not None:
            self.module.privacy = {}  # This site cannot vouch for the privacy of the others' rows.
        back_up_existing(self.folder / "adapter")
        export_model(self.module, self.payload.group("model"), self.client.scales, self.folder / "adapter")
        return {}


class _WithModel(Callback):
    """Opens the job's model once the Trainer has built it, and then does any ``work`` with it."""

    def __init__(self, job: Job, work: Callable[[LoRAView], Arrays] | None) -> None:
        self._job = job
        self._work = work
        self.arrays: Arrays = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        view = self._job.open_model()
        if self._work is not None:
            self.arrays = self._work(view)


class _SiteSampler(EpochSampler):
    """Fills the Trainer's one epoch with a site's batches of a round."""

    def __init__(self, job: Job, client: int, round_: int) -> None:
        self._job = job
        self._client = client
        self._epochs = job.rounds.training.epochs_of(round_)

    def own_batches(self) -> list[list[int]]:
        """Return this process's batches."""
        trainer, data = self._job.trainer, self._job.data
        return client_batches(trainer, data, data.rows("train"), self._client, self._epochs, spans_processes=True)

    def plan(self, epoch: int) -> Plan:
        return [self.own_batches()] * self._job.trainer.world_size  # Each process reads only its own entry.


class _SiteTraining(ClientCallback):
    """Makes the Trainer's one epoch the site's turn in a round, on all of the site's devices together."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._round = job.payload.number("round", 0, job.rounds.training.rounds - 1)
        self._index = job.federation.sites.index(job.federation.site)
        self._sampler = _SiteSampler(job, self._index, self._round)
        self.arrays: Arrays = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_suitable_trainer(trainer, pl_module)
        self._job.data.use_sampler(self._sampler)
        self._job.module.use_update_policy(LocalUpdates(spans_processes=True))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        job = self._job
        view = job.open_model()
        self._local = LocalTraining(trainer, view, job.rounds.aggregator, job.rounds.training, spans_processes=True)
        job.module.use_update_policy(self._local)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._local is not None:
            batches = self._sampler.own_batches()
            schedule = ClientSchedule({self._index: batches}, len(batches))
            self._local.start_round(self._round, schedule, lambda *_: self._job.payload.group("start"))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._local is None or self._local.end_batch(batch_idx) is None or not trainer.is_global_zero:
            return
        arrays = under("upload", self._local.finish_client(self._index))
        if self._job.payload.values.get("is_evaluated"):
            arrays |= under("local", self._job.validation_sums())
        self.arrays = arrays
