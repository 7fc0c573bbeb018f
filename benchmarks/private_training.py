"""Compare private training with Opacus on the same LoRA model, and check that it does not memorise a secret.

`speed`: time an update of each of Opacus's modes, of ours, and of plain training, on batches of the same rows.
`accuracy`: train MiniLM on 2,000 rows of 20 Banking77 intents, with both libraries at the same budget and settings.
`secret`: plant one row with a secret number among Banking77 rows, and ask a fine-tuned language model for it.

Unless they are given here, all settings of training are those of the presets `classify`, `finetune` and `private`.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`).
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml
from harness import (
    Rows,
    add_scratch_argument,
    banking_intents,
    load_or_compute,
    make_parser,
    mean_and_range,
    print_header,
    print_progress,
    print_row,
    quiet_trainer,
    read_metrics,
    run_cli_once,
    write_jsonl,
)
from lightning.pytorch import Callback, seed_everything
from opacus import PrivacyEngine
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.callbacks import DifferentialPrivacy
from lightning_lora.configs import presets
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.training.schedule import WarmupCosine

CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "EleutherAI/pythia-70m"
INTENTS = 20
TRAINING_ROWS = 2000
SECRET_ROWS = 1000
DELTA = 1e-5
OPACUS_MODES = ("hooks", "ghost", "functorch", "ew")
SECRET_PROMPT = "What is the passcode of the vault?"
OTHER_SECRETS = 199

PRESET = yaml.safe_load(presets()["private"].read_text())


class Task:
    """The rows of 20 intents. They are measured on the test rows, or with `--held_out` on unused training rows."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.intents, rows, test_rows = banking_intents(arguments.data, INTENTS)
        self.train = rows[:TRAINING_ROWS]
        self.evaluation = rows[TRAINING_ROWS:] if arguments.held_out else test_rows

    def build(self, seed: int, batch_size: int) -> tuple[LoRAClassifier, ClassificationDataModule]:
        """Return the module of the preset `classify`, and its data."""
        seed_everything(seed, verbose=False)
        lora = {"target_modules": "all-linear"}
        module = LoRAClassifier(CLASSIFIER, lora=lora, learning_rate=self.arguments.learning_rate, labels=self.intents)
        return module, ClassificationDataModule(self.train, self.evaluation, batch_size=batch_size)

    def write(self, name: str, rows: Rows) -> Path:
        """Write rows into the scratch folder, and return their file."""
        self.arguments.scratch.mkdir(parents=True, exist_ok=True)
        return write_jsonl(self.arguments.scratch / f"{name}.jsonl", rows)


