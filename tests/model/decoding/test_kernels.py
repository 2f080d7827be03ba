import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dalle_collab.model.decoding import kernels


@pytest.mark.parametrize("largest", [1e-3, 6, 1e4])
def test_gelu_is_torchs_at_any_size(largest):
    gates = torch.linspace(-largest, largest, 1001)[None]
    result = kernels.geglu(torch.cat([torch.ones_like(gates), gates], dim=1).numpy())
    torch.testing.assert_close(torch.from_numpy(result), F.gelu(gates.double()).float(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (100, 1), (1, 0), (0, 1e-3)])
def test_normalizing_is_torchs_far_from_zero_and_with_no_spread(mean, deviation):
    x, gain, bias = torch.randn(3, 3, 36, generator=torch.Generator().manual_seed(0))
    x, gain, bias = mean + deviation * x, gain[0], bias[0]
    result = kernels.normalize(x.numpy(), gain.numpy(), bias.numpy())
    torch.testing.assert_close(torch.from_numpy(result), F.layer_norm(x, [36], gain, bias), atol=1e-4, rtol=0)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 70), st.integers(1, 13))
def test_an_exact_product_of_any_shape_is_torchs(rows, width, outputs):
    random = torch.Generator().manual_seed(width)
    x, weight = torch.randn(rows, width, generator=random), torch.randn(outputs, width, generator=random)
    torch.testing.assert_close(torch.from_numpy(kernels.multiply(x.numpy(), weight.numpy())), x @ weight.T)
