"""The layers' view of a whole sequence, for training, scoring and reading a prompt."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle_collab.config.model import ModelSettings
from dalle_collab.model.attention import Attend
from dalle_collab.model.layers import TensorView
from dalle_collab.model.packing import Packing
from dalle_collab.model.rotary import Rotation


def neighbours(settings: ModelSettings, positions: Tensor) -> Tensor:
    """[2, position]: where the first and the second quarter of a position's channels come from, or -1 at an edge.

    Text takes both from the position before. An image cell takes them from the cell above and the one to its left.
    """
    cell, grid = positions - settings.text_positions, settings.grid_size
    above = torch.where(cell < 0, positions - 1, torch.where(cell >= grid, positions - grid, -1))
    left = torch.where((cell < 0) | (cell % grid > 0), positions - 1, -1)
    return torch.stack([above, left])


class Shift:
    """Moves each quarter of a position to at most one place, so its gradient is a gather too. Edges get zeros."""

    def __init__(self, sources: Tensor, dtype: torch.dtype) -> None:
        length = sources.shape[1]
        targets = sources.new_full([2, length + 1], -1)  # the spare last place takes the edges' writes
        targets.scatter_(1, sources % (length + 1), torch.arange(length, device=sources.device).expand(2, -1))
        self.forward, self.backward = (
            (at.clamp(min=0), (at >= 0).to(dtype)[..., None]) for at in (sources, targets[:, :-1])
        )

    def __call__(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, *self.forward, *self.backward)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, present: Tensor, back: Tensor, back_present: Tensor) -> Tensor:
        ctx.save_for_backward(back, back_present)
        return _gather_quarters(x, sources, present)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather_quarters(grad, *ctx.saved_tensors), None, None, None, None


def _gather_quarters(x: Tensor, sources: Tensor, present: Tensor) -> Tensor:
    quarter = x.shape[2] // 4
    moved = [x.narrow(2, n * quarter, quarter).index_select(1, sources[n]) * present[n] for n in range(2)]
    return torch.cat([*moved, x[..., 2 * quarter :]], dim=2)


class SequenceView(TensorView):
    def __init__(self, shift: Shift, rotation: Rotation, attend: Attend, packing: Packing | None = None) -> None:
        self._shift, self.rotation, self._attend, self._packing = shift, rotation, attend, packing

    def shift(self, x: Tensor) -> Tensor:
        return self._shift(x)

    def pack(self, x: Tensor) -> Tensor:
        """Leave out the positions that the streams do not hold."""
        return x if self._packing is None else self._packing.pack(x)

    def unpack(self, x: Tensor) -> Tensor:
        """Put zeros in their places."""
        return x if self._packing is None else self._packing.unpack(x)

    def self_attention(self, qkv: Tensor) -> Tensor:
        return self.pack(super().self_attention(self.unpack(qkv)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._attend(q, k, v)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None or not torch.compiler.is_compiling():
            return super().linear(x, weight, bias)
        return (F.linear(x, weight).float() + bias).to(x.dtype)  # fuses into what follows, and saves a pass