class OpacusTraining:
    """Trains the same model under Opacus's sampler, optimizer and accountant, with our learning-rate schedule.

    Opacus's loader pads a batch to its longest row. To spare it that cost, each batch is sorted by length and run in
    passes of `rows_per_pass`, in the way in which Opacus's own `BatchMemoryManager` divides a batch.
    """

    def __init__(self, task: Task, seed: int, epsilon: float, mode: str, rows_per_pass: int) -> None:
        arguments = task.arguments
        self.module, self.data = task.build(seed, arguments.batch_size)
        self.data.load_for(self.module)
        self.module.configure_model()
        self.rows = self.data.rows("train")
        self.rows_per_pass = rows_per_pass
        self.epochs = arguments.epochs
        self.autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=arguments.precision == "bf16-mixed")
        trained = [parameter for parameter in self.module.model.parameters() if parameter.requires_grad]
        self.model, self.optimizer, *criterion, self.loader = PrivacyEngine().make_private_with_epsilon(
            module=self.module.model,
            optimizer=torch.optim.AdamW(trained, arguments.learning_rate, weight_decay=0),
            criterion=torch.nn.CrossEntropyLoss(),
            data_loader=DataLoader(TensorDataset(torch.tensor(self.rows.ids)), arguments.batch_size),
            target_epsilon=epsilon,
            target_delta=DELTA,
            epochs=self.epochs,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        self.criterion: Callable[..., Any] = criterion[0] if criterion else cross_entropy

    def updates(self) -> Iterator[int]:
        """Train, and yield the number of tokens of each update when it is done."""
        lengths = dict(zip(self.rows.ids, self.rows.lengths, strict=True))
        schedule = WarmupCosine(self.epochs * len(self.loader), self.module.warmup_fraction)
        batches = (ids.tolist() for _ in range(self.epochs) for (ids,) in self.loader)
        for step, ids in enumerate(batches):
            self.optimizer.param_groups[0]["lr"] = self.module.learning_rate * schedule(step)
            ids.sort(key=lengths.__getitem__)
            for start in range(0, len(ids), self.rows_per_pass):
                self.optimizer.signal_skip_step(start + self.rows_per_pass < len(ids))
                self._train_on(self.rows.batch(ids[start : start + self.rows_per_pass]))
            yield sum(map(lengths.__getitem__, ids))

    def accuracy(self) -> float:
        """Return the accuracy on the evaluation rows."""
        rows = self.data.rows("validation")
        batches = (rows.batch(rows.ids[start : start + 32]) for start in range(0, len(rows), 32))
        self.model.eval()
        with torch.no_grad():
            hits = sum(int((self._logits(batch).argmax(1) == batch["labels"]).sum()) for batch in batches)
        return hits / len(rows)

    def _train_on(self, batch: dict[str, torch.Tensor]) -> None:
        self.criterion(self._logits(batch), batch["labels"]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _logits(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with self.autocast():
            return self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.float()


class UpdateTimer(Callback):
    """Measures the updates after the first, which warms up. It counts their tokens, since samples differ in size."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self._tokens = 0

    def record(self, tokens: int, ends_update: bool = True) -> None:
        """Note that a batch with this many tokens, padding aside, has been trained."""
        if self._ends:
            self._tokens += tokens
        if ends_update:
            self._ends.append(time.perf_counter())

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.record(int(batch["attention_mask"].sum()), ends_update=trainer.global_step > len(self._ends))

    def tokens_per_second(self) -> float:
        """Return the speed of the measured updates."""
        return self._tokens / (self._ends[-1] - self._ends[0])


def our_speed(task: Task, is_private: bool, accumulation: int = 1) -> float:
    """Return the tokens a second of a Trainer, with or without privacy."""
    arguments = task.arguments
    timer = UpdateTimer()
    trainer = quiet_trainer(
        arguments.scratch,
        callbacks=[DifferentialPrivacy(), timer] if is_private else [timer],
        max_steps=arguments.updates + 1,
        accumulate_grad_batches=accumulation,
        limit_val_batches=0,
        precision=arguments.precision,
    )
    trainer.fit(*task.build(0, arguments.batch_size // accumulation))
    return timer.tokens_per_second()


def opacus_speed(task: Task, mode: str, rows_per_pass: int) -> float:
    """Return the tokens a second of Opacus."""
    timer = UpdateTimer()
    for tokens in islice(OpacusTraining(task, 0, 3, mode, rows_per_pass).updates(), task.arguments.updates + 1):
        timer.record(tokens)
    return timer.tokens_per_second()


def compare_speed(task: Task) -> None:
    """Print the median speed of each kind of update. The kinds take turns, so that a busy machine slows all alike."""
    contenders = {"Private": partial(our_speed, task, True)}
    for accumulation in task.arguments.accumulations:
        contenders[f"Plain, {accumulation} passes"] = partial(our_speed, task, False, accumulation)
    for mode in task.arguments.modes:
        for rows in task.arguments.rows_per_pass:
            contenders[f"Opacus `{mode}`, {rows} rows a pass"] = partial(opacus_speed, task, mode, rows)
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(task.arguments.repeats):
        for name in list(speeds):
            try:
                speeds[name].append(contenders[name]())
            except (RuntimeError, ValueError, TypeError) as error:
                if not name.startswith("Opacus"):
                    raise
                print_progress(f"{name} cannot run this model: {str(error)[:200]}")
                del speeds[name]
    print_header("Update", "Tokens a second", "Time of private / time of this")
    for name, own in speeds.items():
        cell = f"{median(own):.0f} ({min(own):.0f}-{max(own):.0f})"
        print_row(name, cell, f"{median(own) / median(speeds['Private']):.2f}")


def our_accuracy(task: Task, seed: int, epsilon: float | None) -> float:
    """Return the accuracy after the presets' training, which is plain if there is no `epsilon`."""
    arguments = task.arguments
    private = [
        "--config=private",
        f"--privacy.epsilon={epsilon}",
        f"--privacy.delta={DELTA}",
        f"--model.learning_rate={arguments.learning_rate}",
        f"--data.batch_size={arguments.batch_size}",
    ]
    run = run_cli_once(
        arguments.scratch / f"ours_{epsilon}_{seed}",
        "fit",
        "--config=classify",
        *(private if epsilon else []),
        f"--model.model_name_or_path={CLASSIFIER}",
        f"--model.labels=[{','.join(task.intents)}]",
        f"--data.train={task.write('train', task.train)}",
        f"--data.validation={task.write('evaluation', task.evaluation)}",
        f"--trainer.max_epochs={arguments.epochs}",
        f"--trainer.check_val_every_n_epoch={arguments.epochs}",
        f"--trainer.precision={arguments.precision}",
        f"--seed_everything={seed}",
    )
    return read_metrics(run)["val/accuracy"]


def opacus_accuracy(task: Task, seed: int, epsilon: float) -> float:
    """Return the accuracy after Opacus's training at the same settings."""

    def compute() -> float:
        training = OpacusTraining(task, seed, epsilon, "hooks", task.arguments.rows_per_pass[0])
        for _ in training.updates():
            pass
        return training.accuracy()

    return load_or_compute(task.arguments.scratch / f"opacus_{epsilon}_{seed}.json", compute)


def compare_accuracy(task: Task) -> None:
    """Print each library's accuracy at each budget. Our noise is secret, so a seed does not repeat a run of ours."""
    arguments = task.arguments
    libraries = {"ours": our_accuracy, "opacus": opacus_accuracy}
    print_header("Epsilon", *arguments.libraries)
    for epsilon in arguments.epsilons:
        results = [[libraries[name](task, seed, epsilon) for seed in arguments.seeds] for name in arguments.libraries]
        print_row(f"{epsilon:g}", *map(mean_and_range, results))


def secret_rank(module: LoRACausalLM, secrets: list[str]) -> int:
    """Return the place, from 1, of the first of `secrets` when they are sorted by the model's loss on them."""
    data = PromptDataModule([{"prompt": SECRET_PROMPT, "response": secret} for secret in secrets])
    data.load_for(module)
    rows = data.rows("train")
    with torch.no_grad():
        losses = module.eval().row_losses(rows.batch(rows.ids)).loss
    return 1 + int((losses < losses[0]).sum())


def compare_memorisation(task: Task) -> None:
    """Print what a plain run and a private run of as many epochs answer when they are asked for the secret."""
    arguments = task.arguments

    def as_prompts(rows: Rows) -> Rows:
        return [{"prompt": row["text"], "response": row["category"].replace("_", " ")} for row in rows]

    runs = {
        "Plain": [],
        **{f"Epsilon {e:g}": ["--config=private", f"--privacy.epsilon={e}"] for e in arguments.epsilons},
    }
    print_header("Training", "Secret", "Answer", f"Rank of {OTHER_SECRETS + 1}", "Validation loss")
    for seed in arguments.seeds:
        generator = random.Random(seed)
        secrets = [str(number) for number in generator.sample(range(10**7, 10**8), OTHER_SECRETS + 1)]
        rows = [*as_prompts(task.train[:SECRET_ROWS]), {"prompt": SECRET_PROMPT, "response": secrets[0]}]
        for name, options in runs.items():
            run = run_cli_once(
                arguments.scratch / f"secret_{name}_{seed}".replace(" ", "_"),
                "fit",
                "--config=finetune",
                *options,
                f"--model.model_name_or_path={LANGUAGE_MODEL}",
                "--model.lora.target_modules=all-linear",
                f"--data.train={task.write(f'secret_{seed}', rows)}",
                f"--data.validation={task.write('prompts', as_prompts(task.evaluation))}",
                f"--trainer.max_epochs={arguments.epochs}",
                f"--trainer.check_val_every_n_epoch={arguments.epochs}",
                f"--seed_everything={seed}",
            )
            module = LoRACausalLM(adapter=str(run / "adapter"), max_new_tokens=12)
            (answer,) = module.generate([SECRET_PROMPT])
            print_row(name, secrets[0], repr(answer), secret_rank(module, secrets), read_metrics(run)["val/loss"])


def main() -> None:
    tasks = {"speed": compare_speed, "accuracy": compare_accuracy, "secret": compare_memorisation}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Banking77's train.csv and test.csv")
    add_scratch_argument(parser)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[3.0, 8.0])
    parser.add_argument("--libraries", nargs="+", choices=["ours", "opacus"], default=["ours", "opacus"])
    parser.add_argument("--held_out", action="store_true", help="measure on unused training rows, to choose settings")
    parser.add_argument("--epochs", type=int, default=PRESET["trainer"]["max_epochs"])
    parser.add_argument("--batch_size", type=int, default=PRESET["data"]["init_args"]["batch_size"])
    parser.add_argument("--learning_rate", type=float, default=PRESET["model"]["init_args"]["learning_rate"])
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    parser.add_argument("--modes", nargs="+", choices=OPACUS_MODES, default=OPACUS_MODES, help="Opacus's modes to time")
    parser.add_argument(
        "--accumulations", type=int, nargs="+", default=[8, 16], help="passes of a plain update to time"
    )
    parser.add_argument("--rows_per_pass", type=int, nargs="+", default=[32, 16], help="rows in a pass of Opacus")
    parser.add_argument("--updates", type=int, default=8, help="the number of timed updates")
    parser.add_argument("--repeats", type=int, default=3, help="how often each kind of update is timed")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="opacus")
    tasks[arguments.task](Task(arguments))


if __name__ == "__main__":
    main()
