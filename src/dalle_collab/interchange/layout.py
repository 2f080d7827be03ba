"""How dalle-pytorch's options, names and channel order correspond to ours."""

import re
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle_collab.config.model import ConvWindow, ModelSettings

# The options of its DALLE class that have one value in our model: ours, then its default.
FIXED_OPTIONS = {
    "reversible": (True, False),
    "share_input_output_emb": (True, False),
    "shift_tokens": (True, True),
    "rotary_emb": (True, True),
    "stable": (False, False),
    "sandwich_norm": (False, False),
    "sparse_attn": (False, False),
    "attn_dropout": (0.0, 0.0),
    "ff_dropout": (0.0, 0.0),
    "loss_img_weight": (7, 7),
}
TABLE = "transformer.pos_emb"
HEAD = "to_logits.1"
EMBEDDINGS = ("text_emb.linear", "image_emb.linear")
BLOCKS = "transformer.layers.blocks"


def window_of(version: str) -> ConvWindow:
    """Version 1.5.0 moved the conv_like window."""
    return "corner" if [int(number) for number in re.findall(r"\d+", version)[:2]] >= [1, 5] else "centred"


def names(settings: ModelSettings) -> Iterator[tuple[str, str]]:
    """Each of its parameter names, with ours. It repeats a shared tensor under every layer that uses it."""
    for part in ("weight", "bias"):
        yield f"to_logits.0.{part}", f"norm.{part}"
        yield from ((f"{module}.{part}", f"tokens.{part}") for module in (HEAD, *EMBEDDINGS))
    for number, layer in enumerate(settings.layers()):
        f, g = f"{BLOCKS}.{number}.f.net", f"{BLOCKS}.{number}.g.net"
        for theirs, ours in ((f, f"layers.{number}.attention"), (g, f"layers.{number}.feed_forward")):
            yield f"{theirs}.scale", f"{ours}.scale"
            yield f"{theirs}.fn.norm.weight", f"{ours}.gain"
            yield f"{theirs}.fn.norm.bias", f"{ours}.bias"
        yield qkv_name(number), f"attentions.{layer.attention}.qkv.weight"
        for part in ("weight", "bias"):
            yield f"{f}.fn.fn.fn.fn.fn.to_out.0.{part}", f"attentions.{layer.attention}.out.{part}"
            yield f"{g}.fn.fn.fn.fn.net.0.{part}", f"feed_forwards.{layer.feed_forward}.up.{part}"
            yield f"{g}.fn.fn.fn.fn.net.3.{part}", f"feed_forwards.{layer.feed_forward}.down.{part}"


def qkv_name(layer: int) -> str:
    return f"{BLOCKS}.{layer}.f.net.fn.fn.fn.fn.fn.to_qkv.weight"


def up_name(layer: int) -> str:
    return f"{BLOCKS}.{layer}.g.net.fn.fn.fn.fn.net.0.weight"


def current_name(name: str) -> str:
    """The 2021 run wrapped its model in `model`, and had fewer wrappers around each branch."""
    name = re.sub(r"(\.fn)+(?=\.to_)", ".fn" * 5, name.removeprefix("module.").removeprefix("model."))
    return re.sub(r"(\.fn)+(?=\.net\.)", ".fn" * 4, name)


def to_ours(weights: Mapping[str, Tensor], settings: ModelSettings) -> dict[str, Tensor]:
    sources = {ours: theirs for theirs, ours in names(settings)}
    state = {ours: weights[theirs].float() for ours, theirs in sources.items()}
    state = {name: _regroup(name, tensor, (settings.dim_head // 2, 2)) for name, tensor in state.items()}
    state |= {name: tensor.flatten() for name, tensor in state.items() if name.endswith(".scale")}
    angles = weights[TABLE][0, :, ::2].float()
    return state | {"angles": F.pad(angles, (0, settings.dim_head // 2 - angles.shape[1]))}


def to_theirs(state: Mapping[str, Tensor], settings: ModelSettings) -> dict[str, Tensor]:
    state = {name: _regroup(name, tensor, (2, settings.dim_head // 2)) for name, tensor in state.items()}
    state |= {name: tensor[None, None] for name, tensor in state.items() if name.endswith(".scale")}
    table = state["angles"].repeat_interleave(2, dim=1)[None, :, : table_width(settings.dim_head)].contiguous()
    return {theirs: state[ours] for theirs, ours in names(settings)} | {TABLE: table}


def table_width(dim_head: int) -> int:
    return 6 * (dim_head // 6)


def _regroup(name: str, tensor: Tensor, head: tuple[int, int]) -> Tensor:
    """It turns neighbouring channels of a head together and we turn halves, so one order is the other transposed."""
    if not name.endswith(("qkv.weight", "out.weight")):
        return tensor
    axis = 0 if name.endswith("qkv.weight") else 1
    return tensor.index_select(axis, torch.arange(tensor.shape[axis]).view(-1, *head).mT.flatten())
