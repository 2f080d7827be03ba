"""Decoding on a CPU, in numba kernels. Calling torch for operations this small would take longer than they do."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from dalle_collab.model.decoding import kernels
from dalle_collab.model.decoding.int8 import Int8Matrix
from dalle_collab.model.decoding.kv_cache import AttendingCellView, CellView
from dalle_collab.model.layers import View

_running = threading.Lock()


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype != torch.float16


@contextmanager
def torchs_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    with _running:  # without OpenMP, as on a Mac, numba's threads serve one caller at a time
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != threads:  # numba's start resets the OpenMP that they share
            torch.set_num_threads(threads)
        yield


class Fp32Matrix:
    dtype = np.float32

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.numpy()

    def linear(self, x: ndarray, bias: ndarray | None) -> ndarray:
        product = kernels.multiply(x, self._weight)
        return product if bias is None else product + bias


def prepared(weight: Tensor, is_exact: bool) -> Int8Matrix | Fp32Matrix | ndarray:
    if weight.ndim == 1:
        return weight.float().numpy()
    return Fp32Matrix(weight) if is_exact else Int8Matrix(weight)


class CpuView(View[ndarray]):
    """Works on the memory of a `CellView`. Arrays are [batch, channel]."""

    def __init__(self, view: CellView) -> None:
        self._cell, self._last_row = view.cell.numpy(), view.last_row.numpy()
        if isinstance(view, AttendingCellView):
            rotation = (table.view(3, -1) for table in view.rotation)
            caches = view.text_keys.mT, view.text_values.mT, view.keys, view.values
            self._attended = tuple(map(_bits, (*rotation, *caches, view.reach.slots, view.reach.bias)))

    def normalize(self, x: ndarray, gain: ndarray, bias: ndarray, dtype: object) -> ndarray:
        return kernels.normalize(x, gain, bias)

    def shift(self, x: ndarray) -> ndarray:
        kernels.shift(x, self._last_row, self._cell)
        return x

    def linear(self, x: ndarray, weight: Int8Matrix | Fp32Matrix, bias: ndarray | None = None) -> ndarray:
        return weight.linear(x, bias)

    def self_attention(self, qkv: ndarray) -> ndarray:
        return kernels.self_attention(qkv, self._cell, *self._attended)

    def geglu(self, x: ndarray) -> ndarray:
        return kernels.geglu(x)

    def add_scaled(self, residual: ndarray, scale: ndarray, x: ndarray) -> ndarray:
        return kernels.add_scaled(residual, scale, x)


def _bits(x: Tensor) -> ndarray:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()
