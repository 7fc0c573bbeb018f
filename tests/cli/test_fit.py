import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_lora.cli import main
from tests.helpers import tiny
from tests.helpers.outputs import read_adapter, read_csv, read_metrics, read_scores
from tests.helpers.reference import assert_near

pytestmark = pytest.mark.usefixtures("command_line")

RUN = Path("lightning_logs/version_0")


@pytest.fixture(scope="module")
def data(train_file, validation_file):
    return ["--data.train", train_file, "--data.validation", validation_file, "--data.group_column", "kind"]


@pytest.fixture(scope="module")
def fit(base, data):
    presets = ["--config", "finetune", "--config=influence"]
    return ["fit", *presets, "--model.model_name_or_path", base, *data, "--trainer.max_epochs", "1"]


@pytest.fixture(scope="module")
def run(fit, tmp_path_factory):
    root = tmp_path_factory.mktemp("cli")
    lora = ["--model.lora.r", "2", "--model.lora.target_modules", "[q_proj, up_proj]"]
    main([*fit, *lora, "--trainer.default_root_dir", str(root), "--influence.estimator", "[ekfac, dot]"])
    return root / RUN


def checkpoint(run):
    return str(next((run / "checkpoints").iterdir()))


def test_what_a_run_leaves(run):
    influence = ["manifest.json", "report.html", "rows.csv", "scores.safetensors"]
    expected = {"config.yaml", "metrics.json", "adapter/adapter_model.safetensors", "adapter/tokenizer.json"}
    expected |= {f"{folder}/{name}" for folder in ("influence", "influence/dot") for name in influence}
    assert expected <= {str(path.relative_to(run)) for path in run.rglob("*")}
    assert not list(run.rglob(".*"))
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (config["r"], set(config["target_modules"])) == (2, {"q_proj", "up_proj"})
    assert {"val/loss", "influence/top1", "influence/cover"} <= read_metrics(run).keys()


@pytest.mark.parametrize("source", ["adapter", "checkpoint", "config and adapter", "config and checkpoint"])
def test_the_influence_command_gives_the_runs_own_scores(run, data, source, capsys):
    args = ["--config", str(run / "config.yaml"), "--trainer.default_root_dir", "."] if "config" in source else data
    weights = ["--model.adapter", str(run / "adapter")] if "adapter" in source else ["--ckpt_path", checkpoint(run)]
    main(["influence", *args, *weights])
    assert torch.equal(read_scores(RUN), read_scores(run))
    *_, report, _, last = capsys.readouterr().out.splitlines()
    assert report.endswith(f"{RUN}/influence/report.html")
    assert last.endswith(str(RUN))
    if source == "checkpoint":
        main(["ask", str(RUN), "--queries", data[3]])
        assert_near(read_scores(RUN.with_name("version_1")), read_scores(run), 1e-6)


def test_the_influence_command_needs_no_validation_rows(run, train_file, capsys):
    main(["influence", "--model.adapter", str(run / "adapter"), "--data.train", train_file])
    assert read_scores(RUN).shape == (0, 21)
    assert "warning: There are no queries" in capsys.readouterr().err


def test_the_saved_config_repeats_the_run(run):
    main(["fit", "--config", str(run / "config.yaml"), "--trainer.default_root_dir", "."])
    assert torch.equal(read_scores(RUN), read_scores(run))


def test_a_resumed_runs_config_leads_to_its_own_weights(run, capsys):
    resume = [
        "fit",
        "--config",
        str(run / "config.yaml"),
        "--trainer.default_root_dir",
        ".",
        "--ckpt_path",
        checkpoint(run),
    ]
    main([*resume, "--trainer.max_epochs", "2"])
    main(
        [
            "influence",
            "--config",
            str(RUN / "config.yaml"),
            "--model.adapter",
            str(RUN / "adapter"),
            "--trainer.limit_val_batches",
            "0",
        ]
    )
    assert torch.equal(read_scores(RUN.with_name("version_1")), read_scores(RUN))
    assert not torch.equal(read_scores(RUN), read_scores(run))
    with pytest.raises(SystemExit):
        main(resume)
    assert "nothing left to train" in capsys.readouterr().err


