"""Print the linear datamodeling score of each estimator and of kronfluence's EK-FAC, on the same retrainings.

The score is the rank correlation between the query losses that influence predicts and those that retraining on random
halves of the rows gives. The data is `train.csv` and `test.csv` of Banking77 (Casanueva et al.,
github.com/PolyAI-LDN/task-specific-datasets, `banking_data`).
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

import job
import with_kronfluence
from harness import make_parser, print_header, print_row
from lightning.pytorch import seed_everything
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.gradients import read_gradients
from lightning_lora.influence import Retrainings, linear_datamodeling_score
from lightning_lora.retraining import retrain_on_subsets

OTHER_ESTIMATORS = ("ekfac", "repsim", "lexical")


def print_datamodeling_scores(name: str, scores: Tensor, retrainings: Retrainings) -> None:
    """Print how well `scores`, of shape `(queries, rows)`, predict the retrainings on held-out and on test queries."""
    cells = []
    for queries in (slice(job.QUERIES_PER_SPLIT), slice(job.QUERIES_PER_SPLIT, None)):
        part = retrainings._replace(query_rows=retrainings.query_rows[queries], losses=retrainings.losses[:, queries])
        cells.append(f"{linear_datamodeling_score(scores[queries], part):.3f}")
    print_row(name, *cells)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    parser.add_argument(
        "--retrainings", type=Path, required=True, help="the safetensors file of the retrainings; written if missing"
    )
    parser.add_argument("--subsets", type=int, default=40, help="the number of retrainings in a new file")
    arguments = parser.parse_args()
    data = job.make_datamodule(arguments.data)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not arguments.retrainings.exists():
            retrainings = retrain_on_subsets(
                lambda: (job.make_trainer(scratch / "subsets"), job.make_module()), data, subsets=arguments.subsets
            )
            save_file(retrainings._asdict(), arguments.retrainings)
        retrainings = Retrainings(**load_file(arguments.retrainings))

        seed_everything(0)
        trainer = job.make_trainer(scratch, callbacks=[InfluenceScoring(["auto", *OTHER_ESTIMATORS], audit=False)])
        module = job.make_module()
        trainer.fit(module, data)
        run = scratch / "version_0"

        print(f"\n{len(retrainings.losses)} retrainings")
        print_header("Scores", "Held-out queries", "Test queries")
        score_folders = {"The default": run / "influence"}
        score_folders |= {f"`{estimator}`": run / "influence" / estimator for estimator in OTHER_ESTIMATORS}
        for name, score_folder in score_folders.items():
            print_datamodeling_scores(name, load_file(score_folder / "scores.safetensors")["scores"], retrainings)

        row_losses = retrainings.losses.new_empty(job.TRAINING_ROWS)
        for shard in read_gradients(run / "gradients"):
            row_losses[shard.rows] = shard.losses
        print_datamodeling_scores("The row's loss", row_losses.expand(2 * job.QUERIES_PER_SPLIT, -1), retrainings)

        for setting, scores in with_kronfluence.scores(module.model, data, scratch / "kronfluence"):
            print_datamodeling_scores(f"kronfluence: {setting}", scores, retrainings)


if __name__ == "__main__":
    main()
