import doctest
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lightning_lora.cli import main
from lightning_lora.core import answer_metrics as answers
from lightning_lora.influence import datamodeling, metrics, scoring
from lightning_lora.selection import s2l
from tests.helpers import runs, tiny
from tests.helpers.processes import on_two_ranks

ROOT = Path(__file__).parents[1]
PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if re.search(r"^(lightning-lora|```python)", page.read_text(encoding="utf-8"), re.MULTILINE)
]
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "EleutherAI/pythia-70m": "gpt_neox",
    "openai-community/gpt2": "gpt2",
    "distilbert/distilgpt2": "llama",
    "google/flan-t5-small": "t5",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}


def test_the_wheel_holds_everything_under_one_name(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "lightning_logs"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--no-compile", "--target", site, source], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "lightning_lora"}

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    inner = {name / path for name in ("callbacks", "configs", "datamodules") for path in files(ROOT / name)}
    assert files(site / "lightning_lora") == files(ROOT / "lightning_lora") | inner


def test_importing_the_help_and_the_presets_need_no_torch_and_change_nothing(tmp_path):
    code = (
        "import os, sys; before = dict(os.environ); import lightning_lora.cli as cli;"
        "cli.main(['--help']); cli.main(['presets']); cli.main(['cache']); cli.main(['cache', 'clear']);"
        "assert 'torch' not in sys.modules and os.environ == before"
    )
    assert b"tokenize" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_lowest_versions_allowed_are_the_tested_ones():
    pins = dict(re.findall(r"^([\w-]+)==(\d+\.\d+)", (ROOT / "constraints.txt").read_text().lower(), re.MULTILINE))
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = dict(re.match(r"([\w-]+).*>=([\d.]+)", need).groups() for need in needs)
    assert lowest == {name: pins[name] for name in lowest}


@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_a_clean_install(tmp_path, source):
    def run(*command):
        environment = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HF_HUB_OFFLINE")
        }
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "venv", "clean")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("clean/bin/pip", "wheel", "--quiet", "--no-deps", package)
        (package,) = tmp_path.glob("*.whl")
    run("clean/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)
    run("clean/bin/lightning-lora", "fit", "--config", "demo")
    assert (tmp_path / "lightning_logs/version_0/influence/report.html").is_file()


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["page"](), "Run make format."


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.is_file(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page.name


@pytest.mark.parametrize("module", [answers, datamodeling, metrics, s2l, scoring])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed


def _command_in(folder, *arguments):
    os.chdir(folder)
    runs.command(*arguments)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_in_the_docs_run(page, bases, tmp_path, monkeypatch):
    """In order, on a tiny model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning-lora"])
    for name, rows in (("train", 12), ("validation", 3), ("test", 4), ("unwanted", 2)):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.records(rows, seed=rows))
    Path("labelled.csv").write_text("text,label\n" + "good,yes\nbad,no\n" * 5)
    Path("input.txt").write_text("ROMEO: some words.\n" * 20)
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", "")
    for name, architecture in STAND_INS.items():
        text = text.replace(name, bases[architecture])
    ran, names = 0, {}
    for language, block in re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
            ran += 1
        for line in block.splitlines() if language == "bash" else ():
            if line.startswith("lightning-lora") and "demo" not in line:
                arguments = shlex.split(line, comments=True)[1:]
                if "--trainer.devices" in line:
                    on_two_ranks(_command_in, tmp_path, *arguments, "--trainer.accelerator=cpu")
                else:
                    main(arguments)
                ran += 1
    assert ran
    has_weights = any(Path("lightning_logs/version_0", name).is_dir() for name in ("adapter", "model"))
    assert has_weights == (Path(page).stem not in ("data", "your-own-trainer"))
