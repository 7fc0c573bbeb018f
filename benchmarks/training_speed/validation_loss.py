"""Print an adapter's mean loss per target token on a job's validation rows, using only peft and one row at a time."""

import argparse
from pathlib import Path

import torch
from job import load_model, load_tokens

IGNORED_LABEL = -100


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, required=True, help="the folder that prepare.py wrote")
    parser.add_argument("--adapter", type=Path, required=True, help="the folder of the trained adapter")
    arguments = parser.parse_args()

    model = load_model(arguments.adapter).eval()
    total_loss = 0.0
    total_targets = 0
    for row in load_tokens(arguments.job, "validation"):
        batch = {name: torch.tensor([ids]) for name, ids in row.items()}
        targets = sum(label != IGNORED_LABEL for label in row["labels"][1:])
        total_loss += targets * model(**batch, use_cache=False).loss.item()
        total_targets += targets
    print(total_loss / total_targets)


if __name__ == "__main__":
    main()
