"""InfluenceScoring on external modules around Hugging Face models, with transformers' own collators."""

import random
from functools import partial

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.gradients.projection import Projection
from tests.helpers import reference, tiny
from tests.helpers.external import HuggingFaceModule
from tests.helpers.outputs import read_csv, read_scores, read_store

CAUSAL, SEQ2SEQ = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
SEQUENCES, TOKENS = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
TASKS = {
    CAUSAL: (partial(transformers.DataCollatorForLanguageModeling, mlm=False), lambda ids: {}),
    SEQ2SEQ: (transformers.DataCollatorForSeq2Seq, lambda ids: {"labels": ids[::-1]}),
    SEQUENCES: (transformers.DataCollatorWithPadding, lambda ids: {"labels": ids[0] % 2}),
    TOKENS: (transformers.DataCollatorForTokenClassification, lambda ids: {"labels": [token % 2 for token in ids]}),
}


class WithTrainingLoader(HuggingFaceModule):
    def train_dataloader(self):
        return self.loaders[0]


def loaders(task, side):
    words, draw = tiny.tokenizer(), random.Random(0)
    words.pad_token, words.padding_side = "<|start|>", side
    collator, labels = TASKS[task]
    rows = [draw.choices(range(60, 90), k=length) for length in (4, 7, 2, 5, 6, 3)]
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids), **labels(ids)} for ids in rows]
    return [DataLoader(Dataset.from_list(part), 3, collate_fn=collator(words)) for part in (rows[:4], rows[4:])]


def alone(model, loader, task):
    """Each row's summed loss, as the model itself gives it for that row with no padding."""
    for row in loader.dataset:
        batch = loader.collate_fn([row])
        output = model(**batch)
        positions = output.logits.shape[1]
        targets = min(positions - 1, batch["labels"].numel()) if task is CAUSAL else batch["labels"].numel()
        yield output.loss * targets


def state(module):
    layers = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()]
    return layers, [(p.requires_grad, p.grad is None, p.tolist()) for p in module.parameters()]


def lora(**options):
    return peft.LoraConfig(r=2, init_lora_weights=False, **options)


def adapted(config):
    return lambda model, folder: peft.get_peft_model(model, config())


def loaded_frozen(model, folder):
    trained = peft.get_peft_model(model, lora(task_type="CAUSAL_LM"))
    trained.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(trained.unload(), folder / "adapter")


def added_by_transformers(model, folder):
    model.add_adapter(lora())
    return model


def with_three_adapters(model, folder):
    model = peft.get_peft_model(model, lora(), "first")
    for name in ("second", "third"):
        model.add_adapter(name, lora())
    model.base_model.set_adapter(["first", "third"])
    return model


def merged_in_place(model, folder):
    model = peft.get_peft_model(model, lora())
    model.merge_adapter()
    return model


def head_only(model, folder):
    model.base_model.requires_grad_(False)
    return model


def whole(model, folder):
    return model


def check(base, folder, task, change, side, scored, *, fit=False, teacher=None, **options):
    """Compare the stored gradients with a loop's. Gives the module and the rows of queries.csv."""
    module = WithTrainingLoader(lambda: change(task.from_pretrained(base), folder), teacher)
    module.loaders = train, validation = loaders(task, side)
    options = {"estimator": ["ekfac", "repsim"], "projection": 8} | options
    trainer = tiny.trainer(folder, callbacks=[InfluenceScoring(**options)], accelerator="cpu")
    if fit:
        trainer.fit(module, train, validation)
    else:
        module.configure_model()
        before = state(module)
        trainer.validate(module, validation, verbose=False)
        assert state(module) == before

    found = read_store(folder / "version_0/gradients")
    parameters = {name: p.requires_grad_() for name, p in module.named_parameters() if f"blocks/{name}" in found}
    assert {part for part in scored for name in parameters if part in name} == set(scored)
    assert all(any(part in name for part in scored) for name in parameters)
    losses = list(alone(module.eval().model, train, task))
    reference.assert_near(found["losses"], torch.stack(losses))
    rows = [torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True) for loss in losses]
    for name, block in zip(parameters, zip(*rows, strict=True), strict=True):
        expected = Projection(8).matrices(torch.stack(block).reshape(len(rows), len(block[0]), -1), name)
        torch.testing.assert_close(found[f"blocks/{name}"], expected, rtol=1e-3, atol=1e-4)
    return module, read_csv(folder / "version_0/influence/queries.csv")