def test_lora_options_from_several_places_add_up(fit):
    Path("a.yaml").write_text("model: {init_args: {lora: {r: 4, target_modules: [k_proj]}}}")
    Path("b.yaml").write_text("model: {init_args: {lora: {lora_dropout: 0.25}}}")
    main([*fit, "--model.lora.lora_alpha", "3", "--config", "a.yaml", "--config", "b.yaml"])
    config = json.loads((RUN / "adapter/adapter_config.json").read_text())
    assert [config[name] for name in ("r", "target_modules", "lora_dropout", "lora_alpha")] == [4, ["k_proj"], 0.25, 3]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--trainer.val_check_interval", "100"], "val_check_interval"),
        (["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor", "val_loss"], "val/loss"),
    ],
)
def test_lightnings_own_refusals_are_plain_too(fit, capsys, args, message):
    with pytest.raises(SystemExit):
        main([*fit, *args])
    assert message in capsys.readouterr().err.split("error: ")[1]


def test_a_moved_base_can_be_named_beside_a_checkpoint(run, base, validation_file):
    saved = torch.load(checkpoint(run), weights_only=True)
    saved["hyper_parameters"]["model_name_or_path"] = "/moved/away"
    torch.save(saved, "moved.ckpt")
    shutil.copytree(base, "base")
    main(["test", "--ckpt_path", "moved.ckpt", "--model.model_name_or_path", "base", "--data.test", validation_file])
    found, expected = (read_metrics(folder) for folder in (RUN, run))
    assert found["test/loss"] == pytest.approx(expected["val/loss"])


def test_without_a_logger_each_run_gets_a_new_folder(fit):
    for number in range(2):
        main([*fit, "--trainer.logger", "false"])
        names = {path.name for path in Path(f"version_{number}").iterdir()}
        assert names == {"adapter", "audit", "checkpoints", "config.yaml", "gradients", "influence", "metrics.json"}


def test_a_folder_that_holds_a_run_is_refused(fit, capsys):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "version": 0}}
    RUN.mkdir(parents=True)
    (RUN / "config.yaml").write_text("earlier")
    with pytest.raises(SystemExit):
        main([*fit, "--trainer.logger", json.dumps(logger)])
    assert "holds another run" in capsys.readouterr().err
    assert (RUN / "config.yaml").read_text() == "earlier"


def test_groups_and_listed_callbacks_all_run(base, data):
    listed = "--trainer.callbacks+=lightning_lora.callbacks.GradientCapture"
    main(
        [
            "fit",
            "--model.model_name_or_path",
            base,
            *data,
            "--influence.estimator",
            "dot",
            "--config",
            "influence",
            listed,
        ]
    )
    assert json.loads((RUN / "influence/manifest.json").read_text())["estimator"] == "dot"
    assert (RUN / "gradients/manifest.json").exists()
    assert yaml.safe_load((RUN / "config.yaml").read_text())["trainer"]["max_epochs"] == 3


def test_the_demo_preset_runs_on_the_tickets(base):
    main(
        [
            "fit",
            "--config",
            "demo",
            "--model.model_name_or_path",
            base,
            "--trainer.max_epochs",
            "1",
            "--data.max_length",
            "128",
        ]
    )
    assert read_scores(RUN).shape == (36, 300)


