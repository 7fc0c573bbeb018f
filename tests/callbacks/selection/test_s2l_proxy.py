"""S2L's default proxy needs a base to load."""

import pytest

from lightning_lora import DenseLanguageModel
from lightning_lora.callbacks import ActiveLearning
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from tests.helpers import tiny


def test_a_model_from_scratch_has_to_name_its_proxy(train_file, tmp_path):
    trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning("s2l", rounds=1, initial_size=4)])
    module = DenseLanguageModel(context=128, layers=1, width=8, heads=1)
    with pytest.raises(InputError, match=r"trained from scratch.*active_learning\.proxy"):
        trainer.fit(module, PromptDataModule(train_file, tokenizer="bytes"))
