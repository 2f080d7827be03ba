import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dalle_collab.model.decoding.int8 import Int8Matrix


def linear(x, weight, bias=None):
    return torch.from_numpy(Int8Matrix(weight).linear(x.numpy(), None if bias is None else bias.numpy()))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 200), st.integers(1, 40), st.integers(-20, 20))
def test_a_product_of_any_shape_and_size_is_within_the_rounding_of_its_weights(rows, width, outputs, exponent):
    random = torch.Generator().manual_seed(width)
    x, weight = (
        torch.randn(rows, width, generator=random) * 2.0**exponent,
        torch.randn(outputs, width, generator=random),
    )
    product = linear(x, weight)
    assert ((product - x @ weight.T).abs() <= x.abs().sum(1).outer(weight.abs().amax(1)) / 240).all()
    assert torch.equal(product[-1:], linear(x[-1:], weight))


@pytest.mark.parametrize("x", [torch.ones(1, 16_384), torch.eye(1, 16_384), torch.zeros(1, 16_384)])
def test_nothing_overflows_or_divides_by_zero(x):
    weight, bias = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 16_384), torch.arange(3.0)
    torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias, rtol=2e-3, atol=0)
