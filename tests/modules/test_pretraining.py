import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lightning_lora import CATLanguageModel, DenseLanguageModel
from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.cat.chunk_order import chunk_size_at
from lightning_lora.cli import main
from lightning_lora.datamodules import DistillationDataModule, PromptDataModule, TokenDataModule
from lightning_lora.errors import InputError
from lightning_lora.training.schedule import FlooredCosine
from tests.helpers import tiny
from tests.helpers.outputs import read_metrics, read_scores, read_store
from tests.helpers.processes import on_two_ranks

TEXT = "".join(f"Line {number} of the café's text.\n\n" for number in range(15)).strip()
SIZES = {"context": 32, "layers": 1, "width": 16, "heads": 2, "mlp_width": 16}
CHUNKS = {"chunk_sizes": [2, 8], "compressor_mlp_width": 8}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT, encoding="utf-8")
    return str(path)


def new(cls=CATLanguageModel, **options):
    torch.manual_seed(0)
    return cls(**SIZES | (CHUNKS if cls is CATLanguageModel else {}) | options)


def steps(folder, count, **options):
    return tiny.trainer(folder, max_epochs=None, max_steps=count, **options)


def test_windows_make_every_byte_but_the_first_a_target_once(text):
    (data := TokenDataModule(text, 0.2, max_length=32)).setup()
    train, held = (rows.batch(rows.ids) for rows in map(data.rows, ("train", "validation")))
    inputs, targets = (
        torch.cat([part[key][part["labels"] >= 0] for part in (train, held)]) for key in ("input_ids", "shift_labels")
    )
    assert (inputs.tolist(), targets.tolist()) == ([*TEXT.encode()], [*TEXT.encode()[1:], 256])
    first, second = ([row for batch in data.plan(epoch)[0] for row in batch] for epoch in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(len(train["rows"])))


def test_a_window_is_as_long_as_the_context_and_no_longer(text):
    (data := TokenDataModule(text)).load_for(new())
    assert data.rows("train").batch([0])["input_ids"].shape == (1, SIZES["context"])
    with pytest.raises(InputError, match="max_length is 33, and the model's context is 32"):
        TokenDataModule(text, max_length=33).load_for(new())


def test_token_files_and_rows_give_the_same_stream_without_separators(base, train_file, tmp_path):
    DistillationDataModule(train_file, tokenizer=base).write_tokens(tmp_path / "tokens", shard_tokens=40)
    found = []
    for data in (
        TokenDataModule(tmp_path / "tokens", 0, max_length=9),
        TokenDataModule(train_file, 0, tokenizer=base, max_length=9),
    ):
        data.load_for(model := new())
        found.append(data.rows("train").batch(data.rows("train").ids))
        assert model.config.vocab_size == 261
    assert_close(*found)


def test_a_long_text_is_tokenised_as_a_whole(base, text, monkeypatch):
    monkeypatch.setattr("lightning_lora.datamodules.formatting.templates.literal._CHARACTERS_AT_ONCE", 9)
    (data := TokenDataModule([{"text": "may you say yes " * 9}], 0, tokenizer=base)).setup()
    assert data.rows("train").window(0)[:-1] == tiny.tokenizer().encode("may you say yes " * 9)


def test_the_schedules_of_rates_and_of_chunk_sizes():
    schedule = FlooredCosine(28610, 0.01747, floor=0.1)
    assert [schedule(step) for step in (0, 250, 500, 14555, 28610, 30000)] == pytest.approx([0, 0.5, 1, 0.55, 0.1, 0.1])
    assert [chunk_size_at(index, 4, [4, 8, 16], "cycle") for index in range(4)] == [4, 8, 16, 4]
    assert 120 < [chunk_size_at(index, 300, [4, 8], "random") for index in range(300)].count(4) < 180


