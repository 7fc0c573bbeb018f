"""What ``lightning_lora.compat`` relies on in other libraries. A failure here names what an upgrade has changed."""

import ast
import json
import subprocess
import sys
from contextlib import ExitStack

import datasets
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies.model_parallel import _METADATA_FILENAME
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, masking_utils

from lightning_lora.compat import datasets as datasets_compat
from lightning_lora.compat import lightning as lightning_compat
from lightning_lora.compat import peft as peft_compat
from lightning_lora.compat import torch as torch_compat
from lightning_lora.compat import transformers as transformers_compat
from tests.helpers import ROOT, tiny

SOURCE = [path for folder in ("lightning_lora", "callbacks", "datamodules") for path in (ROOT / folder).rglob("*.py")]


def test_no_other_module_uses_a_private_name_of_another_library():
    nodes = [(path, node) for path in SOURCE for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    nodes = [(path, node) for path, node in nodes if path.parent.name != "compat"]
    own = {"_asdict", "_fields", "_replace"}  # These are public methods of named tuples.
    used = set()
    for path, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add((path.name, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used |= {(path.name, part) for alias in node.names for part in (*node.module.split("."), alias.name)}
    assert not {(file, name) for file, name in used if name[0] == "_" and name[:2] != "__" and name not in own}


def test_torch_counts_changes_in_place_and_multiplies_many_tensors():
    tensors = [torch.ones(2), torch.ones(3)]
    before = torch_compat.change_count(tensors[0])
    torch_compat.multiply_all(tensors, torch.tensor(2.0))
    assert torch.cat(tensors).tolist() == [2] * 5
    tensors[0][:1] = 0
    assert torch_compat.change_count(tensors[0]) > before


def test_torch_names_the_processor_from_2_11_on():
    assert bool(torch_compat.cpu_name()) == (torch.__version__ >= "2.11")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of PyTorch has no oneDNN.")
def test_torch_has_onednns_linear_layer():
    inputs, weight, bias = torch.rand(4, 3), torch.rand(2, 3), torch.rand(2)
    assert torch_compat.has_onednn_linear()
    assert_close(torch_compat.onednn_linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_torch_sends_every_reentrant_checkpoint_through_one_function():
    weight = torch.ones(1, requires_grad=True)
    with torch_compat.non_reentrant_checkpointing():
        loss = checkpoint(lambda x: x * weight, torch.full((1,), 3.0, requires_grad=True), use_reentrant=True).sum()
    assert torch.autograd.grad(loss, weight)[0].item() == 3


def test_transformers_checkpoints_a_layer_through_a_function_that_it_holds(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    assert not transformers_compat.checkpointed_layers(model)
    transformers_compat.enable_activation_checkpointing(model)
    layers = transformers_compat.checkpointed_layers(model)
    modes = []
    layers[0].input_layernorm.register_forward_hook(lambda *_: modes.append(layers[0].training))
    with transformers_compat.checkpointing_in_evaluation(layers):
        model(torch.arange(4)[None], use_cache=False).logits.sum().backward()
    assert modes == [False, False]  # The backward pass ran the layer again.


def test_transformers_reads_masks_only_in_the_functions_that_are_replaced(base):
    config = AutoModelForCausalLM.from_pretrained(base).config
    states = torch.zeros(1, 4, 16, device="meta")  # Reading any value of the meta device raises an error.
    mask = torch.ones(1, 4, device="meta")
    positions = torch.arange(4, device="meta")[None]
    with transformers_compat.unread_attention_masks():
        assert masking_utils.create_bidirectional_mask(config, states, mask).shape == (1, 1, 4, 4)
        assert masking_utils.find_packed_sequence_indices(positions) is None


def test_transformers_has_its_byte_alphabet_its_file_reader_and_its_encoding_method(base):
    assert transformers_compat.bytes_to_unicode()[ord(" ")] == "Ġ"
    assert "lm_head.weight" in transformers_compat.load_state_dict(f"{base}/model.safetensors")
    assert transformers_compat.only_wraps_backend(tiny.tokenizer())


def test_peft_keeps_its_layers_parts_under_the_expected_names(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    originals = [model.model.layers[0].self_attn.q_proj, model.model.norm, model.lm_head]
    config = LoraConfig(
        target_modules=["q_proj"], modules_to_save=["model.norm"], trainable_token_indices={"lm_head": [5]}
    )
    get_peft_model(model, config)
    lora, whole, tokens = model.model.layers[0].self_attn.q_proj, model.model.norm, model.lm_head
    assert list(map(peft_compat.frozen_layer, (lora, whole, tokens))) == originals
    assert peft_compat.is_plain_lora(lora, "default")
    assert lora.scaling == {"default": 1}
    assert isinstance(whole, peft_compat.AuxiliaryTrainingWrapper)
    ids, rows = peft_compat.trained_token_rows(tokens)
    assert ids == [5]
    assert_close(rows.detach(), originals[2].weight[[5]])
    assert peft_compat.check_target_module_exists(config, "model.layers.0.self_attn.q_proj")


def test_peft_marks_the_layers_that_are_not_plain_lora():
    network = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 1), "linear": nn.Linear(4, 4)})
    assert not peft_compat.is_plain_lora(
        get_peft_model(network, LoraConfig(target_modules=["attention"])).attention, "default"
    )
    network = nn.ModuleDict({"linear": nn.Linear(4, 4)})
    assert not peft_compat.is_plain_lora(
        get_peft_model(network, LoraConfig(target_modules=["linear"], use_dora=True)).linear, "default"
    )


def test_a_quantised_model_has_its_flag_and_its_switch_for_repacking(base):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, device_map="cpu")
    assert peft_compat.quantization_flags(model)["is_loaded_in_4bit"]
    peft_compat.keep_differentiable(model)
    assert model.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu is False


def test_bitsandbytes_is_imported_without_asking_for_a_kernel():
    code = (
        "import sys, types; from lightning_lora.compat.peft import import_bitsandbytes_offline;"
        "sys.modules['kernels'] = spy = types.SimpleNamespace(get_kernel=lambda *_, **__: print('asked'));"
        "import_bitsandbytes_offline(); assert 'bitsandbytes' in sys.modules and sys.modules['kernels'] is spy"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b""


def test_datasets_describes_its_columns_and_files_under_the_expected_keys(tmp_path):
    dataset = datasets.Dataset.from_dict({"label": ["a", "b"]}).class_encode_column("label")
    dataset.save_to_disk(tmp_path)
    assert dataset.features.to_dict()["label"][datasets_compat.FEATURE_TYPE] == "ClassLabel"
    (file,) = json.loads((tmp_path / "state.json").read_text())[datasets_compat.DATA_FILES]
    assert (tmp_path / file["filename"]).is_file()


def test_lightning_keeps_its_strategies_and_samplers_details_under_the_expected_names(tmp_path):
    sharded = tiny.trainer(tmp_path, accelerator="cpu", devices=2, strategy=ModelParallelStrategy())
    spawned = tiny.trainer(tmp_path, accelerator="cpu", devices=2, strategy="ddp_spawn")
    assert [lightning_compat.saves_distributed_checkpoints(each) for each in (sharded, spawned)] == [True, False]
    assert [lightning_compat.is_spawned(each) for each in (sharded, spawned)] == [False, True]
    assert lightning_compat.SHARDED_CHECKPOINT_METADATA == _METADATA_FILENAME
    sampler = range(3)
    assert lightning_compat.unwrap_distributed_sampler(DistributedSamplerWrapper(sampler, 2, 0)) is sampler


def test_lightning_keeps_its_loops_state_under_the_expected_names(tmp_path, base, batch):
    loader = DataLoader([batch] * 3, batch_size=None)
    stopping = EarlyStopping("train/loss", check_on_train_epoch_end=True)
    seen = []

    def after_batch(trainer, *_):
        seen.append(lightning_compat.batches_started_in_epoch(trainer))
        assert lightning_compat.loaders_given_to_fit(trainer, "train") is loader
        assert (lightning_compat.begun_epochs(trainer), lightning_compat.ending_epoch(trainer)) == (1, None)
        assert lightning_compat.is_validation_due(trainer) == trainer.is_last_batch
        with ExitStack() as changes:
            lightning_compat.set_max_epochs(changes, trainer, 7)
            lightning_compat.suspend_training_minimums(changes, trainer)
            lightning_compat.suspend_early_stopping_at_epoch_end(changes, trainer)
            assert (trainer.max_epochs, trainer.min_steps, stopping._check_on_train_epoch_end) == (7, None, False)
        lightning_compat.drop_schedulers(trainer)
        assert not trainer.lr_scheduler_configs

    def after_epoch(trainer, _module):
        seen.append(lightning_compat.ending_epoch(trainer))

    watching = LambdaCallback(on_train_batch_end=after_batch, on_train_epoch_end=after_epoch)
    trainer = tiny.trainer(tmp_path, callbacks=[watching, stopping], min_steps=1, log_every_n_steps=2)
    trainer.fit(tiny.module(base), loader, loader)
    assert seen == [1, 2, 3, 1]
    assert watching in lightning_compat.callbacks_of(trainer)
    assert (lightning_compat.logging_interval(trainer), lightning_compat.reloads_dataloaders(trainer)) == (2, False)
    assert hasattr(trainer.fit_loop.epoch_loop, "restarting")
