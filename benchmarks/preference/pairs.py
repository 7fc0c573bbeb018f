"""The pairs that the preference benchmarks share, and the options that name them.

`--data` is `instruction-data-with-preference.json` of github.com/rasbt/LLMs-from-scratch, in
`ch07/04_preference-tuning-with-dpo` (Sebastian Raschka). Its 1,100 pairs are model-generated, and the politer reply
is the chosen one.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

from harness import Rows, read_json

VALIDATION_SHARE = 0.1
TEST_SHARE = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that every preference benchmark has."""
    parser.add_argument("--data", type=Path, required=True, help="the JSON file of pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model to train")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true", help="the precision")


def split_pairs(path: Path) -> dict[str, Rows]:
    """Return a fixed split of the pairs whose replies differ. Settings are chosen on `validation`, never on `test`."""
    pairs = [
        {
            "prompt": f"{row['instruction']}\n\n{row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in read_json(path)
        if row["chosen"] != row["rejected"]
    ]
    random.Random(0).shuffle(pairs)
    tests = round(TEST_SHARE * len(pairs))
    held_out = tests + round(VALIDATION_SHARE * len(pairs))
    return {"test": pairs[:tests], "validation": pairs[tests:held_out], "train": pairs[held_out:]}
