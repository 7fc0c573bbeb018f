"""S2L and LESS beside random selection, on a lopsided pool of 1,500 short rows from five public sets.

`--data` holds `emotion/`, `grammars/` and `math/` as `train.jsonl` and `test.jsonl` (Li et al.,
github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/`); `banking77/` as `train.csv` and `test.csv`
(Casanueva et al., github.com/PolyAI-LDN/task-specific-datasets); and `dolly/train.jsonl`
(databricks-dolly-15k). Every model is trained for the same number of updates, but for LESS's warm-up.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from command import kept, quiet_trainer, read_csv, read_jsonl, table_head, table_row
from lightning.pytorch import seed_everything

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import ActiveLearning
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.selection import read_pool

SIZES = {"emotion": 650, "banking77": 500, "grammars": 200, "math": 100, "dolly": 50}
SMALL, SHARE, STEPS, MEASURED, TARGETS, DOLLY_CHARACTERS = "EleutherAI/pythia-70m", 0.11, 63, 40, 10, 240

Rows = list[dict[str, str]]


def mixed(data: Path) -> tuple[Rows, dict[str, Rows], dict[str, Rows]]:
    """The pool; and for each source, rows to measure on and others for LESS to aim at."""
    draw, pool, measured, targets = random.Random(0), [], {}, {}
    for source, size in SIZES.items():
        if source == "dolly":
            found = [row for row in read_jsonl(data / "dolly/train.jsonl") if not row["context"]]
            pairs = [(row["instruction"], row["response"]) for row in found]
            pairs = [pair for pair in dict.fromkeys(pairs) if len("".join(pair)) <= DOLLY_CHARACTERS]
            splits = [pairs[::2], pairs[1::2]]
        elif source == "banking77":
            files = (read_csv(data / source / f"{name}.csv") for name in ("train", "test"))
            splits = [[(f"Name the intent: {row['text']}", row["category"]) for row in rows] for rows in files]
        else:
            files = (read_jsonl(data / source / f"{name}.jsonl") for name in ("train", "test"))
            splits = [[(row["prompts"], row["response"]) for row in rows] for rows in files]
        train, measured[source] = (
            [{"prompt": prompt, "response": response, "source": source} for prompt, response in draw.sample(pairs, n)]
            for pairs, n in zip(splits, (size + TARGETS, MEASURED), strict=True)
        )
        pool += train[:size]
        targets[source] = train[size:]
    return draw.sample(pool, len(pool)), measured, targets


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, (self.pool, self.measured, self.targets) = arguments, mixed(arguments.data)

    def fit(self, name: str, model: str, seed: int, learning: ActiveLearning, **options: Any) -> tuple[Any, Any, Path]:
        seed_everything(seed, verbose=False)
        module = LoRACausalLM(model)
        precision = self.arguments.precision if model != SMALL else "32-true"
        trainer = quiet_trainer(self.arguments.scratch / name, callbacks=[learning], precision=precision, **options)
        trainer.fit(module, PromptDataModule(self.pool))
        return trainer, module, max((self.arguments.scratch / name).glob("version_*"))

    def kept(self, name: str, work: Callable[[], Any]) -> Any:
        return kept(self.arguments.scratch / f"{name}.json", work)

    def losses(self, name: str, model: str, seed: int, sources: list[str], **options: Any) -> dict[str, float]:
        """Of each source's measured rows, after one training on a selection."""

        def work() -> dict[str, float]:
            learning = ActiveLearning(**{"rounds": 1, "initial_size": SHARE} | options)
            trainer, module, _ = self.fit(name, model, seed, learning, max_steps=STEPS)
            trainer.callbacks.remove(learning)
            data = {source: PromptDataModule(validation=self.measured[source]) for source in sources}
            return {source: trainer.validate(module, data[source], verbose=False)[0]["val/loss"] for source in sources}

        return self.kept(name, work)

    def s2l(self) -> None:
        def proxy() -> str:
            learning = ActiveLearning("s2l", 1, SHARE, proxy_epochs=2, snapshots=6)
            return str(self.fit("proxy", SMALL, 0, learning, max_steps=1)[2])

        selecting = {"strategy": "s2l", "trajectories": self.kept("proxy", proxy)}
        ways = {
            "S2L": selecting,
            "Random": {"strategy": "random"},
            "Random within equal source quotas": selecting | {"clusters": 1},
            "The full pool": {"strategy": "random", "initial_size": 1.0},
        }
        table_head("Rows", *SIZES, "Mean", "Each draw's mean")
        for way, options in ways.items():
            seeds = self.arguments.seeds[:1] if way == "The full pool" else self.arguments.seeds
            found = [
                self.losses(f"{way} {seed}", self.arguments.target, seed, list(SIZES), **options) for seed in seeds
            ]
            means = [mean(draw.values()) for draw in found]
            by_source = (mean(draw[source] for draw in found) for source in SIZES)
            table_row(way, *by_source, mean(means), ", ".join(f"{value:.3f}" for value in means))

    def less(self) -> None:
        def selected(source: str) -> str:
            store, sizes = self.arguments.scratch / "store", {"initial_size": 0.05, "budget": SHARE, "query_size": 1.0}
            learning = ActiveLearning("less", 2, epochs_per_round=4, targets=self.targets[source], store=store, **sizes)
            return str(self.fit(f"less for {source}", SMALL, 0, learning)[2])

        table_head("Target", "Its rows among those LESS added", "LESS", "Random", "Each draw of LESS", "Of random")
        for source in self.arguments.sources:
            run = self.kept(f"less for {source}", lambda source=source: selected(source))
            added = [self.pool[row]["source"] for row in read_pool(run).rounds[1]]
            ours, theirs = (
                [
                    self.losses(f"{name} {seed}", SMALL, seed, list(SIZES), **options)[source]
                    for seed in self.arguments.seeds
                ]
                for name, options in (
                    (f"on less for {source}", {"pool": run}),
                    ("small random", {"strategy": "random"}),
                )
            )
            draws = (", ".join(f"{value:.3f}" for value in found) for found in (ours, theirs))
            table_row(source, f"{added.count(source)} of {len(added)}", mean(ours), mean(theirs), *draws)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("s2l", "less"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the runs, so that it can go on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M", help="for s2l: the model to train")
    parser.add_argument("--precision", default="bf16-mixed", help="of that model")
    parser.add_argument("--sources", nargs="+", default=["math", "grammars"], help="for less: each is a target in turn")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    getattr(Bench(arguments), arguments.task)()


if __name__ == "__main__":
    main()
