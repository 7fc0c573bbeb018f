from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lightning_lora.errors import InputError
from lightning_lora.selection import read_trajectories
from tests.helpers.outputs import write_published_losses


@pytest.fixture
def published(tmp_path):
    forms = (list, torch.tensor, lambda losses: list(torch.tensor(losses)))
    for index in (3, 2, 6, 7, 11, 1, 12, 4, 10, 5, 9, 8):
        write_published_losses(tmp_path, 500 * index, forms[index % 3]([float(index), float("nan"), 0.5]))
    return tmp_path


def test_the_published_files_are_read_by_step_and_thinned_exactly(published):
    found = read_trajectories(published)
    assert (found.losses[0] * 500).tolist() == found.steps.tolist() == list(range(500, 6001, 500))
    assert found.losses[1].isnan().all()
    assert found.subsample_steps(5).losses[0].tolist() == [1, 4, 7, 9, 12]
    assert [len(found.subsample_steps(count).steps) for count in (1, 8, 20)] == [1, 8, 12]
    assert found.losses_of_rows(np.array([2, 7]))[:, 0].nan_to_num(-1).tolist() == [0.5, -1]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("fault", ["short", "code", "text", "cut", "absent", "nested"])
def test_a_bad_file_is_named_and_never_skipped(published, fault):
    file = published / "checkpoint-1000/losses.pt"
    content = {"short": [1.0], "code": [Touches(published / "ran")], "text": ["a"] * 3, "nested": torch.ones(3, 2)}
    if fault in content:
        torch.save(content[fault], file)
    elif fault == "cut":
        file.write_bytes(file.read_bytes()[:99])
    else:
        file.unlink()
    with pytest.raises(InputError, match=r"checkpoint-1000/losses\.pt"):
        read_trajectories(published)
    assert not (published / "ran").exists()


def test_other_files_are_refused(tmp_path):
    save_file({}, tmp_path / "other")
    save_file({}, tmp_path / "newer", {"format": "lightning_lora.trajectories", "version": "9"})
    (tmp_path / "text").write_text("1 2 3")
    for name, message in {"other": "holds no", "newer": "Upgrade", "text": "another kind", "": "There are no"}.items():
        with pytest.raises(InputError, match=message):
            read_trajectories(tmp_path / name)
