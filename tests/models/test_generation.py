import json

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lora import LoRACausalLM
from lightning_lora.core.answer_metrics import rouge_l
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.generation import Decoding, continue_prompts
from tests.helpers import chat_templates, tiny
from tests.helpers.stand_ins import conversation

ROWS = [{"prompt": "one?", "response": "ab"}, {"prompt": "and two?", "response": "cde f"}]
LEARNS = {"target_modules": "all-linear", "r": 8, "init_lora_weights": True}


def greedy(model, prompt, stops, most):
    """One token at a time, with no cache and no padding."""
    answer = []
    while len(answer) < most and len(prompt + answer) < 128:
        token = int(model(input_ids=torch.tensor([prompt + answer], device=model.device)).logits[0, -1].argmax())
        if token in stops:
            break
        answer.append(token)
    return answer


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_batch_equals_a_plain_loop_up_to_the_models_last_position(bases, architecture):
    model = tiny.built_module(bases[architecture]).model
    model.generation_config.update(repetition_penalty=9.0, no_repeat_ngram_size=1, num_beams=3, do_sample=True)
    prompts = [[1, 2, 3], [4], [5] * 125, [6, 7] * 20, [8] * 128]
    stops = [258, greedy(model, prompts[0], [], 8)[-1]]
    expected = [greedy(model, prompt, stops, 8) for prompt in prompts]
    assert continue_prompts(model, prompts, stops, Decoding(8)) == expected
    assert len({len(answer) for answer in expected}) > 2


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    ("name", "template"),
    [("causal", "chat"), ("causal", "<{prompt}> says {response}"), ("seq2seq", "Q: {prompt}{response}")],
)
def test_a_reloaded_adapter_answers_through_the_template_that_it_learnt(bases, tmp_path, name, template):
    kind, file = tiny.KINDS[name], tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    kind_base = bases["llama"] if name == "causal" else tiny.save_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    module = tiny.module(kind_base, LEARNS | {"modules_to_save": ["lm_head"]}, kind.module, learning_rate=0.02)
    data = PromptDataModule(file, template=template, tokenizer=tiny.tokenizer(tiny.CHATML))
    tiny.trainer(tmp_path, max_steps=40, max_epochs=-1).fit(module, data)
    assert module.generate(["one?", [{"role": "user", "content": "and two?"}]]) == ["ab", "cde f"]
    assert module.training

    reloaded = kind.module(adapter=tmp_path / "version_0/adapter")
    assert reloaded.generate(["one?", "and two?"]) == ["ab", "cde f"]
    other = [ROWS[0], ROWS[1] | {"response": "cde g h"}]
    (found,) = tiny.trainer(tmp_path).test(reloaded, PromptDataModule(test=other), verbose=False)
    assert found["test/exact_match"] == 50
    assert found["test/rouge_l"] == pytest.approx((100 + rouge_l("cde f", ["cde g h"])) / 2)


@pytest.mark.parametrize("template", ["opens its own reasoning", "prompt opens reasoning"])
def test_every_reply_of_a_memorised_conversation_is_generated(tmp_path, template):
    base = tiny.save_model(tmp_path / "base", words=chat_templates.tokenizer(template))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = conversation("Sky?", "blue", "Grass?", "green")
    rows = [{"messages": messages}, {"messages": [*conversation("Go"), call]}]
    module = tiny.module(base, LEARNS | {"modules_to_save": ["lm_head"]}, learning_rate=0.02)
    data = PromptDataModule(rows, test=rows, template_arguments={"enable_thinking": False})
    tiny.trainer(tmp_path, max_steps=120, max_epochs=-1).fit(module, data)
    module = LoRACausalLM(adapter=tmp_path / "version_0/adapter")
    assert module.generate([messages[:1], messages[:3]]) == ["blue", "green"]
    assert tiny.trainer(tmp_path).test(module, data, verbose=False)[0]["test/exact_match"] == 100


