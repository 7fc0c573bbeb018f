"""Rounds with people in them, through the commands that each round prints."""

import csv
import json
import shlex
from pathlib import Path

import pytest

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import ActiveLearning
from lightning_lora.cli import main
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.errors import InputError
from lightning_lora.selection import read_pool
from tests.helpers import tiny
from tests.helpers.outputs import read_csv

pytestmark = pytest.mark.usefixtures("command_line", "quick_plots")

RECORDS = tiny.records(14)


def fill_in(path, skipped):
    lines = read_csv(path)[::-1]
    field = list(lines[0])[-1]
    assert not any(line[field] for line in lines)
    given = {int(line["row"]): RECORDS[int(line["row"])]["kind"] for line in lines[skipped:]}
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [lines[0], *((line | {field: given.get(int(line["row"]))}).values() for line in lines)]
        )
    return given


def test_from_no_labels_to_a_model(kind, capsys):
    tiny.write_jsonl(Path("pool.jsonl"), [{"prompt": record["prompt"]} for record in RECORDS])
    model = ["--model.labels=[a,b,c]"] if kind.preset == "classify" else ["--model.max_new_tokens=1"]
    command = ["fit", f"--config={kind.preset}", "--config=active-learning", "--model.model_name_or_path", kind.base]
    command += [*model, "--data.train=pool.jsonl", "--active_learning.query_size=4", "--active_learning.rounds=2"]
    command += ["--active_learning.epochs_per_round=1"]
    main(["preview", *command[1:]])
    assert "14 kept" in capsys.readouterr().out
    given = {}
    for number in range(2):
        main(command)
        assert Path(f"lightning_logs/version_{number}/adapter").exists() == bool(number)
        (printed,) = (line for line in capsys.readouterr().out.splitlines() if "lightning-lora fit" in line)
        command = shlex.split(printed)[1:]
        given |= fill_in(command[-1], skipped=number)
    main(command)
    out, err = capsys.readouterr()
    assert "Trained on 7 of 14 rows" in out
    assert "left 1 row with no label" in err
    folder, field = Path("lightning_logs/version_2/selection"), "label" if kind.preset == "classify" else "response"
    expected = [{"prompt": RECORDS[row]["prompt"], field: given[row]} for row in sorted(given)]
    assert json.loads((folder / "labeled.json").read_text()) == expected
    assert len((folder / "labels.jsonl").read_text().splitlines()) == 7
    assert [line.split(",")[1] for line in (folder / "curve.csv").read_text().splitlines()] == ["labels", "4", "7"]


def test_people_and_hidden_labels_give_the_same_rows_and_weights(bases, validation_file):
    def fit(records, checkpoint=None, **options):
        module = tiny.module(bases["bert"], cls=LoRAClassifier)
        learning = ActiveLearning(query_size=4, epochs_per_round=1, **{"rounds": 3} | options)
        tiny.trainer(".", callbacks=[learning]).fit(
            module, tiny.classification_data(records, validation_file), ckpt_path=checkpoint
        )
        return max(Path().glob("version_*")) / "selection", tiny.trained_weights(module)

    simulated, expected = fit(RECORDS)
    first = read_pool(simulated).rounds[0]
    blank = [record if row in first else record | {"kind": None} for row, record in enumerate(RECORDS)]
    folder, _ = fit(blank)
    with pytest.raises(InputError, match="has no label yet"):
        fit(blank, folder / "round.ckpt", labels=folder / "to_label_2.csv")
    for number in (2, 3):
        fill_in(folder / f"to_label_{number}.csv", 0)
        folder, found = fit(blank, folder / "round.ckpt", labels=folder / f"to_label_{number}.csv")
    assert str(read_pool(folder).rounds) == str(read_pool(simulated).rounds)
    assert all(found[name].equal(expected[name]) for name in expected)
    assert str(read_pool(fit(blank, pool=folder, rounds=1)[0]).labeled) == str(read_pool(folder).labeled)
    with pytest.raises(InputError, match="reads the candidates' labels"):
        fit(blank, strategy="loss")


def test_a_first_set_of_one_class_needs_the_classes_named(bases):
    def fit(**options):
        records = [{"prompt": record["prompt"], "kind": "a" * (row < 2)} for row, record in enumerate(RECORDS)]
        trainer = tiny.trainer(".", callbacks=[ActiveLearning(query_size=3, epochs_per_round=1, label_format="jsonl")])
        trainer.fit(tiny.module(bases["bert"], cls=LoRAClassifier, **options), tiny.classification_data(records))

    with pytest.raises(InputError, match=r"fewer than 2 classes.*model.labels"):
        fit()
    fit(labels=["a", "b"])
    lines = list(map(json.loads, Path("version_0/selection/to_label_2.jsonl").read_text().splitlines()))
    assert lines == [{"row": line["row"], "text": RECORDS[line["row"]]["prompt"], "label": ""} for line in lines]
    assert (len(lines), min(line["row"] for line in lines) >= 2) == (3, True)


@pytest.mark.parametrize(("column", "message"), [(None, "whether the column 'kind'"), ("knid", "Did you mean 'kind'")])
def test_a_pools_column_of_labels_is_never_guessed(bases, column, message):
    data = ClassificationDataModule([{"text": "k", "kind": kind} for kind in "ab"], label_column=column)
    with pytest.raises(InputError, match=message):
        tiny.trainer(".", callbacks=[ActiveLearning()]).fit(tiny.module(bases["bert"], cls=LoRAClassifier), data)
