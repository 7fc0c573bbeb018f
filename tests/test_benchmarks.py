"""Run every benchmark at a toy size, on tiny models and generated rows, so that none falls behind the package.

The libraries that the benchmarks compare with are not installed here, so lightning_lora stands in for them.
"""

import csv
import importlib.util
import io
import json
import runpy
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from lightning_lora.cli import main
from tests.helpers import tiny

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

# The name of a real model -> the architecture of the tiny model that stands in for it.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "EleutherAI/pythia-70m": "gpt_neox",
    "openai-community/gpt2": "llama",
    "distilbert/distilgpt2": "llama",
    "google/flan-t5-small": "t5",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}

# Flags that several commands share.
BANKING = "--data banking77 --scratch scratch"
LABEL_DATA = "--banking77 banking77 --agnews news --seeds 0"
PAIRS = "--data pairs.json --scratch scratch"
FLOAT32 = "--precision 32-true"
TINY_CAT = f"--scratch scratch --steps 1 --seeds 0 --models cat {FLOAT32}"

# Constants that several tasks of one script share.
SMALL_FAULT = {"EPOCHS": 1, "QUERIES_PER_INTENT": 2, "FAULTY_INTENTS": 1}
SMALL_LABEL_FAULTS = {"label_faults.INTENTS": 2, "label_faults.FAULTY_INTENTS": 1, "label_faults.TRUSTED_ROWS": 4}
SMALL_FEDERATION = {"INTENTS": 3, "TRAINING_ROWS": 16, "CLIENTS": 3, "ROUNDS": 1, "DIRICHLET_BETA": 10}
SMALL_POOL = {
    "POOL_ROWS": {"emotion": 8, "banking77": 8, "dolly": 8},
    "STEPS": 1,
    "EVALUATION_ROWS": 2,
    "LESS_TARGETS": 2,
    "SELECTED_FRACTION": 0.3,
}
TINY_SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TINY_LLAMA = LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


def _train_pairs(job):
    return sys.modules["trainers"].train_ours(replace(job, settings={}))


OURS_FOR_TRL = {"CONTENDERS": dict.fromkeys(["ours", "trl-1"], (_train_pairs, {}))}


@dataclass(frozen=True)
class Case:
    """One run of a benchmark.

    Attributes:
        command: The script and its arguments, separated by spaces.
        prints: A part of the last lines that the script prints.
        patches: Globals of the script to replace, mostly the constants that set its size. ``job.X`` is in ``job.py``.
        soak: Whether the case runs only with the soak tests. One task of each script runs every time.
    """

    command: str
    prints: str
    patches: dict = field(default_factory=dict)
    soak: bool = False