PROMPT = partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2)


@pytest.mark.parametrize(
    ("architecture", "task", "change", "side", "scored", "has_base"),
    [
        ("llama", CAUSAL, loaded_frozen, "right", ["lora_A", "lora_B"], True),
        ("llama", CAUSAL, added_by_transformers, "right", ["lora_A", "lora_B"], True),
        ("llama", CAUSAL, with_three_adapters, "right", [".first.", ".third."], True),
        ("llama", CAUSAL, merged_in_place, "right", ["base_layer", "k_proj", "o_proj", "mlp"], False),
        ("llama", CAUSAL, adapted(PROMPT), "left", ["prompt_encoder"], True),
        ("bert", SEQUENCES, head_only, "right", ["classifier"], False),
        ("bert", TOKENS, adapted(partial(lora, task_type="TOKEN_CLS")), "right", ["lora_", "modules_to_save"], False),
    ],
    ids=["frozen", "add_adapter", "two active", "merged", "prompt", "head", "tokens"],
)
def test_gradients_equal_a_loop(bases, tmp_path, architecture, task, change, side, scored, has_base):
    _, queries = check(bases[architecture], tmp_path, task, change, side, scored)
    assert bool(queries[0].get("base_loss")) == has_base
    if has_base:
        expected = list(alone(task.from_pretrained(bases[architecture]), loaders(task, side)[1], task))
        found = [float(row["base_loss"]) for row in sorted(queries, key=lambda row: int(row["row"]))]
        reference.assert_near(found, torch.stack(expected))


def test_a_student_is_scored_and_its_teacher_is_not(base, tmp_path):
    teacher = partial(CAUSAL.from_pretrained, base)
    check(base, tmp_path, CAUSAL, adapted(lora), "right", ["lora_"], fit=True, teacher=teacher)


def test_repsim_takes_the_students_state_before_the_first_target(bases, tmp_path):
    teacher = partial(CAUSAL.from_pretrained, bases["llama"])
    module, _ = check(
        bases["gpt2"],
        tmp_path,
        CAUSAL,
        whole,
        "left",
        ["c_attn.weight", "c_proj.weight", "c_fc.weight"],
        teacher=teacher,
    )
    train, queries = (
        torch.cat([module.model.base_model(torch.tensor([row["input_ids"][:1]]))[0][0] for row in loader.dataset])
        for loader in module.loaders
    )
    reference.assert_near(
        read_scores(tmp_path / "version_0", "repsim"), torch.cosine_similarity(queries[:, None], train, dim=2)
    )


def test_padding_on_either_side_of_a_seq2seq_model_stays_out_of_the_curvature(bases, tmp_path):
    for name, tokens in (("padded", None), ("alone", 1)):
        check(bases["t5"], tmp_path / name, SEQ2SEQ, adapted(lora), "left", ["lora_"], tokens_per_batch=tokens)
    reference.assert_near(read_scores(tmp_path / "padded/version_0"), read_scores(tmp_path / "alone/version_0"), 1e-3)


def test_a_mixture_of_experts(tmp_path):
    base = tiny.save_model(tmp_path / "base", "mixtral", num_local_experts=3, **tiny.ARCHITECTURES["llama"])
    config = partial(lora, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    check(base, tmp_path, CAUSAL, adapted(config), "right", ["experts", "q_proj"])
