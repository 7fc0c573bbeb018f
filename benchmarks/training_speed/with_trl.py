"""Run the training job with TRL's `SFTTrainer`. `--settings` holds options of `SFTConfig`."""

from datasets import Dataset
from job import (
    LEARNING_RATE,
    MAX_GRADIENT_NORM,
    ROWS_PER_UPDATE,
    WARMUP_FRACTION,
    Job,
    load_model,
    load_tokens,
    measure,
)
from peft import PeftModel
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


def train(job: Job) -> PeftModel:
    """Train the job's adapter for one epoch, and return the model."""
    model = load_model(job.folder / "adapter")
    settings = {"per_device_train_batch_size": ROWS_PER_UPDATE, "gradient_checkpointing": False} | job.settings
    config = SFTConfig(
        output_dir=str(job.scratch),
        use_cpu=True,
        bf16=False,
        num_train_epochs=1,
        gradient_accumulation_steps=ROWS_PER_UPDATE // settings["per_device_train_batch_size"],
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP_FRACTION,
        max_grad_norm=MAX_GRADIENT_NORM,
        max_length=None,  # The rows are already truncated.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    clock = TrainerCallback()
    clock.on_train_begin = clock.on_train_end = job.mark_time
    rows = Dataset.from_list(load_tokens(job.folder, "train"))
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]).train()
    return model


if __name__ == "__main__":
    measure(train)