CASES = [
    Case(
        f"label_audit.py {LABEL_DATA}",
        prints="| News, 100 random rows trusted |",
        patches=SMALL_LABEL_FAULTS | {"with_cleanlab": lambda task, _: (task.labels > 0, task.labels)},
    ),
    Case(
        f"repair_quality.py {LABEL_DATA} --scratch scratch --tasks News --files trusted influence",
        prints="| News |",
        patches=SMALL_LABEL_FAULTS,
    ),
    Case(
        "reply_audit.py --data dolly/train.jsonl --scratch scratch --rows 12 --seeds 0 --faults swapped",
        prints="| swapped |",
    ),
    Case(
        "gpu_check.py --rows 9 --precisions 32-true",
        prints="| 32-true | Scoring, ekfac |",
        patches={"SIZES": TINY_SIZES, "MEDIAN_WORDS": 4},
    ),
    Case(f"preference/run.py losses {PAIRS}", prints="| trl | 0.69315 |", patches=OURS_FOR_TRL | {"FIRST_UPDATES": 2}),
    Case(f"preference/run.py speed {PAIRS}", prints="| long prompts |", patches=OURS_FOR_TRL, soak=True),
    Case(f"preference/run.py quality {PAIRS} --seeds 0", prints="| `trl-1` |", patches=OURS_FOR_TRL, soak=True),
    Case(f"preference/faults.py audit {PAIRS} --seeds 0", prints="| AUC |"),
    Case(f"preference/faults.py repair {PAIRS} --seeds 0", prints="| repaired |", soak=True),
    Case(f"preference/faults.py habit {PAIRS} --seeds 0", prints="| pairs, by the margin |", soak=True),
    Case("audit_scale.py --data banking77/train.csv --rows 40", prints="| 40 |"),
    Case(
        f"active_learning.py default {BANKING} --seeds 0 --epochs 1 --query_size 1 {FLOAT32}",
        prints="| twice |",
    ),
    Case(
        f"active_learning.py strategies {BANKING} --strategies badge less --epochs 1 {FLOAT32}",
        prints="| `less` |",
        patches={"INTENTS": 4, "SMALL_QUERY_SIZE": 3, "LESS_TARGETS": 2},
        soak=True,
    ),
    Case(
        "against_release.py HEAD --job job --data dolly/train.jsonl --training_rows 16 --data_rows 5 --repeats 1",
        prints="adapter_model.safetensors differ by 0e+00",
        patches={"ESTIMATORS": ("dot",), "install": lambda commit, folder: folder},
    ),
    Case(
        f"bad_rows.py consistent {BANKING} --without flagged",
        prints="| without flagged |",
        patches=SMALL_FAULT,
    ),
    Case(
        f"bad_rows.py random {BANKING} --others ekfac --without",
        prints="| all rows |",
        patches=SMALL_FAULT,
        soak=True,
    ),
    Case(
        "capture_overhead.py --data grammars/train.jsonl --steps 1",
        prints="| EleutherAI/pythia-70m |",
    ),
    Case(
        f"cat_quality.py text --data input.txt {TINY_CAT}",
        prints="| cat |",
        patches={"TEST_CHARACTERS": 300},
    ),
    Case(
        f"cat_quality.py recall {TINY_CAT}",
        prints="| cat |",
        soak=True,
    ),
    Case(
        "cat_speed.py generation --layers 1 --width 64",
        prints="| CAT, chunks of 4 |",
        patches={"LENGTHS": (16, 32), "CHUNK_SIZES": (4,)},
    ),
    Case(
        "cat_speed.py attention --width 64",
        prints="| Chunks of 4 |",
        patches={"LENGTHS": (16,), "CHUNK_SIZES": (4,)},
        soak=True,
    ),
    Case(
        "data_scale.py --rows 5 10",
        prints="| second | resident MB |",
    ),
    Case(
        "datamodeling/run.py --data banking77 --retrainings made --subsets 3",
        prints="| The row's loss |",
        patches={"job.TRAINING_ROWS": 12, "job.QUERIES_PER_SPLIT": 2, "job.EPOCHS": 1},
    ),
    Case(
        "distillation_cost.py loss",
        prints="| whole logits |",
        patches={"TARGET_TOKENS": 4, "WIDTH": 8, "VOCABULARY": 32},
    ),
    Case(
        "distillation_cost.py step --data dolly/train.jsonl --steps 1",
        prints="| ours |",
        patches={"measure_trl_step": lambda *_: namedtuple("Measurement", "seconds gigabytes loss")(1.0, 1.0, 1.0)},
        soak=True,
    ),
    Case(
        f"distillation_quality.py --data dolly/train.jsonl --scratch scratch --steps 1 --seeds 1 --ways gkd {FLOAT32}",
        prints="| gkd |",
        patches={"EVALUATION_ROWS": 2, "MAX_NEW_TOKENS": 2},
    ),
    Case(
        "federated_cost.py merge",
        prints="Relative difference",
        patches={"LAYER_WIDTH": 32},
    ),
    Case(
        "federated_cost.py round --data banking77/train.csv --rounds 2",
        prints="| fedhft |",
        patches={"TRAINING_ROWS": 20},
        soak=True,
    ),
    Case(
        "federated_cost.py memory --data banking77/train.csv --rounds 1",
        prints="| 4 |",
        patches={"TRAINING_ROWS": 20, "CLIENT_COUNTS": (2, 4)},
        soak=True,
    ),
    Case(
        f"federated_quality.py aggregators {BANKING} --seeds 0 --ways fedavg {FLOAT32}",
        prints="| fedavg |",
        patches=SMALL_FEDERATION,
    ),
    Case(
        f"federated_quality.py conflict {BANKING} --seeds 0 --ways fedavg {FLOAT32}",
        prints="| fedavg |",
        patches=SMALL_FEDERATION,
        soak=True,
    ),
    Case(
        f"federated_quality.py shuffled {BANKING} --seeds 0 {FLOAT32}",
        prints=" of 3 |",
        patches=SMALL_FEDERATION,
        soak=True,
    ),
    Case(
        "fine_tuning_quality.py banking77 --data banking77",
        prints="test/accuracy",
    ),
    Case(
        "fine_tuning_quality.py grammars --data grammars",
        prints="test/rouge_l",
        soak=True,
    ),
    Case(
        "influence_quality.py groups --data grammars --seeds 0 --others dot",
        prints="| 0 |",
        patches={"PROJECTION": 4},
    ),
    Case(
        "influence_quality.py demo --seeds 0",
        prints="| 36 |",
        soak=True,
    ),
    Case(
        "influence_speed/run.py --job job --estimators dot --repeats 1",
        prints="| `dot` | bergson |",
    ),
    Case(
        "large_model.py",
        prints="| 4 |",
        patches={"CONFIG": TINY_LLAMA, "TOKENS": 4, "PROJECTION": 4},
    ),
    Case(
        "scoring_ranks.py --data grammars/train.jsonl --rows 4 --repeats 1",
        prints="Times as fast",
    ),
    Case(
        f"selection_quality.py s2l --data . --scratch scratch --seeds 0 --ways s2l full_pool {FLOAT32}",
        prints="| full_pool |",
        patches=SMALL_POOL,
    ),
    Case(
        f"selection_quality.py less --data . --scratch scratch --seeds 0 --sources dolly {FLOAT32}",
        prints="| dolly |",
        patches=SMALL_POOL,
        soak=True,
    ),
    Case(
        f"private_training.py accuracy {BANKING} --seeds 0 --epsilons 8 --epochs 1",
        prints="| 8 |",
        patches={"INTENTS": 3},
    ),
    Case(
        f"private_training.py speed {BANKING} --updates 1 --repeats 1 --modes hooks ghost --accumulations 2",
        prints="| Opacus `ghost`, 32 rows a pass |",
        patches={"INTENTS": 3},
        soak=True,
    ),
    Case(
        f"private_training.py secret {BANKING} --seeds 0 --epsilons 8 --epochs 1",
        prints="| Epsilon 8 |",
        patches={"INTENTS": 3, "OTHER_SECRETS": 3},
        soak=True,
    ),
    Case("site_rounds.py estimate", prints="| secure | 160 | 80 | 24 |", patches={"MASK_VALUES": 100}),
    Case(
        "site_rounds.py measure --data banking77 --scratch scratch --rounds 1 --federations fedavg",
        prints="| fedavg |",
        patches={"INTENTS": 3},
        soak=True,
    ),
    Case(
        "selection_scale.py",
        prints="| k_center |",
        patches={"BASE_ROWS": 60, "QUERY_SIZE": 3},
    ),
    Case(
        "store_scale.py synthetic --rows 40",
        prints="| 40 |",
        patches={"QUERIES": 2, "CURVATURE_ROWS": 20},
    ),
    Case(
        "store_scale.py ask --data banking77/train.csv",
        prints="| A new query |",
        patches={"CAPTURED_ROWS": 8},
        soak=True,
    ),
    Case(
        "training_speed/run.py --data . --sets dolly --rows 4 --validation-rows 1 --contenders ours trl-1",
        prints="| dolly | `trl-1` |",
    ),
]