def test_the_ddp_preset_starts_its_own_processes(run, data):
    args = ["influence", "--config", "ddp", "--trainer.devices", "2", "--trainer.accelerator", "cpu", *data]
    args += ["--model.adapter", str(run / "adapter"), "--influence.tokens_per_batch", "60"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "lightning_lora", *args], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "Starting with 2 processes" in done.stderr
    assert done.stdout.count("Scored 21 training rows") == 1
    assert_near(read_scores(RUN), read_scores(run), 1e-3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--data.train", "absent.jsonl"], "data.train is 'absent.jsonl', which does not exist"),
        (["--data.train", "null"], "data.train is not set"),
        (["--data.prompt_column", "ask"], "data.prompt_column is 'ask'"),
        (["--data.train", "broken.jsonl"], "broken.jsonl, line 2, is not valid JSON"),
        (["--model.model_name_or_path", "./no/such/model"], "model.model_name_or_path is './no/such/model'"),
        (["--model.lora.target_modules", "[nothing]"], "target_modules has 'nothing', which matches nothing"),
        (["--model.lora.target_modules", "nothing"], "target_modules has 'nothing', which matches nothing"),
        (["--model.adapter", "absent"], "model.adapter is 'absent'"),
        (["--model.learning_rate", "-1"], "model.learning_rate is -1"),
        (["--influence.estimator", "magic"], "influence.estimator is 'magic'; choose from ekfac"),
        (["--influence.normalize", "magic"], "normalize"),
        (["--influence.queries", "absent.jsonl"], "influence.queries is 'absent.jsonl'"),
        (["--config", "fintune"], "Did you mean 'finetune'"),
        (["--ckpt_path", "absent.ckpt"], "--ckpt_path is 'absent.ckpt', which does not exist"),
        (["--ckpt_path", "broken.jsonl"], "is not a checkpoint"),
        (["--trainer.strategy", "magic"], "magic"),
        (["--model.lora.rank", "4"], "rank"),
        (["--data.trian", "x"], "trian"),
    ],
)
def test_bad_input_ends_in_one_message_before_any_work(fit, capsys, args, message):
    Path("broken.jsonl").write_text('{"prompt": "a", "response": "b"}\n{"prompt": "a",\n')
    with pytest.raises(SystemExit) as stopped:
        main([*fit, *args])
    errors = capsys.readouterr().err
    assert stopped.value.code == 2
    assert errors.count("error: ") == 1
    assert message in errors.split("error: ")[1]
    assert not RUN.parent.exists()


def test_scoring_takes_one_source_of_weights(run, data, capsys):
    with pytest.raises(SystemExit):
        main(["influence", *data, "--model.adapter", str(run / "adapter"), "--ckpt_path", checkpoint(run)])
    assert "would replace its weights" in capsys.readouterr().err


def test_fit_starts_with_a_row_and_the_parameter_counts(fit, capsys):
    main([*fit, "--influence", "null", "--trainer.limit_train_batches", "1"])
    shown, first = capsys.readouterr().out, tiny.records(21)[0]
    assert (
        shown.index(first["prompt"]) < shown.index("Training 896 of 13,168 parameters (6.80%)") < shown.index("Epoch 0")
    )


def test_the_best_checkpoint_is_named_and_exports(fit, validation_file, capsys):
    best = [
        "--trainer.callbacks+=ModelCheckpoint",
        "--trainer.callbacks.monitor",
        "val/loss",
        "--trainer.callbacks.mode",
        "max",
    ]
    stop = [
        "--trainer.callbacks+=EarlyStopping",
        "--trainer.callbacks.monitor",
        "val/loss",
        "--trainer.callbacks.min_delta",
        "9",
    ]
    main([*fit, *best, *stop, "--trainer.max_epochs", "20"])
    said = r"adapter are those with the best val/loss, (\S+), from update \d+ in epoch 1\."
    loss, (path,) = re.search(said, capsys.readouterr().out)[1], map(str, RUN.glob("checkpoints/epoch=0*"))
    assert (RUN / "influence/scores.safetensors").exists()
    main(["export", "--ckpt_path", path, "--output", "best"])
    assert len({Path(folder, "adapter_model.safetensors").read_bytes() for folder in ("best", RUN / "adapter")}) == 1
    main(["validate", "--model.adapter", "best", "--data.validation", validation_file, "--model.max_new_tokens", "3"])
    found = read_metrics(RUN.with_name("version_1"))
    assert found.keys() == {"val/loss", "val/rouge_l", "val/exact_match"}
    assert found["val/loss"] == pytest.approx(float(loss), rel=1e-3)


