"""Imports point down the table in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

from tests.helpers import ROOT

LAYERS = [
    "__main__ flower_app",
    "cli",
    "flower",
    "auditing retraining sites",
    "callbacks",
    "__init__ modules",
    "results serving training",
    "datamodules",
    "runtime",
    "preference selection",
    "distillation federated influence privacy",
    "audit",
    "pages",
    "models",
    "cat gradients",
    "cache devices",
    "compat",
    "configs core",
    "errors",
]
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["lightning_lora", "callbacks", "configs", "datamodules"])
def test_no_import_points_up_and_no_method_imports_lightning(folder):
    faults = []
    for path in (ROOT / folder).rglob("*.py"):
        own = Path(path.relative_to(ROOT).parts[folder == "lightning_lora"]).stem
        for package, part, *rest in (f"{name}.".split(".") for name in imports(path)):
            is_up = package == "lightning_lora" and own not in (part, "__init__") and DEPTHS.get(part, 0) <= DEPTHS[own]
            may_use_lightning = DEPTHS[own] <= DEPTHS["runtime"] or path.match("compat/lightning.py")
            uses_lightning = package in LIGHTNING or (part, *rest[:1]) == ("compat", "lightning")
            if is_up or (package == "flwr" and own != "flower") or (uses_lightning and not may_use_lightning):
                faults.append(f"{path.relative_to(ROOT)} imports {package}.{part}")
    assert not faults
