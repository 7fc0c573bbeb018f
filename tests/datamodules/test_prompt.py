import pytest
from lightning.pytorch import LightningModule
from transformers import LlamaConfig, T5Config

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, conversation, encoder_tokenizer, load_data, mark_targets, row_fields

ROWS = [{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "bcd"}]


def external_module(config, tokenizer):
    module = LightningModule()
    module.config, module.tokenizer = config, tokenizer
    return module


def test_ids_and_lines_outlast_drops_and_blank_lines(tmp_path):
    lines = [
        '{"prompt": "a", "response": "b"}',
        "",
        '{"prompt": "a", "response": null}',
        '{"response": "b"}',
        '{"prompt": "a very long prompt", "response": "b"}',
        '{"prompt": "a", "response": "a very long response"}',
        '{"prompt": "</s>", "response": "b"}',
        '{"prompt": "a", "response": ["never read"]}',
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    for _ in ("tokenised", "cached"):
        with pytest.warns(InputWarning) as caught:
            rows = load_data(tmp_path / "rows.jsonl", max_length=8, max_rows=3).rows("train")
        assert [(row, rows.describe(row).line) for row in rows.ids] == [(0, 1), (4, 6), (5, 7)]
        assert list(rows.lengths) == [4, 8, 7]
        assert [str(warning.message).split("rows.jsonl: ")[1] for warning in caught] == [
            "dropped 1 row with no response: line 3.",
            "dropped 1 row with no prompt: line 4.",
            "dropped 1 row with no target in the first 8 tokens (data.max_length): line 5.",
            "cut 1 row to 8 tokens (data.max_length): line 6.",
            "kept the names of special tokens as text in 1 row ('</s>'): line 7. To have a name read as its token, "
            "list it in data.special_tokens.",
            "left out 1 row beyond data.max_rows: line 8.",
        ]


def test_no_rows_left_is_an_error():
    with pytest.raises(InputError, match="no usable row; dropped 2 rows"):
        load_data(ROWS, max_length=2)


def test_the_end_token_is_trained_and_padding_is_not_although_they_are_one_token():
    batch = load_data(ROWS).rows("train").batch([1, 0])
    _, _, b, c, d, end = batch["input_ids"][0].tolist()
    assert end == tiny.tokenizer().pad_token_id
    assert batch["labels"].tolist() == [[-100, -100, b, c, d, end], [-100, -100, b, end, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1] * 6, [1, 1, 1, 1, 0, 0]]
    assert (batch["rows"].tolist(), batch["prompt_lengths"].tolist()) == ([1, 0], [2, 2])


def test_an_idle_batch_has_no_target():
    batch = load_data(ROWS).rows("train").batch([])
    assert [batch[key].tolist() for key in ("labels", "prompt_lengths", "rows")] == [[[-100, -100]], [0], [-1]]


def test_training_on_prompts_leaves_the_prompts_length():
    rows = load_data(ROWS, train_on_prompts=True).rows("train")
    assert (mark_targets(rows), rows.batch([0])["prompt_lengths"].item()) == ("a«\nb</s>»", 2)


def test_a_last_reply_that_was_cut_away_has_no_prompt():
    with pytest.warns(InputWarning, match="cut 1 row to 6 tokens"):
        rows = load_data([{"messages": conversation("a", "b", "c", "d")}], max_length=6).rows("train")
    assert (mark_targets(rows), rows.batch([0])["prompt_lengths"].item()) == ("a\n«b</s>»\n\n", 0)


def test_rows_to_predict_need_no_response():
    with pytest.warns(InputWarning, match="dropped 1 row whose prompt fills all 8 tokens"):
        data = load_data(
            ROWS, predict=[{"prompt": "ab"}, {"prompt": "a" * 7}], response_column="response", max_length=8
        )
    (batch,) = data.predict_dataloader()
    assert (batch["labels"].tolist(), batch["prompt_lengths"].tolist()) == ([[-100] * 3], [3])
    assert row_fields(data.rows("predict")) == [{"prompt": "ab", "response": ""}]


def test_a_text_is_continued_from_before_its_end_token():
    assert load_data(None, test=[{"text": "abc"}]).rows("predict").batch([0])["prompt_lengths"].item() == 3


def test_rows_are_cut_to_what_the_model_can_take():
    model = StandIn(positions=16)
    with pytest.warns(InputWarning, match="cut 1 row to 16 tokens"):
        assert list(load_data([{"text": "a" * 30}], model).rows("train").lengths) == [16]
    assert model.data_settings == DataSettings("plain", False, 16, layout="text")


def test_options_follow_the_models_training_unless_they_are_given():
    model = StandIn(template="{prompt}={response}", train_on_prompts=True, max_length=50, layout="prompt_response")
    trained_with = model.data_settings
    assert mark_targets(load_data(ROWS, model, test=[{"text": "abc"}]).rows("train")) == "a«=b</s>»"
    assert model.data_settings == trained_with
    with pytest.warns(InputWarning, match="data.template is 'plain', and the model was trained with '{prompt}="):
        data = load_data(ROWS, model, template="plain", max_length=50)
    assert data.provenance().items() > {"template": "plain", "train_on_prompts": True, "max_length": 50}.items()


def test_loading_again_changes_nothing_unless_the_model_is_another():
    model = StandIn()
    data = load_data(ROWS, model)
    rows = data.rows("train")
    data.load_for(model)
    assert data.rows("train") is rows
    data.load_for(StandIn(tokenizer=tiny.tokenizer(tiny.CHATML)))
    assert (rows.template, data.rows("train").template) == ("plain", "chat")


def test_an_external_model_with_too_few_embeddings_is_refused():
    with pytest.raises(InputError, match="token id 258, and the model has 258 embeddings"):
        PromptDataModule(ROWS).load_for(external_module(LlamaConfig(vocab_size=258), tiny.tokenizer()))


def test_a_classifier_is_refused():
    with pytest.raises(InputError, match=r"is a classifier.*--config classify"):
        PromptDataModule(ROWS).load_for(StandIn("classifier"))


@pytest.mark.parametrize("single", ["$A </s>", "$A"])
def test_sequence_to_sequence_targets_end_in_one_end_token(single):
    model = StandIn("seq2seq", encoder_tokenizer(single))
    records = [{"prompt": "a b", "response": "c"}, {"prompt": "a", "response": "c d"}]
    batch = load_data(records, model).rows("train").batch([0, 1])
    assert batch["labels"].tolist() == [[5, 1, -100], [5, 6, 1]]
    assert batch["input_ids"][0].tolist() == make_prompter(model.tokenizer, None, "seq2seq").prompt_ids("a b")
    assert (batch["input_ids"][1, -1], batch["attention_mask"][1, -1]) == (0, 0)


def test_both_sides_of_a_sequence_to_sequence_row_keep_their_end_when_cut():
    data = PromptDataModule([{"prompt": "a b c d", "response": "e f g z"}], predict=[{"prompt": "a"}], max_length=3)
    with pytest.warns(InputWarning, match="cut 1 row to 3 tokens|no token for part of the response of 1 row"):
        data.load_for(external_module(T5Config(), encoder_tokenizer()))
    batch = data.rows("train").batch([0])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[3, 4, 1]], [[7, 8, 1]])
    assert [data.rows("predict").batch(ids)["labels"].tolist() for ids in ([0], [])] == [[[-100]]] * 2


@pytest.mark.parametrize(("template", "expected"), [(None, "q"), ("sum: {prompt}", "sum: q")])
def test_an_encoder_gets_the_bare_prompt_by_default(template, expected):
    tokenizer = tiny.tokenizer(tiny.CHATML)
    assert tokenizer.decode(make_prompter(tokenizer, template, "seq2seq").prompt_ids("q")) == expected


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [([{"text": "a"}], {}, "needs a prompt and a response"), (ROWS, {"train_on_prompts": True}, "carries no loss")],
)
def test_what_a_sequence_to_sequence_model_cannot_take(records, options, message):
    with pytest.raises(InputError, match=message):
        load_data(records, StandIn("seq2seq"), **options)
