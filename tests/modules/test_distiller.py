import string

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, decoders, models
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from lightning_lora import Distiller, LoRACausalLM
from lightning_lora.callbacks import ActiveLearning, GradientCapture, InfluenceScoring
from lightning_lora.cli import main
from lightning_lora.datamodules import DistillationDataModule
from lightning_lora.distillation.collation import Sample, collate_samples
from lightning_lora.distillation.schedules import SampleBatch
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.batch_layouts import CausalLayout
from lightning_lora.models.lm_head import Head
from lightning_lora.training.update_policy import UpdatePolicy
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_metrics
from tests.helpers.processes import cpu_options, on_two_ranks

SCHEDULES = {
    "dataset": {},
    "sequence": {},
    "gkd": {"from_teacher": True},
    "distillm": {"student_share": 0.8, "buffer_size": 6, "tolerance": 0},
    "distillm2": {"balance_curriculum": True, "skew_curriculum": True},
}


@pytest.fixture(scope="module")
def pair(bases):
    return bases["llama"], bases["gpt_neox"]


@pytest.fixture(scope="module")
def plain_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plain") / "plain.txt").write_text("some plain words, and more of them\n" * 3)
    return str(path)


def student(pair, schedule="dataset", **options):
    options = {"sampling": SCHEDULES[schedule], "max_new_tokens": 4, "learning_rate": 0.01} | options
    return tiny.module(pair[0], cls=Distiller, teacher=pair[1], schedule=schedule, **options)


def rows(*files, **options):
    return DistillationDataModule(*files, **({"max_length": 32, "batch_size": 4} | options))


def built(pair, data, *arguments, **options):
    data.load_for(model := student(pair, *arguments, **options))
    model.configure_model()
    return model.to(tiny.DEVICE).eval(), tiny.on_device(data.rows("train").batch(range(5)))


def expected_loss(model, teacher, ids, start, name, mix=None, weight=1, detached=False):
    """Of one row without padding, from both models' whole logits."""
    own, theirs = (part(input_ids=ids[None]).logits[0, start - 1 : -1, :261] for part in (model.model, teacher))
    loss = weight * reference.divergence(name, own, theirs.detach(), mix, detached=detached).float()
    return loss + (1 - weight) * cross_entropy(own, ids[start:], reduction="none")


def assert_losses(model, teacher, batch, *settings):
    lengths = zip(batch["input_ids"], batch["attention_mask"].sum(1), batch["prompt_lengths"], strict=True)
    expected = torch.stack([expected_loss(model, teacher, ids[:n], at, *settings).sum() for ids, n, at in lengths])
    found, trained = model.row_losses(batch).loss, [p for p in model.parameters() if p.requires_grad]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(loss[1:].sum(), trained) for loss in (found, expected)), atol=1e-4, rtol=1e-3)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder).to(tiny.DEVICE)


@pytest.mark.filterwarnings("ignore:model.train_all_weights is set")
@pytest.mark.parametrize(("learner", "teacher", "is_whole"), [("gpt2", "gemma2", True), ("cohere", "gpt2", False)])
def test_each_rows_loss_is_that_of_the_whole_logits(bases, train_file, learner, teacher, is_whole):
    options = {"divergence": "jsd", "mix": 0.3, "divergence_weight": 0.6, "train_all_weights": is_whole}
    model, batch = built((bases[learner], bases[teacher]), rows(train_file), **options)
    assert_losses(model, plain(bases[teacher]), batch, "jsd", 0.3, 0.6)


def test_a_teacher_with_a_padded_head_or_unknown_logits_is_followed(bases, train_file, tmp_path, monkeypatch):
    (wide := plain(bases["granite"])).resize_token_embeddings(300, mean_resizing=False)
    wide.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(Head, "from_config", lambda layer, config: Head(layer))
    model, batch = built((bases["llama"], tmp_path), rows(train_file), max_new_tokens=16)
    with pytest.warns(InputWarning, match="granite changes its logits"):
        assert_losses(model, wide, batch, "skew_reverse_kl", 0.1, 0.5)
    assert max(max(sample.answer) for sample in model._sample("teacher", [[1]] * 20, 5, 1)) < 261


