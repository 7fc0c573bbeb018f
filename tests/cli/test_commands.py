"""The commands that follow `fit`, on each kind of model."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from lightning_lora.cli import main
from lightning_lora.configs import presets
from tests.helpers import tiny
from tests.helpers.marks import soak_except
from tests.helpers.outputs import read_csv, read_metrics
from tests.helpers.reference import assert_near

pytestmark = pytest.mark.usefixtures("command_line")

TEMPLATE = "Q: {prompt}\nA: {response}"

# Some commands treat both kinds of language model alike, and tests/models checks each kind's own part in them.
one_language_model = pytest.mark.parametrize("kind", soak_except(tiny.KINDS, "causal", "classifier"), indirect=True)


@pytest.fixture(scope="module")
def start(kind, tmp_path_factory):
    """The options of a run, whose rows are in a layout that needs no column options."""
    names = ("text", "label") if kind.preset == "classify" else ("prompt", "response")
    rows = [dict(zip(names, (row["prompt"], row["kind"]), strict=True)) for row in tiny.records(20)]
    file = tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    more = [] if kind.preset == "classify" else ["--data.template", TEMPLATE, "--model.max_new_tokens", "4"]
    return ["--config", kind.preset, "--model.model_name_or_path", kind.base, *more, "--data.train", file]


@pytest.fixture(scope="module")
def run(start, tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    options = ["--config", "influence", "--data.validation", "0.25", "--trainer.max_epochs", "1"]
    main(["fit", *start, *options, "--trainer.default_root_dir", str(root)])
    return root / "lightning_logs/version_0"


@pytest.fixture
def sources(run, kind):
    """Three ways to name what the run trained, none with its preset."""
    short = [] if kind.preset == "classify" else ["--model.max_new_tokens", "4"]
    adapter = ["--model.adapter", str(run / "adapter")]
    config = ["--config", str(run / "config.yaml"), "--trainer.default_root_dir", "."]
    return [*adapter, *short], ["--ckpt_path", str(next(run.glob("checkpoints/*")))], [*config, *adapter]


def refusal(capsys, *args):
    with pytest.raises(SystemExit) as stopped:
        main(list(args))
    assert stopped.value.code == 2
    return capsys.readouterr().err.split("error: ")[1]


def test_validate_finds_the_runs_template_classes_and_held_out_rows(run, start, sources):
    expected = read_metrics(run)
    for number, source in enumerate(sources):
        main(["validate", *source, "--data.train", start[-1], "--data.validation", "0.25"])
        found = read_metrics(f"lightning_logs/version_{number}")
        assert found["val/loss"] == pytest.approx(expected["val/loss"])
        assert found.keys() & {"val/accuracy", "val/rouge_l"}


@one_language_model
def test_predict_writes_rows_without_answers_by_id(kind, sources, capsys):
    name = "text" if kind.preset == "classify" else "prompt"
    tiny.write_jsonl(Path("new.jsonl"), [{name: text} for text in ("k?", "", "=1+1", "a longer one?")])
    written = []
    for number, source in enumerate(sources):
        main(["predict", *source, "--data.predict", "new.jsonl"])
        lines = Path(f"lightning_logs/version_{number}/predictions.jsonl").read_text(encoding="utf-8").split("\n")
        written.append([json.loads(line) for line in lines[:-1]])
        assert written[-1] == written[0]
    assert [(one["row"], one["line"], one[name]) for one in written[0]] == [
        (0, 1, "k?"),
        (2, 3, "=1+1"),
        (3, 4, "a longer one?"),
    ]
    assert "dropped 1 row" in capsys.readouterr().err

    to_csv = ["predict", *sources[0], "--data.predict", "new.jsonl", "--output", "out.csv"]
    main(to_csv)
    assert [row[name] for row in read_csv("out.csv")] == ["k?", "'=1+1", "a longer one?"]
    assert "which exists" in refusal(capsys, *to_csv)


def test_generate(run, kind, sources, capsys, monkeypatch):
    if kind.preset == "classify":
        assert "Use the predict command" in refusal(capsys, "generate", *sources[0], "--prompt", "a")
        return
    expected = kind.module(adapter=run / "adapter").generate(["a: [1]", "k?"], max_new_tokens=4)
    for source in sources:
        main(["generate", *source, "--prompt", "a: [1]"])
        assert capsys.readouterr().out == expected[0] + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("a: [1]\n\nk?\n"))
    main(["generate", *sources[0]])
    assert capsys.readouterr().out == "\n".join([*expected, ""])
    assert not list(Path().iterdir())


@one_language_model
def test_export(run, kind, sources, capsys):
    for number, source in enumerate(sources):
        main(["export", *source, "--output", str(number)])
        assert_near(
            *(load_file(folder / "adapter_model.safetensors") for folder in (Path(str(number)), run / "adapter")), 0
        )
        assert kind.module(adapter=str(number)).data_settings == kind.module(adapter=run / "adapter").data_settings
    main(["export", *sources[0], "--merge", "--output", "merged"])
    assert Path("merged/model.safetensors").exists()
    assert "in use" in refusal(capsys, "export", *sources[0], "--output", "merged")
    untrained = ["--config", kind.preset, "--model.model_name_or_path", kind.base]
    untrained += ["--model.labels", "[a,b]"] if kind.preset == "classify" else []
    assert "nothing trained" in refusal(capsys, "export", *untrained, "--output", "new")


def test_preview_prints_one_object_and_needs_no_weights(kind, start, capsys):
    shutil.copytree(kind.base, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    args = ["preview", "--json", *start, "--model.model_name_or_path", "bare", "--data.max_rows", "15"]
    main(args)
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["kept"], len(found["examples"])) == (20, 15, 3)
    assert all(tiny.records(20)[example["row"]]["kind"] in example["trained"][0] for example in found["examples"])
    main([arg for arg in args if arg != "--json"])
    assert "beyond data.max_rows" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["bare"]


def test_weights_of_another_kind_name_their_preset(kind, start, sources, capsys):
    other = "seq2seq" if kind.preset == "finetune" else "finetune"
    for source in sources[:2]:
        assert f"--config {kind.preset}" in refusal(
            capsys, "test", "--config", other, *source[:2], "--data.test", start[-1]
        )


def test_presets_are_listed_shown_and_copied(capsys):
    main(["presets"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(presets())
    main(["presets", "show", "qlora"])
    assert capsys.readouterr().out == presets()["qlora"].read_text()
    main(["presets", "copy", "qlora"])
    assert Path("qlora.yaml").read_text() == presets()["qlora"].read_text()
    assert "qlora.yaml exists" in refusal(capsys, "presets", "copy", "ddp", "qlora.yaml")
    assert "Did you mean 'qlora'" in refusal(capsys, "presets", "show", "lora")


@pytest.mark.parametrize("kind", soak_except(tiny.KINDS, "causal"), indirect=True)
def test_a_checkpoints_options_are_overridden_one_by_one(kind, start, capsys):
    options = ["--model.lora.lora_alpha", "64", "--model.weight_decay", "0.1", "--trainer.max_epochs", "1"]
    main(["fit", *start, *options])
    again = ["fit", *start, "--ckpt_path", str(next(Path().rglob("*.ckpt"))), "--trainer.max_epochs", "2"]
    main([*again, "--model.lora.lora_dropout", "0.5", "--model.weight_decay", "0"])
    used = yaml.safe_load(Path("lightning_logs/version_1/config.yaml").read_text())["model"]["init_args"]
    assert (used["lora"]["lora_alpha"], used["lora"]["lora_dropout"], used["weight_decay"]) == (64, 0.5, 0)
    assert "was trained with 64" in refusal(capsys, *again, "--model.lora.lora_alpha", "8")


def test_a_runs_config_alone_is_not_taken_for_its_weights(run, kind, capsys):
    args = ["validate", "--config", str(run / "config.yaml"), "--trainer.default_root_dir", ".", "--influence", "null"]
    if kind.preset == "classify":
        assert "has no trained head" in refusal(capsys, *args)
    else:
        main(args)
        assert "warning: No adapter or checkpoint is given" in capsys.readouterr().err


@one_language_model
def test_a_whole_model_serves_later_commands(start):
    main(["fit", *start, "--model.train_all_weights", "true", "--data.validation", "0.25", "--trainer.max_epochs", "1"])
    whole = ["--model.model_name_or_path", "lightning_logs/version_0/model"]
    main(["influence", *whole, "--data.train", start[-1], "--data.validation", "0.25", "--influence.estimator", "dot"])
    trained, scored = (read_metrics(f"lightning_logs/version_{n}") for n in (0, 1))
    assert scored["val/loss"] == pytest.approx(trained["val/loss"])
    main(["export", *whole, "--output", "copy"])
    assert Path("copy/model.safetensors").exists()


def test_a_classifier_from_elsewhere_keeps_its_head(bases, capsys):
    plain = AutoModelForSequenceClassification.from_pretrained(bases["bert"], id2label={0: "yes", 1: "-1", 2: "no"})
    plain.classifier.bias.data[1] = 50
    plain.save_pretrained(shutil.copytree(bases["bert"], "external"))
    start = ["--config", "classify", "--model.model_name_or_path", "external"]
    Path("some.csv").write_text("text,label\na,-1\nb,no\n")
    main(["test", *start, "--data.test", "some.csv"])
    assert read_metrics("lightning_logs/version_0")["test/accuracy"] == 0.5
    Path("new.txt").write_text("a\n")
    for name, labels in (("-1", []), ("010", ["--model.labels", "[yes,010,no]"])):
        main(["predict", *start, *labels, "--data.predict", "new.txt", "--output", f"out{name}.csv"])
        assert Path(f"out{name}.csv").read_text().splitlines()[1].startswith(f"0,{name},")
    Path("other.csv").write_text("text,label\na,x\nb,y\nc,z\n")
    assert "is for yes, -1, no" in refusal(capsys, "test", *start, "--data.test", "other.csv")


def test_looking_for_the_lowest_accuracy_is_refused(base, train_file, capsys):
    best = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor", "val/accuracy"]
    assert "mode max" in refusal(capsys, "fit", "--model.model_name_or_path", base, "--data.train", train_file, *best)