@pytest.mark.parametrize("template", ["opens its own reasoning", "prompt opens reasoning"])
def test_a_reasoning_model_answers_what_it_has_memorised_and_gets_a_full_score(tmp_path, template):
    tokenizer = chat_templates.tokenizer(template)
    base = tiny.save_model(tmp_path / "base", words=tokenizer)
    rows = [{"prompt": "Sky?", "response": "blue"}, {"prompt": "End?", "response": "<think>Hm</think>a</s>b"}]
    module = tiny.module(base, LEARNS | {"modules_to_save": ["lm_head"]}, learning_rate=0.02)
    with pytest.warns(InputWarning, match="kept the names of special tokens as text"):
        tiny.trainer(tmp_path, max_steps=70, max_epochs=-1).fit(module, data := PromptDataModule(rows, test=rows))
    assert module.generate(["Sky?", "End?"]) == ["blue", "<think>\nHm\n</think>\n\na</s>b"]
    (found,) = tiny.trainer(tmp_path).test(module, data, verbose=False)
    assert (found["test/exact_match"], found["test/rouge_l"]) == (100, 100)


@pytest.mark.parametrize("is_query", [False, True])
def test_sigterm_ends_an_answer_at_its_next_token(base, tmp_path, monkeypatch, is_query):
    module, steps = tiny.built_module(base, max_new_tokens=50), []
    module.trainer = tiny.trainer(tmp_path)
    module.model.get_base_model().register_forward_hook(lambda *_: steps.append(None))
    monkeypatch.setattr(type(module.trainer), "received_sigterm", property(lambda _: len(steps) >= 2))
    ids = torch.tensor([[5, 6, 7]])
    query = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.tensor([[-100, -100, 7]])}
    with pytest.raises(SIGTERMException):
        module.self_answered(query) if is_query else module.generate(["a"])
    assert len(steps) == 2


@pytest.mark.parametrize(("setting", "expected"), [(None, {"test"}), (True, {"val", "test"}), (False, set())])
def test_when_answers_are_measured(base, validation_file, tmp_path, setting, expected):
    module, trainer = tiny.module(base, answer_metrics=setting, max_new_tokens=3), tiny.trainer(tmp_path)
    trainer.fit(module, data := PromptDataModule(*[validation_file] * 3))
    trainer.test(module, data, verbose=False)
    logged = json.loads((tmp_path / "version_0/metrics.json").read_text())
    assert {name.removesuffix("/rouge_l") for name in logged if "rouge_l" in name} == expected


def test_sampling_follows_the_seed(base):
    module, samples = tiny.built_module(base), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        samples.append(module.generate(["a"], max_new_tokens=12, temperature=1.0))
    assert samples[0] == samples[1] != samples[2]
    assert module.generate(["a"], max_new_tokens=5, temperature=1.0, top_p=0) == module.generate(
        ["a"], max_new_tokens=5
    )


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [("a", {}, "one string"), (["a" * 200], {}, "room for 128"), (["a"], {"temperature": -1}, "temperature is -1")],
)
def test_bad_requests(base, prompts, options, message):
    with pytest.raises(InputError, match=message):
        LoRACausalLM(base).generate(prompts, **options)


def test_the_output_head_gets_a_contiguous_input(base):
    model, inputs = tiny.built_module(base).model, []
    model.get_output_embeddings().register_forward_hook(lambda _, args, __: inputs.append(args[0]))
    continue_prompts(model, [[1, 2, 3], [4, 5, 6]], [0], Decoding(1))
    assert [tensor.is_contiguous() for tensor in inputs] == [True]


@pytest.mark.parametrize("name", ["causal", "seq2seq"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"encoder_repetition_penalty": 9.0, "exponential_decay_length_penalty": (1, 9.0)},
        {"stop_strings": ["a"], "return_dict_in_generate": True, "penalty_alpha": 0.5, "top_k": 4},
        {"suppress_tokens": list(range(200)), "forced_eos_token_id": 5, "num_beams": 3, "min_new_tokens": 20},
    ],
)
def test_the_bases_own_generation_settings_change_neither_the_answers_nor_their_cost(bases, name, settings):
    kind = tiny.KINDS[name]
    module = tiny.built_module(bases[kind.base], cls=kind.module, max_new_tokens=8)
    tokens = []
    layer = next(part for path, part in reversed(list(module.named_modules())) if path.endswith("lora_A.default"))
    layer.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    expected = module.generate(["klm nop?"]), sum(tokens)
    tokens.clear()
    own = module.model.get_base_model().generation_config
    vars(own).update(settings)
    assert (module.generate(["klm nop?"]), sum(tokens)) == expected
    assert module.model.generation_config is own
