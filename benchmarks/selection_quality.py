"""Compare S2L and LESS with random selection, on an unbalanced pool of 1,500 short rows from five public sets.

`s2l`: print the loss on each source after training on S2L's selection, with and without a column that names the
sources, and on baselines. The proxy and the target model have the settings of the presets `finetune` and `s2l`.
`less`: print the loss on a target source after training on the rows that LESS selects for it, and on random ones.
Every model is trained for the same number of steps, except for S2L's proxy and LESS's warm-up.

`--data` holds these folders:
- `emotion/`, `grammars/` and `math/`, each with `train.jsonl` and `test.jsonl` (Li et al.,
  github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/`);
- `banking77/`, with `train.csv` and `test.csv` (Casanueva et al., github.com/PolyAI-LDN/task-specific-datasets);
- `dolly/`, with `train.jsonl` (databricks-dolly-15k).
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from harness import (
    Rows,
    add_scratch_argument,
    load_or_compute,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quiet_trainer,
    read_csv,
    read_jsonl,
)
from lightning.pytorch import Trainer, seed_everything

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import ActiveLearning
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.selection import read_pool, read_trajectories

SMALL_MODEL = "EleutherAI/pythia-70m"
POOL_ROWS = {"emotion": 650, "banking77": 500, "grammars": 200, "math": 100, "dolly": 50}
SELECTED_FRACTION = 0.11
STEPS = 63
EVALUATION_ROWS = 40  # For each source.
LESS_TARGETS = 10  # For each source.
MAX_DOLLY_CHARACTERS = 240

S2L_WAYS = ["s2l", "s2l_published", "random", "equal_found_sources", "s2l_with_sources", "equal_sources", "full_pool"]

Pairs = list[tuple[str, str]]
"""Prompts with their responses."""


def read_source(data: Path, source: str) -> tuple[Pairs, Pairs]:
    """Return the training pairs and the test pairs of one source."""
    folder = data / source
    if source == "dolly":
        pairs = [
            (row["instruction"], row["response"]) for row in read_jsonl(folder / "train.jsonl") if not row["context"]
        ]
        short_pairs = [pair for pair in dict.fromkeys(pairs) if len("".join(pair)) <= MAX_DOLLY_CHARACTERS]
        return short_pairs[::2], short_pairs[1::2]

    def read_split(split: str) -> Pairs:
        if source == "banking77":
            return [(f"Name the intent: {row['text']}", row["category"]) for row in read_csv(folder / f"{split}.csv")]
        return [(row["prompts"], row["response"]) for row in read_jsonl(folder / f"{split}.jsonl")]

    return read_split("train"), read_split("test")


def draw_rows(data: Path, held_out: bool) -> tuple[Rows, dict[str, Rows], dict[str, Rows]]:
    """Return the shuffled pool, each source's evaluation rows, and each source's target rows for LESS.

    With `held_out`, the evaluation rows are others than the test's.
    """
    generator = random.Random(0)

    def sample(pairs: Pairs, count: int, source: str) -> Rows:
        chosen = generator.sample(pairs, count)
        return [{"prompt": prompt, "response": response, "source": source} for prompt, response in chosen]

    pool = []
    evaluation_rows = {}
    target_rows = {}
    for source, size in POOL_ROWS.items():
        train_pairs, test_pairs = read_source(data, source)
        train = sample(train_pairs, size + LESS_TARGETS, source)
        pool += train[:size]
        target_rows[source] = train[size:]
        evaluation_rows[source] = sample(test_pairs, EVALUATION_ROWS, source)
        if held_out:
            tested = {row["prompt"] for row in evaluation_rows[source]}
            others = [pair for pair in test_pairs if pair[0] not in tested]
            chosen = random.Random(0).sample(others, EVALUATION_ROWS)
            evaluation_rows[source] = [{"prompt": prompt, "response": response} for prompt, response in chosen]
    return generator.sample(pool, len(pool)), evaluation_rows, target_rows


class Experiment:
    """The rows and settings that all runs share. Each run's result is saved in `--scratch`, and reused from there."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.pool, self.evaluation_rows, self.target_rows = draw_rows(arguments.data, arguments.held_out)

    def select(self, name: str, make_selection: Callable[[], ActiveLearning], **trainer_options: Any) -> str:
        """Run a selection with the small model, and return the run folder, from which other runs can load it."""

        def compute() -> str:
            self._fit(name, SMALL_MODEL, 0, make_selection(), **trainer_options)
            return str(max((self.arguments.scratch / name).glob("version_*")))

        return load_or_compute(self.arguments.scratch / f"{name}.json", compute)

    def train_and_evaluate(
        self, name: str, model: str, seed: int, has_sources: bool = True, **selection_options: Any
    ) -> dict[str, float]:
        """Train for `STEPS` steps on one selection, and return the loss on each source's evaluation rows."""

        def compute() -> dict[str, float]:
            selection = ActiveLearning(**({"rounds": 1, "initial_size": SELECTED_FRACTION} | selection_options))
            trainer, module = self._fit(name, model, seed, selection, has_sources, max_steps=STEPS)
            trainer.callbacks.remove(selection)
            losses = {}
            for source, rows in self.evaluation_rows.items():
                (metrics,) = trainer.validate(module, PromptDataModule(validation=rows), verbose=False)
                losses[source] = metrics["val/loss"]
            return losses

        return load_or_compute(self.arguments.scratch / f"{name}.json", compute)

    def _fit(
        self,
        name: str,
        model: str,
        seed: int,
        selection: ActiveLearning,
        has_sources: bool = True,
        **trainer_options: Any,
    ) -> tuple[Trainer, LoRACausalLM]:
        seed_everything(seed, verbose=False)
        module = LoRACausalLM(model)
        precision = "32-true" if model == SMALL_MODEL else self.arguments.precision
        root = self.arguments.scratch / name
        trainer = quiet_trainer(root, callbacks=[selection], precision=precision, **trainer_options)
        pool = self.pool if has_sources else [{key: row[key] for key in ("prompt", "response")} for row in self.pool]
        trainer.fit(module, PromptDataModule(pool))
        return trainer, module


