import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora import LoRACausalLM
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.models import micro_batching, onednn
from lightning_lora.models.micro_batching import losses_in_micro_batches, tokens_per_micro_batch
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_adapter
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2}
_ATTENTION = tiny.ARCHITECTURES["llama"]
UNUSUAL = {
    "mistral": _ATTENTION | {"sliding_window": 3},
    "mixtral": _ATTENTION | {"num_local_experts": 4},
    "bloom": _SIZES | {"num_attention_heads": 2},
    "falcon": _SIZES | {"num_attention_heads": 2},
    "mamba": _SIZES,
    "lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def in_micro_batches(module, batch, tokens=30):
    return losses_in_micro_batches(lambda part, _: module.row_losses(part), batch, module.parameters(), tokens)


def gradients(module, loss):
    return list(torch.autograd.grad(loss, [parameter for parameter in module.parameters() if parameter.requires_grad]))


def assert_equals_rows_alone(module, batch):
    expected = torch.stack([reference.row_loss(module, batch, row) for row in range(len(batch["labels"]))])
    expected_gradients = gradients(module, expected.sum() / 4)
    for tokens in (1, 40, 1000):
        loss, targets = in_micro_batches(module, batch, tokens)
        assert targets.equal((batch["labels"] != IGNORE_INDEX).sum(1))
        assert_near(loss, expected)
        assert_near(flat(gradients(module, loss.sum() / 4)), flat(expected_gradients))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2", "opt", "gemma2", *UNUSUAL])
def test_losses_and_gradients_equal_those_of_each_row_alone(tmp_path, batch, architecture):
    base = tiny.save_model(tmp_path, architecture, **UNUSUAL.get(architecture, {}))
    assert_equals_rows_alone(tiny.built_module(base), batch)


@pytest.mark.parametrize(
    "build",
    [
        lambda base: tiny.module(base, {"use_dora": True}),
        lambda base: tiny.module(base, activation_checkpointing=True),
        lambda base: LoRACausalLM(base, train_all_weights=True),
    ],
    ids=["dora", "checkpointing", "all weights"],
)
def test_other_ways_of_training(base, batch, build):
    module = build(base)
    module.configure_model()
    assert_equals_rows_alone(module.to(tiny.DEVICE).train(), batch)


def test_mixed_precision_gives_the_gradients_of_the_whole_batch(base, batch):
    module = tiny.built_module(base)
    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        losses = in_micro_batches(module, batch).loss, module.row_losses(batch).loss
    assert_near(*(flat(gradients(module, loss.sum())) for loss in losses), 0.03)


def test_padding_on_the_left_stays_masked(base, batch):
    module, padding = tiny.built_module(base), (batch["attention_mask"] == 0).sum(1).tolist()
    left = {
        name: torch.stack([row.roll(count) for row, count in zip(batch[name], padding, strict=True)])
        for name in ("input_ids", "attention_mask", "labels")
    }
    assert_near(in_micro_batches(module, left).loss, module.row_losses(batch).loss)


@given(lengths=st.lists(st.integers(0, 20), min_size=1, max_size=9), tokens=st.integers(1, 60))
def test_every_row_is_in_one_micro_batch_within_the_budget(lengths, tokens):
    labels = torch.where(torch.arange(20) < torch.tensor(lengths)[:, None], 1, IGNORE_INDEX)
    weight, ids = torch.nn.Parameter(torch.ones(())), torch.arange(len(lengths))
    unused = torch.nn.Parameter(torch.ones(()))

    def row_losses(part, positions):
        assert part["rows"].tolist() == positions
        assert len(part["rows"]) == 1 or part["labels"].numel() <= tokens
        return RowLosses(weight * part["rows"], (part["labels"] != IGNORE_INDEX).sum(1))

    loss, targets = losses_in_micro_batches(row_losses, {"labels": labels, "rows": ids}, [weight, unused], tokens)
    loss.sum().backward()
    assert (loss.tolist(), targets.tolist()) == (ids.tolist(), lengths)
    assert (weight.grad, unused.grad) == (ids.sum(), None)


def test_a_micro_batch_frees_its_activations_before_the_next(base, batch):
    class Saved:
        alive = most = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Saved.alive += 1
            Saved.most = max(Saved.most, Saved.alive)

        def __del__(self):
            Saved.alive -= 1

    module, most = tiny.built_module(base), []
    for tokens in (1000, 1):
        Saved.most = 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            in_micro_batches(module, batch, tokens).loss.sum().backward()
        most.append(Saved.most)
    assert most[0] == most[1]


def test_weighting_rows_afterwards_is_refused(base, batch):
    with pytest.raises(RuntimeError, match="Weight them in row_losses"):
        in_micro_batches(tiny.built_module(base), batch).loss[0].backward()


def test_an_accelerator_takes_the_whole_batch():
    assert tokens_per_micro_batch(torch.device("cuda")) is None


def fit(kind, tokens, folder, base, train_file):
    """Updates of eight rows. The ranks' batches take unequal numbers of micro-batches."""
    options = cpu_options(1 if kind == "one" else 2, kind)
    trainer = tiny.trainer(folder, accumulate_grad_batches=2, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(micro_batching, "_TOKENS_PER_THREAD", tokens)
        patch.setattr(onednn, "_FEWEST_MULTIPLICATIONS", 0)
        patch.setattr(onednn, "_is_amd", lambda: True)
        trainer.fit(tiny.module(base), PromptDataModule(train_file, batch_size=4 // trainer.world_size))


@pytest.mark.parametrize("kind", ["one", "ddp", "fsdp2 with sharded checkpoints"])
def test_training_does_not_depend_on_the_budget(base, train_file, tmp_path, kind):
    fit("one", 1000, tmp_path / "whole", base, train_file)
    arguments = kind, 24, tmp_path / "split", base, train_file
    if kind == "one":
        fit(*arguments)
    else:
        on_two_ranks(fit, *arguments)
    assert_near(read_adapter(tmp_path / "split/version_0"), read_adapter(tmp_path / "whole/version_0"))
