"""Hiding the warnings and log lines of other libraries that do not apply to this package's runs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_IGNORED_LOG_LINES = {
    "lightning.pytorch.utilities.rank_zero": " Tip: ",
    "bitsandbytes.autograd._functions": "inputs will be cast",
}
"""For each logger, a part of the lines that it should not print."""

_IGNORED_WARNINGS = (
    ".*does not have many workers",  # The rows are tokenised already, so loading them is cheap.
    ".*isinstance.treespec, LeafSpec",  # Lightning uses a deprecated part of torch.
    "Total length of `list` across ranks is zero",  # There are no validation rows.
    "Total length of `(Data|Combined)Loader` across",  # No row has a label yet.
    ".*resuming from a checkpoint that ended before",  # The datamodules resume exactly, also within an epoch.
    "The dirpath has changed",  # Each run has a folder of its own.
)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the warnings and log lines of other libraries within the block."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return _IGNORED_LOG_LINES[record.name] not in record.getMessage()

    with warnings.catch_warnings(), ExitStack() as filters:
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _IGNORED_LOG_LINES):
            logger.addFilter(is_wanted)
            filters.callback(logger.removeFilter, is_wanted)
        yield
