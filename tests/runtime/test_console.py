import io

from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar

from lightning_lora.datamodules import PromptDataModule
from lightning_lora.runtime.console import print_paragraph, progress_bars
from tests.helpers import tiny


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    monkeypatch.setattr("sys.stdout", terminal)
    print_paragraph("café")
    assert terminal.buffer.getvalue() == b"\ncaf\\xe9\n"


def test_a_loop_of_unknown_length_runs_under_richs_bar(base, tmp_path):
    seen = []
    loop = LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.extend(progress_bars(trainer)(iter("ab"), "Loop")))
    trainer = tiny.trainer(tmp_path, enable_progress_bar=True, callbacks=[RichProgressBar(), loop])
    trainer.fit(tiny.module(base), PromptDataModule(tiny.records(2)))
    assert seen == ["a", "b"]
