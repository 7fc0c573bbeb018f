"""Keeping the reference's log-probabilities, so that they are computed once for each pair."""

from collections.abc import Callable, Mapping
from hashlib import blake2b

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.devices.transfers import on_host, send, send_batch

_Batch = Mapping[str, Tensor]

_MAX_UNREAD_ROWS = 4096


class LogProbCache:
    """The log-probabilities of both replies of each pair under one reference, keyed by the pair's tokens."""

    def __init__(self) -> None:
        self._values: dict[int, list[float]] = {}
        # New values stay on their device for a while, since reading them would make the host wait.
        self._unread: dict[int, Tensor] = {}
        self._unshared: set[int] = set()

    def lookup(
        self, batch: _Batch, compute: Callable[[_Batch], Tensor], salt: str, ranks: DistributedContext
    ) -> Tensor:
        """Return the values of a batch, ``(rows, 2)``. Those of a row that is no pair mean nothing.

        Args:
            batch: The pairs.
            compute: Returns the values of the rows that are not known yet, given a batch of those.
            salt: Names whatever the values depend on besides the reference and the tokens, such as the precision.
            ranks: The processes that have to call ``compute`` together, because the model is sharded over them.
        """
        device = batch["input_ids"].device
        host_batch = {name: on_host(tensor) for name, tensor in batch.items()}
        keys = _pair_keys(host_batch, salt)
        if len(self._unread) > _MAX_UNREAD_ROWS or not self._unread.keys().isdisjoint(keys.values()):
            self._read_new_values()
        missing = [index for index, key in keys.items() if key not in self._values]
        known = [self._values.get(keys.get(index, 0), [0.0, 0.0]) for index in range(len(batch["input_ids"]))]
        values = send(torch.tensor(known, dtype=torch.float32 if device.type == "mps" else torch.float64), device)
        if not ranks.all_reduce(torch.tensor(len(missing))):
            return values

        indices = missing or [0]  # Another rank has rows to compute.
        computed = compute(send_batch({name: tensor[indices] for name, tensor in host_batch.items()}, device))
        if not missing:
            return values
        self._unread |= {keys[index]: row for index, row in zip(missing, computed, strict=True)}
        return values.index_copy(0, send(torch.tensor(missing), device), computed.to(values.dtype))

    def share(self, ranks: DistributedContext) -> None:
        """Give every rank what the others have computed. All ranks must call this."""
        self._read_new_values()
        self._values |= ranks.all_gather_dict({key: self._values[key] for key in self._unshared})
        self._unshared.clear()

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that is known, as tensors."""
        self._read_new_values()
        return {
            "keys": torch.tensor(list(self._values), dtype=torch.int64),
            "values": torch.tensor(list(self._values.values()), dtype=torch.float64),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Add what :meth:`state_dict` returned."""
        self._values |= zip(state["keys"].tolist(), state["values"].tolist(), strict=True)

    def _read_new_values(self) -> None:
        if self._unread:
            self._values |= zip(self._unread, torch.stack(list(self._unread.values())).tolist(), strict=True)
            self._unshared |= self._unread.keys()
            self._unread.clear()


def _pair_keys(batch: _Batch, salt: str) -> dict[int, int]:
    """Return a 64-bit digest of each pair's tokens, targets and boundaries, by the pair's index in the batch."""
    keys = {}
    lengths = batch["attention_mask"].sum(1).tolist()
    boundaries = torch.stack([batch["prompt_lengths"], batch["rejected_starts"]], 1)
    for index in batch["rejected_starts"].nonzero().flatten().tolist():
        tokens = (batch[name][index, : lengths[index]] for name in ("input_ids", "labels"))
        content = salt.encode() + torch.cat([boundaries[index], *tokens]).numpy().tobytes()
        keys[index] = int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)
    return keys