def write_data_sets(split, count):
    """Write one split of every data set into the working folder, with the columns that the real set has."""
    with Path(f"banking77/{split}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "category"])
        for number in range(count + 8):
            intent = "abcd"[number % 4]
            writer.writerow([f"{split} {number} {intent * 3}", intent])

    rows = tiny.records(count, seed=count)
    grouped = [{"prompts": row["prompt"], "response": row["response"], "variation": row["kind"]} for row in rows]
    instructions = [{"instruction": row["prompt"], "context": "", "response": row["response"]} for row in rows]
    texts = [{"text": row["prompt"]} for row in rows]
    for name, records in {"grammars": grouped, "emotion": grouped, "dolly": instructions, "job": texts}.items():
        tiny.write_jsonl(Path(f"{name}/{split}.jsonl"), records)


@pytest.fixture
def benchmark_inputs(bases, tmp_path, monkeypatch):
    """Work in a folder that has each data set, and a tiny model under the name of each real one."""
    monkeypatch.chdir(tmp_path)
    for name, architecture in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(bases[architecture])
    for name in ("banking77", "grammars", "emotion", "dolly", "job", "news"):
        Path(name).mkdir()
    write_data_sets("train", 24)
    write_data_sets("test", 4)
    news = [f"story {number},{'ab'[number % 2]},{'ab'[number % 2 or number % 3 == 0]}" for number in range(60)]
    for split in ("train", "test"):
        Path(f"news/{split}.csv").write_text("\n".join(["text,label,original_label", *news]))
    pairs = [pair | {"instruction": pair["prompt"], "input": ""} for pair in tiny.pairs(24)]
    Path("pairs.json").write_text(json.dumps(pairs))
    Path("input.txt").write_text("ROMEO: some words.\n" * 40)
    base = AutoModelForCausalLM.from_pretrained(bases["gpt_neox"])
    get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).save_pretrained("job/adapter")


