"""Preference pairs through the audit, repair, influence and selection."""

import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from lightning_lora import LoRAPreferenceLM
from lightning_lora.auditing import DEFAULT_MODELS
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import PreferenceDataModule
from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from tests.helpers import reference, tiny
from tests.helpers.browser import StaticPage, save_review
from tests.helpers.marks import soak
from tests.helpers.outputs import read_csv
from tests.helpers.runs import FIRST_RUN, command

pytestmark = pytest.mark.usefixtures("command_line")

CLEAN = [pair | {"score_chosen": 9, "score_rejected": 2} for pair in tiny.graded_pairs(60)]
REVERSED = (4, 21, 37)
QUIET = ("--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu")


@pytest.fixture(autouse=True)
def _tiny_default(base, monkeypatch):
    monkeypatch.setitem(DEFAULT_MODELS, "causal", base)


def turned(pair):
    names = {"chosen": "rejected", "score_chosen": "score_rejected"}
    return pair | {name: pair[other] for names in names.items() for name, other in (names, names[::-1])}


def faulty(pairs=CLEAN):
    return [turned(pair) if row in REVERSED else pair for row, pair in enumerate(pairs)]


def findings(run=FIRST_RUN):
    return {int(line["row"]): line["finding"] for line in read_csv(run / "audit/rows.csv") if line["finding"]}


def as_messages(pair):
    return pair | {name: [{"role": "assistant", "content": pair[name], "weight": 1}] for name in ("chosen", "rejected")}


def write_workbook(path, pairs):
    book = openpyxl.Workbook()
    for row in [list(pairs[0]), *(list(pair.values()) for pair in pairs)]:
        book.active.append(row)
    book.save(path)


