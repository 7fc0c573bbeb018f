"""The linear datamodeling score of each estimator and of kronfluence's EK-FAC, on the same retrainings.

The data is `train.csv` and `test.csv` of Banking77 (Casanueva et al., github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`).
"""

import argparse
import tempfile
from pathlib import Path

import job
import with_kronfluence
from lightning.pytorch import seed_everything
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.gradients import read_gradients
from lightning_lora.influence import Retrainings, linear_datamodeling_score
from lightning_lora.retraining import retrain_on_subsets

OTHERS = ("ekfac", "repsim", "lexical")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    parser.add_argument("--retrainings", type=Path, required=True, help="a safetensors file; made if it is not there")
    parser.add_argument("--subsets", type=int, default=40)
    arguments = parser.parse_args()
    data = job.rows(arguments.data)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if not arguments.retrainings.exists():
            made = retrain_on_subsets(
                lambda: (job.new_trainer(scratch / "subsets"), job.new_module()), data, subsets=arguments.subsets
            )
            save_file(made._asdict(), arguments.retrainings)
        retrainings = Retrainings(**load_file(arguments.retrainings))

        def show(name: str, scores: Tensor) -> None:
            halves = (
                linear_datamodeling_score(
                    scores[half],
                    retrainings._replace(query_rows=retrainings.query_rows[half], losses=retrainings.losses[:, half]),
                )
                for half in (slice(job.QUERIES), slice(job.QUERIES, None))
            )
            print(f"| {name} | {' | '.join(f'{half:.3f}' for half in halves)} |", flush=True)

        seed_everything(0)
        trainer, module = job.new_trainer(scratch, callbacks=[InfluenceScoring(["auto", *OTHERS])]), job.new_module()
        trainer.fit(module, data)
        print(f"\n{len(retrainings.losses)} retrainings\n| Scores | Held-out queries | Test queries |\n|---|---|---|")
        run = scratch / "version_0"
        show("The default", load_file(run / "influence/scores.safetensors")["scores"])
        for estimator in OTHERS:
            show(f"`{estimator}`", load_file(run / "influence" / estimator / "scores.safetensors")["scores"])
        losses = retrainings.losses.new_empty(job.ROWS)
        for shard in read_gradients(run / "gradients"):
            losses[shard.rows] = shard.losses
        show("The row's loss", losses.expand(2 * job.QUERIES, -1))
        for setting, scores in with_kronfluence.scores(module.model, data, scratch / "kronfluence"):
            show(f"kronfluence: {setting}", scores)


if __name__ == "__main__":
    main()
