"""Products of a few rows with a matrix that is kept in 8 bits, on a CPU, at about the speed of reading it.

The rows are rounded to 16-bit whole numbers. Those take half the instructions of fp32, and their sums are exact.
"""

from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, ndarray
from torch import Tensor

from dalle_collab.util.prefetch import CACHE_LINE, emit_prefetch

LEVELS = 127
ROWS, OUTPUTS, MOST_LANES = 2, 4, 32  # of a tile
LANES = MOST_LANES if torch.cpu.get_capabilities().get("avx512_bw") else 16  # so that its sums stay in registers
TILES_AHEAD = 2


class Int8Matrix:
    """Each output has a scale of its own."""

    dtype = float32

    def __init__(self, weight: Tensor) -> None:
        scales = (weight.abs().amax(1).float() / LEVELS).clamp(min=torch.finfo().tiny)
        codes = (weight / scales[:, None]).round_().to(torch.int8)
        codes = F.pad(codes, (0, -codes.shape[1] % MOST_LANES, 0, -len(codes) % OUTPUTS))
        # The copy streams faster, since numpy asks the kernel for huge pages and torch does not.
        self._codes, self._scales = codes.numpy().copy(), scales.numpy()
        self._no_bias = np.zeros_like(self._scales)

    def linear(self, x: ndarray, bias: ndarray | None) -> ndarray:
        return _multiply(x, self._codes, self._scales, self._no_bias if bias is None else bias)


@njit(cache=True, parallel=True)
def _multiply(x: ndarray, codes: ndarray, scales: ndarray, bias: ndarray) -> ndarray:
    width, result = codes.shape[1], np.empty((len(x), len(scales)), float32)
    whole, units = _as_int16(x, width)
    share = OUTPUTS * width * ROWS // len(whole)
    pace = -(-share * LANES // width)
    for tile in prange(len(codes) // OUTPUTS):
        first = np.intp(OUTPUTS * tile)
        start = codes.ctypes.data + first * width
        for top in range(0, len(whole), ROWS):
            # Each pass over a tile asks for its share of a later one, so that memory is never idle.
            due = start + OUTPUTS * width * TILES_AHEAD + share * (top // ROWS)
            sums = _tile(whole.ctypes.data + 2 * top * width, start, width, due, pace)  # type: ignore[call-arg, var-annotated]
            for place in range(ROWS * OUTPUTS):
                row, output = top + place // OUTPUTS, first + place % OUTPUTS
                if row < len(x) and output < len(scales):
                    result[row, output] = float32(sums[place]) * units[row] * scales[output] + bias[output]
    return result


@njit(fastmath=True)
def _as_int16(x: ndarray, width: int) -> tuple[ndarray, ndarray]:
    """Padded to whole tiles. Each row's unit is so large that neither a number nor a sum of products can overflow."""
    whole, units = np.zeros((len(x) + -len(x) % ROWS, width), np.int16), np.empty(len(x), float32)
    for row in range(len(x)):
        total = squares = float32(0)
        for i in range(x.shape[1]):
            total, squares = total + abs(x[row, i]), squares + x[row, i] * x[row, i]
        units[row] = max(np.sqrt(squares) / 32_000, 2 * LEVELS * total / 2**31, 1e-30)
        inverse = float32(1) / units[row]
        for i in range(x.shape[1]):
            whole[row, i] = int32(np.rint(x[row, i] * inverse))
    return whole, units


@intrinsic
def _tile(_typing_context: Any, rows: Any, codes: Any, width: Any, due: Any, pace: Any) -> Any:
    """The dot products of the rows and the codes at two addresses. Each turn prefetches `pace` more bytes from `due`.

    LLVM has one instruction for multiplying and adding neighbours, but does not find it in a loop that shares operands.
    """
    word = ir.IntType(32)
    wide, half = ir.VectorType(word, LANES), ir.VectorType(word, LANES // 2)
    returned = types.UniTuple(types.int32, ROWS * OUTPUTS)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, arguments: list[ir.Value]) -> ir.Value:
        rows, codes, width, due, pace = arguments
        sums = [cgutils.alloca_once_value(builder, half(None)) for _ in range(ROWS * OUTPUTS)]

        def load(address: ir.Value, bits: int, row: int, column: ir.Value) -> ir.Value:
            place = builder.add(builder.mul(width, width.type(row)), column)
            start = builder.add(address, builder.mul(place, width.type(bits // 8)))
            pointer = builder.inttoptr(start, ir.VectorType(ir.IntType(bits), LANES).as_pointer())
            return builder.sext(builder.load(pointer, align=1), wide)

        with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANES)) as (column, turn):
            ahead = builder.add(due, builder.mul(turn, pace))  # a burst would stall the arithmetic
            for line in range(0, OUTPUTS * LANES, CACHE_LINE):
                emit_prefetch(builder, builder.add(ahead, width.type(line)))
            left = [load(rows, 16, row, column) for row in range(ROWS)]
            right = [load(codes, 8, output, column) for output in range(OUTPUTS)]
            for total, factors in zip(sums, product(left, right), strict=True):
                both = builder.mul(*factors)
                even, odd = (builder.shuffle_vector(both, both, half(list(range(at, LANES, 2)))) for at in (0, 1))
                builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)
        name = f"llvm.vector.reduce.add.v{LANES // 2}i32"
        add_up = cgutils.get_or_insert_function(builder.module, ir.FunctionType(word, [half]), name)
        return context.make_tuple(builder, returned, [builder.call(add_up, [builder.load(total)]) for total in sums])

    return returned(*[types.intp] * 5), emit
