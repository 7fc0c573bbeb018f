import re

import pytest
import torch

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.core.rows import RowText
from lightning_lora.influence.lexical import split_words
from lightning_lora.influence.tokens import attribute_to_tokens
from tests.helpers import tiny

WORDS = tiny.tokenizer()


def spans(text, labels, shares, has_encoder=False):
    batch = {"input_ids": torch.tensor([WORDS.encode(text)]), "labels": torch.tensor(labels)}
    shares = {len(part): torch.tensor(part) for part in shares}
    found = attribute_to_tokens(batch, shares, 100, WORDS.decode, has_encoder)
    return [tuple(span) for span in found.spans], found.remainder


def test_a_position_that_predicts_a_target_gives_it_its_share():
    assert spans("abcde", [[-100, -100, 1, -100, 1]], [[1.0, 2, 4, 8, 0]]) == (
        [("prompt 1", ["a", "b"], [1, 0]), ("reply 1", ["c"], [6]), ("prompt 2", ["d"], [0]), ("reply 2", ["e"], [8])],
        85,
    )


def test_the_bytes_of_a_character_stay_together_and_a_heads_share_has_no_token():
    assert spans("aم", [0], [[1.0, 2, 4], [93.0]]) == ([("text", ["a", "م"], [1, 6])], 93)


@pytest.mark.parametrize(("reply", "decoder"), [("xyz", [4.0, 8, 16]), ("xy", [4.0, 8, 0])])
def test_each_side_of_an_encoder_and_decoder_gets_its_own(reply, decoder):
    found, _ = spans("ab", [WORDS.encode(reply)], [[1.0, 2], decoder], has_encoder=True)
    assert found == [("prompt", ["a", "b"], [1, 2]), ("reply", list(reply), decoder[: len(reply)])]


def test_words_are_found_in_every_script_and_not_in_a_correction():
    text = RowText(fields={"prompt": "Zwölf, 你好!", "response": "नमस्ते", "correction": "no"})
    assert split_words(text) == ["zwölf", "你", "好", "नमस्ते"]


def test_the_token_at_which_a_classifier_reads_its_row_is_not_the_darkest(tmp_path, train_file, validation_file):
    base = tiny.save_model(tmp_path / "base", "bert", words=tiny.tokenizer(adds_start=True))
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring("dot")])
    trainer.validate(tiny.module(base, cls=LoRAClassifier), tiny.classification_data(train_file, validation_file))
    page = (tmp_path / "version_0/influence/report.html").read_text(encoding="utf-8")
    rows = re.findall(r'<dl class="fields tokens">.*?</dl>', page, re.DOTALL)
    assert rows
    for row in rows:
        assert '<span class="">&lt;s&gt;' in row
        assert re.search("(warm|cool)8", row)
