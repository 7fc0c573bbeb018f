"""One DPO training with lightning_lora, and the same training with TRL's `DPOTrainer`. Each runs in a new process.

Both start from the same untrained adapter, get the same tokens, and use the settings of `--config preference`.
"""

import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import Rows, peak_resident_bytes, quiet_trainer, read_json, write_jsonl

PAIRS_PER_UPDATE = 8


@dataclass(frozen=True)
class Job:
    """A training.

    Attributes:
        folder: The folder that `prepare` wrote.
        out: The folder for the trained adapter.
        precision: Lightning's name of the precision.
        epochs: The number of epochs.
        seed: The seed of the pairs' order.
        settings: Further options of `LoRAPreferenceLM` or of `DPOConfig`.
    """

    folder: Path
    out: Path
    precision: str
    epochs: int
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


def prepare(folder: Path, model: str, pairs: Rows, seed: int) -> float:
    """Write the pairs, their tokens and an untrained adapter. Return the prompts' length over the replies'."""
    from lightning.pytorch import seed_everything

    from lightning_lora import LoRAPreferenceLM
    from lightning_lora.datamodules import PreferenceDataModule

    folder.mkdir(parents=True, exist_ok=True)
    seed_everything(seed, verbose=False)
    module = LoRAPreferenceLM(model)
    data = PreferenceDataModule(write_jsonl(folder / "train.jsonl", pairs))
    data.load_for(module)
    module.export(folder / "adapter")
    rows = data.rows("train")
    tokens = [
        {"prompt": pair.ids[: pair.prompt_length], "chosen": pair.ids[pair.prompt_length :], "rejected": pair.second}
        for pair in (rows.tokens[row] for row in rows.ids)
    ]
    options = {"learning_rate": module.learning_rate, "warmup_steps": module.warmup_fraction, "beta": module.loss.beta}
    (folder / "job.json").write_text(json.dumps({"model": model, "options": options, "tokens": tokens}))
    lengths = {name: sum(len(pair[name]) for pair in tokens) for name in tokens[0]}
    return 2 * lengths["prompt"] / (lengths["chosen"] + lengths["rejected"])


def train_ours(job: Job) -> dict[str, Any]:
    """Train with `LoRAPreferenceLM`, and return the speed, the peak memory and each update's loss."""
    import torch
    from lightning.pytorch import seed_everything
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import LoRAPreferenceLM
    from lightning_lora.datamodules import PreferenceDataModule

    options = dict(job.settings)
    torch.backends.mkldnn.enabled = options.pop("onednn", True)
    seed_everything(job.seed, verbose=False)
    times, losses = [], []
    recorder = LambdaCallback(
        on_train_start=lambda *_: times.append(time.perf_counter()),
        on_train_batch_end=lambda trainer, *_: losses.append(float(trainer.callback_metrics["train/loss"])),
        on_train_end=lambda *_: times.append(time.perf_counter()),
    )
    module = LoRAPreferenceLM(adapter=str(job.folder / "adapter"), **options)
    data = PreferenceDataModule(str(job.folder / "train.jsonl"), batch_size=PAIRS_PER_UPDATE)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"accelerator": "cpu", "precision": job.precision, "max_epochs": job.epochs}
        quiet_trainer(Path(scratch), callbacks=[recorder], **settings).fit(module, data)
    result = _result(job, times[1] - times[0], losses)
    module.export(job.out)
    return result


def train_trl(job: Job) -> dict[str, Any]:
    """Train with `DPOTrainer`, and return what `train_ours` does. A pass for the reference before training counts."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig, set_peft_model_state_dict
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
    from trl import DPOConfig, DPOTrainer

    prepared = read_json(job.folder / "job.json")
    rows = [{f"{name}_ids": ids for name, ids in pair.items()} for pair in prepared["tokens"]]
    for row in rows:  # TRL groups rows by this column.
        row["length"] = len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))

    class OnOurTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    is_bfloat16 = job.precision == "bf16-mixed"
    model = AutoModelForCausalLM.from_pretrained(
        prepared["model"], dtype=torch.bfloat16 if is_bfloat16 else torch.float32
    )
    tokenizer = AutoTokenizer.from_pretrained(prepared["model"])
    lora = LoraConfig.from_pretrained(str(job.folder / "adapter"))
    lora.inference_mode = False
    settings = {"per_device_train_batch_size": PAIRS_PER_UPDATE, "gradient_checkpointing": False} | job.settings
    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(
            output_dir=scratch,
            use_cpu=True,
            bf16=is_bfloat16,
            seed=job.seed,
            num_train_epochs=job.epochs,
            gradient_accumulation_steps=PAIRS_PER_UPDATE // settings["per_device_train_batch_size"],
            lr_scheduler_type="cosine",
            max_length=None,  # The pairs are already cut.
            remove_unused_columns=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **prepared["options"] | settings,
        )
        start = time.perf_counter()
        trainer = OnOurTokens(
            model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
        )
        seconds = time.perf_counter() - start if config.precompute_ref_log_probs else 0
        set_peft_model_state_dict(trainer.model, load_file(job.folder / "adapter" / "adapter_model.safetensors"))
        trainer.remove_callback(PrinterCallback)
        seconds += trainer.train().metrics["train_runtime"]
    result = _result(job, seconds, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    trainer.model.save_pretrained(str(job.out), save_embedding_layers=False)
    return result


def evaluate(adapter: Path, pairs: Rows, precision: str) -> dict[str, float]:
    """Return the metrics of either library's adapter on some pairs."""
    from lightning_lora import LoRAPreferenceLM
    from lightning_lora.datamodules import PreferenceDataModule

    with tempfile.TemporaryDirectory() as scratch:
        trainer = quiet_trainer(Path(scratch), precision=precision)
        (metrics,) = trainer.test(
            LoRAPreferenceLM(adapter=str(adapter)), PreferenceDataModule(test=pairs), verbose=False
        )
    return {name.removeprefix("test/"): value for name, value in metrics.items()}


def _result(job: Job, seconds: float, losses: list[float]) -> dict[str, Any]:
    peak = peak_resident_bytes()
    pairs = job.epochs * len(read_json(job.folder / "job.json")["tokens"])
    return {"pairs_per_second": pairs / seconds, "peak_memory_bytes": peak, "losses": losses}
