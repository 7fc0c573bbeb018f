import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_lora.audit.report.commands import audit_steps, filter_steps, review_name
from lightning_lora.datamodules.io import write_rows
from tests.helpers.audit_results import RUN, labelled_audit

pytestmark = pytest.mark.usefixtures("command_line")

AUDIT = labelled_audit()
CLEAN = replace(AUDIT, suspicion=np.zeros(30), redundant=set())


def commands(result, run=RUN, review=None):
    return [step.command for step in audit_steps(result, run, review)]


def test_a_review_adds_its_option_and_the_next_audit():
    assert commands(AUDIT) == [
        "lightning-lora repair run --output tickets_repaired.csv --deduplicate",
        "lightning-lora retrain run --deduplicate",
    ]
    assert commands(replace(AUDIT, redundant=set()), replace(RUN, has_evaluation_rows=False), "r.json") == [
        "lightning-lora repair run --output tickets_reviewed.csv --review r.json",
        "lightning-lora retrain run --review r.json --data.validation 0.1",
        "lightning-lora audit --config run/config.yaml --audit.trusted r.json",
    ]


def test_only_the_commands_that_can_work_are_given():
    assert commands(CLEAN) == []
    assert len(commands(CLEAN, review="r.json")) == 3
    assert [command and command.split()[1] for command in commands(AUDIT, replace(RUN, config=None), "r")] == [
        "repair",
        None,
    ]
    for source in (None, {"train": None}):
        from_python = replace(RUN, config=None, source=source)
        assert commands(AUDIT, from_python) == [step.command for step in filter_steps(from_python)] == [None]


def test_paths_reach_the_command_as_they_are():
    folder = "-my run's $(folder); `x`"
    run = replace(RUN, folder=folder, config=f"{folder}/config.yaml", trusted=['a, "b".csv', "é.json"])
    repair, _, audit = map(shlex.split, commands(AUDIT, run, "r.json"))
    assert Path(repair[2]) == Path(folder)
    assert not repair[2].startswith("-")
    assert Path(audit[3]) == Path(run.config)
    assert json.loads(audit[5]) == [*run.trusted, "r.json"]


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        (["my data.v2.JSONL"], ["my data.v2.JSONL"], "my_data_v2_repaired.JSONL"),
        (["-a[1].jsonl", "a_1_repaired.jsonl"], ["-a[1].jsonl"], "a_1_repaired_2.jsonl"),
        (["rows.jsonl/a.jsonl", "rows.jsonl/b.jsonl"], ["rows.jsonl"], "rows_repaired"),
        (["a.jsonl", "b.jsonl"], ["a.jsonl", "b.jsonl"], "data_repaired"),
        (["a.jsonl"], ["*.jsonl"], "data_repaired"),
        (["a.jsonl", "b.jsonl"], ["."], "../data_repaired"),
    ],
)
def test_the_output_is_a_new_name_that_the_source_can_be_written_to(tmp_path, monkeypatch, files, source, expected):
    for name in files:
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text('{"text": "a"}\n')
    monkeypatch.chdir(tmp_path / "work")
    output = Path(shlex.split(commands(AUDIT, replace(RUN, source={"train": source}))[0])[4])
    assert output.resolve() == Path(expected).resolve()
    assert write_rows(source, lambda row: True, output).kept


@pytest.mark.parametrize(
    ("source", "expected"), [("package:a.csv.gz", "a_repaired.csv.gz"), ("hf:o/n.v1", "n_repaired")]
)
def test_a_compressed_file_keeps_both_suffixes_and_a_hub_name_gets_a_folder(source, expected):
    assert f"--output {expected} " in commands(AUDIT, replace(RUN, source={"train": [source]}))[0]


def test_each_run_has_its_own_name_for_a_review():
    names = [review_name(AUDIT, RUN), review_name(AUDIT, replace(RUN, folder="other")), review_name(CLEAN, RUN)]
    assert len(set(names)) == 3
    assert names[0] == review_name(labelled_audit(), RUN)
