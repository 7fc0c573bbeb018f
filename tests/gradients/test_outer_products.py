import pytest
import torch
from torch.testing import assert_close

from lightning_lora.gradients.outer_products import add_lower, mirror_lower


@pytest.mark.parametrize("width", [1, 128, 129, 300, 1031])
def test_the_mirrored_bands_are_the_sum_of_outer_products(width):
    vectors = torch.randn(9, width, dtype=torch.float64, generator=torch.Generator().manual_seed(width))
    total = torch.zeros(width, width, dtype=torch.float64)
    for part in vectors.split([4, 0, 5]):
        add_lower(total, part)
    assert_close(mirror_lower(total), sum(torch.outer(vector, vector) for vector in vectors))
