"""Every example in the package's docstrings runs, and prints what it shows."""

import doctest
import re
from importlib import import_module

import pytest

from tests.helpers import ROOT


def count_examples():
    """Return the number of examples in each module that has any, by the module's installed name.

    pytest's ``--doctest-modules`` would import the top-level folders a second time, outside ``lightning_lora``.
    """
    counts = {}
    for folder in ("lightning_lora", "callbacks", "configs", "datamodules"):
        package = () if folder == "lightning_lora" else ("lightning_lora",)
        for path in sorted((ROOT / folder).rglob("*.py")):
            prompts = re.findall(r"^\s*>>> ", path.read_text(encoding="utf-8"), re.MULTILINE)
            if prompts:
                name = ".".join(package + path.relative_to(ROOT).with_suffix("").parts)
                counts[name.removesuffix(".__init__")] = len(prompts)
    return counts


EXAMPLE_COUNTS = count_examples()


@pytest.mark.parametrize("name", EXAMPLE_COUNTS)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(import_module(name), verbose=False)
    assert result.attempted == EXAMPLE_COUNTS[name]
    assert not result.failed
