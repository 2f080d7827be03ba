"""taming-transformers' VQGANs, plain and Gumbel. The layers are read off the weights' names."""

from itertools import count
from pathlib import Path
from typing import Any

import torch.nn.functional as F
import yaml
from torch import Tensor

from dalle_collab.codec.base import Stored, Weights
from dalle_collab.codec.neural import NeuralCodec, nearest_codes, to_weights
from dalle_collab.codec.pickles import load_inert

PARTS = ("encoder.", "decoder.", "quantize.", "quant_conv.", "post_quant_conv.")


class TamingCodec(NeuralCodec):
    kind = "taming"

    def __init__(self, config: dict[str, Any], weights: Weights, image_size: int, device: str = "cpu") -> None:
        self.levels = next(level for level in count() if f"encoder.down.{level}.block.0.conv1.weight" not in weights)
        self.gumbel = "quantize.proj.weight" in weights
        codebook = "quantize.embed.weight" if self.gumbel else "quantize.embedding.weight"
        super().__init__(config, weights, image_size, device, 2**self.levels // 2 or 1, len(weights[codebook]))
        self.codebook = self.tensors[codebook]
        self.check()

    def _to_codes(self, pixels: Tensor) -> Tensor:
        x = self._conv("encoder.conv_in", pixels)
        for level in range(self.levels):
            x = self._level(f"encoder.down.{level}", x)
            if level < self.levels - 1:
                x = self._conv(f"encoder.down.{level}.downsample.conv", F.pad(x, (0, 1, 0, 1)), stride=2)
        x = self._conv("quant_conv", self._head("encoder", self._middle("encoder.mid", x)))
        # taming-transformers samples Gumbel codes even in evaluation. The likeliest code is repeatable.
        return self._conv("quantize.proj", x).argmax(1) if self.gumbel else nearest_codes(x, self.codebook)

    def _to_pixels(self, grids: Tensor) -> Tensor:
        x = self._conv("post_quant_conv", self.codebook[grids].permute(0, 3, 1, 2))
        x = self._middle("decoder.mid", self._conv("decoder.conv_in", x))
        for level in reversed(range(self.levels)):
            x = self._level(f"decoder.up.{level}", x)
            if level:
                x = self._conv(f"decoder.up.{level}.upsample.conv", F.interpolate(x, scale_factor=2.0))
        return self._head("decoder", x)

    def _level(self, name: str, x: Tensor) -> Tensor:
        block = 0
        while self._has(f"{name}.block.{block}.conv1"):
            x = self._residual(f"{name}.block.{block}", x)
            if self._has(f"{name}.attn.{block}.q"):
                x = self._attention(f"{name}.attn.{block}", x)
            block += 1
        return x

    def _middle(self, name: str, x: Tensor) -> Tensor:
        return self._residual(
            f"{name}.block_2", self._attention(f"{name}.attn_1", self._residual(f"{name}.block_1", x))
        )

    def _head(self, name: str, x: Tensor) -> Tensor:
        return self._conv(f"{name}.conv_out", F.silu(self._norm(f"{name}.norm_out", x), inplace=True))

    def _residual(self, name: str, x: Tensor) -> Tensor:
        change = x
        for half in (1, 2):
            change = self._conv(f"{name}.conv{half}", F.silu(self._norm(f"{name}.norm{half}", change), inplace=True))
        return change.add_(self._conv(f"{name}.nin_shortcut", x) if self._has(f"{name}.nin_shortcut") else x)

    def _attention(self, name: str, x: Tensor) -> Tensor:
        normed = self._norm(f"{name}.norm", x)
        query, key, value = (self._conv(f"{name}.{part}", normed).flatten(2).mT[:, None] for part in "qkv")
        attended = F.scaled_dot_product_attention(query, key, value)[:, 0].mT.reshape(x.shape)
        return x + self._conv(f"{name}.proj_out", attended)

    def _conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self.tensors[f"{name}.weight"]
        return F.conv2d(x, weight, self.tensors[f"{name}.bias"], stride, weight.shape[-1] // 2 if stride == 1 else 0)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.group_norm(x, 32, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"], eps=1e-6)

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self.tensors


def read_taming(path: Path) -> Stored:
    """`path` is a checkpoint or its folder. The YAML lies beside it, or in `configs/` beside `checkpoints/`."""
    checkpoint = path if path.is_file() else _only(sorted(path.rglob("*.ckpt")), "codec.json, VQModel or .ckpt file")
    description = _description(checkpoint)
    try:
        model = yaml.safe_load(description.read_bytes())["model"]
    except yaml.YAMLError as error:
        raise ValueError(f"{description.name} is not valid YAML: {error}") from error
    options = model["params"]
    if model["target"].rpartition(".")[2] not in ("VQModel", "GumbelVQ") or options.get("remap"):
        raise ValueError(f"{description.name} must describe a VQModel or a GumbelVQ, without remap")
    saved = load_inert(checkpoint)
    weights = to_weights({name: value for name, value in saved["state_dict"].items() if name.startswith(PARTS)})
    levels = {name.split(".")[2] for name in weights if name.startswith("encoder.down.")}
    codebook = weights.get("quantize.embed.weight" if "Gumbel" in model["target"] else "quantize.embedding.weight", ())
    if (len(levels), len(codebook)) != (len(options["ddconfig"]["ch_mult"]), options["n_embed"]):
        raise ValueError(f"{description.name} describes another model than {checkpoint.name} holds")
    return Stored(TamingCodec.kind, {}, weights, options["ddconfig"]["resolution"])


def _description(checkpoint: Path) -> Path:
    nearby = [*checkpoint.parent.glob("*.y*ml")] or [*checkpoint.parent.parent.glob("configs/*.y*ml")]
    models = sorted(path for path in nearby if b"ddconfig" in path.read_bytes())
    return _only([path for path in models if path.stem == checkpoint.stem] or models, "YAML beside the checkpoint")


def _only(paths: list[Path], what: str) -> Path:
    if len(paths) != 1:
        raise ValueError(f"expected one {what}, and found {', '.join(path.name for path in paths) or 'none'}")
    return paths[0]