def test_training_equals_a_plain_loop(text, tmp_path):
    model, data = new(warmup_fraction=0.25), TokenDataModule(text, 0, batch_size=2)
    steps(tmp_path, 4, accumulate_grad_batches=2, gradient_clip_val=0.5).fit(model, data)
    (plain := new()).configure_model()
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    batches = [data.rows("train").batch(ids) for ids in data.plan(0)[0]]
    for step, share in enumerate([0, 1, 0.775, 0.325]):
        optimizer.param_groups[0]["lr"], pair = 0.004 * share, batches[2 * step : 2 * step + 2]
        sizes = (2, 8) if step else (2, 2)  # The first quarter of the run takes the smallest size.
        logits = [plain.model(b["input_ids"], chunk_size=size).logits for b, size in zip(pair, sizes, strict=False)]
        targets = torch.cat([batch["shift_labels"].flatten() for batch in pair])
        cross_entropy(torch.cat([part.flatten(0, 1) for part in logits]), targets).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(tiny.trained_weights(model), tiny.trained_weights(plain), atol=1e-4, rtol=0)


def test_a_resumed_run_ends_as_an_unbroken_one_whatever_saves_memory_or_time(base, text, tmp_path):
    def fit(checkpoint=None, **options):
        saving = [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)] * (not checkpoint)
        trainer = steps(tmp_path, 9, callbacks=saving, enable_checkpointing=not checkpoint)
        data = TokenDataModule(text, tokenizer=base, batch_size=4)
        trainer.fit(model := new(chunk_order="random", **options), data, ckpt_path=checkpoint)
        return tiny.trained_weights(model)

    whole, path = fit(), tmp_path / "step=5.ckpt"
    assert_close(fit(path), whole, atol=0, rtol=0)
    with torch.compiler.set_stance(force_backend="eager"):
        assert_close(fit(path, compile=True), whole)
    assert_close(fit(path, activation_checkpointing=True), whole)
    assert CATLanguageModel.load_from_checkpoint(path, weights_only=True).model.config.vocab_size == 261


