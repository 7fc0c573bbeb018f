"""Compare DPO in lightning_lora with TRL's `DPOTrainer`: the first losses, speed and memory, and held-out accuracy.

- `losses` trains on one batch again and again, so that the order of the pairs plays no part.
- `speed` times one epoch, with the reference's pass, on the pairs as they are. It then times longer pairs, joined
  from those, with prompts nearly four times as long as their replies. The ratios are to the fastest TRL contender.
  Which one is fastest depends on the machine, so try them all first with `--contenders all --rows 48`.
- `quality` trains as the preset does, and measures both libraries' adapters with the same code.

`pairs.py` describes the data. This file imports nothing large, as a child's peak memory starts from its parent's.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

from harness import (
    Rows,
    add_scratch_argument,
    call_in_new_process,
    load_or_compute,
    make_parser,
    mean_and_range,
    print_header,
    print_progress,
    print_row,
)
from pairs import add_arguments, split_pairs
from trainers import PAIRS_PER_UPDATE, Job, evaluate, prepare, train_ours, train_trl

GROUPED = {"train_sampling_strategy": "group_by_length"}
# The number in a TRL name is the pairs in a batch. TRL accumulates smaller batches into updates of 8.
CONTENDERS: dict[str, tuple[Callable[[Job], Any], dict[str, Any]]] = {
    "ours": (train_ours, {}),
    "ours-without-onednn": (train_ours, {"onednn": False}),
    "ours-checkpointed": (train_ours, {"activation_checkpointing": True}),
    "trl-1": (train_trl, {"per_device_train_batch_size": 1}),
    "trl-2": (train_trl, {"per_device_train_batch_size": 2}),
    "trl-2-grouped": (train_trl, {"per_device_train_batch_size": 2} | GROUPED),
    "trl-4-grouped": (train_trl, {"per_device_train_batch_size": 4} | GROUPED),
    "trl-8-grouped": (train_trl, GROUPED),
    "trl-4-precomputed": (train_trl, {"per_device_train_batch_size": 4, "precompute_ref_log_probs": True} | GROUPED),
}
PRESET_EPOCHS = 1
FIRST_UPDATES = 6
LONG_PROMPT_WORDS = 3.7
"""A long prompt has this many words for each word of a reply."""


def train(arguments: argparse.Namespace, contender: str, folder: Path, epochs: int, seed: int = 0, **extra: Any) -> Any:
    """Train with one contender in a new process, unless that was done, and return its result."""
    function, settings = CONTENDERS[contender]
    job = Job(folder, folder / contender, arguments.precision, epochs, seed, settings | extra)
    result = load_or_compute(folder / f"{contender}.json", lambda: call_in_new_process(function, job))
    print_progress(f"{folder.name} {contender}: {result['pairs_per_second']:.2f} pairs/s")
    return result


def prepare_once(arguments: argparse.Namespace, name: str, pairs: Rows, seed: int = 0) -> tuple[Path, float]:
    """Return a job's folder, and how many times as long as the replies its prompts are."""
    folder = arguments.scratch / name
    return folder, load_or_compute(
        folder / "ratio.json", lambda: call_in_new_process(prepare, folder, arguments.model, pairs, seed)
    )


def compare_losses(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    folder, _ = prepare_once(arguments, "losses", splits["train"][:PAIRS_PER_UPDATE])
    print_header("Library", *(f"Update {number + 1}" for number in range(FIRST_UPDATES)))
    # The libraries' warm-ups are one step apart, so there is none.
    for contender, no_warmup in {"ours": {"warmup_fraction": 0}, "trl-1": {"warmup_steps": 0}}.items():
        losses = train(arguments, contender, folder, FIRST_UPDATES, **no_warmup)["losses"]
        print_row(contender.partition("-")[0], *(f"{loss:.5f}" for loss in losses))


def with_long_prompts(pairs: Rows, words_per_reply_word: float) -> Rows:
    """Return pairs with longer replies, each joined from four, and with prompts that are longer still."""
    joined = []
    filler = " ".join(pair["prompt"] for pair in pairs).split()
    for start in range(0, len(pairs) - 3, 4):
        group = pairs[start : start + 4]
        replies = {name: " ".join(pair[name] for pair in group) for name in ("chosen", "rejected")}
        words = round(words_per_reply_word * sum(len(reply.split()) for reply in replies.values()) / 2)
        joined.append({"prompt": " ".join((filler[start:] + filler)[:words]), **replies})
    return joined


def compare_speed(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    pairs = splits["train"][: arguments.rows]
    sets = {"public": pairs, "long prompts": with_long_prompts(pairs, LONG_PROMPT_WORDS)}
    print_header("Pairs", "Prompt / reply", "Contender", "Pairs/s", "Speed / TRL", "Peak GB", "Memory / TRL")
    for name, rows in sets.items():
        folder, ratio = prepare_once(arguments, name, rows)
        results = {contender: train(arguments, contender, folder, 1) for contender in arguments.contenders}
        peers = (result for contender, result in results.items() if contender.startswith("trl"))
        fastest = max(peers, key=lambda result: result["pairs_per_second"])
        for contender, result in results.items():
            speed, memory = result["pairs_per_second"], result["peak_memory_bytes"]
            figures = speed, speed / fastest["pairs_per_second"], memory / 1e9, memory / fastest["peak_memory_bytes"]
            print_row(name, f"{ratio:.1f}", f"`{contender}`", *(f"{figure:.2f}" for figure in figures))


def compare_quality(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    names = ("accuracy", "loss", "chosen_log_prob")
    print_header("Contender", *names)
    for contender in arguments.contenders:
        metrics = []
        for seed in arguments.seeds:
            folder, _ = prepare_once(arguments, f"seed {seed}", splits["train"], seed)
            train(arguments, contender, folder, PRESET_EPOCHS, seed)
            measure = partial(call_in_new_process, evaluate, folder / contender, splits["test"], arguments.precision)
            metrics.append(load_or_compute(folder / f"{contender}.test.json", measure))
        print_row(f"`{contender}`", *(mean_and_range([each[name] for each in metrics]) for name in names))


def main() -> None:
    parts = {"losses": compare_losses, "speed": compare_speed, "quality": compare_quality}
    parser = make_parser(__doc__)
    parser.add_argument("part", choices=parts, help="what to compare")
    add_arguments(parser)
    add_scratch_argument(parser)
    parser.add_argument("--rows", type=int, default=96, help="the number of pairs to time")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds of the quality runs")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=[*CONTENDERS, "all"],
        default=["ours", "trl-1"],
        help="the contenders to run",
    )
    arguments = parser.parse_args()
    if "all" in arguments.contenders:
        arguments.contenders = list(CONTENDERS)
    if arguments.part == "speed" and not any(name.startswith("trl") for name in arguments.contenders):
        parser.error("--contenders needs one whose name starts with trl-, to compare the others with")
    parts[arguments.part](arguments, split_pairs(arguments.data))


if __name__ == "__main__":
    main()
