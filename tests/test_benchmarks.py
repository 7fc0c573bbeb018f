"""Every benchmark runs at a toy size, on tiny models and generated rows, so that none falls behind the package.

The libraries that the benchmarks compare with are not installed here, so this package stands in for them.
"""

import csv
import importlib.util
import io
import json
import runpy
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from lightning_lora.cli import main
from tests.helpers import tiny

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "EleutherAI/pythia-70m": "gpt_neox",
    "openai-community/gpt2": "llama",
    "distilbert/distilgpt2": "llama",
    "google/flan-t5-small": "t5",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}
FEDERATED = {"INTENTS": 3, "ROWS": 16, "CLIENTS": 3, "ROUNDS": 1, "BETA": 10}
SELECTION = {
    "SIZES": dict.fromkeys(["emotion", "banking77", "dolly"], 8),
    "STEPS": 1,
    "MEASURED": 2,
    "TARGETS": 2,
    "SHARE": 0.3,
}
CAT = "--steps 1 --batch_size 2 --chunk_sizes 4 --options " + json.dumps(
    {"layers": 1, "width": 8, "heads": 1}, separators=",:"
)
TINY_LLAMA = LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
BANKING = "--data banking77 --scratch scratch"
FLOAT32 = "--precision 32-true"

# A command line, the constants that make it small, and a part of the last lines that it prints.
FIRST_TASKS = [
    (
        f"active_learning.py default {BANKING} --seeds 0 --epochs 1 {FLOAT32}",
        {"RANDOM_LABELS": 11, "QUERY_SIZE": 4},
        "| Mean | random |",
    ),
    (
        f"bad_rows.py consistent {BANKING} --without flagged",
        {"EPOCHS": 1, "QUERIES_PER_INTENT": 2, "INTENTS": 1},
        "| without flagged |",
    ),
    ("capture_overhead.py --data grammars/train.jsonl --steps 1", {}, "| EleutherAI/pythia-70m |"),
    (f"cat_quality.py text --data input.txt {CAT}", {}, "| cat | test |"),
    ("cat_speed.py generation --layers 1 --width 64", {"LENGTHS": (16, 32), "SIZES": (4,)}, "| CAT, chunks of 4 |"),
    ("data_scale.py --rows 5 10", {}, "| second | resident MB |"),
    (
        "datamodeling/run.py --data banking77 --retrainings made --subsets 3",
        {"job.ROWS": 12, "job.QUERIES": 2, "job.EPOCHS": 1},
        "| The row's loss |",
    ),
    ("distillation_cost.py loss", {"TARGETS": 4, "WIDTH": 8, "VOCABULARY": 32}, "| whole logits |"),
    (
        f"distillation_quality.py --data dolly/train.jsonl --scratch scratch --steps 1 --ways gkd {FLOAT32}",
        {"MEASURED": 2, "NEW_TOKENS": 2},
        "| gkd |",
    ),
    ("federated_cost.py merge", {"LAYER_WIDTH": 32}, "Relative difference"),
    (f"federated_quality.py aggregators {BANKING} --ways fedavg {FLOAT32}", FEDERATED, "| fedavg |"),
    ("fine_tuning_quality.py banking77 --data banking77", {}, "test/accuracy"),
    ("influence_quality.py groups --data grammars --seeds 0 --others dot", {"PROJECTION": 4}, "| 0 |"),
    ("influence_speed/run.py --job job --estimators dot --repeats 1", {}, "| `dot` | bergson |"),
    ("large_model.py", {"CONFIG": TINY_LLAMA, "TOKENS": 4, "SIDE": 4}, "| 4 |"),
    ("scoring_ranks.py --data grammars/train.jsonl --rows 4 --repeats 1", {}, "Times as fast"),
    (f"selection_quality.py s2l --data . --scratch scratch --seeds 0 {FLOAT32}", SELECTION, "| The full pool |"),
    ("selection_scale.py", {"ROWS": 60, "QUERY": 3}, "| k_center |"),
    ("store_scale.py synthetic --rows 40", {"QUERIES": 2, "CURVATURE_ROWS": 20}, "| 40 |"),
    (
        "training_speed/run.py --data . --sets dolly --rows 4 --validation-rows 1 --contenders ours trl-1",
        {},
        "| dolly | `trl-1` |",
    ),
    (
        "against_release.py HEAD --job job --data dolly/train.jsonl --training_rows 16 --data_rows 5 --repeats 1",
        {"ESTIMATORS": ("dot",), "install": lambda commit, folder: folder},
        "adapter_model.safetensors differ by 0e+00",
    ),
]
OTHER_TASKS = [
    (
        f"active_learning.py strategies {BANKING} --strategies badge less --epochs 1 {FLOAT32}",
        {"INTENTS": 4, "FEW_QUERY_SIZE": 3, "TARGETS": 2},
        "| `less` |",
    ),
    (
        f"bad_rows.py random {BANKING} --others ekfac --without",
        {"EPOCHS": 1, "QUERIES_PER_INTENT": 2, "INTENTS": 1},
        "| all rows |",
    ),
    (f"cat_quality.py recall {CAT}", {}, "| cat | test |"),
    ("cat_speed.py attention --width 64", {"LENGTHS": (16,), "SIZES": (4,)}, "| Chunks of 4 |"),
    (
        "distillation_cost.py step --data dolly/train.jsonl --steps 1",
        {"with_trl": lambda *_: (1.0, 1.0, 1.0)},
        "| ours |",
    ),
    ("federated_cost.py round --data banking77/train.csv --rounds 2", {"ROWS": 20}, "| fedavg |"),
    ("federated_cost.py memory --data banking77/train.csv --rounds 1", {"ROWS": 20, "CLIENT_COUNTS": (2, 4)}, "| 4 |"),
    (f"federated_quality.py conflict {BANKING} {FLOAT32}", FEDERATED, "| fedavg |"),
    (f"federated_quality.py shuffled {BANKING} {FLOAT32}", FEDERATED, " of 3 |"),
    ("fine_tuning_quality.py grammars --data grammars", {}, "test/rouge_l"),
    ("influence_quality.py demo --seeds 0", {}, "| 36 |"),
    (
        f"selection_quality.py less --data . --scratch scratch --seeds 0 --sources dolly {FLOAT32}",
        SELECTION,
        "| dolly |",
    ),
    ("store_scale.py ask --data banking77/train.csv", {"ASKED_ROWS": 8}, "| A new query |"),
]


