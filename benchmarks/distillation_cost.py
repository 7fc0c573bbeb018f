"""What distillation costs, in float32. Each measurement has a process of its own. Run it on one thread.

`loss`: the skew reverse KL and its gradient, on 1,024 targets of width 896 and a vocabulary of 151,936, in chunks and
from the whole logits. The memory is the peak beyond the inputs and the gradients.
`step`: gpt2 into distilgpt2 with LoRA, by JSD on the data set's answers, here and in TRL's `GKDTrainer`. Both get the
same adapter and batches, without dropout. TRL's `DistillationTrainer` always samples, so it has no such step.

`--data` is a JSONL file of databricks-dolly-15k (huggingface.co/datasets/databricks/databricks-dolly-15k).
"""

import argparse
import math
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from command import apart, quiet_trainer, read_jsonl, table_head, table_row
from torch import nn

TARGETS, WIDTH, VOCABULARY = 1024, 896, 151_936
TEACHER, STUDENT, ROWS, RATE = "openai-community/gpt2", "distilbert/distilgpt2", 8, 5e-4


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def loss(is_chunked: bool, trains_head: bool) -> tuple[float, float, float]:
    from lightning_lora.distillation.divergences import Divergence
    from lightning_lora.distillation.loss import DistillationLoss
    from lightning_lora.models.lm_head import Head

    torch.manual_seed(0)
    own, theirs = (nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(flag) for flag in (trains_head, False))
    student, teacher = torch.randn(TARGETS, WIDTH, requires_grad=True), torch.randn(TARGETS, WIDTH)
    before, began = psutil.Process().memory_info().rss + trains_head * own.weight.nbytes, time.perf_counter()
    if is_chunked:
        measure = DistillationLoss(Head(own), Head(theirs), VOCABULARY, Divergence.from_options("skew_reverse_kl"))
        total = measure(student, teacher, torch.zeros(TARGETS, dtype=torch.long)).loss.sum()
    else:
        log_q, log_p = own(student).log_softmax(1), theirs(teacher).log_softmax(1)
        total = (log_q.exp() * (log_q - torch.logaddexp(log_p + math.log(0.9), log_q + math.log(0.1)))).sum()
    total.backward()
    return time.perf_counter() - began, (peak_bytes() - before) / 1e9, total.item() / TARGETS


def prepare(data: Path, folder: Path, steps: int) -> None:
    from lightning_lora import LoRACausalLM
    from lightning_lora.datamodules import DistillationDataModule

    torch.manual_seed(0)
    module = LoRACausalLM(STUDENT, lora={"r": 16, "target_modules": "all-linear"})
    rows = DistillationDataModule(read_jsonl(data)[: 32 * steps * ROWS], max_length=256, batch_size=ROWS)
    rows.load_for(module)
    module.export(folder / "adapter")
    torch.save([rows.rows("train").batch(ids) for ids in rows.plan(0)[0][:steps]], folder / "batches.pt")


def ours(folder: Path) -> tuple[float, float, float]:
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import Distiller

    module = Distiller(teacher=TEACHER, adapter=folder / "adapter", learning_rate=RATE, divergence="jsd")
    marks, losses = [], []

    def start(*_: Any) -> None:
        marks.append(time.perf_counter())
        module.eval()

    def end(trainer: Any, *_: Any) -> None:
        marks.append(time.perf_counter())
        losses.append(float(trainer.callback_metrics["train/loss"]))

    trainer = quiet_trainer(
        folder, max_epochs=1, callbacks=LambdaCallback(on_train_batch_start=start, on_train_batch_end=end)
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.load(folder / "batches.pt"), batch_size=None))
    return (marks[-1] - marks[0]) / len(losses), peak_bytes() / 1e9, losses[0]


def with_trl(folder: Path, rows_at_once: int) -> tuple[float, float, float]:
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    batches, marks, clock = torch.load(folder / "batches.pt"), [], TrainerCallback()
    clock.on_train_begin = clock.on_train_end = lambda *_, **__: marks.append(time.perf_counter())

    def collate(items: list[dict[str, int]]) -> dict[str, torch.Tensor]:
        number, first = divmod(items[0]["row"], ROWS)
        part = {name: tensor[first : first + len(items)] for name, tensor in batches[number].items()}
        width = int(part["attention_mask"].sum(1).max())
        return {name: part[name][:, :width] for name in ("input_ids", "attention_mask", "labels")}

    config = GKDConfig(
        str(folder),
        lmbda=0,
        beta=0.5,
        temperature=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=ROWS // rows_at_once,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=RATE,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    student = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(STUDENT), folder / "adapter", is_trainable=True
    )
    teacher, rows = (
        AutoModelForCausalLM.from_pretrained(TEACHER),
        Dataset.from_dict({"row": range(ROWS * len(batches))}),
    )
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, pad_token="<|endoftext|>")
    trainer = GKDTrainer(student, teacher, config, collate, rows, processing_class=tokenizer, callbacks=[clock])
    trainer.train()
    return (marks[1] - marks[0]) / len(batches), peak_bytes() / 1e9, trainer.state.log_history[0]["loss"]


def compare(names: tuple[str, ...], first: tuple[float, ...], others: dict[str, tuple[float, ...]]) -> None:
    table_head(*names, "Ours takes this share of the time", "Of the memory")
    table_row("ours", *first, "", "")
    for name, found in others.items():
        table_row(name, *found, first[0] / found[0], first[1] / found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("loss", "step"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.task == "loss":
        for head, is_trained in (("A frozen head", False), ("A trained head", True)):
            chunked, whole = (apart(loss, is_chunked, is_trained) for is_chunked in (True, False))
            compare((head, "Seconds", "Extra GB", "Loss"), chunked, {"whole logits": whole})
    elif arguments.data is None:
        parser.error("step needs --data")
    else:
        with tempfile.TemporaryDirectory() as name:
            apart(prepare, arguments.data, folder := Path(name), arguments.steps)
            theirs = {f"TRL, {rows} at once": apart(with_trl, folder, rows) for rows in (ROWS, 1)}
            compare(("Trainer", "Seconds a step", "Peak GB", "First loss"), apart(ours, folder), theirs)


if __name__ == "__main__":
    main()
