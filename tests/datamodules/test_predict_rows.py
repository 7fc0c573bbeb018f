"""Rows that need no answer, for a model that was trained on some layout."""

import pytest

from lightning_lora.errors import InputError
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets


@pytest.mark.parametrize(("trained_on", "expected"), [("instruction", "Q: hi A:"), ("text", "hi")])
def test_texts_are_prompts_for_a_model_that_learnt_prompts(trained_on, expected):
    model = StandIn(template="Q: {prompt} A: {response}", layout=trained_on)
    rows = load_data(None, model, predict=[{"text": "hi"}]).rows("predict")
    batch = rows.batch([0])
    assert rows.tokenizer.decode(batch["input_ids"][0, : batch["prompt_lengths"][0]]) == expected


def test_a_blank_last_reply_is_the_one_to_predict():
    assert mark_targets(load_data(None, predict=[{"messages": conversation("hi", "")}]).rows("predict")) == "hi\n"


def test_a_placeholder_label_does_no_harm():
    data = load_data(None, StandIn("classifier", labels=["a", "b"]), predict=[{"text": "hi", "label": "?"}])
    assert data.rows("predict").batch([0])["labels"].tolist() == [-100]


def test_a_classifier_of_pairs_refuses_single_texts():
    with pytest.raises(InputError, match=r"predict rows are single texts.*trained on pairs"):
        load_data(None, StandIn("classifier", labels=["a", "b"], layout="pair_label"), predict=[{"text": "hi"}])