@pytest.fixture
def workplace(bases, tmp_path, monkeypatch):
    """Work in a folder that has each data set, and a tiny model under the name of each real one."""
    monkeypatch.chdir(tmp_path)
    for name, architecture in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(bases[architecture])
    for name in ("banking77", "grammars", "emotion", "dolly", "job"):
        Path(name).mkdir()
    for split, count in (("train", 24), ("test", 4)):
        rows = tiny.records(count, seed=count)
        with Path(f"banking77/{split}.csv").open("w", newline="") as file:
            lines = [(f"{split} {number} {'abcd'[number % 4] * 3}", "abcd"[number % 4]) for number in range(count + 8)]
            csv.writer(file).writerows([("text", "category"), *lines])
        answers = [{"prompts": row["prompt"], "response": row["response"], "variation": row["kind"]} for row in rows]
        instructions = [{"instruction": row["prompt"], "context": "", "response": row["response"]} for row in rows]
        for name, records in (("grammars", answers), ("emotion", answers), ("dolly", instructions)):
            tiny.write_jsonl(Path(f"{name}/{split}.jsonl"), records)
        tiny.write_jsonl(Path(f"job/{split}.jsonl"), [{"text": row["prompt"]} for row in rows])
    Path("input.txt").write_text("ROMEO: some words.\n" * 40)
    base = AutoModelForCausalLM.from_pretrained(bases["gpt_neox"])
    get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).save_pretrained("job/adapter")


@contextmanager
def started_as(script, arguments):
    """Give a script the command line and the import path that it would have in a process of its own."""
    with (
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        # Several benchmarks have a module called `job`.
        outer_job = sys.modules.pop("job", None)
        try:
            yield
        finally:
            sys.modules.pop("job", None)
            if outer_job is not None:
                sys.modules["job"] = outer_job


def run_in_this_process(command, real_run=subprocess.run, **options):
    """Stand in for `subprocess.run`, where it would start Python and spend seconds on imports."""
    program, first, *arguments = map(str, command)
    if program != sys.executable:
        return real_run(command, **options)
    with redirect_stdout(io.StringIO()) as output:
        if first == "-m":
            with started_as(Path("lightning-lora"), []):
                main(arguments[1:])
        elif first == "-c":
            with started_as(BENCHMARKS / "-c", arguments[1:]):
                exec(arguments[0], {})
        else:
            script = Path(first)
            if script.name.startswith("with_"):
                script = script.with_name("with_lightning_lora.py")
                arguments = [argument for argument in arguments if not argument.startswith("--settings")]
            with started_as(script, [argument.replace("--ranks=2", "--ranks=1") for argument in arguments]):
                runpy.run_path(str(script), run_name="__main__")
    return subprocess.CompletedProcess(command, 0, output.getvalue(), "")


@pytest.mark.usefixtures("workplace")
@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
@pytest.mark.parametrize(
    ("command", "constants", "expected"),
    [
        *(pytest.param(*case, id=case[0].split(" --")[0]) for case in FIRST_TASKS),
        *(pytest.param(*case, id=case[0].split(" --")[0], marks=pytest.mark.soak) for case in OTHER_TASKS),
    ],
)
def test_a_benchmark_runs_to_its_last_line(command, constants, expected, monkeypatch, capsys):
    name, *arguments = command.split()
    script = BENCHMARKS / name
    monkeypatch.setattr(subprocess, "run", run_in_this_process)
    monkeypatch.setitem(sys.modules, "with_kronfluence", SimpleNamespace(scores=lambda *_: ()))
    with started_as(script, arguments):
        specification = importlib.util.spec_from_file_location(script.stem, script)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        module.apart = lambda work, *values: work(*values)
        for constant, value in constants.items():
            owner, _, attribute = constant.rpartition(".")
            monkeypatch.setattr(getattr(module, owner) if owner else module, attribute, value)
        module.main()
    assert expected in capsys.readouterr().out


def test_no_benchmark_is_left_out():
    scripts = {str(path.relative_to(BENCHMARKS)) for path in (*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("*/run.py"))}
    assert scripts - {"command.py"} == {command.split()[0] for command, _, _ in FIRST_TASKS}
