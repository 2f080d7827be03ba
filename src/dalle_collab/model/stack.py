"""Running the branches in order, and back again with the activations either kept or recomputed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from dalle_collab.model.layers import View


class Branch(NamedTuple):
    compute: Callable[..., Any]
    view: View
    uses: Sequence[int]
    """Its weights, as places in the list of all the stack's weights."""

    def __call__[Array](self, x: Array, residual: Array, weights: Sequence[Any]) -> Array:
        return self.compute(self.view, x, residual, [weights[place] for place in self.uses])


def run[Array: (Tensor, ndarray)](branches: Iterable[Branch], weights: Sequence[Any], embedded: Array) -> Array:
    """The mean of the two streams after all branches. Each branch reads the stream that the last one wrote."""
    newer, older = embedded, 1 * embedded  # a copy, or the first branch would be compiled apart
    for branch in branches:
        newer, older = branch(newer, older, weights), newer
    return (newer + older) / 2


class Reversible(torch.autograd.Function):
    """`run` with gradients. The last `kept` branches keep their activations, and the others recompute theirs.

    `weights` are `parameters` cast to the working precision. Each branch has a small autograd graph of its own, so the
    gradients of a shared weight's many uses are summed in fp32, and autograd outside sees each parameter once.
    """

    @staticmethod
    def forward(
        ctx: Any, branches: list[Branch], kept: int, weights: list[Tensor], embedded: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.branches, ctx.weights = branches, [weight.detach().requires_grad_() for weight in weights]
        ctx.save_for_backward(*parameters)
        ctx.graphs = []
        newer, older = embedded, embedded.clone()
        for number, branch in enumerate(branches, start=1):
            # Dropped graphs are traced too: the same compiled code must round the same way when it is run again.
            x, y = _trace(branch, newer, older, ctx.weights)
            newer, older = y.detach(), newer
            if number > len(branches) - kept:
                ctx.graphs.append((x, y))
            else:
                ctx.streams = newer, older
            del x, y
        return (newer + older) / 2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        totals: list[Tensor | None] = [None] * len(ctx.saved_tensors)  # raises if a parameter has changed since
        weights = ctx.weights
        newer_grad = older_grad = grad / 2
        for branch in reversed(ctx.branches):
            if ctx.graphs:
                x, y = ctx.graphs.pop()
            else:
                newer, older = ctx.streams
                x, y = _trace(branch, older, -newer, weights)  # y is minus the stream that the branch added to
                ctx.streams = older, -y.detach()
            x_grad, *grads = torch.autograd.grad(y, [x, *(weights[place] for place in branch.uses)], newer_grad)
            newer_grad, older_grad = x_grad.add_(older_grad), newer_grad
            for place, part in zip(branch.uses, grads, strict=True):
                total = totals[place]
                totals[place] = part.float() if total is None else total.add_(part)
        ctx.weights = ctx.streams = None
        return None, None, None, newer_grad + older_grad, *totals


def _trace(branch: Branch, x: Tensor, residual: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return x, branch(x, residual.detach(), weights)
