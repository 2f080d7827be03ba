"""Cached decoding: read the prompts once, then take one image cell at a time."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dalle_collab.config.model import ModelSettings
from dalle_collab.device import CudaGraph
from dalle_collab.model import layers, stack
from dalle_collab.model.attention import Dense
from dalle_collab.model.compiler import Compiled
from dalle_collab.model.decoding import on_cpu
from dalle_collab.model.decoding.kv_cache import AttendingCellView, CellView, Reach
from dalle_collab.model.packing import Packing, computed_text
from dalle_collab.model.patterns import Pattern
from dalle_collab.model.rotary import Rotation
from dalle_collab.model.sequence import SequenceView, Shift, neighbours


class Model(Protocol):
    """What decoding needs of the model."""

    settings: ModelSettings
    tokens: nn.Linear
    norm: nn.LayerNorm
    angles: Tensor
    is_exact: bool

    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def compiles(self, decoding: bool) -> bool: ...
    def text_tokens(self, text: Tensor) -> Tensor: ...
    def working_weights(self) -> list[Tensor]: ...
    def branches(self, views: Iterable[tuple[layers.View, layers.View]]) -> list[stack.Branch]: ...


class Decoder:
    """`logits` are those of the next cell, [batch, code], and `advance` fills that cell."""

    @torch.no_grad()
    def __init__(self, model: Model, text: Tensor) -> None:
        settings, device, weights = model.settings, model.device, model.working_weights()
        samples_a_prompt = math.gcd(*text.unique_consecutive(dim=0, return_counts=True)[1].tolist())
        hidden, text_caches = _read(model, text[::samples_a_prompt], weights)
        head = [x.detach()[settings.text_ids :].to(model.dtype) for x in model.tokens.parameters()]
        self.model, self.graph, self.is_on_cpu = model, CudaGraph(device), on_cpu.suits(device, model.dtype)
        self.weights: list[Any] = [*weights, *(x.detach() for x in model.norm.parameters()), *head]
        dtype = torch.float32 if self.is_on_cpu else model.dtype
        if self.is_on_cpu and not model.is_exact:  # reading these is the next largest cost, after the weights
            text_caches = [[x.bfloat16() for x in cache] for cache in text_caches]

        self.codes = torch.zeros(len(text), 1, dtype=torch.int64, device=device)
        self.cell = torch.zeros(1, dtype=torch.int64, device=device)
        self.rotations = Rotation.by(model.angles, dtype)
        self.rotation = self.rotations.at(self.cell)

        def last_row() -> Tensor:
            return torch.zeros(len(text), settings.grid_size, settings.dim // 2, dtype=dtype, device=device)

        kinds = [layer.kind for layer in settings.layers()]
        reaches = {kind: Reach(Pattern.of(kind, settings), device) for kind in set(kinds)}
        self.views = [
            (
                AttendingCellView(self.cell, last_row(), self.rotation, reaches[kind], text_cache),
                CellView(self.cell, last_row()),
            )
            for kind, text_cache in zip(kinds, text_caches, strict=True)
        ]
        self.threads: Callable[[], AbstractContextManager] = nullcontext
        if self.is_on_cpu:
            self.weights, self.threads = (
                [on_cpu.prepared(x, model.is_exact) for x in self.weights],
                on_cpu.torchs_threads,
            )
            self.branches = model.branches((on_cpu.CpuView(first), on_cpu.CpuView(last)) for first, last in self.views)
        else:
            self.branches = model.branches(self.views)
            if model.compiles(decoding=True):
                self.branches = [branch._replace(compute=Compiled(branch.compute, False)) for branch in self.branches]
        with self.threads():
            self.logits = self._predict(self._for_views(hidden[:, -1:])).repeat_interleave(samples_a_prompt, dim=0)

    @torch.no_grad()
    def advance(self, codes: Tensor) -> None:
        self.codes.copy_(codes[:, None])
        with self.threads():
            self.graph.run(self._step)

    def _step(self) -> None:
        settings = self.model.settings
        for current, new in zip(self.rotation, self.rotations.at(self.cell + settings.text_positions), strict=True):
            current.copy_(new)
        embedded = F.embedding(self.codes + settings.text_ids, self.model.tokens.weight)
        self.logits.copy_(self._predict(stack.run(self.branches, self.weights, self._for_views(embedded))))
        self.cell += 1

    def _for_views(self, stream: Tensor) -> Any:
        return stream.flatten(1).contiguous().numpy() if self.is_on_cpu else stream

    def _predict(self, hidden: Any) -> Tensor:
        view, (gain, bias, head, head_bias) = self.branches[-1].view, self.weights[-4:]
        logits = view.linear(view.normalize(hidden, gain, bias, head.dtype), head, head_bias)
        return torch.as_tensor(logits).flatten(1).float()


def _read(model: Model, prompts: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[list[Tensor]]]:
    """The prompts' last hidden state, and each layer's keys and values."""
    settings = model.settings
    positions = torch.arange(settings.text_positions, device=model.device)
    causal = Dense(Pattern.of("full", settings), positions, model.dtype)
    caches = []

    def attend_and_keep(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        caches.append([k.clone(), v.clone()])
        return causal(q, k, v)

    tokens, sources, packing = model.text_tokens(prompts), neighbours(settings, positions), None
    if settings.skip_padding:
        computed = computed_text(prompts, settings.end_id)
        packing = Packing(computed.to(model.device), int(computed.sum()))
        sources = packing.neighbours(sources)
    rotation = Rotation.by(model.angles, model.dtype).at(positions)
    view = SequenceView(Shift(sources, model.dtype), rotation, attend_and_keep, packing)
    branches = model.branches([(view, view)] * settings.depth)
    return view.unpack(stack.run(branches, weights, view.pack(F.embedding(tokens, model.tokens.weight)))), caches