@pytest.mark.parametrize("quantization", ["none", "4bit", "8bit"])
def test_adapters_on_one_base_share_it(base, train_file, tmp_path, quantization):
    lora = {"r": 2, "target_modules": "all-linear"}
    (taught := tiny.built_module(base, lora, quantization=quantization)).export(tmp_path / "teacher")
    model, batch = built((base, tmp_path / "teacher"), rows(train_file), quantization=quantization)
    assert_losses(model, taught.model, batch, "skew_reverse_kl", 0.1, 0.5)
    assert {name for name, p in model.teacher.model.named_parameters() if p not in set(model.parameters())} == {
        name for name, p in taught.model.named_parameters() if p.requires_grad
    }
    same = Distiller(teacher=tmp_path / "teacher", adapter=tmp_path / "teacher", divergence_weight=1)
    same.configure_model()
    assert same.to(tiny.DEVICE).row_losses(batch).loss.abs().max() < 1e-9


def test_a_pair_of_distillm2_weighs_each_answer_alike_whatever_its_length(pair, train_file):
    model, _ = built(pair, rows(train_file), "distillm2", sampling={})
    samples, teacher = [Sample([5, 6], [7]), Sample([8], [1, 2, 3, 4, 5, 6])], plain(pair[1])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for source, name in (("teacher", "skew_kl"), ("student", "skew_reverse_kl")):
        found, counts = model.objective.sample_losses(
            model._student(), SampleBatch(source, samples, 1.25), False, tiny.on_device(collate_samples(samples, 0))
        )
        ids = [torch.tensor(prompt + answer, device=tiny.DEVICE) for prompt, answer in samples]
        alone = (expected_loss(model, teacher, *row, name, 0.1, detached=True) for row in zip(ids, (2, 1), strict=True))
        assert_close(found, expected := 1.25 * torch.stack([loss.mean() for loss in alone]))
        assert_close(*(torch.autograd.grad(loss.sum(), trained) for loss in (found, expected)))
        assert counts.tolist() == [1, 1]


