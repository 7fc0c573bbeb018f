"""Kinds of query, the base model's loss, and scores by token."""

import pytest
import torch

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.callbacks.influence import scoring as influence_scoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_csv, read_scores
from tests.helpers.reference import assert_near


def ask(folder, module, data, *arguments, **options):
    """The scores, harm, and the lines of queries.csv."""
    tiny.trainer(folder, callbacks=[InfluenceScoring(*arguments, **options)]).validate(module, data, verbose=False)
    run = max(folder.glob("version_*"))
    harm = [float(row["harm"]) for row in read_csv(run / "influence/rows.csv")]
    return read_scores(run), harm, read_csv(run / "influence/queries.csv")


def test_each_kind_of_query_in_one_file(base, train_file, tmp_path):
    module, data = tiny.built_module(base, max_new_tokens=3), PromptDataModule(train_file)
    queries = [
        {"prompt": "kl?", "response": "aa"},
        {"prompt": "mn?", "response": "bb", "correction": "c"},
        {"prompt": "op?"},
        {"prompt": "op?", "correction": "aaa"},
    ]
    scores, harm, lines = ask(tmp_path, module, data, "dot", "none", queries=queries)
    (own,) = module.to(tiny.DEVICE).generate(["op?"])
    assert [(line["kind"], line["response"], line["correction"]) for line in lines] == [
        ("trusted", "aa", ""),
        ("corrected", "bb", "c"),
        ("own", own, ""),
        ("corrected", own, "aaa"),
    ]

    pairs = [("kl?", "aa"), ("mn?", "bb"), ("op?", own), ("op?", own), ("mn?", "c"), ("op?", "aaa")]
    rows = tiny.load_rows([{"prompt": prompt, "response": response} for prompt, response in pairs])
    batches = [tiny.on_device(part.batch(part.ids)) for part in (data.rows("train"), rows)]
    plain, _ = reference.scores(*(reference.row_gradients(module, batch) for batch in batches), "dot")
    expected = torch.stack([plain[0], plain[1] - plain[4], plain[2], plain[3] - plain[5]])
    assert_near(scores, expected)
    assert_near(harm, expected[1:].sum(0) - expected[0])
    module.model = tiny.KINDS["causal"].auto_class.from_pretrained(base).to(tiny.DEVICE)
    without_adapter = [reference.row_loss(module, batches[1], row).item() for row in range(4)]
    assert_near([float(line["base_loss"]) for line in lines], without_adapter)


def test_a_typed_query_equals_its_row_and_its_tokens_add_up(kind, train_file, tmp_path, monkeypatch):
    module, data = tiny.module(kind.base, cls=kind.module), kind.data(train_file)
    if kind.preset != "classify":
        module.max_new_tokens = 2
    kept = []
    monkeypatch.setattr(influence_scoring, "log_result", lambda _, result, prefix: kept.append(result))
    typed, _, (line,) = ask(tmp_path, module, data, prompt="kl?", response="a", query_kind="unwanted")
    row = [{"prompt": "kl?", "response": "a", "kind": "a"}]
    assert_near(typed, ask(tmp_path, module, data, queries=row, query_kind="unwanted")[0], 1e-6)
    assert kept[0].settings["estimator"] == ("dot" if kind.preset == "classify" else "ekfac")
    assert (line["base_loss"] == "") == (kind.preset == "classify")  # Its head is new.

    assert {row for _, row in kept[0].attributions} == set(typed[0].topk(3).indices.tolist())
    for (_, row), (spans, rest) in kept[0].attributions.items():
        assert tiny.records(21)[row]["prompt"] in "".join(spans[0].tokens)
        if kind.preset != "classify":
            assert [span.name for span in spans] == ["prompt", "reply"]
            assert sum(sum(span.scores) for span in spans) == pytest.approx(float(typed[0, row]), abs=1e-4)
            assert rest == pytest.approx(0, abs=1e-4)


def test_a_question_after_earlier_replies_is_about_the_last_alone(train_file):
    data = PromptDataModule(train_file, tokenizer=tiny.tokenizer(tiny.CHATML))
    data.setup()
    turns = [{"role": role, "content": text} for role, text in (("user", "k"), ("assistant", "a"), ("user", "l"))]
    labels = data.read_queries([{"messages": turns}]).completed({0: "bb"}).batch([0])["labels"]
    assert tiny.tokenizer().decode(labels[labels != -100]) == "bb<|turn|>"


def test_a_misspelt_column_of_answers_is_named(train_file):
    data = PromptDataModule(train_file, tokenizer=tiny.tokenizer())
    data.setup()
    with pytest.warns(InputWarning, match="about the model's own. Not used: 'respnse'"):
        assert data.read_queries([{"prompt": "k", "respnse": "a"}]).unanswered.ids == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response": "a"}, "influence.prompt is empty or not set"),
        ({"prompt": "k", "queries": "file"}, "together with influence.queries"),
        ({"projection": 0}, "influence.projection is 0"),
        ({"storage": "none", "store": "folder"}, "keeps no gradients"),
        ({"checkpoints": "folder"}, "only tracin uses it"),
        ({"estimator": "tracin", "checkpoints": "absent/*.ckpt"}, "matches no file"),
        ({"flag": 0}, "influence.flag is 0"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        InfluenceScoring(**options)


def test_a_correction_that_equals_the_answer_is_left_out(train_file):
    data = PromptDataModule(train_file, tokenizer=tiny.tokenizer())
    data.setup()
    table = data.read_queries([{"prompt": "k", "correction": "a"}, {"prompt": "l", "correction": "a"}])
    with pytest.warns(InputWarning, match="equals its correction.*row 0"):
        assert table.completed({0: "a", 1: "b"}).ids == [1]
    with pytest.raises(InputError, match="Ask without the correction"):
        table.completed({0: "a", 1: "a"})


def test_an_answer_that_runs_away_is_cut_in_proportion_to_the_training_rows(base, train_file, tmp_path, monkeypatch):
    module = tiny.built_module(base)
    queries = [{"prompt": "kl?"}, {"prompt": "mn?", "response": "a"}]
    said = []
    monkeypatch.setattr("lightning_lora.callbacks.influence.queries.rank_zero_info", said.append)
    *_, lines = ask(tmp_path, module, PromptDataModule(train_file), "dot", "none", queries=queries)
    assert "did not end its answer to 1 row" in said[0]
    assert lines[0]["response"] == module.generate(["kl?"], max_new_tokens=32)[0]
    assert lines[1]["answer"] == module.generate(["mn?"], max_new_tokens=32)[0] + " [...]"


def test_a_conversation_that_was_cut_shows_the_reply_that_was_scored(base, train_file, tmp_path, capsys):
    texts = ["k?", "aa", "l?", "b" * 90, "m?", "cc"]
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, texts, strict=True)]
    data = PromptDataModule(train_file, tokenizer=tiny.tokenizer(tiny.CHATML), max_length=64)
    with pytest.warns(InputWarning, match="cut 1 row"):
        *_, (line,) = ask(tmp_path, tiny.module(base, max_new_tokens=3), data, "dot", queries=[{"messages": turns}])
    assert line["response"] == "b" * 90
    assert "model's answer" not in capsys.readouterr().out
    with pytest.warns(InputWarning, match="cut 1 row"):
        rows = tiny.load_rows([{"messages": turns}], tokenizer=tiny.tokenizer(tiny.CHATML), max_length=64)
    assert rows.describe(0).fields["response"] == "b" * 90
    with pytest.warns(InputWarning, match="last reply starts beyond"), pytest.raises(InputError, match="no usable"):
        data.read_queries([{"messages": turns}], is_unwanted=True)
