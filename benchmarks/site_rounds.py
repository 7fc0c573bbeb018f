"""Measure what a round costs between real sites, and work out what it would cost for many sites and a large model.

`measure`: run a coordinator and three sites as processes on loopback, with TLS, and the same rounds as a simulation.
    They train MiniLM on 2,000 rows of 20 Banking77 intents, with the presets `classify` and `federated`.
`estimate`: work out the bytes and seconds of a round from an adapter's size, and from the speed of Flower's masks here.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`).
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

from harness import (
    add_scratch_argument,
    banking_intents,
    make_parser,
    print_header,
    print_row,
    read_csv,
    run_cli,
    run_cli_once,
    write_jsonl,
)
from safetensors.numpy import load_file

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 20
TRAINING_ROWS = 2000
SITES = ("lyon", "oslo", "rome")
FEDAVG = ["--federated.aggregator=fedavg"]
# The name of a federation -> the options of its simulation, and the further options of `deploy`.
FEDERATIONS = {"clustered": ([], []), "fedavg": (FEDAVG, []), "secure": (FEDAVG, ["--secure_aggregation"])}

# The inputs and outputs of the seven linear layers in each of Llama 2 7B's 32 blocks.
LARGE_LAYERS = 32 * [*4 * [(4096, 4096)], *3 * [(4096, 11008)]]
MASK_VALUES = 10**7


def write_rows(data: Path, scratch: Path) -> list[str]:
    """Deal the training rows out to the sites, and return the options of a simulated run on them."""
    _, rows, test_rows = banking_intents(data, INTENTS)
    (scratch / "rows").mkdir(parents=True, exist_ok=True)
    for index, site in enumerate(SITES):
        write_jsonl(scratch / f"rows/{site}.jsonl", rows[index : TRAINING_ROWS : len(SITES)])
    return [
        "--config=classify",
        "--config=federated",
        f"--model.model_name_or_path={MODEL}",
        f"--data.train={scratch}/rows/*.jsonl",
        f"--data.validation={write_jsonl(scratch / 'test.jsonl', test_rows)}",
        "--federated.partition=files",
        "--federated.contribution=false",
    ]


def run_federation(folder: Path, options: list[str]) -> Path:
    """Deploy and run a federation unless that is done already, and return the coordinator's run."""
    run = folder / "coordinator/lightning_logs/version_0"
    if (run / "adapter").exists():
        return run
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    run_cli("deploy", *options, f"--output={folder}", f"--address={address}", f"--min_sites={len(SITES)}")
    with ExitStack() as sites:
        for site in SITES:
            log = sites.enter_context((folder / f"{site}.log").open("w"))
            join = ["join", f"{folder}/sites/{site}", f"--data.train={folder.parent}/rows/{site}.jsonl"]
            process = subprocess.Popen([sys.executable, "-m", "lightning_lora", *join], stdout=log, stderr=log)
            sites.callback(process.wait)
            sites.callback(process.terminate)
        run_cli("coordinate", folder / "coordinator")
    return run


def largest_difference(first: Path, second: Path) -> float:
    """Return the largest difference between a weight of one run's adapter and the same weight of another's."""
    ours, theirs = (load_file(run / "adapter/adapter_model.safetensors") for run in (first, second))
    return max(float(abs(ours[name] - theirs[name]).max()) for name in ours)


def measure(arguments: argparse.Namespace) -> None:
    """Print each federation's traffic and time for a round, and how far its result is from the simulation's."""
    os.environ["OMP_NUM_THREADS"] = "1"  # The sites share this machine's cores.
    scratch = arguments.scratch.resolve()
    shared = [*write_rows(arguments.data, scratch), f"--federated.rounds={arguments.rounds}"]
    print_header("Federation", "MB up", "MB down", "Seconds", "Accuracy", "Simulated", "Largest difference")
    for name in arguments.federations:
        options, deploy_options = FEDERATIONS[name]
        simulated = run_cli_once(scratch / f"simulated_{bool(options)}", "fit", *shared, *options)
        run = run_federation(scratch / name, [*shared, *options, *deploy_options])
        rounds, simulated_rounds = (read_csv(each / "federated/rounds.csv") for each in (run, simulated))
        megabytes = [int(rounds[-1][f"federated/bytes_{way}"]) / len(SITES) / 1e6 for way in ("up", "down")]
        seconds = mean(float(line["federated/seconds"]) for line in rounds)
        accuracies = [float(lines[-1]["global/accuracy"]) for lines in (rounds, simulated_rounds)]
        print_row(name, *megabytes, f"{seconds:.1f}", *accuracies, f"{largest_difference(run, simulated):.1e}")


def seconds_per_masked_value() -> float:
    """Return the time that Flower takes here to draw one value of a mask."""
    import lightning_lora.flower  # noqa: F401 (this turns Flower's telemetry off)

    # isort: split
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    start = time.perf_counter()
    pseudo_rand_gen(bytes(32), 2**32, [(MASK_VALUES,)])
    return (time.perf_counter() - start) / MASK_VALUES


def estimate(arguments: argparse.Namespace) -> None:
    """Print a round's traffic, and the seconds that it needs besides training, for LoRA on all of a 7B model."""
    values = arguments.rank * sum(map(sum, LARGE_LAYERS))
    # Each site draws one mask for each site, and so does the coordinator, to take them off again.
    mask_seconds = 2 * arguments.sites * values * seconds_per_masked_value()
    # These are the bytes for each value that go up and down, as `measure` shows, and the seconds of the masks.
    federations = {"clustered": (4, 6, 0.0), "fedavg": (4, 4, 0.0), "secure": (8, 4, mask_seconds)}
    print(f"The adapter has {values:,} values.")
    print_header("Federation", "MB up", "MB down", "GB at the coordinator", "Seconds on its link", "Seconds of masks")
    for name, (up, down, masking) in federations.items():
        total = arguments.sites * values * (up + down)
        link_seconds = 8 * total / (arguments.gigabits * 1e9)
        cells = (values * up / 1e6, values * down / 1e6, total / 1e9, link_seconds, masking)
        print_row(name, *(f"{cell:.0f}" for cell in cells))


def main() -> None:
    parser = make_parser(__doc__)
    tasks = parser.add_subparsers(required=True)
    measuring = tasks.add_parser("measure")
    measuring.set_defaults(task=measure)
    measuring.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    add_scratch_argument(measuring)
    measuring.add_argument("--rounds", type=int, default=4)
    measuring.add_argument("--federations", nargs="+", choices=FEDERATIONS, default=list(FEDERATIONS))
    estimating = tasks.add_parser("estimate")
    estimating.set_defaults(task=estimate)
    estimating.add_argument("--sites", type=int, default=100)
    estimating.add_argument("--rank", type=int, default=8)
    estimating.add_argument("--gigabits", type=float, default=1.0, help="the speed of the coordinator's link")
    arguments = parser.parse_args()
    arguments.task(arguments)


if __name__ == "__main__":
    main()
