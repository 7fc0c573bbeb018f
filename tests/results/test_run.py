"""Results as DataFrames, from a callback and from a run's folder."""

import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_lora import LoRAClassifier, audit_rows, load_run
from lightning_lora.callbacks import ActiveLearning, DataAudit, FederatedRounds, InfluenceScoring, LossTrajectories
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.errors import InputError
from lightning_lora.influence import accumulator
from tests.helpers import ROOT, tiny
from tests.helpers.audited_runs import edit_table, save_audit_of, write_review
from tests.helpers.external import HuggingFaceModule
from tests.helpers.generated_rows import WRONG_ROWS, labelled_records
from tests.helpers.runs import command

pytestmark = pytest.mark.usefixtures("command_line")

INDEXES = {
    "reversed numbers": lambda count: pd.Index(range(1000, 1000 - count, -1)),
    "names": lambda count: pd.Index([f"id-{row}" for row in range(count)], name="ticket"),
    "repeated dates": lambda count: pd.date_range("2020", periods=count).repeat(2)[:count],
    "tuples": lambda count: pd.Index([(row, 1) for row in range(count)], tupleize_cols=False),
    "two levels": lambda count: pd.MultiIndex.from_tuples([(row % 2, str(row)) for row in range(count)]),
}


def framed(records, index="names"):
    return pd.DataFrame(records, index=INDEXES[index](len(records)))


@pytest.mark.parametrize("index", INDEXES)
def test_an_audit_of_a_frame_leads_back_to_its_index_and_repairs_it(bases, index):
    frame = framed(labelled_records(), index).astype({"label": "category"}).assign(other=range(120))
    given = frame.copy()
    run = audit_rows(frame, model_name_or_path=bases["bert"], test=frame.iloc[[7]])
    frame.sort_values("text", inplace=True)

    assert sorted(run.rows["row"][run.rows["flagged"]]) == WRONG_ROWS
    assert run.rows.index.equals(given.index)
    assert run.findings.index.equals(given.index[run.findings["row"]])
    assert run.findings["suspicion"].is_monotonic_decreasing
    assert list(run.leaks.index) == list(run.leaks["duplicate_of"]) == [given.index[7]]
    assert_frame_equal(load_run(run.folder).rows, run.rows, check_freq=False)
    clean = given.assign(label=pd.Categorical(record["label"] for record in labelled_records(wrong_rows=())))
    assert_frame_equal(run.repaired(), clean, check_freq=False)
    assert_frame_equal(load_run(run.folder).repaired(given), clean, check_freq=False)
    with pytest.raises(InputError, match="changed or sorted since"):
        load_run(run.folder, frame)
    with pytest.raises(InputError, match=r"repaired\(frame\)"):
        load_run(run.folder).repaired()


def test_trusted_frames_decide_and_pairs_are_swapped(base):
    clean = framed(tiny.graded_pairs(60), "repeated dates").astype("string")
    given = clean.copy()
    given.iloc[[4, 21], [1, 2]] = clean.iloc[[4, 21], [2, 1]].to_numpy()
    run = audit_rows(given, model_name_or_path=base, trusted=[given.iloc[[4]], clean.iloc[[4, 21]]])
    assert_frame_equal(run.repaired(), clean)
    with pytest.raises(InputError, match="changed or sorted since"):
        run.repaired(clean)


def test_a_frame_gives_the_same_adapter_and_scores_as_a_file(kind):
    rows = {"train": tiny.records(12), "queries": tiny.records(3, seed=1)}
    results = []
    for sources in (
        {name: framed(records) for name, records in rows.items()},
        {name: tiny.write_jsonl(Path(f"{name}.jsonl"), records) for name, records in rows.items()},
    ):
        scoring = InfluenceScoring(queries=sources["queries"])
        module = tiny.module(kind.base, cls=kind.module, learning_rate=0.01)
        tiny.trainer(".", callbacks=[scoring]).fit(module, kind.data(sources["train"]))
        results.append(scoring.results)
    for file in ("adapter/adapter_model.safetensors", "influence/scores.safetensors"):
        torch.testing.assert_close(*(load_file(run.folder / file) for run in results), rtol=0, atol=0)

    of_frame, of_file = results
    scores = load_file(of_frame.folder / "influence/scores.safetensors")["scores"][1]
    assert list(of_frame.top_rows("id-1", 4).index) == [f"id-{row}" for row in scores.topk(4).indices]
    assert of_file.top_rows(1, 4, lowest=True)["score"].tolist() == scores.topk(4, largest=False).values.tolist()
    assert of_frame.rows["harm"].tolist() == of_file.rows["harm"].tolist()
    assert list(of_frame.queries.index) == ["id-0", "id-1", "id-2"]
    assert_frame_equal(of_frame.top_rows(of_frame.queries.iloc[1]), of_frame.top_rows("id-1"))
    with pytest.raises(InputError, match=r"names 0 of the queries.*'id-0'"):
        of_frame.top_rows(1)


