"""Asking for memory ahead of its use, from a numba kernel."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy import ndarray

CACHE_LINE = 64


@njit(inline="always")
def prefetch(array: ndarray, start: int, count: int) -> None:
    """Start loading elements of a contiguous array, counted as if it were flat. It is safe to reach past its end."""
    for offset in range(0, count * array.itemsize, CACHE_LINE):
        _prefetch_line(array.ctypes.data + start * array.itemsize + offset)  # type: ignore[call-arg]


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Of one cache line, for an intrinsic's own loop."""
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    for_reading, into_every_cache, as_data = flag(0), flag(3), flag(1)
    signature = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    instruction = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
    builder.call(instruction, [builder.inttoptr(address, pointer), for_reading, into_every_cache, as_data])


@intrinsic
def _prefetch_line(_typing_context: Any, address: Any) -> Any:
    return types.void(types.intp), lambda _, builder, __, arguments: emit_prefetch(builder, *arguments)