def format_losses(losses: list[float]) -> str:
    """Return several losses as one table cell."""
    return ", ".join(f"{loss:.3f}" for loss in losses)


def measure_s2l(experiment: Experiment) -> None:
    """Print each source's loss after training on S2L's selection and on the baselines, as means over the seeds."""
    arguments = experiment.arguments
    make_proxy = partial(ActiveLearning, "s2l", rounds=1, initial_size=SELECTED_FRACTION)
    run = experiment.select("proxy", make_proxy, max_steps=1)
    # Without its fingerprints, one file of trajectories serves the pool both with and without the column of sources.
    trajectories = arguments.scratch / "trajectories.safetensors"
    replace(read_trajectories(run), fingerprint=None, content_sample=None).save(trajectories)
    s2l = {"strategy": "s2l", "trajectories": str(trajectories)}
    ways = {
        "s2l": s2l | {"has_sources": False},
        "s2l_published": s2l | {"has_sources": False, "find_sources": False},
        "random": {"strategy": "random"},
        "equal_found_sources": s2l | {"has_sources": False, "clusters": 1},
        "s2l_with_sources": s2l,
        "equal_sources": s2l | {"clusters": 1},
        "full_pool": {"strategy": "random", "initial_size": 1.0},
    }

    print_header("Rows", *POOL_ROWS, "Mean", "Worst")
    for way in arguments.ways:
        runs = [
            experiment.train_and_evaluate(f"{way} {seed}", arguments.target, seed, **ways[way])
            for seed in arguments.seeds
        ]
        source_means = [mean(losses[source] for losses in runs) for source in POOL_ROWS]
        means = [mean(losses.values()) for losses in runs]
        worst = [max(losses.values()) for losses in runs]
        print_row(way, *source_means, mean_and_range(means), mean_and_range(worst))


def measure_less(experiment: Experiment) -> None:
    """Print each target source's loss after training on the rows that LESS selects for it, and on random rows."""

    def losses_by_seed(name: str, source: str, **options: Any) -> list[float]:
        return [
            experiment.train_and_evaluate(f"{name} {seed}", SMALL_MODEL, seed, **options)[source]
            for seed in experiment.arguments.seeds
        ]

    print_header("Target", "Its rows among those LESS added", "LESS", "Random", "Each draw of LESS", "Of random")
    for source in experiment.arguments.sources:
        make_less = partial(
            ActiveLearning,
            "less",
            rounds=2,
            initial_size=0.05,
            query_size=1.0,
            budget=SELECTED_FRACTION,
            epochs_per_round=4,
            targets=experiment.target_rows[source],
            store=experiment.arguments.scratch / "store",
        )
        run = experiment.select(f"less for {source}", make_less)
        added_sources = [experiment.pool[row]["source"] for row in read_pool(run).rounds[1]]
        less_losses = losses_by_seed(f"on less for {source}", source, pool=run)
        random_losses = losses_by_seed("small random", source, strategy="random")
        print_row(
            source,
            f"{added_sources.count(source)} of {len(added_sources)}",
            mean(less_losses),
            mean(random_losses),
            format_losses(less_losses),
            format_losses(random_losses),
        )


def main() -> None:
    tasks = {"s2l": measure_s2l, "less": measure_less}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the five data sets")
    add_scratch_argument(parser)
    parser.add_argument("--held_out", action="store_true", help="evaluate on other rows, to choose settings")
    parser.add_argument("--ways", nargs="+", choices=S2L_WAYS, default=S2L_WAYS, help="the selections of `s2l`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the random seeds, one for each run")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M", help="the model that `s2l` selects rows for")
    parser.add_argument("--precision", default="bf16-mixed", help="the precision in which `--target` is trained")
    parser.add_argument(
        "--sources", nargs="+", default=["math", "grammars"], help="the sources that `less` takes as targets, in turn"
    )
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    tasks[arguments.task](Experiment(arguments))


if __name__ == "__main__":
    main()