def test_top_rows_come_from_the_saved_extremes_of_a_large_matrix(base, monkeypatch):
    def results():
        scoring = InfluenceScoring("dot", top_k=3, audit=False)
        data = PromptDataModule(framed(tiny.records(14)), framed(tiny.records(2, seed=1), "reversed numbers"))
        tiny.trainer(".", callbacks=[scoring]).validate(tiny.module(base), data)
        return scoring.results

    whole = results()
    monkeypatch.setattr(accumulator, "MATRIX_VALUES", 14)
    cut = results()
    for lowest in (False, True):
        assert_frame_equal(cut.top_rows(999, 3, lowest=lowest), whole.top_rows(999, 3, lowest=lowest))
    with pytest.raises(InputError, match="only each query's 3 highest"):
        cut.top_rows(999, 4)


def test_queries_that_were_changed_in_place_are_read_again(base):
    data = PromptDataModule(tiny.records(4))
    queries = framed(tiny.records(2))
    for response in ("first", "second"):
        queries["response"] = response
        scoring = InfluenceScoring("dot", queries=queries, audit=False)
        tiny.trainer(".", callbacks=[scoring]).fit(tiny.module(base), data)
        assert set(scoring.results.queries["response"]) == {response}


def test_texts_stay_text_and_a_file_is_repaired_as_the_command_does():
    texts = ["007", "NA", "=1+1", "<script>$a$</script>", "x", "y"]
    pd.DataFrame({"Text": texts, "Label": list("abcabc"), "size": range(6)}).to_csv("rows.csv", index=False)
    save_audit_of("rows.csv", {3: "b", 4: None})
    edit_table("run/audit/rows.csv", flagged={1: 1}, suggested_label={1: "a"})
    review = write_review("review.json", {4: "keep", 5: "drop"})
    run = load_run("run")
    assert run.rows["text"].tolist() == texts
    assert run.rows["flagged"].tolist() == [False, True, False, True, True, False]
    assert "&lt;script&gt;" in run._repr_html_()
    command("repair", "run", "--output=repaired.csv", "--review", review)
    assert_frame_equal(run.repaired(review=review), pd.read_csv("repaired.csv", keep_default_na=False, dtype=str))
    given, repaired = (pd.read_csv(name, keep_default_na=False) for name in ("rows.csv", "repaired.csv"))
    assert_frame_equal(run.repaired(given.assign(added=1.5), review=review), repaired.assign(added=1.5))
    with pytest.raises(InputError, match="changed or sorted since"):
        run.repaired(given.assign(Label="a"))


def test_a_score_that_no_row_has_is_written_as_a_number():
    frame = pd.DataFrame({"text": list("abc"), "label": [1, 2, 3]})
    tiny.write_jsonl(Path("rows.jsonl"), frame.to_dict("records"))
    save_audit_of("rows.jsonl", {1: "2.5"}, task="scores", classes=())
    assert load_run("run").repaired(frame)["label"].tolist() == [1, 2.5, 3]


