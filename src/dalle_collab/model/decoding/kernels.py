"""The operations of a `CellView`, for a CPU. They compute in fp32, and bf16 arrives as its bits, in uint16."""

from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import overload
from numpy import float32, ndarray, uint16, uint32

from dalle_collab.util.prefetch import prefetch

ANY_ORDER = {"reassoc", "contract", "nsz", "arcp"}  # lets sums vectorise, and leaves a mask's -inf alone
kernel = njit(cache=True, parallel=True, fastmath=ANY_ORDER, error_model="numpy")
serial_kernel = njit(cache=True, fastmath=ANY_ORDER, error_model="numpy")


def _load(stored: Any) -> float32:
    raise NotImplementedError


def _store(array: ndarray, place: int, value: float32) -> None:
    raise NotImplementedError


@overload(_load)
def _(stored):  # type: ignore[no-untyped-def]
    if stored == types.uint16:
        return lambda stored: uint32(uint32(stored) << 16).view(float32)
    return lambda stored: float32(stored)


@overload(_store)
def _(array, place, value):  # type: ignore[no-untyped-def]
    def rounded(array, place, value):  # type: ignore[no-untyped-def]
        array[place] = uint16((float32(value).view(uint32) + 0x8000) >> 16)

    def exact(array, place, value):  # type: ignore[no-untyped-def]
        array[place] = value

    return rounded if array.dtype == types.uint16 else exact


@serial_kernel
def shift(x: ndarray, last_row: ndarray, cell: ndarray) -> None:
    """In place."""
    grid, half = last_row.shape[1:]
    column = cell[0] % grid
    for row in range(len(x)):
        for channel in range(half):
            if channel < half // 2:
                moved = last_row[row, column, channel]
            else:
                moved = last_row[row, column - 1, channel] if column else 0
            last_row[row, column, channel], x[row, channel] = x[row, channel], moved


@serial_kernel
def normalize(x: ndarray, gain: ndarray, bias: ndarray) -> ndarray:
    result, width = np.empty_like(x), x.shape[1]
    for row in range(len(x)):
        total = squares = float32(0)
        for i in range(width):
            total += x[row, i]
        mean = total / float32(width)
        for i in range(width):
            squares += (x[row, i] - mean) * (x[row, i] - mean)
        inverse = float32(1 / np.sqrt(squares / width + 1e-5))
        for i in range(width):
            result[row, i] = (x[row, i] - mean) * inverse * gain[i] + bias[i]
    return result


@serial_kernel
def geglu(x: ndarray) -> ndarray:
    width = x.shape[1] // 2
    result = np.empty((len(x), width), float32)
    for row in range(len(x)):
        values, gates = x[row, :width], x[row, width:]
        for i in range(width):
            result[row, i] = values[i] * gates[i] * _normal_cdf(gates[i])
    return result


@serial_kernel
def add_scaled(residual: ndarray, scale: ndarray, x: ndarray) -> ndarray:
    """It overwrites `x`."""
    for row in range(len(x)):
        for i in range(len(scale)):
            x[row, i] = residual[row, i] + scale[i] * x[row, i]
    return x


