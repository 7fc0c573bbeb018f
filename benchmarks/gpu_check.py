"""Time training, capture and scoring on an accelerator in each precision, beside a plain peft loop.

This needs no network. The model is a Llama of 1.2 billion random weights, in the shape of Llama 3.2 1B. The rows are
generated, with prompts and replies of unequal lengths. Every job has a process of its own and the same rank-8 adapter
on all linear layers. Each training is timed in its second epoch, so that loading and warming up do not count.

The plain loop shuffles the rows, pads each batch and takes transformers' own loss, with its base in the same type as
ours. The passes over the rows are timed whole, with their planning and their files.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import (
    call_in_new_process,
    make_parser,
    peak_resident_bytes,
    print_header,
    print_row,
    quiet_trainer,
    write_jsonl,
)
from lightning.pytorch.callbacks import LambdaCallback
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.devices.capabilities import default_device
from lightning_lora.models.loading import base_dtype

SIZES = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LORA = {"r": 8, "target_modules": "all-linear"}
BATCH_SIZE = 8
QUERIES = 8
MEDIAN_WORDS = 100
"""The median length of a prompt and of a reply. The lengths are log-normal, and at most four times this."""
PRECISIONS = ("bf16-mixed", "16-mixed", "32-true")


class Measurement(NamedTuple):
    """The seconds for one pass over the rows, and the peak gigabytes on the device."""

    seconds: float
    gigabytes: float


def prepare(folder: Path, rows: int) -> None:
    """Write the model, its tokenizer with one token for each word, and the rows."""
    words = ["</s>", *(f"w{number}" for number in range(1, SIZES["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "base")
    config = LlamaConfig(**SIZES, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")

    generator = random.Random(0)

    def text() -> str:
        length = min(MEDIAN_WORDS * generator.lognormvariate(0, 0.7), 4 * MEDIAN_WORDS)
        return " ".join(generator.choices(words[2:], k=max(1, round(length))))

    for name, count in (("train", rows), ("queries", QUERIES)):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": text(), "response": text()} for _ in range(count)])


def now() -> float:
    """Return the time once the device has finished its work."""
    torch.get_device_module(default_device()).synchronize()
    return time.perf_counter()


def measured(seconds: float) -> Measurement:
    """Return the seconds with this process's peak memory: on the accelerator if there is one, or else resident."""
    backend = torch.get_device_module(default_device())
    return Measurement(seconds, getattr(backend, "max_memory_allocated", peak_resident_bytes)() / 1e9)


def module_and_data(folder: Path) -> tuple[LoRACausalLM, PromptDataModule]:
    """Return a new module and the rows. An answer has one token, since generating is not measured here."""
    module = LoRACausalLM(str(folder / "base"), lora=LORA | {"init_lora_weights": False}, max_new_tokens=1)
    return module, PromptDataModule(folder / "train.jsonl", batch_size=BATCH_SIZE)


def train_plainly(folder: Path, precision: str) -> Measurement:
    """Train with a loop of PyTorch, transformers and peft, on the same tokens."""
    module, data = module_and_data(folder)
    data.load_for(module)
    rows = data.rows("train")
    loader = DataLoader(list(rows.ids), BATCH_SIZE, shuffle=True, collate_fn=rows.batch)
    device = default_device()
    dtype = base_dtype(precision)
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype, use_cache=False)
    model = get_peft_model(base, LoraConfig(**LORA, init_lora_weights=False)).to(device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-3)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    for _ in range(2):
        start = now()
        for batch in loader:
            inputs = {name: batch[name].to(device) for name in ("input_ids", "attention_mask", "labels")}
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**inputs).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return measured(now() - start)


def train(folder: Path, precision: str) -> Measurement:
    """Train with this package."""
    times = []

    def note_time(*_: Any) -> None:
        times.append(now())

    timing = LambdaCallback(on_train_epoch_start=note_time, on_train_epoch_end=note_time)
    with tempfile.TemporaryDirectory() as root:
        trainer = quiet_trainer(Path(root), accelerator="auto", precision=precision, max_epochs=2, callbacks=[timing])
        module, data = module_and_data(folder)
        trainer.fit(module, datamodule=data)
    return measured(times[-1] - times[-2])


def pass_over_rows(folder: Path, precision: str, make_callback: Callable[[Path], Any]) -> Measurement:
    """Time the pass that a callback makes after ``validate``."""
    times = []
    before, after = (LambdaCallback(on_validation_end=lambda *_: times.append(now())) for _ in range(2))
    with tempfile.TemporaryDirectory() as root:
        callbacks = [before, make_callback(folder), after]
        trainer = quiet_trainer(Path(root), accelerator="auto", precision=precision, callbacks=callbacks)
        module, data = module_and_data(folder)
        trainer.validate(module, datamodule=data, verbose=False)
    return measured(times[1] - times[0])


def capture(_folder: Path) -> GradientCapture:
    """Return the callback that stores every row's gradient, projected so that the disk is not what is measured."""
    return GradientCapture(projection=64)


def score_by_dot(folder: Path) -> InfluenceScoring:
    """Return the callback that scores the rows by dot products, as their gradients are computed."""
    return InfluenceScoring("dot", queries=str(folder / "queries.jsonl"), storage="none", audit=False)


def score_by_ekfac(folder: Path) -> InfluenceScoring:
    """Return the callback that scores the rows with its default estimator, storage and projection."""
    return InfluenceScoring(queries=str(folder / "queries.jsonl"), audit=False)


def run(arguments: argparse.Namespace, folder: Path) -> None:
    """Print the table. Training is compared with the plain loop, and each pass with an epoch of our training."""
    call_in_new_process(prepare, folder, arguments.rows)
    print_header("Precision", "Job", "Rows/s", "Peak GB", "Compared with", "Time ratio", "Memory ratio")
    for precision in arguments.precisions:

        def show(job: str, own: Measurement, name: str, other: Measurement, precision: str = precision) -> None:
            ratios = own.seconds / other.seconds, own.gigabytes / other.gigabytes
            print_row(precision, job, arguments.rows / own.seconds, own.gigabytes, name, *ratios)

        plain = call_in_new_process(train_plainly, folder, precision)
        show("Plain loop", plain, "itself", plain)
        training = call_in_new_process(train, folder, precision)
        show("Training", training, "the plain loop", plain)
        for job, callback in (("Capture", capture), ("Scoring, dot", score_by_dot), ("Scoring, ekfac", score_by_ekfac)):
            show(job, call_in_new_process(pass_over_rows, folder, precision, callback), "training", training)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1024, help="the number of training rows")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="the precisions to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(arguments, Path(folder))


if __name__ == "__main__":
    main()
