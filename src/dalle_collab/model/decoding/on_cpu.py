"""Decoding on a CPU, where a cell costs the reading of the weights and the calls of small operations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import numpy as np
import torch
from torch import Tensor

from dalle_collab.model.decoding import kernels
from dalle_collab.model.decoding.int8 import Int8Matrix
from dalle_collab.model.decoding.kv_cache import AttendingCellView, CellView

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


def prepared(weight: Tensor, is_exact: bool) -> Int8Matrix | Tensor:
    return Int8Matrix(weight) if weight.ndim == 2 and not is_exact else weight.float()


class CpuCellView(CellView):
    def shift(self, x: Tensor) -> Tensor:
        kernels.shift(x.numpy()[:, 0], self.last_row.numpy(), int(self.cell))
        return x

    def linear(self, x: Tensor, weight: Int8Matrix | Tensor, bias: Tensor | None = None) -> Tensor:
        return weight.linear(x, bias) if isinstance(weight, Int8Matrix) else super().linear(x, weight, bias)


class CpuAttendingCellView(CpuCellView, AttendingCellView):
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cell, attended = int(self.cell), torch.empty(q.shape)
        *new, result = (x.numpy()[:, :, 0] for x in (q, k, v, attended))
        caches = map(_bits, (self.text_keys.mT, self.text_values.mT, self.keys, self.values))
        kernels.attend(*new, *caches, self.reach.slots.numpy()[cell], self.reach.bias.numpy()[cell], result)  # type: ignore[call-arg]
        return attended


def _bits(x: Tensor) -> np.ndarray:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()
