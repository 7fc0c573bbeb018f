"""What influence takes on a Llama of 7 billion parameters in bfloat16, with a rank-8 adapter on all linear layers.

Our capture runs on tensors that have shapes and no values, so operations and bytes are counted without the hardware.
The disk is that of a real shard. Times are estimates, from `--teraflops` and `--gigabytes_per_second`.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from command import table_head, table_row
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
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

TOKENS, ROWS, SIDE = 512, 1_000_000, 64
CONFIG = LlamaConfig(use_cache=False)


def captured_row() -> tuple[dict[str, Shape], int, int]:
    """Its blocks' shapes, the operations that they took, and the bytes that were kept for the backward pass."""
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    def forward() -> RowLosses:
        loss = cross_entropy(model(ids).logits[0].float(), ids[0], reduction="sum")
        return RowLosses(loss[None], torch.tensor([TOKENS]))

    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).eval()
    with FakeTensorMode(allow_non_fake_inputs=True):
        for layer in model.modules():
            for name, weight in layer.named_parameters(recurse=False):
                setattr(layer, name, torch.nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            blocks = batch_gradients(CapturePlan(trained, linear_layers(model, trained)), forward).blocks
    weights = {StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()}
    shapes = {name: tuple(block.shape[1:]) for name, block in blocks.items()}
    return shapes, counter.get_total_flops(), sum(saved[storage] for storage in saved.keys() - weights)


def stored_bytes(shapes: dict[str, Shape], rows: int) -> float:
    """For each row, in bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        store = GradientStore(Path(folder), {"id": "benchmark", "dtype": "bfloat16", "blocks": shapes})
        blocks = {name: torch.randn(rows, *shape) for name, shape in shapes.items()}
        store.write(RowGradients(torch.arange(rows), torch.ones(rows), torch.ones(rows, dtype=torch.long), blocks))
        store.finish([])
        return sum(path.stat().st_size for path in Path(folder).glob("shard_*")) / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teraflops", type=float, default=400, help="a second, that the device sustains")
    parser.add_argument("--gigabytes_per_second", type=float, default=2, help="that the disk reads")
    arguments = parser.parse_args()
    shapes, operations, activations = captured_row()
    table_head("Blocks", "TFLOP a row", "GB of activations a row", "Hours for all rows")
    table_row(len(shapes), operations / 1e12, activations / 1e9, ROWS * operations / arguments.teraflops / 3600e12)
    table_head("Side", "Values", "Bytes a value", "Disk GB", "Minutes to read", "EK-FAC GB", "Host, device MB a query")
    for side in (None, SIDE):
        one, two = (
            Workload([*shapes.values()], ROWS, count, [make_estimator("ekfac")], CURVATURE_ROWS) for count in (1, 2)
        )
        plan, projected = StoragePlan(side, "bfloat16"), dict(zip(shapes, one.projected_shapes(side), strict=True))
        size = stored_bytes(projected, 64 if side else 4)
        factors, _ = make_estimator("ekfac").curvature_bytes([*projected.values()], CURVATURE_ROWS)
        query = [
            round((more - less) / 1e6) for more, less in zip(two.needs(plan)[1:], one.needs(plan)[1:], strict=True)
        ]
        disk = size * ROWS / 1e9
        minutes = disk / arguments.gigabytes_per_second / 60
        table_row(
            side, f"{one.values_per_row(side):,}", size / one.values_per_row(side), disk, minutes, factors / 1e9, query
        )


if __name__ == "__main__":
    main()
