"""Measure the time and memory of distillation in float32, each figure in a new process. Run it on one thread.

`loss`: compute the skew reverse KL and its gradient, on 1,024 target tokens with a width of 896 and a vocabulary of
151,936, both in chunks and from the whole logits. The memory is the peak beyond the inputs and the gradients.

`step`: distil gpt2 into distilgpt2 with LoRA, by the Jensen-Shannon divergence on the data's own answers, both with
`Distiller` and with TRL's `GKDTrainer`. Both get the same adapter and batches, without dropout. TRL's
`DistillationTrainer` is not compared, because it always samples its answers.

`--data` is a JSONL file of databricks-dolly-15k (huggingface.co/datasets/databricks/databricks-dolly-15k).
"""

import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from harness import (
    call_in_new_process,
    make_parser,
    peak_resident_bytes,
    print_header,
    print_row,
    quiet_trainer,
    read_jsonl,
)
from torch import nn

# The `loss` task.
TARGET_TOKENS = 1024
WIDTH = 896
VOCABULARY = 151_936

# The `step` task.
TEACHER = "openai-community/gpt2"
STUDENT = "distilbert/distilgpt2"
BATCH_SIZE = 8
LEARNING_RATE = 5e-4


class Measurement(NamedTuple):
    """A time and a peak memory, with the loss that shows whether two implementations compute the same thing."""

    seconds: float
    gigabytes: float
    loss: float


def measure_loss(is_chunked: bool, trains_head: bool) -> Measurement:
    """Measure one forward and backward pass of the loss, on random hidden states and output heads."""
    from lightning_lora.distillation.divergences import Divergence
    from lightning_lora.distillation.loss import DistillationLoss
    from lightning_lora.models.lm_head import Head

    torch.manual_seed(0)
    student_head = nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(trains_head)
    teacher_head = nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(False)
    student_states = torch.randn(TARGET_TOKENS, WIDTH, requires_grad=True)
    teacher_states = torch.randn(TARGET_TOKENS, WIDTH)
    baseline_bytes = psutil.Process().memory_info().rss
    if trains_head:
        baseline_bytes += student_head.weight.nbytes  # Any implementation needs room for the head's gradient.

    start = time.perf_counter()
    if is_chunked:
        divergence = Divergence.from_options("skew_reverse_kl")
        loss = DistillationLoss(Head(student_head), Head(teacher_head), VOCABULARY, divergence)
        total = loss(student_states, teacher_states, torch.zeros(TARGET_TOKENS, dtype=torch.long)).loss.sum()
    else:
        # KL(q || 0.9 p + 0.1 q), for the student's distribution q and the teacher's p.
        log_q = student_head(student_states).log_softmax(1)
        log_p = teacher_head(teacher_states).log_softmax(1)
        total = (log_q.exp() * (log_q - torch.logaddexp(log_p + math.log(0.9), log_q + math.log(0.1)))).sum()
    total.backward()
    seconds = time.perf_counter() - start
    return Measurement(seconds, (peak_resident_bytes() - baseline_bytes) / 1e9, total.item() / TARGET_TOKENS)


def write_adapter_and_batches(data_file: Path, folder: Path, steps: int) -> None:
    """Write the untrained `adapter/` and the `batches.pt` that both libraries train on."""
    from lightning_lora import LoRACausalLM
    from lightning_lora.datamodules import DistillationDataModule

    torch.manual_seed(0)
    module = LoRACausalLM(STUDENT, lora={"r": 16, "target_modules": "all-linear"})
    rows = read_jsonl(data_file)[: 32 * steps * BATCH_SIZE]
    data = DistillationDataModule(rows, max_length=256, batch_size=BATCH_SIZE)
    data.load_for(module)
    module.export(folder / "adapter")
    batches = [data.rows("train").batch(ids) for ids in data.plan(0)[0][:steps]]
    torch.save(batches, folder / "batches.pt")