WRITERS = {
    "json": lambda path, pairs: path.write_text(json.dumps(list(map(as_messages, pairs)), indent=4)),
    "csv": lambda path, pairs: pd.DataFrame(pairs).to_csv(path, index=False),
    "parquet": lambda path, pairs: pd.DataFrame(map(as_messages, pairs)).to_parquet(path),
    "xlsx": write_workbook,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_repair_swaps_the_reversed_pairs_in_the_files_own_format(suffix):
    given, repaired, clean = (Path(f"{name}.{suffix}") for name in ("given", "repaired", "clean"))
    WRITERS[suffix](given, [*faulty(), CLEAN[0] | {"rejected": CLEAN[0]["chosen"]}])
    WRITERS[suffix](clean, CLEAN)
    command("audit", "--data.train", given, *QUIET)
    assert findings() == dict.fromkeys(REVERSED, "reversed_pair") | {60: "identical_replies"}
    command("repair", FIRST_RUN, "--output", repaired)
    assert list(read_table(repaired, "data.train").records()) == list(read_table(clean, "data.train").records())
    if suffix in ("json", "csv"):
        assert repaired.read_bytes() == clean.read_bytes()
    assert [line["action"] for line in read_csv("repaired.changes.csv")] == ["swap"] * 3 + ["drop"]


def test_only_the_same_two_replies_repeat_or_conflict_and_checked_pairs_decide(capsys):
    pairs = [pair | {"chosen": pair["chosen"] + " a b c a"} for pair in CLEAN]
    another = pairs[0] | {"chosen": "a b c a b c a b c"}
    tiny.write_jsonl(Path("train.jsonl"), [*pairs, another, pairs[1], turned(pairs[2])])
    tiny.write_jsonl(Path("checked.jsonl"), [turned(pairs[5]), turned(pairs[2])])
    command("audit", "--data.train=train.jsonl", "--audit.trusted=checked.jsonl", *QUIET)
    assert findings() == {2: "reversed_pair", 5: "reversed_pair", 61: "repeat", 62: "conflict"}
    assert "Length bias: The chosen reply is the longer in 9" in capsys.readouterr().out
    assert json.loads((FIRST_RUN / "audit/manifest.json").read_text())["length_bias"]["side"] == "chosen"


def test_a_reader_sees_the_replies_side_by_side_and_decides_on_swaps(open_page, tmp_path):
    tiny.write_jsonl(Path("train.jsonl"), faulty())
    command("audit", "--data.train=train.jsonl", *QUIET)
    page = open_page((FIRST_RUN / "audit/report.html").read_text(encoding="utf-8"))
    chosen, rejected = (page.locator(f".review-card .{side}").first.bounding_box() for side in ("chosen", "rejected"))
    assert chosen["y"] == rejected["y"]
    assert chosen["x"] + chosen["width"] <= rejected["x"]
    for row, button in zip(REVERSED, ("Accept, swap", "Reject, keep it", "Drop"), strict=True):
        page.locator(f".review-card[data-row='{row}']").get_by_role("button", name=button).click()
    review = save_review(page, tmp_path)
    assert not page.page_errors()

    command("repair", FIRST_RUN, "--output=repaired.jsonl", "--review", review)
    expected = [*CLEAN[:21], turned(CLEAN[21]), *CLEAN[22:37], *CLEAN[38:]]
    assert list(map(json.loads, Path("repaired.jsonl").read_text().splitlines())) == expected


def test_retraining_compares_the_swapped_pairs(base):
    tiny.write_jsonl(Path("train.jsonl"), faulty())
    tiny.write_jsonl(Path("test.jsonl"), tiny.pairs(20, seed=1))
    options = ["--data.train=train.jsonl", "--data.test=test.jsonl", "--model.learning_rate=0.02", *QUIET]
    command("audit", *options)
    command("retrain", FIRST_RUN, "--seeds=1")
    runs = json.loads((FIRST_RUN / "retraining/check.json").read_text())["runs"]
    tiny.write_jsonl(Path("train.jsonl"), CLEAN)
    command("fit", "--config=preference", f"--model.model_name_or_path={base}", *options)
    clean = load_file("lightning_logs/version_1/adapter/adapter_model.safetensors")
    weights = [load_file(Path(run, "adapter/adapter_model.safetensors")) for (run,) in runs.values()]
    assert [all(torch.equal(each[name], clean[name]) for name in clean) for each in weights] == [False, True, False]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_influence_on_pairs_and_on_unwanted_answers_equals_the_plain_products(tmp_path, architecture):
    sizes = {"hidden_size": 16, "n_layer": 1, "n_head": 2} if architecture == "bloom" else {}
    base = tiny.save_model(tmp_path / "base", architecture, **sizes)
    module = tiny.module(base, cls=LoRAPreferenceLM, learning_rate=0.02)
    data = PreferenceDataModule(tiny.pairs(6), tiny.pairs(2, seed=1), batch_size=3)
    tiny.trainer(".", callbacks=[InfluenceScoring("dot", "none", audit=False)]).fit(module, data)
    answers = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in tiny.pairs(2, seed=1)]
    scoring = InfluenceScoring("dot", "none", queries=answers, query_kind="unwanted")
    tiny.trainer(".", callbacks=[scoring]).validate(LoRAPreferenceLM(adapter="version_0/adapter"), data)

    parameters = list(trainable_parameters(module).values())

    def gradients(split, of_chosen_alone=False):
        policy, _ = reference.reply_log_probs(module.model.eval(), data.rows(split))
        losses = -0.1 / 2 * (policy[:, 0] - policy[:, 1])  # At a margin of 0, DPO's slope is half of beta.
        by_row = (
            torch.autograd.grad(loss, parameters, retain_graph=True)
            for loss in (-policy[:, 0] if of_chosen_alone else losses)
        )
        return torch.stack([torch.cat([part.flatten() for part in row]) for row in by_row])

    losses = [float(line["loss"]) for line in read_csv("version_0/influence/queries.csv")]
    assert sum(losses) / 2 == pytest.approx(json.loads(Path("version_0/metrics.json").read_text())["val/loss"], 1e-4)
    for run, are_answers in (("version_0", False), ("version_1", True)):
        scores = load_file(f"{run}/influence/scores.safetensors")["scores"]
        reference.assert_near(scores, gradients("validation", are_answers) @ gradients("train").T, 1e-3)
        page = StaticPage(Path(run, "influence/report.html").read_text(encoding="utf-8"))
        assert "Rejected" in page.text
        assert "Whole row" not in page.text  # The tokens account for all of each score.


