import pytest
import torch

from lightning_lora import LoRASeq2SeqLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near


@pytest.mark.parametrize("architecture", tiny.SEQ2SEQ)
def test_row_losses_equal_each_row_alone(bases, train_file, architecture):
    module, batch = tiny.module_and_batch(data := PromptDataModule(train_file), bases[architecture], cls=LoRASeq2SeqLM)
    if hasattr(module.model, "final_logits_bias"):
        torch.nn.init.normal_(module.model.final_logits_bias)
    loss, targets = module.row_losses(batch)
    assert_near(loss, [reference.row_loss(module, batch, row).item() for row in range(5)], 1e-5)
    assert targets.tolist() == [len(record["response"]) + 1 for record in tiny.records(21)[:5]]
    assert module.row_losses(tiny.on_device(data.rows("train").batch([]))).targets.tolist() == [0]


def test_the_two_sides_keep_their_own_masks_where_they_are_equally_wide(bases, tmp_path):
    rows = [{"prompt": "abcd", "response": "a"}, {"prompt": "a", "response": "abcd"}] * 3
    data = PromptDataModule(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    module, batch = tiny.module_and_batch(data, bases["t5"], cls=LoRASeq2SeqLM)
    batch["labels"] = batch["labels"][:, : batch["input_ids"].shape[1]]
    encoder, decoder = module.token_masks(batch)
    assert batch["labels"].shape == encoder.shape != decoder.shape
    assert decoder.sum(1).tolist() == (batch["labels"] != -100).sum(1).tolist()


def test_a_decoder_is_refused_with_the_preset_that_takes_it(base):
    with pytest.raises(InputError, match=r"not a sequence-to-sequence model\. Use --config finetune"):
        LoRASeq2SeqLM(base).check_options()