@pytest.mark.parametrize(("given", "variant"), [({}, "improved"), ({"variant": "published"}, "published")])
def test_a_model_and_a_checkpoint_keep_their_variant(text, tmp_path, given, variant):
    trainer, data = steps(tmp_path, 2), TokenDataModule(text, 0.2)
    trainer.fit(model := new(**given), data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    folder, (expected,) = tmp_path / "version_0/model", trainer.validate(model, data, verbose=False)
    assert AutoModelForCausalLM.from_pretrained(folder).config.variant == variant
    for later, checkpoint in ((new(), path), (new(variant=variant), path), (CATLanguageModel(folder), None)):
        assert steps(tmp_path, 2).validate(later, data, checkpoint, verbose=False) == [pytest.approx(expected)]
    other = "published" if variant == "improved" else "improved"
    with pytest.raises(InputError, match=f"variant is {other}, and the checkpoint was made with {variant}"):
        steps(tmp_path, 2).validate(new(variant=other), data, path, verbose=False)
    with pytest.raises(InputError, match=f"variant is {other}, and .* was made with {variant}"):
        CATLanguageModel(folder, variant=other).check_options()


def test_the_fixed_size_architecture_is_the_published_one():
    assert new(chunk_sizes=[4], fixed_size=True).config.variant == "published"
    with pytest.raises(InputError, match=r"needs model\.variant published"):
        new(chunk_sizes=[4], fixed_size=True, variant="improved")


def _fit(folder, text, devices):
    model, trainer = new(), steps(folder, 5, accelerator="cpu", devices=devices, log_every_n_steps=2)
    trainer.fit(model, TokenDataModule(text, 0.2, batch_size=6 // devices))
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if "second" not in name}
    torch.save((tiny.trained_weights(model), metrics), folder / f"{devices}_{trainer.global_rank}.pt")


def test_two_ranks_train_and_validate_as_one(text, tmp_path):
    on_two_ranks(_fit, tmp_path, text, 2)
    _fit(tmp_path, text, 1)
    assert_close(torch.load(tmp_path / "2_1.pt"), torch.load(tmp_path / "1_0.pt"), atol=1e-4, rtol=1e-4)


def test_tensorboard_gets_every_size_and_a_sample_also_after_the_last_step(text, tmp_path):
    logger, data = TensorBoardLogger(tmp_path), TokenDataModule(text, 0.2, batch_size=2)
    options = {"val_check_interval": 50, "check_val_every_n_epoch": None, "log_every_n_steps": 2}
    steps(tmp_path, 4, logger=logger, **options).fit(model := new(), data)
    events = EventAccumulator(logger.log_dir).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    batch = data.rows("validation").batch(data.rows("validation").ids)
    for size in (2, 8):
        loss = cross_entropy(model.model(batch["input_ids"], chunk_size=size).logits.mT, batch["shift_labels"]).item()
        found = [last[f"val/{name}_chunk{size}"] for name in ("loss", "perplexity")]
        assert found == pytest.approx([loss, math.exp(loss)], rel=1e-4)
    assert last["val/loss"] == last["val/loss_chunk2"]
    names = ("loss_chunk2", "loss_chunk8", "learning_rate", "gradient_norm", "tokens_per_second")
    assert all(last[f"train/{name}"] > 0 for name in names)
    assert {"parameters/text_summary", "val/sample/text_summary"} == set(events.Tags()["tensors"])


@pytest.mark.parametrize("cls", [CATLanguageModel, DenseLanguageModel])
def test_a_trained_model_takes_an_adapter_whose_gradients_are_each_rows_own(
    cls, text, train_file, validation_file, tmp_path
):
    steps(tmp_path, 2).fit(new(cls), TokenDataModule(text))
    folder, data = tmp_path / "version_0/model", PromptDataModule(train_file, validation_file)
    model, callbacks = tiny.module(folder), [GradientCapture(storage="float32"), InfluenceScoring()]
    tiny.trainer(tmp_path, callbacks=callbacks).fit(model, data)
    plain = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(folder), tmp_path / "version_1/adapter", is_trainable=True
    )
    trained = {f"blocks/model.{name}": p for name, p in plain.named_parameters() if p.requires_grad}
    assert any("compressor" in name for name in trained) == (cls is CATLanguageModel)
    found = read_store(tmp_path / "version_1/gradients")
    for row in range(21):
        ids, labels = (data.rows("train").batch([row])[key] for key in ("input_ids", "labels"))
        loss = cross_entropy(plain(ids).logits[0, :-1], labels[0, 1:], reduction="sum")
        assert_close(
            [found[name][row] for name in trained],
            torch.autograd.grad(loss, list(trained.values())),
            atol=1e-4,
            rtol=1e-3,
        )
    # EK-FAC's statistics must not count padding, which the layers see in other places than the tokens.
    alone = InfluenceScoring(tokens_per_batch=1)
    tiny.trainer(tmp_path, callbacks=[alone]).validate(model, data, verbose=False)
    batched, single = (read_scores(tmp_path / f"version_{n}") for n in (1, 2))
    assert_close(batched, single, atol=1e-3, rtol=0)


def test_the_command_line_trains_saves_and_generates_at_any_trained_size(text, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        main(list(arguments))
        return capsys.readouterr().out

    monkeypatch.setattr("sys.argv", ["lightning-lora"])
    monkeypatch.chdir(tmp_path)
    sizes = [f"--model.{name}={value}" for name, value in (SIZES | CHUNKS).items()]
    run("fit", "--config=cat", *sizes, f"--data.train={text}", "--trainer.max_steps=3")
    folder = tmp_path / "lightning_logs/version_0"
    assert "weight_decay: 0.1" in (folder / "config.yaml").read_text()
    assert "val/loss_chunk8" in read_metrics(folder)
    plain, (checkpoint,) = AutoModelForCausalLM.from_pretrained(folder / "model"), (folder / "checkpoints").iterdir()
    for size, weights in ((2, f"--ckpt_path={checkpoint}"), (8, f"--model.model_name_or_path={folder / 'model'}")):
        expected = plain.generate(torch.tensor([[*b"Line 1"]]), max_new_tokens=9, chunk_size=size)[0, 6:]
        found = run("generate", weights, f"--model.chunk_size={size}", "--model.max_new_tokens=9", "--prompt=Line 1")
        assert found == bytes(expected.tolist()).decode(errors="replace") + "\n"
    with pytest.raises(SystemExit):
        run("generate", f"--ckpt_path={checkpoint}", "--model.chunk_sizes=[1,8]", "--prompt=Line")
    assert "the checkpoint was made with [2, 8]" in capsys.readouterr().err
    with pytest.raises(InputError, match="keeps its sizes"):
        CATLanguageModel(folder / "model", width=32).check_options()
    with pytest.raises(InputError, match="did not make"):
        DenseLanguageModel(folder / "model")
