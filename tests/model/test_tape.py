import inspect

import pytest
import torch

from dalle_collab.model import tape, thin


@pytest.mark.parametrize(("product", "is_bare_kernel"), [(thin.matmul, True), (torch.mm, False)])
def test_a_tape_follows_its_inputs_whether_or_not_the_code_is_one_kernel(product, is_bare_kernel):
    def step(x, weight, total):
        return total.add_(product(x, weight).relu())

    x, weight, total = torch.randn(2, 64), torch.randn(64, 32), torch.zeros(2, 32)
    with tape.recording() as recorded:
        torch.compile(step, backend=tape.backend, fullgraph=True, dynamic=False)(x, weight, total)
    [play] = recorded
    assert inspect.isbuiltin(play.func) == is_bare_kernel
    expected = (x @ weight).relu()
    for _ in range(2):
        expected += (x.normal_() @ weight).relu()
        with tape.recording() as again:
            play()
        assert not again
        torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)
