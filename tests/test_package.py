"""What is built and installed from the repository."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.helpers import ROOT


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


def test_the_lower_bounds_are_the_versions_that_test_lowest_installs():
    pins = dict(re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-lowest.txt").read_text(), re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["quantization"]]
    bounds = dict(match.groups() for need in needs if (match := re.match(r"([\w-]+).*>=([\d.]+)", need)))
    assert {"torch", "transformers", "lightning", "peft"} <= bounds.keys()
    assert not [name for name, bound in bounds.items() if not f"{pins[name]}.".startswith(f"{bound}.")]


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
    run("clean/bin/lightning-lora", "repair", "lightning_logs/version_0", "--output", "repaired.jsonl")
    assert "90 days" not in (tmp_path / "repaired.jsonl").read_text()


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["page"](), "Run make format."
