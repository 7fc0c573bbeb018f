"""Estimate the cost of influence on a Llama of 7 billion parameters, for a million rows of 512 tokens.

The model is in bfloat16, with a rank-8 adapter on all linear layers. The gradient capture runs on tensors that have
shapes and no values, so operations and bytes are counted without the hardware. Disk use is measured by writing a real
shard of gradients. Times are estimated from `--teraflops` and `--gigabytes_per_second`.

The second table has one row for whole gradients (a side of None), and one for gradients whose blocks are projected to
at most 64 values a side.
"""

import tempfile
from pathlib import Path

import torch
from harness import make_parser, print_header, print_row
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, LlamaConfig

from lightning_lora.core.rows import RowLosses
from lightning_lora.gradients.blocks import linear_layers
from lightning_lora.gradients.capture import CapturePlan, batch_gradients
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.projection import Shape
from lightning_lora.gradients.store import GradientStore
from lightning_lora.influence.budget import CURVATURE_ROWS, StoragePlan, Workload
from lightning_lora.influence.registry import make_estimator

CONFIG = LlamaConfig(use_cache=False)  # The defaults are those of the 7B model.
TOKENS = 512
ROWS = 1_000_000
PROJECTION = 64


def trace_one_row() -> tuple[dict[str, Shape], int, int]:
    """Capture one row's gradient on tensors without values.

    Returns:
        The shape of each block of the gradient, the number of floating-point operations, and the bytes of the
        activations that are saved for the backward pass.
    """
    saved_bytes = {}

    def record_saved(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[StorageWeakRef(storage)] = storage.nbytes()
        return tensor

    def forward() -> RowLosses:
        loss = cross_entropy(model(ids).logits[0].float(), ids[0], reduction="sum")
        return RowLosses(loss[None], torch.tensor([TOKENS]))

    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).eval()
    with FakeTensorMode(allow_non_fake_inputs=True):
        # Each weight on the meta device becomes a fake tensor on the CPU.
        for layer in model.modules():
            for name, weight in layer.named_parameters(recurse=False):
                setattr(layer, name, torch.nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
        with FlopCounterMode(display=False) as counter, saved_tensors_hooks(record_saved, lambda tensor: tensor):
            blocks = batch_gradients(CapturePlan(trained, linear_layers(model, trained)), forward).blocks

    shapes = {name: tuple(block.shape[1:]) for name, block in blocks.items()}
    weights = {StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()}
    activation_bytes = sum(size for storage, size in saved_bytes.items() if storage not in weights)
    return shapes, counter.get_total_flops(), activation_bytes


def disk_bytes_per_row(shapes: dict[str, Shape], rows: int) -> float:
    """Write `rows` random gradients to a store in bfloat16, and return the bytes that each takes."""
    with tempfile.TemporaryDirectory() as folder:
        store = GradientStore(Path(folder), {"id": "benchmark", "dtype": "bfloat16", "blocks": shapes})
        blocks = {name: torch.randn(rows, *shape) for name, shape in shapes.items()}
        store.write(RowGradients(torch.arange(rows), torch.ones(rows), torch.ones(rows, dtype=torch.long), blocks))
        store.finish([])
        return sum(path.stat().st_size for path in Path(folder).glob("shard_*")) / rows


def make_workload(shapes: dict[str, Shape], queries: int) -> Workload:
    """Return the job of scoring all rows with EK-FAC for a number of queries."""
    return Workload(list(shapes.values()), ROWS, queries, [make_estimator("ekfac")], CURVATURE_ROWS)


def megabytes_per_query(shapes: dict[str, Shape], projection: int | None) -> list[int]:
    """Return the memory that one more query needs, on the host and on the device."""
    plan = StoragePlan(projection, "bfloat16")
    one = make_workload(shapes, queries=1).needs(plan)
    two = make_workload(shapes, queries=2).needs(plan)
    return [round((two.host - one.host) / 1e6), round((two.device - one.device) / 1e6)]


def print_storage_row(shapes: dict[str, Shape], projection: int | None, gigabytes_per_second: float) -> None:
    """Print the disk and the memory that the gradients need under a projection."""
    workload = make_workload(shapes, queries=1)
    projected = dict(zip(shapes, workload.projected_shapes(projection), strict=True))
    values = workload.values_per_row(projection)
    row_bytes = disk_bytes_per_row(projected, rows=64 if projection else 4)
    disk_gigabytes = row_bytes * ROWS / 1e9
    factor_bytes, _ = make_estimator("ekfac").curvature_bytes(list(projected.values()), CURVATURE_ROWS)
    print_row(
        projection,
        f"{values:,}",
        row_bytes / values,
        disk_gigabytes,
        disk_gigabytes / gigabytes_per_second / 60,
        factor_bytes / 1e9,
        megabytes_per_query(shapes, projection),
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--teraflops", type=float, default=400, help="the TFLOP per second that the device sustains")
    parser.add_argument("--gigabytes_per_second", type=float, default=2, help="the speed of reading from the disk")
    arguments = parser.parse_args()

    shapes, operations, activation_bytes = trace_one_row()
    teraflop_per_row = operations / 1e12
    hours = ROWS * teraflop_per_row / arguments.teraflops / 3600
    print_header("Blocks", "TFLOP a row", "GB of activations a row", "Hours for all rows")
    print_row(len(shapes), teraflop_per_row, activation_bytes / 1e9, hours)

    print_header(
        "Side", "Values", "Bytes a value", "Disk GB", "Minutes to read", "EK-FAC GB", "Host, device MB a query"
    )
    for projection in (None, PROJECTION):
        print_storage_row(shapes, projection, arguments.gigabytes_per_second)


if __name__ == "__main__":
    main()
