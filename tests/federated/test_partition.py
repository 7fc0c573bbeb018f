import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr
from sklearn.metrics import f1_score, matthews_corrcoef

from lightning_lora.errors import InputError
from lightning_lora.federated import partition
from lightning_lora.federated.metrics import add_sums, compute_metrics, prediction_sums


@given(st.integers(1, 50), st.integers(1, 9))
def test_iid_sizes_differ_by_at_most_one(rows, clients):
    assert np.ptp(np.bincount(partition.iid(rows, clients, 0), minlength=clients)) <= 1


@given(st.integers(0, 99), st.sampled_from([0.3, 5.0]))
def test_every_row_of_every_class_has_one_client_and_the_seed_decides(seed, beta):
    classes = np.arange(300) % 3
    first, again, other = (partition.dirichlet(classes, 240, 4, beta, 5, s) for s in (seed, seed, seed + 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert (np.bincount(first).sum(), len(np.bincount(first))) == (300, 4)
    assert np.bincount(first[:240]).min() >= 5


def test_a_lower_beta_is_more_skewed_and_validation_rows_follow():
    classes, shares = np.arange(4000) % 10, {}
    for beta in (0.1, 100):
        owners = partition.dirichlet(classes, 2000, 5, beta, 1, 0)
        counts = [np.bincount(10 * owners[p] + classes[p], minlength=50) for p in (slice(2000), slice(2000, None))]
        shares[beta] = np.std(counts[0]), np.corrcoef(counts)[0, 1]
    assert shares[0.1][0] > 5 * shares[100][0]
    assert shares[0.1][1] > 0.95


def test_a_split_that_cannot_be_sampled_ends_in_an_error():
    with pytest.raises(InputError, match=r"100 draws with federated.beta 0.01, one of the 50 clients.*rows, 1"):
        partition.dirichlet(np.arange(100) % 2, 100, 50, 0.01, 1, 0)


@pytest.mark.parametrize(("rate", "count"), [(0.29, 29), (0.001, 1), (1, 100)])
def test_participants(rate, count):
    assert len(set(partition.sample_participants(100, rate, 0, 0))) == count
    assert (partition.sample_participants(100, rate, 0, 0) == partition.sample_participants(100, rate, 0, 1)) == (
        rate == 1
    )


def test_sums_from_clients_give_the_metrics_of_the_pooled_predictions():
    torch.manual_seed(0)
    logits, labels = torch.randn(40, 3), torch.randint(3, (40,))

    def metrics(logits, labels):
        return compute_metrics(add_sums(map(prediction_sums, logits.split(15), labels.split(15))))

    found = metrics(logits, labels)
    assert found["f1"] == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))
    assert found["matthews"] == pytest.approx(matthews_corrcoef(labels, logits.argmax(1)), abs=1e-6)
    assert metrics(logits[:, :1], logits.sum(1))["pearson"] == pytest.approx(pearsonr(logits[:, 0], logits.sum(1))[0])