@pytest.mark.usefixtures("quick_plots")
def test_rounds_give_their_curves_clients_and_chosen_rows(bases):
    frame = framed(labelled_records(24))

    def results(callback, **options):
        trainer = tiny.trainer(".", callbacks=[callback], **options)
        trainer.fit(tiny.module(bases["bert"], cls=LoRAClassifier), ClassificationDataModule(frame, 0.25))
        return callback.results

    run = results(ActiveLearning("margin", rounds=2, initial_size=4, query_size=3, epochs_per_round=1), max_epochs=None)
    assert run.curve["labels"].to_dict() == {1: 4, 2: 7}
    assert run.selected["round"].value_counts().to_dict() == {1: 4, 2: 3}
    assert run.selected["text"].equals(frame["text"][run.selected.index])
    assert_frame_equal(load_run(run.folder).selected, run.selected)

    run = results(FederatedRounds("fedavg", num_clients=2, rounds=2), max_epochs=None)
    assert run.clients["round"].tolist() == [1, 1, 2, 2]
    assert run.curve["global/loss"][2] == pytest.approx(run.metrics["val/loss"])
    assert "global/loss" in run._repr_html_()
    with pytest.raises(InputError, match=r"has no findings.*It has curve, clients, metrics"):
        _ = run.findings

    run = results(LossTrajectories(snapshots=2), logger=True, log_every_n_steps=1)
    assert run.trajectories.shape == (18, 2)
    assert run.trajectories.index.isin(frame.index).all()
    assert run.history["train/loss"].dropna().iloc[-1] == pytest.approx(run.metrics["train/loss"])


@pytest.mark.parametrize("way", ["format", "transform", "items"])
def test_a_module_of_ones_own_gets_its_texts_its_labels_and_our_estimator(bases, way):
    frame = framed([record | {"text": f"{record['text']}  <s>"} for record in labelled_records()])
    tokenizer = AutoTokenizer.from_pretrained(bases["bert"])
    collator = DataCollatorWithPadding(tokenizer)
    data = datasets.Dataset.from_pandas(frame, preserve_index=False).class_encode_column("label")
    names = {}
    if way == "format":
        data = data.map(lambda row: tokenizer(row["text"])).with_format("torch", ["input_ids", "label"])
    elif way == "transform":
        data = Subset(data.with_transform(lambda rows: {**tokenizer(rows["text"]), "label": rows["label"]}), range(120))
    else:
        data = [{**tokenizer(row["text"]), **row} for row in data]
        names = {"id2label": dict(enumerate("abc"))}

    def collate(items):
        return collator([{name: value for name, value in item.items() if name != "text"} for item in items])

    load = AutoModelForSequenceClassification.from_pretrained
    module = HuggingFaceModule(lambda: load(bases["bert"], **(names or {"num_labels": 3})))
    module.tokenizer = tokenizer
    scoring = InfluenceScoring(queries=DataLoader(Subset(data, [0, 1]), collate_fn=collate))
    tiny.trainer(".", callbacks=[scoring]).fit(module, DataLoader(data, batch_size=60, collate_fn=collate))

    run = load_run(scoring.results.folder, frame)
    assert_frame_equal(run.rows[["text", "label"]], frame)
    assert_frame_equal(run.queries[["text", "label"]], frame.head(2).reset_index(drop=True))
    assert '"estimator": "dot"' in (run.folder / "influence/manifest.json").read_text()
    assert run.repaired()["label"].tolist() == list("abc") * 40
    with pytest.raises(InputError, match="changed or sorted since"):
        load_run(run.folder, frame.sort_values("label"))
    with_backup = frame.assign(first=frame["label"])[["first", "text", "label"]]
    assert_frame_equal(run.repaired(with_backup), with_backup.assign(label=list("abc") * 40))
    with pytest.raises(InputError, match="'first', 'second' of data all have the labels"):
        run.repaired(with_backup.rename(columns={"label": "second"}))


def test_columns_may_be_named_by_numbers(bases):
    frame = pd.DataFrame([list(record.values()) for record in labelled_records()])
    run = audit_rows(frame, model_name_or_path=bases["bert"], text_column=0, label_column=1)
    assert run.repaired()[1].tolist() == list("abc") * 40
    with pytest.raises(InputError, match="Name one column"):
        audit_rows(frame, model_name_or_path=bases["bert"], text_column=0, label_column=[0, 1])


def test_missing_results_are_explained():
    with pytest.raises(InputError, match="DataAudit has no results"):
        _ = DataAudit().results
    Path("logs/version_3").mkdir(parents=True)
    with pytest.raises(InputError, match="Name one of its runs: logs/version_3"):
        load_run("logs")


def test_a_stored_run_opens_without_torch():
    run = ROOT / "tests/samples/preference_v1/run"
    code = f"import sys, lightning_lora; print(lightning_lora.load_run({str(run)!r}).findings.index[0], *sys.modules)"
    first, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert first == "3"
    assert "torch" not in modules
