"""Print an adapter's mean loss per target on a job's validation rows, by plain peft and one row at a time."""

import argparse
from pathlib import Path

import torch
from job import load_model, load_tokens


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, required=True, help="folder that prepare.py wrote")
    parser.add_argument("--adapter", type=Path, required=True)
    arguments = parser.parse_args()

    model, loss, targets = load_model(arguments.adapter).eval(), 0.0, 0
    for row in load_tokens(arguments.job, "validation"):
        count = sum(label != -100 for label in row["labels"][1:])
        loss += count * model(**{name: torch.tensor([ids]) for name, ids in row.items()}, use_cache=False).loss.item()
        targets += count
    print(loss / targets)


if __name__ == "__main__":
    main()
