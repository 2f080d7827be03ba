"""What the machine offers: a device, a precision and memory."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dalle_collab.config.model import ModelSettings
from dalle_collab.config.peer import Precision
from dalle_collab.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AMPERE = (8, 0)


def resolve_device(name: str | torch.device) -> torch.device:
    """ "auto" is the GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"cannot use device {name}; there are the cpu and {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision in DTYPES:
        return precision
    if precision != "auto":
        raise UserError(f"precision must be auto, fp32, bf16 or fp16, not {precision!r}")
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)  # is_bf16_supported() counts emulation too
        return "bf16" if capability >= AMPERE else "fp16" if capability >= (7, 0) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def has_block_sparse_kernel(device: torch.device, dtype: torch.dtype, dim_head: int) -> bool:
    suits = device.type == "cuda" and dtype != torch.float32 and dim_head in (32, 64, 128)
    return suits and torch.cuda.get_device_capability(device) >= AMPERE


def spare_memory(device: torch.device) -> int:
    """The bytes that training may take. It leaves half of a CPU's to the optimizer, the data and the user."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(0.85 * (torch.cuda.mem_get_info(device)[0] + cached))
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available // 2


def layers_that_fit(settings: ModelSettings, parameters: int, dtype: torch.dtype, batch: int, memory: int) -> int:
    """How many layers' activations fit in `memory`. The estimate is for uncompiled layers, which keep the most."""
    dim, inner = settings.dim, settings.heads * settings.dim_head
    keys = (
        settings.positions if "full" in settings.attention_kinds else settings.text_positions + 2 * settings.grid_size
    )
    position = 8 * dim + dtype.itemsize * (20 * dim + 7 * inner) + (4 + dtype.itemsize) * settings.heads * keys
    layer = batch * settings.positions * position
    logits = batch * settings.logits_a_sample
    gradients_and_casts = 12 * parameters
    return max(0, min(settings.depth, (memory - gradients_and_casts - 12 * logits - 2 * layer) // layer))


def reuse_freed_memory() -> None:
    """Have glibc keep what tensors free. By default each large one is mapped afresh and faulted in page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
