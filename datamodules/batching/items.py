"""Finding the texts and the labels in the items and batches of a user's own data set."""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from lightning_lora.core.class_names import LABEL_KEYS


def batch_labels(batch: Any) -> Tensor | None:
    """Return a batch's labels, if it is clear which of its entries they are.

    They are the entry of a mapping that has a usual name for labels, or the second of a pair. In a longer tuple they
    are the only entry, after the first, that has one integer for each row.
    """
    candidates = []
    if isinstance(batch, Mapping):
        candidates = [batch[key] for key in LABEL_KEYS if key in batch][:1]
    elif isinstance(batch, list | tuple):
        candidates = list(batch[1:])
    tensors = [item for item in candidates if isinstance(item, Tensor) and item.ndim]
    tensors = [tensor[:, 0] if tensor.shape[1:] == (1,) else tensor for tensor in tensors]
    if len(candidates) > 1:
        tensors = [tensor for tensor in tensors if tensor.ndim == 1 and not tensor.is_floating_point()]
    return tensors[0] if len(tensors) == 1 else None


def item_texts(item: Any) -> dict[str, str]:
    """Return the strings in an item, by their keys or their positions."""
    if isinstance(item, tuple | list):
        # Only the start is looked at, since the item may be a long list, such as one of token ids.
        item = {f"item_{index}": value for index, value in enumerate(item[:8])}
    entries = item if isinstance(item, Mapping) else {"text": item}
    return {str(name): value for name, value in entries.items() if isinstance(value, str)}


def item_label(item: Any) -> float | None:
    """Return an item's label if it is a single number, under a usual name or as the second of a pair."""
    label = None
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
    elif isinstance(item, tuple | list) and len(item) == 2:
        label = item[1]
    if isinstance(label, Tensor) and label.ndim == 0:
        label = label.item()
    return float(label) if isinstance(label, Real) else None


class StoredTexts:
    """The strings in the rows of a Hugging Face data set, which its format or its transform may hide from the items.

    The name of a row's class is among them, as ``label``. Any other kind of data set has none.
    """

    def __init__(self, dataset: Any) -> None:
        self._subsets = []
        while isinstance(dataset, Subset):
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self._strings: Any = None
        self._classes: dict[str, list[str]] = {}
        datasets = sys.modules.get("datasets")  # If nothing has imported the library, this is not one of its data sets.
        if datasets is None or not isinstance(dataset, datasets.Dataset):
            return
        features = dataset.features.items()
        self._classes = {key: kind.names for key, kind in features if key in LABEL_KEYS and hasattr(kind, "names")}
        strings = [key for key, kind in features if isinstance(kind, datasets.Value) and "string" in kind.dtype]
        self._strings = dataset.with_format(None, columns=[*strings, *self._classes])

    def of_row(self, row: int) -> dict[str, str]:
        """Return the strings of the row with this index, by their columns."""
        if self._strings is None:
            return {}
        for indices in self._subsets:
            row = int(indices[row])
        cells = self._strings[row]
        labels = [names[cells[key]] for key, names in self._classes.items() if cells[key] in range(len(names))]
        return item_texts(cells) | ({"label": labels[0]} if labels else {})
