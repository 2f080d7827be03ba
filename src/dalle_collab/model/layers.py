"""What a layer computes, written once for training and for decoding.

A layer is two branches. Each reads one residual stream and adds to the other. Streams are [batch, position, channel]
and always fp32; the matrices' dtype is the precision of everything in between. A `View` supplies the operations, for
either a whole sequence or one new position and a cache.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle_collab.model.rotary import Rotation, rotate


class View[Array](Protocol):
    def normalize(self, x: Array, gain: Array, bias: Array, dtype: Any) -> Array: ...

    def shift(self, x: Array) -> Array:
        """Give each position some of its neighbours' channels."""

    def linear(self, x: Array, weight: Any, bias: Array | None = None) -> Array: ...

    def self_attention(self, qkv: Array) -> Array: ...

    def geglu(self, x: Array) -> Array: ...

    def add_scaled(self, residual: Array, scale: Array, x: Array) -> Array: ...


def attention[Array](view: View[Array], x: Array, residual: Array, weights: list[Any]) -> Array:
    gain, bias, scale, to_qkv, to_out, out_bias = weights
    qkv = view.linear(view.shift(view.normalize(x, gain, bias, to_qkv.dtype)), to_qkv)
    return view.add_scaled(residual, scale, view.linear(view.self_attention(qkv), to_out, out_bias))


def feed_forward[Array](view: View[Array], x: Array, residual: Array, weights: list[Any]) -> Array:
    gain, bias, scale, up, up_bias, down, down_bias = weights
    wide = view.linear(view.shift(view.normalize(x, gain, bias, up.dtype)), up, up_bias)
    return view.add_scaled(residual, scale, view.linear(view.geglu(wide), down, down_bias))


class TensorView(ABC):
    """The operations in torch, but for those that relate one position to another."""

    rotation: Rotation

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are [batch, head, position, channel], and the queries are already scaled."""

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
        return F.layer_norm(x, gain.shape, gain, bias).to(dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def self_attention(self, qkv: Tensor) -> Tensor:
        return self.attend(*rotate(qkv, self.rotation)).transpose(1, 2).flatten(2)

    def geglu(self, x: Tensor) -> Tensor:
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)

    def add_scaled(self, residual: Tensor, scale: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(residual, scale, x)
