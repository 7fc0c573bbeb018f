"""Help, and the commands that need no model, do not import the slow libraries."""

import re
import subprocess
import sys

import pytest

from lightning_lora.cli import main
from lightning_lora.cli.usage import USAGE, ModelUsage

SCRIPT = """
import sys
from contextlib import suppress
from lightning_lora.cli import main
from lightning_lora.cli.usage import USAGE

for name in USAGE:
    with suppress(SystemExit):
        main([name, "--help"])
main(["presets"])
main(["cache"])
sys.exit(", ".join({"torch", "lightning", "transformers", "datasets"} & sys.modules.keys()) or 0)
"""


def test_help_presets_and_cache_import_no_slow_library():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert [name for name in USAGE if f"usage: lightning-lora {name}" not in result.stdout] == []


@pytest.mark.parametrize("name", ["generate", "export", "preview"])
def test_the_quick_help_lists_the_options_that_the_parser_has(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lightning-lora"])
    pages = []
    for flag in ("--help", "--trainer.help"):
        with pytest.raises(SystemExit) as stop:
            main([name, flag])
        assert stop.value.code == 0
        pages.append(capsys.readouterr().out)
    quick, full = pages
    assert isinstance(USAGE[name], ModelUsage)
    flags = set(re.findall(r"^  (--\w+)", quick, re.MULTILINE))
    assert {"--ckpt_path", "--federated", *(option.flag for option in USAGE[name].options)} <= flags
    assert [flag for flag in flags if flag not in full] == []
    assert "--trainer.max_epochs" in full
