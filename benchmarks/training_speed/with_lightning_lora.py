"""Run the training job with `LoRACausalLM` and `PromptDataModule` at their defaults, as `--config finetune` has them.

`--settings` holds options of `LoRACausalLM`. It may also set `onednn` to false, which leaves all matrix products to
PyTorch's default library. `against_release.py` runs this script with earlier releases of the package, so it may use
only what they have.
"""

import torch
from job import LEARNING_RATE, MAX_GRADIENT_NORM, MAX_LENGTH, ROWS_PER_UPDATE, WARMUP_FRACTION, Job, measure
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from peft import PeftModel

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule


def train(job: Job) -> PeftModel:
    """Train the job's adapter for one epoch, and return the model."""
    options = dict(job.settings)
    torch.backends.mkldnn.enabled = options.pop("onednn", True)
    seed_everything(0)
    module = LoRACausalLM(
        adapter=str(job.folder / "adapter"), learning_rate=LEARNING_RATE, warmup_fraction=WARMUP_FRACTION, **options
    )
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=MAX_GRADIENT_NORM,
        callbacks=[LambdaCallback(on_train_start=job.mark_time, on_train_end=job.mark_time)],
        default_root_dir=job.scratch,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    data = PromptDataModule(str(job.folder / "train.jsonl"), batch_size=ROWS_PER_UPDATE, max_length=MAX_LENGTH)
    trainer.fit(module, data)
    return module.model


if __name__ == "__main__":
    measure(train)