@kernel
def multiply(x: ndarray, weight: ndarray) -> ndarray:
    result = np.empty((len(x), len(weight)), float32)
    four = _up_to(4)
    for tile in prange(-(-len(weight) // 4)):
        first = np.intp(4 * tile)
        for row in range(len(x)):
            _dot_rows(result[row, first:], x[row], weight[first:], four[: len(weight) - first])
    return result


@kernel
def self_attention(
    qkv: ndarray,
    cell: ndarray,
    cos: ndarray,
    sin: ndarray,
    text_keys: ndarray,
    text_values: ndarray,
    keys: ndarray,
    values: ndarray,
    all_slots: ndarray,
    all_biases: ndarray,
) -> ndarray:
    """The text's keys and values are [prompt, head, channel, position], which makes the inner loops the long ones."""
    (rows, heads, _, channels), text = keys.shape, text_keys.shape[3]
    slots, bias, attended = all_slots[cell[0]], all_biases[cell[0]], np.empty((rows, heads, channels), float32)
    every_channel = _up_to(channels)
    for head in prange(heads):
        scores, turned = np.empty(text + len(slots), float32), np.empty((3, channels), float32)
        on_text, on_image, query = scores[:text], scores[text:], turned[0]
        for row in range(rows):
            prompt, total = row * len(text_keys) // rows, attended[row, head]
            for slot in slots:  # scattered, so the CPU would not foresee them
                prefetch(keys[row, head], slot * channels, channels)
                prefetch(values[row, head], slot * channels, channels)
            for part in range(3):
                _rotate(qkv[row, (part * heads + head) * channels :], cos[part], sin[part], turned[part])
            for channel in range(channels):
                _store(keys[row, head, slots[0]], channel, turned[1, channel])
                _store(values[row, head, slots[0]], channel, turned[2, channel])
            on_text[:] = 0
            _add_rows(on_text, query, text_keys[prompt, head], every_channel)
            _dot_rows(on_image, query, keys[row, head], slots)
            for place in range(len(slots)):
                on_image[place] += bias[place]
            _softmax(scores)
            _dot_rows(total, on_text, text_values[prompt, head], every_channel)
            _add_rows(total, on_image, values[row, head], slots)
    return attended.reshape(rows, -1)


@njit(inline="always")
def _rotate(x: ndarray, cos: ndarray, sin: ndarray, turned: ndarray) -> None:
    half = len(turned) // 2
    for i in range(half):
        turned[i] = x[i] * cos[i] + x[half + i] * sin[i]
        turned[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i]


@njit
def _up_to(count: int) -> ndarray:
    return np.arange(count)  # inside a parallel kernel, this would be a parallel loop of its own


@njit(inline="always")
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    """Four rows at a time share their loads and stores. The last stands in for those past the end."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@njit(inline="always")
def _dot_rows(result: ndarray, vector: ndarray, matrix: ndarray, rows: ndarray) -> None:
    """result = matrix[rows] @ vector"""
    for first in range(0, len(rows), 4):
        a, b, c, d = _four(first, len(rows))
        row_a, row_b, row_c, row_d = rows[a], rows[b], rows[c], rows[d]
        sum_a = sum_b = sum_c = sum_d = float32(0)
        for i in range(len(vector)):
            sum_a += vector[i] * _load(matrix[row_a, i])
            sum_b += vector[i] * _load(matrix[row_b, i])
            sum_c += vector[i] * _load(matrix[row_c, i])
            sum_d += vector[i] * _load(matrix[row_d, i])
        result[a], result[b], result[c], result[d] = sum_a, sum_b, sum_c, sum_d


@njit(inline="always")
def _add_rows(total: ndarray, factors: ndarray, matrix: ndarray, rows: ndarray) -> None:
    """total += factors @ matrix[rows]"""
    for first in range(0, len(rows), 4):
        a, b, c, d = _four(first, len(rows))
        row_a, row_b, row_c, row_d = rows[a], rows[b], rows[c], rows[d]
        of_a, of_b, of_c, of_d = factors[a], factors[b] * (b > a), factors[c] * (c > b), factors[d] * (d > c)
        for i in range(len(total)):
            total[i] += (
                of_a * _load(matrix[row_a, i])
                + of_b * _load(matrix[row_b, i])
                + of_c * _load(matrix[row_c, i])
                + of_d * _load(matrix[row_d, i])
            )


@njit(fastmath=ANY_ORDER, error_model="numpy")
def _softmax(scores: ndarray) -> None:
    peak, total = scores.max(), float32(0)
    for place in range(len(scores)):
        scores[place] = share = _exp(scores[place] - peak)
        total += share
    for place in range(len(scores)):
        scores[place] /= total


@njit(inline="always")
def _exp(x: float32) -> float32:
    """Of a number that is not positive, to about fp32's precision. The C library's would not vectorise."""
    x = max(x, float32(-60))
    twos = np.rint(x * float32(1 / np.log(2)))
    rest, series = x - twos * float32(np.log(2)), float32(1)
    for term in range(6, 0, -1):
        series = float32(1) + series * rest * float32(1 / term)
    return series * uint32((np.int32(twos) + 127) << 23).view(float32)


@njit(inline="always")
def _normal_cdf(x: float32) -> float32:
    """To within 1e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t, series = float32(1) / (float32(1) + float32(0.2316419) * abs(x)), float32(0)
    for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + float32(coefficient)) * t
    tail = series * _exp(float32(-0.5) * x * x) * float32((2 * np.pi) ** -0.5)
    return tail if x < 0 else float32(1) - tail