def test_an_update_is_that_of_the_formula_with_each_term_a_mean_of_its_own(pair, train_file, plain_file, tmp_path):
    data, seen = rows(train_file, plain=plain_file, batch_size=2), []
    model, _ = built(pair, data, divergence_weight=0.5, plain_weight=0.7)

    class GradientRecorder(UpdatePolicy):
        def adjust_gradients(self):
            seen.extend(p.grad.clone() for p in model.parameters() if p.requires_grad)

    model.use_update_policy(GradientRecorder())
    tiny.trainer(tmp_path, max_steps=1, max_epochs=None, accumulate_grad_batches=3).fit(model.train(), data)
    model, ids = built(pair, rows(train_file), divergence_weight=0.5)[0], [r for b in data.plan(0)[0][:3] for r in b]
    loss, targets = model.row_losses(tiny.on_device(data.rows("train").batch(ids)))
    text = tiny.on_device(data.plain_batch(ids, 0))
    total = loss.sum() / targets.sum() + 0.7 * model.model(**{k: text[k] for k in ("input_ids", "labels")}).loss
    assert_close(seen, list(torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resumed_run_ends_as_an_unbroken_one(pair, train_file, validation_file, plain_file, tmp_path, schedule):
    def fit(checkpoint=None):
        model = student(pair, schedule, lora={"lora_dropout": 0.1})

        def check(*_):
            assert all(part.training for part in model.modules())
            assert not any(part.training for part in model.teacher.model.modules())

        callbacks = [LambdaCallback(on_train_batch_end=check)]
        callbacks += [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)] * (not checkpoint)
        trainer = tiny.trainer(
            tmp_path, max_epochs=2, callbacks=callbacks, enable_checkpointing=not checkpoint, log_every_n_steps=2
        )
        data = rows(train_file, validation_file, plain=plain_file if schedule == "dataset" else None, batch_size=5)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return model, {name: float(value) for name, value in trainer.callback_metrics.items()}

    (whole, metrics), (resumed, again) = fit(), fit(tmp_path / "step=7.ckpt")
    assert_close(tiny.trained_weights(resumed), tiny.trained_weights(whole), atol=1e-6, rtol=0)
    assert again == pytest.approx(metrics)
    counts = [metrics[f"schedule/{source}"] for source in ("dataset", "generated", "replayed")]
    assert sum(counts) == 10
    assert all(counts) if schedule == "distillm" else max(counts) == 10
    saved = torch.load(tmp_path / "step=7.ckpt", weights_only=True)["state_dict"]
    assert saved.keys() == tiny.trained_weights(whole).keys()
    assert_close(whole.teacher.model.cpu().state_dict(), plain(pair[1]).cpu().state_dict())


def test_kept_answers_do_not_outlive_their_rows(pair, train_file, validation_file, tmp_path):
    model = student(pair, "sequence")
    for file in (train_file, validation_file):
        tiny.trainer(tmp_path).fit(model, data := rows(file))
    prompts = dict(enumerate(CausalLayout().prompts(data.rows("train").batch(range(5)))))
    assert {row: sample.prompt for row, sample in model.schedule.samples["teacher"].items()} == prompts


def test_a_head_may_lack_the_tokenizers_last_token_and_the_template_is_the_teachers(base, train_file, tmp_path):
    (
        taught := tiny.module_and_batch(
            rows(train_file, template="Q{prompt}A{response}", special_tokens=["<s>"]), base, {"r": 2}
        )[0]
    ).export(tmp_path / "teacher")
    (narrow := plain(base)).resize_token_embeddings(260)
    narrow.save_pretrained(tmp_path / "narrow")
    tiny.tokenizer().save_pretrained(tmp_path / "narrow")
    model, batch = built((tmp_path / "narrow", tmp_path / "teacher"), rows(train_file))
    assert model.data_settings.template == taught.data_settings.template
    assert model.data_settings.special_tokens == ["<s>"]
    assert model.row_losses(batch).loss.min() > 0


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """An adapter for a model with a tokenizer of letters and a chat template. It has learnt to answer ``yes sir``."""
    letters = {letter: index for index, letter in enumerate(string.ascii_lowercase + " \n")}
    folder, backend = tmp_path_factory.mktemp("stranger"), Tokenizer(models.BPE(letters, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<|start|>", "<|turn|>"])
    words = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|turn|>", chat_template=tiny.CHATML)
    teacher = tiny.module(
        tiny.save_model(folder / "base", words=words),
        {"r": 16, "target_modules": "all-linear", "init_lora_weights": True},
        learning_rate=0.02,
    )
    records = [{"prompt": "go", "response": "yes sir"}, {"prompt": "stop", "response": "no"}]
    tiny.trainer(folder, max_epochs=120).fit(teacher, rows(records, max_length=64))
    assert teacher.generate(["go", "stop"]) == ["yes sir", "no"]
    return folder / "version_0/adapter"


@pytest.mark.parametrize("max_new_tokens", [9, 4])
def test_a_teacher_with_another_tokenizer_teaches_as_fine_tuning_on_its_answers(
    base, stranger, tmp_path, max_new_tokens
):
    records = [{"prompt": prompt, "response": "unused"} for prompt in ("go", "stop")]
    model = tiny.module(base, cls=Distiller, teacher=stranger, max_new_tokens=max_new_tokens, answer_metrics=True)
    trainer = tiny.trainer(tmp_path, max_epochs=3, logger=TensorBoardLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(model, rows(records, records, max_length=128))
    assert "val/divergence" not in trainer.callback_metrics
    assert "yes" in str(EventAccumulator(trainer.logger.log_dir).Reload().Tensors("val/answers/text_summary"))

    answered = rows(
        [row | {"response": answer} for row, answer in zip(records, ["yes sir", "no"], strict=True)], max_length=128
    )
    tiny.trainer(tmp_path, max_epochs=3).fit(tuned := tiny.module(base), answered)
    if max_new_tokens > 4:
        assert_close(tiny.trained_weights(model), tiny.trained_weights(tuned))
    else:  # The first answer was cut before its end token, and so the student is not taught one.
        ends = [
            sample.answer[-1] == model.tokenizer.eos_token_id for sample in model.schedule.samples["teacher"].values()
        ]
        assert ends == [False, True]


def test_a_rows_loss_beside_such_a_teacher_is_its_cross_entropy_from_the_first_call(base, stranger, train_file):
    model, batch = tiny.module_and_batch(
        rows(train_file), base, cls=Distiller, teacher=stranger, sampling={"top_p": 0.5}
    )
    assert_close(model.row_losses(batch).loss, tiny.built_module(base).row_losses(batch).loss)


def test_a_teacher_with_another_tokenizer_needs_the_prompts_text(base, stranger, train_file, plain_file, tmp_path):
    rows(train_file, tokenizer=base).write_tokens(tmp_path / "tokens")
    for source in (plain_file, tmp_path / "tokens"):
        with pytest.raises(InputError, match="teaches by answering the text"):
            tiny.trainer(tmp_path).fit(Distiller(base, stranger), DistillationDataModule(source))


def test_distillm_starts_from_the_loss_before_training_and_ignores_the_sanity_check(pair, train_file, tmp_path):
    options = {"limit_val_batches": 2, "num_sanity_val_steps": 1}
    (before,) = tiny.trainer(tmp_path, **options).validate(student(pair), rows(train_file, train_file), verbose=False)
    model = student(pair, "distillm", sampling={"tolerance": 50})
    tiny.trainer(tmp_path, **options).fit(model, rows(train_file, train_file))
    assert model.schedule.policy.baseline == pytest.approx(before["val/loss"])
    assert not model.schedule.buffer.samples


@pytest.mark.filterwarnings("ignore:.*shortened the prompt")
def test_training_uses_the_very_prompt_that_was_sampled_from(pair, train_file, tmp_path):
    model = student(pair, "distillm", sampling={"student_share": 1}, max_new_tokens=99)
    tiny.trainer(tmp_path).fit(model, data := rows(train_file, max_length=12, max_prompt_length=4))
    prompts = sorted(
        data.rows("train").tokens[row].ids[: data.rows("train").tokens[row].prompt_length] for row in range(21)
    )
    assert sorted(sample.prompt for sample in model.schedule.buffer.samples) == prompts
    assert max(len(sample.answer) for sample in model.schedule.buffer.samples) == 8


def _fit_each(folder, pair, files, plain_file, strategy):
    for name in SCHEDULES if strategy != "fsdp2" else ("dataset", "distillm", "distillm2"):
        layout = cpu_options(1) | {"accumulate_grad_batches": 2}
        if strategy:
            layout = cpu_options(2, strategy)
        model = student(pair, name, answer_metrics=True)
        trainer = tiny.trainer(folder, log_every_n_steps=1, **layout)
        trainer.fit(model, rows(*files, plain=plain_file, batch_size=2, max_rows=9))
        trainer.save_checkpoint(folder / f"{name}.ckpt")
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items() if key.startswith("val")}
        torch.save((tiny.trained_weights(model), metrics), folder / f"{name}_{strategy}_{trainer.global_rank}.pt")


def _fit_both_ways(*arguments):
    for strategy in ("ddp", "fsdp2"):
        _fit_each(*arguments, strategy)


@pytest.mark.filterwarnings("ignore:.*beyond data.max_rows")
def test_two_ranks_agree_with_each_other_and_with_one(pair, train_file, validation_file, plain_file, tmp_path):
    arguments = tmp_path, pair, (train_file, validation_file), plain_file
    on_two_ranks(_fit_both_ways, *arguments)
    assert len(torch.load(tmp_path / "distillm.ckpt")["distillation"]["schedule"]["buffers"]) == 2
    _fit_each(*arguments, None)
    results = list(tmp_path.glob("*_1.pt"))
    assert len(results) == 8
    for path in results:
        name, strategy, _ = path.name.split("_")
        # Where a step samples, each rank draws for its own batch.
        other = f"{name}_{strategy if name in ('gkd', 'distillm') else None}_0.pt"
        assert_close(torch.load(path), torch.load(tmp_path / other), atol=2e-4, rtol=1e-4)


def test_validation_gives_token_means_and_both_models_answers(pair, train_file, validation_file, tmp_path):
    model, batch = built(pair, rows(validation_file), answer_metrics=True, divergence_weight=1)
    divergence, targets = model.row_losses(batch)
    entropy = model.model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss
    trainer = tiny.trainer(tmp_path, logger=TensorBoardLogger(tmp_path))
    (found,) = trainer.validate(model, rows(train_file, validation_file, batch_size=2), verbose=False)
    assert found["val/divergence"] == pytest.approx((divergence.sum() / targets.sum()).item(), rel=1e-4)
    assert found["val/loss"] == pytest.approx(entropy.item(), rel=1e-4)
    assert {"val/rouge_l", "val/exact_match"} < found.keys()
    (event,) = EventAccumulator(trainer.logger.log_dir).Reload().Tensors("val/answers/text_summary")
    head, _, *lines = event.tensor_proto.string_val[0].decode().split("\n")
    assert (head, [line[:3] for line in lines]) == (
        "| row | prompt | teacher | student |",
        ["| 0", "| 1", "| 2", "| 3"],
    )


@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
def test_influence_and_selection_work_on_it(pair, train_file, validation_file, tmp_path):
    scoring = InfluenceScoring("dot", normalize="none")
    callbacks = [ActiveLearning("entropy", rounds=2, initial_size=4, query_size=3), scoring]
    tiny.trainer(tmp_path, callbacks=callbacks).fit(
        model := student(pair, "sequence"), data := rows(train_file, validation_file)
    )
    scores = load_file(tmp_path / "version_0/influence/scores.safetensors")
    trained = [parameter for parameter in model.to(tiny.DEVICE).eval().parameters() if parameter.requires_grad]

    def gradients(split, ids):
        losses = (model.row_losses(tiny.on_device(data.splits[split].batch([row]))).loss for row in ids.tolist())
        return torch.stack([torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]) for loss in losses])

    expected = gradients("validation", scores["query_rows"]) @ gradients("train", scores["train_rows"]).T
    assert expected.shape == (5, 7)
    assert_close(scores["scores"], expected.cpu(), atol=1e-3 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize(
    ("options", "callbacks", "message"),
    [
        ({"schedule": "adaptive"}, [], "choose from dataset"),
        ({"schedule": "distillm"}, [], "there is no validation"),
        ({"schedule": "distillm", "sampling": {"buffer_size": 2}}, [], "below data.batch_size"),
        ({"schedule": "distillm2", "divergence": "jsd"}, [], "has its own two"),
        ({"schedule": "gkd"}, [GradientCapture(during_training=True)], "other text than their rows"),
        ({"teacher": None}, [], "model.teacher is not set"),
        ({"teacher": "/nowhere"}, [], "model.teacher is '/nowhere'"),
        ({"teacher_adapter": "/model.adapter"}, [], "model.teacher_adapter is '/model.adapter'"),
        ({"teacher_quantization": "3bit"}, [], "model.teacher_quantization is '3bit'"),
        ({"teacher": "other", "schedule": "gkd"}, [], "differs in 'new'.* model.schedule is gkd"),
        ({"teacher": "other", "divergence": "jsd"}, [], "differs in 'new'.* model.divergence is jsd"),
    ],
)
def test_bad_options_are_refused_before_training(pair, train_file, tmp_path, options, callbacks, message):
    if options.get("teacher") == "other":
        options = options | {"teacher": tiny.save_model(tmp_path / "other")}
        (words := tiny.tokenizer()).add_tokens(["new"])
        words.save_pretrained(options["teacher"])
    trainer = tiny.trainer(tmp_path, callbacks=callbacks)
    with pytest.raises(InputError, match=message):
        trainer.fit(Distiller(pair[0], **{"teacher": pair[1]} | options), rows(train_file))
    assert trainer.global_step == 0


def test_from_token_files_to_an_export_on_the_command_line(pair, train_file, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["lightning-lora"])
        main(list(map(str, arguments)))

    monkeypatch.chdir(tmp_path)
    sources = [f"--data.train={train_file}", "--data.validation=0.2", "--data.max_length=32"]
    run("tokenize", f"--data.tokenizer={pair[0]}", *sources, "--output=tokens")
    models = [f"--model.model_name_or_path={pair[0]}", f"--model.teacher={pair[1]}", "--model.max_new_tokens=3"]
    schedule = ["--model.schedule=distillm", "--model.sampling.student_share=1", "--trainer.max_epochs=1"]
    run("fit", "--config=distill", *models, *schedule, "--data.train=tokens")
    folder = tmp_path / "lightning_logs/version_0"
    assert {"val/divergence", "val/rouge_l"} < read_metrics(folder).keys()
    (checkpoint,) = (folder / "checkpoints").iterdir()
    run("export", f"--ckpt_path={checkpoint}", "--output=merged", "--merge")
    ids, ours = torch.arange(9, device=tiny.DEVICE)[None], LoRACausalLM(adapter=folder / "adapter")
    ours.configure_model()
    expected = PeftModel.from_pretrained(plain(pair[0]), folder / "adapter")(ids).logits
    assert_close([plain("merged")(ids).logits, ours.to(tiny.DEVICE)(ids)], [expected] * 2, atol=1e-4, rtol=0)
