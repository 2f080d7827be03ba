"""The layers' view of one new image cell, with what they can still see of the earlier ones.

Shapes never change and the place in the image is a tensor, so a step can be compiled once or replayed as a CUDA graph.
"""

import torch
from torch import Tensor

from dalle_collab.model.layers import TensorView
from dalle_collab.model.patterns import Pattern, as_bias
from dalle_collab.model.rotary import Rotation


class Reach:
    """For each cell, the slots of a ring buffer that hold the cells it sees."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        cells = torch.arange(pattern.grid**2, device=device)[:, None]
        rows_back, columns_back = torch.cartesian_prod(
            torch.arange(pattern.above + 1), torch.arange(-pattern.right, pattern.left + 1)
        ).T
        distances = (rows_back * pattern.grid + columns_back).clamp(min=0).unique().to(device)
        seen = cells - distances
        self.size = int(distances.max()) + 1
        self.slots = seen % self.size
        self.bias = as_bias((seen >= 0) & pattern.sees(cells + pattern.text, seen + pattern.text), torch.float32)


class CellView(TensorView):
    """Enough for a feed-forward branch: the last row's shifted channels."""

    def __init__(self, cell: Tensor, last_row: Tensor) -> None:
        self.cell = cell
        self.last_row = last_row  # [batch, column, dim / 2], zeros at first

    def shift(self, x: Tensor) -> Tensor:
        grid, half = self.last_row.shape[1:]
        column = self.cell % grid
        above = self.last_row.index_select(1, column)[..., : half // 2]
        left = self.last_row.index_select(1, (column - 1) % grid)[..., half // 2 :] * (column > 0)
        self.last_row.index_copy_(1, column, x[..., :half])
        return torch.cat([above, left, x[..., half:]], dim=-1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError


class AttendingCellView(CellView):
    """Adds keys and values: the text's once a prompt, and the image's once a sample."""

    def __init__(self, cell: Tensor, last_row: Tensor, rotation: Rotation, reach: Reach, text: list[Tensor]) -> None:
        super().__init__(cell, last_row)
        self.rotation, self.reach = rotation, reach
        # Both are [prompt, head, position, channel], and in memory they run along the positions.
        self.text_keys, self.text_values = (x.mT.contiguous().mT for x in text)
        _, heads, _, dim_head = self.text_keys.shape
        self.keys, self.values = (x.new_zeros(len(last_row), heads, reach.size, dim_head) for x in text)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        slots, bias = self.reach.slots.index_select(0, self.cell)[0], self.reach.bias.index_select(0, self.cell)
        keys = self.keys.index_copy_(2, slots[:1], k).index_select(2, slots)
        values = self.values.index_copy_(2, slots[:1], v).index_select(2, slots)
        scores = torch.cat([self._by_sample(self._by_prompt(q) @ self.text_keys.mT), q @ keys.mT + bias], dim=-1)
        on_text, on_image = scores.softmax(-1).to(v.dtype).split([self.text_keys.shape[2], len(slots)], dim=-1)
        return self._by_sample(self._by_prompt(on_text) @ self.text_values) + on_image @ values

    def _by_prompt(self, x: Tensor) -> Tensor:
        """[batch, head, 1, n] to [prompt, head, sample, n], so that a prompt's samples read its text together."""
        return x.squeeze(2).unflatten(0, (len(self.text_keys), -1)).transpose(1, 2)

    def _by_sample(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).unsqueeze(2)
