"""LAMB (You et al., 2019) with 8-bit moments, on the CPU."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from numpy import float32, ndarray
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dalle_collab.optim import kernels
from dalle_collab.optim.kernels import BLOCK

logger = logging.getLogger(__name__)

SMALLEST_CODED_TENSOR = 65_536
BLOCKS_A_PIECE = 2048  # fixed, because it decides the order in which norms are summed
ELEMENTS_A_THREAD = 2**19  # below this, starting a thread costs more than it saves


class Lamb8bit(torch.optim.Optimizer):
    """LAMB without bias correction. Equal inputs give equal bits on every CPU and at every thread count.

    Parameters are contiguous fp32 CPU tensors, and those with fewer than two dimensions get no weight decay. Gradients
    are left as they are, and a step whose gradient is not finite changes nothing. `max_grad_norm` clips the norm over
    all groups. `threads` defaults to torch's thread count.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clamp_value: float = 10_000.0,
        max_grad_norm: float | None = None,
        threads: int | None = None,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError("lr, eps and weight_decay cannot be negative, and betas must be in [0, 1)")
        if not (clamp_value > 0 and (max_grad_norm is None or max_grad_norm > 0)):
            raise ValueError("clamp_value and max_grad_norm must be positive")
        self.max_grad_norm, self.threads = max_grad_norm, threads
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "clamp_value": clamp_value}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Undecorated, since the decorator imports the whole of torch's compiler, which takes two seconds.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)
        for parameter in self.param_groups[-1]["params"]:
            if not (parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous()):
                raise ValueError("Lamb8bit takes contiguous float32 parameters on the CPU")
            self.state[parameter] = _zero_state(parameter.numel())

    def state_tensors(self) -> list[Tensor]:
        """All the state, live and in a fixed order, to be hashed or overwritten in place."""
        return [tensor for parameter in self._parameters() for tensor in self.state[parameter].values()]

    def moments(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        """A parameter's first and second moments, decoded."""
        state = self.state[parameter]
        parts = [state["exact"]] if "exact" in state else []
        if "scales" in state:
            low, step, unit = state["scales"].split(1, dim=1)
            root, code = low + state["root_codes"] * step, state["mean_codes"].float()
            parts.insert(0, torch.stack([root * unit * code * code.abs(), root**4]).flatten(1))
        m, v = torch.cat(parts, dim=1)
        return m.view_as(parameter), v.view_as(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place. The base class would cast the codes to float32, and leave `state_tensors` stale."""
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        saved = [state_dict["state"].get(index, {}) for index in indices]
        live = [self.state[parameter] for parameter in self._parameters()]
        if list(map(_layout, saved)) != list(map(_layout, live)):
            raise ValueError("this is not the state of a Lamb8bit with the same parameters")
        super().load_state_dict({**state_dict, "state": {}})
        for parameter, state, source in zip(self._parameters(), live, saved, strict=True):
            self.state[parameter] = {name: tensor.copy_(source[name]) for name, tensor in state.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        updates = [
            _Update(parameter, self.state[parameter], group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        pieces = [piece for update in updates for piece in update.pieces]
        size = sum(piece.weights.size for piece in pieces)
        threads = max(1, min(self.threads or torch.get_num_threads(), size // ELEMENTS_A_THREAD))

        _for_each(pieces, _Piece.measure, threads)
        norm = math.sqrt(math.fsum(piece.gradient_squares for piece in pieces))
        if not math.isfinite(norm):
            logger.warning("Skipping an optimizer step: the gradient is not finite")
            return loss
        clip = self.max_grad_norm / norm if self.max_grad_norm and norm > self.max_grad_norm else 1.0
        _for_each(pieces, lambda piece: piece.advance(clip), threads)
        for update in updates:
            update.choose_rate()
        _for_each(pieces[::-1], _Piece.apply, threads)  # backwards, to start with what is still in the cache
        torch.autograd.graph.increment_version([update.parameter for update in updates])
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "threads": self.threads}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


def _zero_state(size: int) -> dict[str, Tensor]:
    """Whole blocks of a large tensor get 8-bit moments. Its last few elements, and small tensors, keep 32 bits."""
    blocks = size // BLOCK if size >= SMALLEST_CODED_TENSOR else 0
    state = {
        "mean_codes": torch.zeros(blocks, BLOCK, dtype=torch.int8),
        "root_codes": torch.zeros(blocks, BLOCK, dtype=torch.uint8),
        "scales": torch.zeros(blocks, 3, dtype=torch.float32),
        "exact": torch.zeros(2, size - blocks * BLOCK, dtype=torch.float32),
    }
    return {name: tensor for name, tensor in state.items() if tensor.numel()}


def _layout(state: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}


@dataclass(slots=True)
class _Piece:
    """A part of one tensor, and the unit of work of a thread."""

    weights: ndarray
    gradients: ndarray
    moments: tuple[ndarray, ...]
    betas: tuple[float, float]
    eps: float32
    decay: float32
    gradient_squares: float = 0.0
    weight_squares: float = 0.0
    direction_squares: float = 0.0
    rate: float = 0.0

    def measure(self) -> None:
        self.gradient_squares = kernels.sum_of_squares(self.gradients.reshape(-1))

    def advance(self, clip: float) -> None:
        kernel: Any = kernels.advance_coded if self.weights.ndim == 2 else kernels.advance_exact
        beta1, beta2 = self.betas
        rates = tuple(map(float32, (beta1, 1 - beta1, beta2, 1 - beta2, clip)))
        squares = kernel(self.weights, self.gradients, *self.moments, rates, self.eps, self.decay)
        self.weight_squares, self.direction_squares = squares

    def apply(self) -> None:
        kernel: Any = kernels.apply_coded if self.weights.ndim == 2 else kernels.apply_exact
        kernel(self.weights, *self.moments, self.eps, self.decay, float32(self.rate))


class _Update:
    """One tensor's step: its pieces share a trust ratio."""

    def __init__(self, parameter: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        self.parameter, self.group = parameter, group
        decay = group["weight_decay"] if parameter.ndim >= 2 else 0.0
        constants = group["betas"], float32(group["eps"]), float32(decay)
        self.pieces = [_Piece(*arrays, *constants) for arrays in _cut(parameter, state)]

    def choose_rate(self) -> None:
        weight_norm = math.sqrt(math.fsum(piece.weight_squares for piece in self.pieces))
        direction_norm = math.sqrt(math.fsum(piece.direction_squares for piece in self.pieces))
        trust = min(weight_norm, self.group["clamp_value"]) / direction_norm if weight_norm and direction_norm else 1.0
        for piece in self.pieces:
            piece.rate = float(self.group["lr"]) * trust


def _cut(parameter: Tensor, state: dict[str, Tensor]) -> Iterator[tuple[ndarray, ndarray, tuple[ndarray, ...]]]:
    assert parameter.grad is not None
    weights, gradients = parameter.detach().view(-1).numpy(), parameter.grad.detach().numpy().ravel()
    coded = 0
    if "scales" in state:
        moments = [state[name].numpy() for name in ("mean_codes", "root_codes", "scales")]
        coded = moments[0].size
        weight_blocks, gradient_blocks = weights[:coded].reshape(-1, BLOCK), gradients[:coded].reshape(-1, BLOCK)
        for start in range(0, len(weight_blocks), BLOCKS_A_PIECE):
            rows = slice(start, start + BLOCKS_A_PIECE)
            yield weight_blocks[rows], gradient_blocks[rows], tuple(moment[rows] for moment in moments)
    if "exact" in state:
        yield weights[coded:], gradients[coded:], tuple(state["exact"].numpy())


def _for_each(pieces: Sequence[_Piece], work: Callable[[_Piece], None], threads: int) -> None:
    """The threads live for one call, so that a fork never inherits a pool without them."""
    remaining = iter(pieces)

    def drain() -> None:
        for piece in remaining:
            work(piece)

    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(drain) for _ in range(threads - 1)]
        drain()
        for helper in helpers:
            helper.result()