def measure_our_step(folder: Path) -> Measurement:
    """Train with `Distiller`, and return the mean time of a step, the peak memory and the first loss."""
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import Distiller

    module = Distiller(
        teacher=TEACHER, adapter=folder / "adapter", learning_rate=LEARNING_RATE, divergence="jsd", divergence_weight=1
    )
    times = []
    losses = []

    def start_step(*_: Any) -> None:
        times.append(time.perf_counter())
        module.eval()  # This turns dropout off.

    def end_step(trainer: Any, *_: Any) -> None:
        times.append(time.perf_counter())
        losses.append(float(trainer.callback_metrics["train/loss"]))

    clock = LambdaCallback(on_train_batch_start=start_step, on_train_batch_end=end_step)
    trainer = quiet_trainer(folder, max_epochs=1, callbacks=clock)
    trainer.fit(module, torch.utils.data.DataLoader(torch.load(folder / "batches.pt"), batch_size=None))
    return Measurement((times[-1] - times[0]) / len(losses), peak_resident_bytes() / 1e9, losses[0])


def measure_trl_step(folder: Path, rows_at_once: int) -> Measurement:
    """Train with TRL, which accumulates each batch from parts of `rows_at_once` rows, and measure as for ours."""
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    batches = torch.load(folder / "batches.pt")
    times = []
    clock = TrainerCallback()
    clock.on_train_begin = clock.on_train_end = lambda *_, **__: times.append(time.perf_counter())

    def collate(items: list[dict[str, int]]) -> dict[str, torch.Tensor]:
        """Cut consecutive rows out of a saved batch, without the padding that they do not need."""
        batch_index, first_row = divmod(items[0]["row"], BATCH_SIZE)
        part = {name: tensor[first_row : first_row + len(items)] for name, tensor in batches[batch_index].items()}
        length = int(part["attention_mask"].sum(1).max())
        return {name: part[name][:, :length] for name in ("input_ids", "attention_mask", "labels")}

    config = GKDConfig(
        str(folder),
        lmbda=0,
        beta=0.5,
        temperature=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=BATCH_SIZE // rows_at_once,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    student_base = AutoModelForCausalLM.from_pretrained(STUDENT)
    student = PeftModel.from_pretrained(student_base, folder / "adapter", is_trainable=True)
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER)
    rows = Dataset.from_dict({"row": range(BATCH_SIZE * len(batches))})
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, pad_token="<|endoftext|>")
    trainer = GKDTrainer(student, teacher, config, collate, rows, processing_class=tokenizer, callbacks=[clock])
    trainer.train()
    start, end = times
    return Measurement((end - start) / len(batches), peak_resident_bytes() / 1e9, trainer.state.log_history[0]["loss"])


def print_comparison(columns: tuple[str, ...], ours: Measurement, others: dict[str, Measurement]) -> None:
    """Print a table of measurements, with the ratios of our time and memory to those of each other row."""
    print_header(*columns, "Ours takes this share of the time", "Of the memory")
    print_row("ours", *ours, "", "")
    for name, other in others.items():
        print_row(name, *other, ours.seconds / other.seconds, ours.gigabytes / other.gigabytes)


def compare_losses() -> None:
    """Print the cost of the chunked loss and of the loss from whole logits, with a frozen and with a trained head."""
    for title, trains_head in (("A frozen head", False), ("A trained head", True)):
        chunked, whole = (call_in_new_process(measure_loss, is_chunked, trains_head) for is_chunked in (True, False))
        print_comparison((title, "Seconds", "Extra GB", "Loss"), chunked, {"whole logits": whole})


def compare_steps(data_file: Path, steps: int) -> None:
    """Print the cost of a training step with `Distiller` and with TRL."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call_in_new_process(write_adapter_and_batches, data_file, folder, steps)
        trl = {f"TRL, {rows} at once": call_in_new_process(measure_trl_step, folder, rows) for rows in (BATCH_SIZE, 1)}
        ours = call_in_new_process(measure_our_step, folder)
    print_comparison(("Trainer", "Seconds a step", "Peak GB", "First loss"), ours, trl)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=("loss", "step"))
    parser.add_argument("--data", type=Path, help="the file of training rows, which `step` needs")
    parser.add_argument("--steps", type=int, default=6, help="the number of training steps to time")
    arguments = parser.parse_args()
    if arguments.task == "loss":
        compare_losses()
    elif arguments.data is None:
        parser.error("step needs --data")
    else:
        compare_steps(arguments.data, arguments.steps)


if __name__ == "__main__":
    main()
