"""What travels between the coordinator and the sites."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.errors import InputError
from lightning_lora.federated.metrics import compute_metrics, multi_label_sums, prediction_sums
from lightning_lora.sites.federation import Federation
from lightning_lora.sites.metric_sums import pack_sums, unpack_sums
from lightning_lora.sites.payloads import Payload, UnusableError
from lightning_lora.sites.secure import update_vector

PAYLOAD = Payload({"rows": 3}, {"empty": torch.ones(2, 0), "half": torch.ones(2, 3).bfloat16().T})
CLASSES = DataSettings(labels=list("abc"))


def test_a_payload_keeps_its_values_and_arrays():
    decoded = Payload.decode(PAYLOAD.encode())
    assert decoded.number("rows", 1, 3) == 3
    torch.testing.assert_close(decoded.arrays, PAYLOAD.arrays)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, len(PAYLOAD.encode())), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_bytes_are_either_read_or_reported_as_malformed(position, inserted, removed):
    data = PAYLOAD.encode()
    with contextlib.suppress(UnusableError):
        assert Payload.decode(data[:position] + inserted + data[position + removed :]).values["version"] == 1


def test_metric_sums_give_the_same_metrics_after_their_journey():
    logits = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    cases = [
        (CLASSES, prediction_sums(logits, torch.arange(9) % 3)),
        (DataSettings(regression=True), prediction_sums(logits[:, :1], logits[:, 1])),
        (DataSettings(labels=list("abc"), multi_label=True), multi_label_sums(logits, (logits.flip(0) > 0).float())),
    ]
    for data_settings, sums in cases:
        arrived = Payload.decode(Payload({}, pack_sums(sums)).encode()).arrays
        assert compute_metrics(unpack_sums(arrived, data_settings)) == compute_metrics(sums)


@pytest.mark.parametrize("cell", [[3, 0, 1], [0, -1, 1], [0, 0, 10**15], [0, 0, 0]])
def test_an_impossible_confusion_matrix_is_refused(cell):
    sums = dict(pack_sums(prediction_sums(torch.ones(1, 3), torch.tensor([0]))))
    with pytest.raises(UnusableError, match="confusion matrix"):
        unpack_sums(sums | {"confusion": torch.tensor(cell)[:, None]}, CLASSES)


@pytest.mark.parametrize("value", [8.5, torch.nan])
def test_an_update_that_secure_aggregation_would_clip_is_not_sent(value):
    assert update_vector({"a": torch.tensor([107.5])}, {"a": torch.tensor([100.0])}) == 7.5
    with pytest.raises(InputError, match="would clip"):
        update_vector({"a": torch.tensor([1, value])}, {"a": torch.zeros(2)})


@pytest.mark.parametrize(
    "edit", [{"min_sites": "2"}, {"round_timeout": None}, {"secure_aggregation": "false"}], ids=str
)
def test_an_entry_of_the_wrong_type_in_the_federations_file_is_named(edit):
    entries = {"address": "a:1", "sites": ["a", "b"], "min_sites": 2, "round_timeout": 9, "secure_aggregation": False}
    with pytest.raises(InputError, match=rf"{next(iter(edit))} is .* in federation\.json; give"):
        Federation(**entries | edit)
