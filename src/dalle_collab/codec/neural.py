"""What the convolutional codecs share: devices, pixel ranges and batches of bounded size."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dalle_collab.codec.base import Codec, Weights

PIXELS_AT_ONCE = 8 * 256 * 256


class NeuralCodec(Codec):
    black = -1.0
    """The network's value for black. White is 1."""

    def __init__(
        self, config: dict[str, Any], weights: Weights, image_size: int, device: str, cell: int, codebook_size: int
    ) -> None:
        super().__init__(config, weights, image_size, cell, codebook_size)
        self.device = torch.device(device)
        self.tensors = {
            name: torch.from_numpy(np.require(weight, np.float32, "W")).to(device) for name, weight in weights.items()
        }

    def check(self) -> None:
        """Pass a tiny picture through, so that weights that do not fit together fail now and not hours later."""
        side = 2 * self.image_size // self.grid_size
        picture = np.zeros((1, side, side, 3), np.uint8)
        if self._decode(self._encode(picture)).shape != picture.shape:
            raise ValueError("it does not give back RGB pictures of the size that it takes")

    def _encode(self, images: np.ndarray) -> np.ndarray:
        def encode(batch: Tensor) -> Tensor:
            return self._to_codes(batch.permute(0, 3, 1, 2) * ((1 - self.black) / 255) + self.black)

        return self._in_batches(encode, images)

    def _decode(self, grids: np.ndarray) -> np.ndarray:
        def decode(batch: Tensor) -> Tensor:
            levels = (self._to_pixels(batch) - self.black) * (255 / (1 - self.black))
            return levels.round().clamp(0, 255).byte().permute(0, 2, 3, 1)

        return self._in_batches(decode, grids)

    @torch.inference_mode()
    def _in_batches(self, function: Callable[[Tensor], Tensor], inputs: np.ndarray) -> np.ndarray:
        batches = torch.tensor(inputs).split(max(1, PIXELS_AT_ONCE // self.image_size**2))
        return np.concatenate([function(batch.to(self.device)).cpu().numpy() for batch in batches])

    @abstractmethod
    def _to_codes(self, pixels: Tensor) -> Tensor:
        """`[B, 3, H, W]` to `[B, G, G]`."""

    @abstractmethod
    def _to_pixels(self, grids: Tensor) -> Tensor: ...


def nearest_codes(latents: Tensor, codebook: Tensor) -> Tensor:
    """`[B, C, G, G]` to the indices `[B, G, G]` of the nearest rows of `[K, C]`."""
    return (latents.permute(0, 2, 3, 1) @ codebook.T - codebook.square().sum(1) / 2).argmax(-1)


def to_weights(state: dict[str, Tensor]) -> Weights:
    return {name: tensor.detach().float().contiguous().numpy() for name, tensor in state.items()}