@contextmanager
def script_environment(script, arguments):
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


def run_script(script, arguments):
    """Run a script as `__main__`, with our library in place of another, and one rank in place of two."""
    if script.name.startswith("with_"):
        script = script.with_name("with_lightning_lora.py")
        arguments = [argument for argument in arguments if not argument.startswith("--settings")]
    arguments = [argument.replace("--ranks=2", "--ranks=1") for argument in arguments]
    with script_environment(script, arguments):
        runpy.run_path(str(script), run_name="__main__")


def run_in_this_process(command, real_run=subprocess.run, **options):
    """Stand in for `subprocess.run`, where it would start Python and spend seconds on imports."""
    program, first, *arguments = map(str, command)
    if program != sys.executable:
        return real_run(command, **options)
    with redirect_stdout(io.StringIO()) as output:
        if first == "-m":
            with script_environment(Path("lightning-lora"), []):
                main(arguments[1:])
        elif first == "-c":
            with script_environment(BENCHMARKS / "-c", arguments[1:]):
                exec(arguments[0], {})
        else:
            run_script(Path(first), arguments)
    return subprocess.CompletedProcess(command, 0, output.getvalue(), "")


def import_script(script):
    """Return a new module for a script, without running its `main`."""
    specification = importlib.util.spec_from_file_location(script.stem, script)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def as_parameter(case):
    """Return a case as a pytest parameter that is named after its script and task."""
    return pytest.param(case, id=case.command.split(" --")[0], marks=pytest.mark.soak if case.soak else ())


@pytest.mark.usefixtures("benchmark_inputs")
@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
@pytest.mark.parametrize("case", [as_parameter(case) for case in CASES])
def test_a_benchmark_runs_to_its_last_line(case, monkeypatch, capsys):
    name, *arguments = case.command.split()
    script = BENCHMARKS / name
    monkeypatch.setattr(subprocess, "run", run_in_this_process)
    monkeypatch.setitem(sys.modules, "with_kronfluence", SimpleNamespace(scores=lambda *_: ()))
    with script_environment(script, arguments):
        module = import_script(script)
        # A new process would import the script again, without the patches.
        module.call_in_new_process = lambda function, *values: function(*values)
        for target, value in case.patches.items():
            owner, _, attribute = target.rpartition(".")
            monkeypatch.setattr(sys.modules[owner] if owner else module, attribute, value)
        module.main()
    assert case.prints in capsys.readouterr().out


def test_no_benchmark_is_left_out():
    paths = (path for pattern in ("*.py", "*/run.py", "*/faults.py") for path in BENCHMARKS.glob(pattern))
    scripts = {str(path.relative_to(BENCHMARKS)) for path in paths}
    assert scripts - {"harness.py", "label_faults.py"} == {case.command.split()[0] for case in CASES if not case.soak}
