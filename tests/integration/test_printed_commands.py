"""Each command that a report shows runs as it is, on tiny models."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest

from lightning_lora.cli import main
from tests.helpers import tiny
from tests.helpers.browser import save_review, shown_commands, texts
from tests.helpers.generated_rows import labelled_records
from tests.helpers.outputs import read_csv

pytestmark = [pytest.mark.usefixtures("command_line"), pytest.mark.filterwarnings("ignore::UserWarning")]

QUICK = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
RUN = Path("my runs/lightning_logs/version_0")


def run_commands(page):
    """Run the commands that the page shows, and return their names."""
    commands = [shlex.split(command) for command in shown_commands(page)]
    for program, name, *arguments in commands:
        assert program == "lightning-lora"
        main([name, *arguments, *(["--seeds=1", *QUICK] if name == "retrain" else [])])
    return [name for _, name, *_ in commands]


def test_the_commands_of_an_audit_run_before_and_after_a_review(bases, open_page, tmp_path):
    rows = [(f"{kind * 6} {'k' * number}", kind) for kind in "abc" for number in range(1, 11)]
    with Path("my rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows, rows[0]])
    model = f"--model.model_name_or_path={bases['bert']}"
    main(["audit", model, "--data.train=my rows.csv", "--trainer.default_root_dir=my runs"])
    page = open_page((RUN / "audit/report.html").read_text(encoding="utf-8"))
    assert run_commands(page) == ["repair", "retrain"]

    for line, keys in ((3, "cb\n"), (14, "d"), (25, "r")):
        page.get_by_label("Search the rows").fill(f"line:{line}")
        assert tuple(texts(page, "#rows dd")) == rows[line - 2]
        page.locator("#rows summary").click()
        page.keyboard.type(keys)
    save_review(page, tmp_path)
    assert run_commands(page) == ["repair", "retrain", "audit"]
    labels = {line["text"]: line["label"] for line in read_csv(Path("my_rows_reviewed.csv"))}
    assert [labels.get(rows[row][0]) for row in (1, 12, 23)] == ["b", None, "c"]

    page = open_page((RUN.with_name("version_1") / "audit/report.html").read_text(encoding="utf-8"))
    page.get_by_label("Kind of rows").select_option(label="Already checked")
    assert sorted(texts(page, "#rows .place b")) == ["1", "12", "23"]
    page.locator("#rows summary").first.click()
    page.keyboard.type("r")  # This overrules the first review, which the next audit is given too.
    save_review(page, tmp_path)
    main(shlex.split(shown_commands(page)[-1])[1:])
    assert (
        len([line for line in read_csv(RUN.with_name("version_2") / "audit/rows.csv") if line["suspicion"] == "0"]) >= 2
    )


def test_the_commands_of_an_influence_run_without_an_audit_run(base, train_file, open_page):
    unwanted = tiny.write_jsonl(Path("unwanted.jsonl"), tiny.records(2))
    options = [f"--model.model_name_or_path={base}", f"--data.train={train_file}", "--trainer.default_root_dir=my runs"]
    options += [f"--influence.queries={unwanted}", "--influence.query_kind=unwanted", "--influence.flag=3"]
    main(["fit", "--config=finetune", "--config=influence", "--influence.estimator=[dot, repsim]", *options, *QUICK])
    first, second = (
        open_page((RUN / name / "report.html").read_text("utf-8")) for name in ("influence", "influence/repsim")
    )
    assert run_commands(first) == ["filter", "retrain"]
    Path("train_filtered.jsonl").unlink()
    assert run_commands(second) == ["filter"]
    lines = Path(train_file).read_text().splitlines()
    kept = [lines[int(line["row"])] for line in read_csv(RUN / "influence/repsim/rows.csv") if line["flagged"] == "0"]
    assert Path("train_filtered.jsonl").read_text().splitlines() == kept

    # A model that no run has trained can be scored, but its training cannot be repeated.
    main(["influence", f"--model.adapter={shutil.copytree(RUN / 'adapter', 'elsewhere/adapter')}", *options[1:]])
    assert run_commands(open_page((RUN.with_name("version_1") / "influence/report.html").read_text("utf-8"))) == [
        "filter"
    ]


@pytest.mark.parametrize(("validation", "name"), [("validation.jsonl", "influence"), ("0.3", "audit")])
def test_the_next_audit_of_a_training_has_the_same_evidence(bases, open_page, tmp_path, validation, name):
    tiny.write_jsonl(Path("train.jsonl"), labelled_records(12))
    tiny.write_jsonl(Path("validation.jsonl"), labelled_records(3, seed=1))
    options = [f"--model.model_name_or_path={bases['bert']}", "--data.train=train.jsonl"]
    options += [f"--data.validation={validation}", "--trainer.default_root_dir=my runs"]
    main(["fit", "--config=classify", "--config=influence", *options, *QUICK])
    page = open_page((RUN / "audit/report.html").read_text(encoding="utf-8"))
    page.locator("#rows summary").first.click()
    page.keyboard.type("r")
    save_review(page, tmp_path)
    arguments = shlex.split(shown_commands(page)[-1])[1:]
    assert arguments[0] == name
    main(arguments)
    first, second = (
        json.loads((run / "audit/manifest.json").read_text())["evidence"] for run in (RUN, RUN.with_name("version_1"))
    )
    assert second == [*first[:-1], "1 trusted row", first[-1]]