def test_the_qlora_preset_adds_to_others(fit):
    pytest.importorskip("bitsandbytes")
    main([*fit, "--config", "qlora"])
    assert json.loads((RUN / "adapter/lightning_lora.json").read_text())["quantization"] == "4bit"
    assert read_scores(RUN).shape == (5, 21)


@pytest.mark.parametrize("command", [["ask", "--prompt", "hi"], ["retrain"]], ids=["ask", "retrain"])
@pytest.mark.parametrize(
    ("group", "key", "value"),
    [("model", "class_path", "nowhere.Mine"), ("trainer", "max_epoch", 3), ("trainer", "max_epochs", "many")],
)
def test_a_runs_config_that_no_longer_fits_is_refused(run, capsys, command, group, key, value):
    shutil.copytree(run, "copy")
    config = yaml.safe_load(Path("copy/config.yaml").read_text())
    config[group][key] = value
    Path("copy/config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit) as stopped:
        main([command[0], "copy", *command[1:], "--trainer.default_root_dir", "."])
    assert stopped.value.code == 2
    assert ("nowhere" if key == "class_path" else key) in capsys.readouterr().err
    assert not RUN.exists()


def test_ask_takes_another_data_class_than_the_runs(run, validation_file):
    other = ["--data=lightning_lora.datamodules.DistillationDataModule", "--model.max_new_tokens=2"]
    main(["ask", str(run), "--queries", validation_file, *other, "--trainer.default_root_dir", "."])
    assert_near(read_scores(RUN), read_scores(run), 1e-6)


def test_ask_answers_from_the_runs_store(run, validation_file, monkeypatch, capsys):
    passes, here = tiny.record_passes(monkeypatch), ["--trainer.default_root_dir", ".", "--model.max_new_tokens", "2"]
    main(["ask", str(run), "--queries", validation_file, *here])
    assert_near(read_scores(RUN), read_scores(run), 1e-6)
    main(
        [
            "ask",
            str(RUN),
            "--prompt",
            "## k: [no]",
            "--response",
            "null",
            "--correction",
            "1.0",
            *here,
            "--model.adapter",
            str(run / "adapter"),
        ]
    )
    assert [rows for _, rows in passes] == [5, 1, 1]
    assert re.search(r"prompt: +## k: \[no\]\n.*: +null\n(.*\n)*.*correction: +1.0\n", capsys.readouterr().out)
    assert "val/loss" not in (RUN / "metrics.json").read_text()


def test_filter_and_retrain_act_on_the_flagged_rows(fit, train_file, capsys):
    main([*fit, "--influence.flag", "4", "--model.max_new_tokens", "1", "--data.test", train_file])
    main(["filter", str(RUN), "--output", "kept.jsonl"])
    flags = [row["flagged"] == "1" for row in read_csv(RUN / "influence/rows.csv")]
    lines = Path(train_file).read_text().splitlines()
    assert sum(flags) == 4
    assert Path("kept.jsonl").read_text().splitlines() == [
        line for line, flag in zip(lines, flags, strict=True) if not flag
    ]

    main(["retrain", str(RUN), "--seeds", "1"])
    check = json.loads((RUN / "retraining/check.json").read_text())
    assert len({arm["mean"] for arm in check["metrics"]["test/loss"].values()}) == 3
    assert_near(*(read_adapter(run) for run in (RUN / "retraining" / RUN, RUN)), 0)
    assert "relabels 0 rows and drops 4" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["retrain", str(RUN), "--data.train", "kept.jsonl"])
    assert "scored other rows" in capsys.readouterr().err