def test_a_tuned_adapter_needs_no_preset(base, capsys):
    tiny.write_jsonl(Path("train.jsonl"), CLEAN[:12])
    options = [f"--model.model_name_or_path={base}", "--data.train=train.jsonl", "--data.validation=0.25", *QUIET]
    command(
        "fit", "--config=preference", "--config=influence", "--model.loss=ipo", "--model.max_new_tokens=2", *options
    )
    (checkpoint,) = (FIRST_RUN / "checkpoints").iterdir()
    assert checkpoint.name.startswith("epoch=0")
    trained = json.loads((FIRST_RUN / "metrics.json").read_text())
    for number, weights in enumerate([f"--model.adapter={FIRST_RUN}/adapter", f"--ckpt_path={checkpoint}"], start=1):
        command("validate", weights, *options[1:])
        found = json.loads(Path(f"lightning_logs/version_{number}/metrics.json").read_text())
        assert found == pytest.approx({name: trained[name] for name in found}, rel=1e-4)
    command("ask", FIRST_RUN, "--prompt=klm?", "--response=xyz", "--correction=abc")
    assert "(not: " in capsys.readouterr().out
    command("predict", f"--model.adapter={FIRST_RUN}/adapter", "--data.predict=train.jsonl", "--output=answers.csv")
    assert [line["prompt"] for line in read_csv("answers.csv")] == [pair["prompt"] for pair in CLEAN[:12]]


@pytest.mark.usefixtures("quick_plots")
@pytest.mark.parametrize(
    "options",
    [
        "s2l --active_learning.proxy_epochs=1 --active_learning.snapshots=2",
        "diverse_margin",
        soak("less"),
        soak("badge"),
        soak("entropy"),
    ],
)
def test_selection_chooses_among_pairs(base, options):
    strategy, *others = options.split()
    tiny.write_jsonl(Path("train.jsonl"), CLEAN[:16])
    rounds = {"strategy": strategy, "rounds": 2, "initial_size": 4, "query_size": 4, "epochs_per_round": 1}
    others += [f"--active_learning.{name}={value}" for name, value in rounds.items()]
    data = ["--data.train=train.jsonl", "--data.validation=0.25", "--model.max_new_tokens=2"]
    command("fit", "--config=preference", f"--model.model_name_or_path={base}", *data, *others, *QUIET)
    chosen = json.loads((FIRST_RUN / "selection/labeled.json").read_text())
    assert len(chosen) == 8
    assert all(pair in CLEAN for pair in chosen)
    assert "val/accuracy" in read_csv(FIRST_RUN / "selection/curve.csv")[0]


def test_qlora_starts_at_log_2_and_learns(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    tiny.write_jsonl(Path("train.jsonl"), CLEAN[:12])
    options = [
        "--config=preference",
        "--config=qlora",
        f"--model.model_name_or_path={base}",
        "--data.train=train.jsonl",
    ]
    for steps in (1, 4):
        command("fit", *options, "--model.learning_rate=0.01", f"--trainer.max_steps={steps}", *QUIET)
    first, last = (
        json.loads(path.read_text())["train/loss"] for path in sorted(Path().glob("lightning_logs/*/metrics.json"))
    )
    assert first == pytest.approx(0.693147, abs=1e-6)
    assert last < 0.6


def test_a_fine_tuned_adapter_audits_pairs_and_its_tuned_model_is_exported_again(base):
    tiny.built_module(base).export("start")
    options = ["--model.adapter=start", f"--data.train={tiny.write_jsonl(Path('train.jsonl'), CLEAN[:4])}", *QUIET]
    command("fit", "--config=preference", *options)
    command("export", f"--model.adapter={FIRST_RUN}/adapter", "--merge", "--output=merged")
    command("export", "--model.model_name_or_path=merged", "--format=ollama", "--output=served")
    assert "`train/loss`" in Path("served/README.md").read_text()
    command("audit", *options)
    assert json.loads(Path("lightning_logs/version_1/audit/manifest.json").read_text())["task"] == "pairs"


def test_all_weights_are_not_tuned_again_against_the_first_reference(base):
    module = LoRAPreferenceLM(base, train_all_weights=True)
    tiny.trainer(".").fit(module, PreferenceDataModule(CLEAN[:2]))
    with pytest.raises(InputError, match="Export them"):
        tiny.trainer(".").fit(module, PreferenceDataModule(CLEAN[:2]))
