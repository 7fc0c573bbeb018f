import json
import math
import shutil
from pathlib import Path

import pytest

from lightning_lora import LoRAClassifier
from lightning_lora.cli import main
from lightning_lora.core.files import write_csv
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from tests.helpers import runs, tiny
from tests.helpers.audited_runs import save_audit_of, write_review
from tests.helpers.outputs import read_adapter, read_csv
from tests.helpers.reference import assert_near

pytestmark = pytest.mark.usefixtures("command_line")

RUN = runs.FIRST_RUN
QUIET = ["--trainer.max_epochs=1", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]


@pytest.fixture
def classify(bases):
    """The arguments of a classifier's ``fit`` on 16 rows."""
    write_csv(Path("train.csv"), [{"text": f"text {row}", "label": "abc"[row % 3]} for row in range(16)])
    model = f"--model.model_name_or_path={bases['bert']}"
    return ["fit", "--config=classify", model, "--data.train=train.csv", "--data.batch_size=4", *QUIET]


def audit_without_training(fit, flagged, capsys, **found):
    """Leave a run in the folder ``run`` that has options and an audit, and no weights."""
    with pytest.raises(SystemExit):
        main([*fit, "--print_config"])
    save_audit_of("train.csv", flagged, **found)
    Path("run/config.yaml").write_text(capsys.readouterr().out)


def read_check(run):
    return json.loads(Path(run, "retraining/check.json").read_text())


def refusal(capsys, *args):
    with pytest.raises(SystemExit):
        main(list(args))
    return capsys.readouterr().err


def test_the_arms_have_all_rows_the_repaired_rows_and_as_many_random_changes(classify, monkeypatch, capsys):
    fit = [*classify, "--data.validation=0.25"]
    audit_without_training(fit, {0: "b", 1: "c", 2: "a", 4: None, 5: "b"}, capsys, duplicate_of={9: 6}, redundant={9})
    options = ["run", "--review", write_review("review.json", {5: "keep", 7: "a", 8: "drop"}), "--deduplicate"]
    main(["repair", *options, "--output=repaired.csv"])
    repaired = {int(line["text"].split()[1]): "abc".index(line["label"]) for line in read_csv("repaired.csv")}

    seen = {}
    make_batch = TokenizedRows.batch

    def on_fit_start(_):
        seen[len(seen)] = {"train": {}, "validation": {}}

    def recorded_batch(rows, ids):
        batch = make_batch(rows, ids)
        if seen:
            seen[len(seen) - 1]["validation" if len(rows) == 4 else "train"] |= zip(
                ids, batch["labels"].tolist(), strict=False
            )
        return batch

    with monkeypatch.context() as patch:
        patch.setattr(LoRAClassifier, "on_fit_start", on_fit_start)
        patch.setattr(TokenizedRows, "batch", recorded_batch)
        main(["retrain", *options, "--seeds=2"])

    held_out = seen[0]["validation"]
    original = {row: row % 3 for row in range(16) if row not in held_out}
    expected = {row: label for row, label in repaired.items() if row not in held_out}
    assert all(training["validation"] == {row: row % 3 for row in held_out} for training in seen.values())
    assert [seen[number]["train"] for number in (0, 1, 3, 4)] == [original, expected] * 2
    relabelled = len(expected.items() - original.items())
    for control in (seen[2]["train"], seen[5]["train"]):
        assert (len(control), len(control.items() - original.items())) == (len(expected), relabelled)
    assert seen[2]["train"] != seen[5]["train"]

    check = read_check("run")
    assert (check["version"], check["seeds"], list(check["verdicts"])) == (2, [0, 1], ["val/accuracy"])
    assert (check["dropped"], check["relabelled"]) == (len(original) - len(expected), relabelled)
    assert relabelled
    printed = capsys.readouterr()
    assert f"{check['metrics']['val/loss']['repaired']['mean']:.4g} +/- " in printed.out
    assert "leaves out the repair of" in printed.err
    assert "Those share its faults" in printed.err

    main([*fit, "--seed_everything=1"])
    assert_near(read_adapter(Path(check["runs"]["all_rows"][1])), read_adapter(RUN), 0)


@pytest.mark.parametrize(
    ("flagged", "options", "message"),
    [
        ({0: "b"}, [], "no rows to measure the models on"),
        ({}, ["--data.test=train.csv"], "has no training row to repair"),
        ({0: "b"}, ["--seeds=0"], "--seeds is 0"),
    ],
)
def test_a_check_that_cannot_be_made_fails_before_training(classify, capsys, flagged, options, message):
    audit_without_training(classify, flagged, capsys)
    assert message in refusal(capsys, "retrain", "run", *options)
    assert not Path("run/retraining").exists()


@pytest.mark.parametrize("question", [["--response=b", "--unwanted"], []], ids=["unwanted", "own"])
def test_a_question_is_checked_by_training_as_the_run_that_it_was_about(classify, capsys, question):
    main([*classify, "--data.test=train.csv"])
    main(["ask", str(RUN), "--prompt=text 1", *question])
    asked = RUN.with_name("version_1")
    main(["retrain", str(asked), "--count=3", "--seeds=1"])

    check = read_check(asked)
    assert_near(read_adapter(Path(check["runs"]["all_rows"][0])), read_adapter(RUN), 0)
    (query,) = read_csv(asked / "influence/queries.csv")
    probability = check["metrics"]["unwanted/probability"]
    assert probability["all_rows"]["mean"] == pytest.approx(math.exp(-float(query["loss"])), rel=1e-4)
    assert probability["repaired"]["mean"] != probability["all_rows"]["mean"]
    assert len({arm["mean"] for arm in check["metrics"]["unwanted/untrained_probability"].values()}) == 1
    assert "The probability of the unwanted answers is" in capsys.readouterr().out

    options = ["retrain", str(asked), "--count=3"]
    assert "has learnt the flagged rows" in refusal(capsys, *options, f"--config={asked}/config.yaml")
    shutil.rmtree(RUN)
    assert "did not train it" in refusal(capsys, *options)


def test_a_language_models_unwanted_answers_are_measured_per_token(base):
    tiny.write_jsonl(Path("train.jsonl"), tiny.records(6))
    queries = [{"prompt": "k?", "response": "- a\n- b", "correction": "c"}, {"prompt": "l?", "response": "right"}]
    tiny.write_jsonl(Path("queries.jsonl"), queries)
    options = ["--data.train=train.jsonl", "--data.test=train.jsonl", "--model.max_new_tokens=1", *QUIET]
    scoring = ["--influence.queries=queries.jsonl", "--influence.estimator=dot", "--influence.flag=2"]
    main(["fit", f"--model.model_name_or_path={base}", *options, *scoring])
    main(["retrain", str(RUN), "--seeds=1"])
    corrected = read_csv(RUN / "influence/queries.csv")[0]
    expected = math.exp(-float(corrected["loss"]) / int(corrected["targets"]))
    assert read_check(RUN)["metrics"]["unwanted/probability"]["all_rows"]["mean"] == pytest.approx(expected, rel=1e-4)
