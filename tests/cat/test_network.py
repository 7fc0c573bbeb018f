"""The reference_*.json files hold values from the published code of CAT, on invented weights and inputs."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, MaxLengthCriteria, StoppingCriteriaList

from lightning_lora.cat import layout as layouts
from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.cat.layout import ChunkLayout
from lightning_lora.cat.models import CATForCausalLM
from lightning_lora.errors import InputError
from tests.helpers.tiny import DEVICE

SIZES = {"vocab_size": 11, "context": 40, "layers": 2, "width": 16, "heads": 4, "mlp_width": 16}
CONFIGS = {
    "cat": CATConfig(**SIZES, chunk_sizes=[1, 2, 4, 8], compressor_mlp_width=8),
    "improved": CATConfig(**SIZES, chunk_sizes=[1, 2, 4, 8], compressor_mlp_width=8, variant="improved"),
    "fixed": CATConfig(**SIZES, chunk_sizes=[4], fixed_size=True, kv_heads=2, qk_norm=False),
    "dense": DenseConfig(**SIZES, kv_heads=1),
}
CASES = [*((name, size) for name in ("cat", "improved") for size in (1, 2, 4, 8)), ("fixed", 4), ("dense", 4)]
IDS = torch.randint(11, (3, 33), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def published(name):
    return json.loads(Path(__file__).with_name(f"reference_{name}.json").read_text())


def made(name):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[name]).to(DEVICE).eval()


def config_of(theirs, **options):
    names = {"dim": "width", "mlp": "mlp_width", "compressor_dim": "compressor_width"}
    names |= {"compressor_mlp": "compressor_mlp_width", "padded_vocab": "vocab_size"}
    given = {names.get(key := name.removeprefix("decoder_"), key): value for name, value in theirs.items()}
    kind = CATConfig if "max_chunk_size" in given else DenseConfig
    if "padded_vocab" in theirs:  # The usual widths are to be found, not given.
        given = {name: value for name, value in given.items() if "mlp" not in name}
    return kind(**{"chunk_sizes": [given.get("max_chunk_size")], **given, **options})


def test_logits_are_the_published_ones():
    expected = published("forward")
    model = CATForCausalLM(config_of(expected["config"], chunk_sizes=[1, 2, 4, 8]))
    weights = {name: torch.tensor(w["values"]).view(w["shape"]) / 64 for name, w in expected["weights"].items()}
    model.load_state_dict(
        {name: weights.pop(name.removesuffix(".weight").removesuffix("_proj")) for name in model.state_dict()}
    )
    assert not weights
    ids, targets = (torch.tensor(expected[name]) for name in ("input_ids", "targets"))
    for size, case in ((int(size), case) for size, case in expected["by_chunk_size"].items()):
        summary = model.compressor(ids[None, None, :size], model.compressor.projection_for(size))[0, 0]
        logits = model(ids[None], chunk_size=size).logits[0]
        found = {"first_summary": summary, "logits": logits, "loss": cross_entropy(logits, targets)}
        assert_close(found, {name: torch.tensor(case[name]) for name in found}, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", published("mask")["cases"], ids=lambda case: case["slots"])
def test_layouts_are_the_published_ones(case):
    layout = ChunkLayout(case["chunk_size"], 1 if case["variant"] == "fixed" else 2)
    slots = int(layout.slots(torch.tensor(case["num_tokens"])))
    assert slots == [*case["slots"].split(), "pad"].index("pad")
    assert layout.positions(slots, DEVICE).tolist() == case["position_ids"][:slots]
    assert layout.readout(case["num_tokens"], DEVICE).tolist() == case["readout_index"]
    assert layout.mask(slots, DEVICE).tolist() == [[c == "1" for c in row[:slots]] for row in case["mask"][:slots]]


@pytest.mark.parametrize("case", published("params")["models"], ids=lambda case: case["name"])
def test_parameter_counts_are_the_published_ones(case):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(case["config"], fixed_size="fixed" in case["name"]))
    assert model.parameter_counts() == case["parameters"]


@given(st.sampled_from([1, 4, 32, 256]), st.sampled_from([1, 2]), st.integers(1, 700))
def test_tiled_attention_equals_the_full_mask(size, markers, slots):
    torch.manual_seed(slots)
    layout, inputs = ChunkLayout(size, markers), torch.randn(3, 1, 2, slots, 4, device=DEVICE, requires_grad=True)
    found, expected = layout.attend(*inputs), scaled_dot_product_attention(*inputs, layout.mask(slots, DEVICE))
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)), atol=1e-4, rtol=1e-3)


def test_the_number_of_scores_falls_with_the_chunk_size(monkeypatch):
    def counting(q, k, *_):
        scores[-1] += q.shape[2] * k.shape[2]
        return q

    monkeypatch.setattr(layouts, "attention", counting)
    scores = []
    for layout in map(ChunkLayout, (4, 8, 16, 32)):
        scores.append(0)
        layout.attend(*torch.zeros(3, 1, 1, int(layout.slots(torch.tensor(4096))), 2))
    assert scores == sorted(scores, reverse=True)
    assert scores[2] < 4096**2 / 2 / 6


@pytest.mark.parametrize(("name", "size"), CASES)
@torch.no_grad()
def test_nothing_reads_what_follows_it(name, size):
    model, ids = made(name), IDS[0, :18]
    whole = model(ids[None], chunk_size=size).logits[0]
    edited = model((ids + torch.eye(18, device=DEVICE).long()) % 11, chunk_size=size).logits
    for place in range(18):
        assert_close(edited[place, :place], whole[:place])
        assert not edited[place, place].allclose(whole[place])
        assert_close(model(ids[None, : place + 1], chunk_size=size).logits[0], whole[: place + 1])


def test_a_finished_chunk_is_seen_through_its_summary_alone():
    model, summaries = made("cat"), torch.randn(1, 4, 16, device=DEVICE)
    model.compressor.register_forward_hook(lambda *_: summaries)
    edited = IDS[:1, :18].clone()
    edited[:, 4:8] = (edited[:, 4:8] + 1) % 11
    before, after = (model(ids, chunk_size=4).logits[0] for ids in (IDS[:1, :18], edited))
    assert [not a.allclose(b) for a, b in zip(before, after, strict=True)] == [4 <= t < 7 for t in range(18)]


@pytest.mark.parametrize("size", [1, 4, 8])
@torch.no_grad()
def test_the_improved_variant_equals_a_loop_over_its_blocks(size):
    model, ids = made("improved"), IDS[0, :19]
    decoder, width = model.decoder, model.config.compressor_shape.width
    projection = model.compressor.projection.unflatten(1, (8, width))[:, 8 - size :].flatten(1) / (4 * size)
    prefix, previous, inputs, positions = decoder.start[size.bit_length() - 1], 0, [], []
    for block in range(19 // size + 1):
        chunk = ids[block * size : (block + 1) * size]
        embedded = decoder.token_embedding(chunk)
        inputs += [prefix, decoder.separator[0] + prefix + previous, *embedded]
        positions += range(block, block + 2 + len(chunk))
        if len(chunk) == size:
            prefix, previous = model.compressor(chunk[None, None], projection, block)[0, 0], embedded[-1]
    layout = ChunkLayout(size)
    attend = partial(scaled_dot_product_attention, attn_mask=layout.mask(len(inputs), DEVICE))
    states = decoder.apply_blocks(torch.stack(inputs)[None], torch.tensor(positions, device=DEVICE), attend)
    expected = decoder.logits(states[0, layout.readout(19, DEVICE)])
    assert_close(model(ids[None], chunk_size=size).logits[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("variant", ["cat", "improved"])
def test_every_tensor_has_a_gradient_and_only_its_own_row_of_those_by_size(variant):
    model = made(variant)
    for tokens in (3, 20):  # DDP needs the compressor to take part in a batch that is shorter than a chunk.
        loss = model(IDS[:, :tokens], labels=IDS[:, :tokens], chunk_size=4).loss
        found = dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, model.parameters()), strict=True))
    assert all(gradient.any() for gradient in found.values())
    for name in ("decoder.start", "compressor.size_indicator"):
        assert found[name].any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(("name", "size"), CASES)
@torch.no_grad()
def test_the_cache_gives_the_parallel_logits_and_has_the_stated_length(name, size):
    model = made(name)
    expected = model(IDS, chunk_size=size).logits
    for prompt in {1, max(1, size - 1), size, size + 1, 3 * size + 2}:
        cache = model.new_cache(32, size)
        for seen in range(prompt, 33):
            logits = cache.prefill(IDS[:, :prompt]) if seen == prompt else cache.step(IDS[:, seen - 1])
            assert_close(logits, expected[:, seen - 1], atol=1e-4, rtol=0)
            markers = 1 if name == "fixed" else 2
            assert cache.entries.length == (seen if name == "dense" else seen // size + markers + seen % size)
    bytes_per_entry = 3 * 2 * 2 * 4 * model.config.decoder_shape.kv_heads * 4
    assert cache.entries.nbytes <= bytes_per_entry * (32 if name == "dense" else 32 // size + max(size, 2))


@pytest.mark.parametrize(("name", "size"), [("cat", 4), ("improved", 4), ("dense", None)])
@pytest.mark.parametrize("stop", [None, 3, 6])
def test_a_batch_of_unequal_prompts_continues_each_as_a_loop_does(name, size, stop):
    model, lengths = made(name), [5, 1, 20, 3]
    ids, mask = (
        IDS[[0, 1, 2, 0], :20],
        torch.arange(20, device=DEVICE) >= 20 - torch.tensor(lengths, device=DEVICE)[:, None],
    )
    found = model.generate(ids, mask, chunk_size=size, max_new_tokens=7, eos_token_id=stop, pad_token_id=-1)
    for row, length, answer in zip(ids, lengths, found[:, 20:], strict=True):
        tokens = row[-length:]
        while len(tokens) < length + 7 and stop not in tokens[length:].tolist():
            tokens = torch.cat([tokens, model(tokens[None], chunk_size=size).logits[0, -1].argmax()[None]])
        assert answer[answer >= 0].tolist() == tokens[length:].tolist()


def test_stopping_criteria_end_an_answer():
    model = made("cat")
    criteria = StoppingCriteriaList([MaxLengthCriteria(8)])
    stopped = model.generate(IDS[:2, :5], max_new_tokens=7, stopping_criteria=criteria)
    assert_close(stopped, model.generate(IDS[:2, :5], max_new_tokens=3))


def test_samples_follow_the_tempered_distribution_within_its_nucleus():
    model = made("cat")
    expected = (model(IDS[:1, :5]).logits[0, -1] / 0.5).softmax(0)
    ranked = expected.sort(descending=True)
    expected[ranked.indices[ranked.values.cumsum(0) - ranked.values >= 0.7]] = 0
    drawn = model.generate(IDS[:1, :5].expand(4000, -1), max_new_tokens=1, do_sample=True, temperature=0.5, top_p=0.7)
    assert_close(drawn[:, -1].bincount(minlength=11) / 4000, expected / expected.sum(), atol=0.03, rtol=0)


def test_long_input_untrained_sizes_and_left_padding_are_refused_by_name():
    model = made("fixed")
    with pytest.raises(InputError, match=r"41 tokens, and model\.context is 40"):
        model(IDS.new_zeros(1, 41))
    with pytest.raises(InputError, match="chunk_size is 2, and the model is trained at 4"):
        model(IDS, chunk_size=2)
    with pytest.raises(InputError, match="padded on the left"):
        model(IDS[:1, :2], torch.tensor([[0, 1]]))
    with pytest.raises(InputError, match="powers of 2"):
        CATConfig(chunk_sizes=[6])


def test_shares_of_slots_go_to_their_tokens_and_none_is_lost():
    shares = {int(ChunkLayout(4).slots(torch.tensor(6))): torch.ones(10), 6: torch.full([6], 10.0)}
    assert made("fixed").shares_by_token({8: torch.ones(8), 5: torch.ones(5)}, 6)[6].tolist() == [4, 2, 2, 3, 1, 1]
    (model := made("cat")).config.chunk_size = 4
    assert model.shares_by_token(shares, 6)[6].tolist() == [33, 11, 11, 13, 1, 1]
    model.config.chunk_size = None
