"""Which processes warn."""

import warnings

import pytest
import torch.distributed
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora.errors import InputWarning, warn


def test_an_independent_job_warns_whatever_rank_its_environment_has(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    with pytest.warns(InputWarning, match="A row was cut"):
        warn("A row was cut.")


@pytest.mark.parametrize(("rank", "on_every_rank", "count"), [(0, False, 1), (1, False, 0), (1, True, 1)])
def test_in_a_process_group_only_the_first_warns_by_default(monkeypatch, rank, on_every_rank, count):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn("A row was cut.", on_every_rank=on_every_rank)
    assert len(caught) == count
