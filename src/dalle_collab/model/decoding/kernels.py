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
    for output in prange(len(weight)):
        for row in range(len(x)):
            result[row, output] = _dot(x[row], weight, output)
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
    for head in prange(heads):
        scores, turned = np.empty(text + len(slots), float32), np.empty((3, channels), float32)
        on_text, query = scores[:text], turned[0]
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
            for place in range(text):
                on_text[place] = 0
            for channel in range(channels):
                _add(on_text, query[channel], text_keys[prompt, head], channel)
            for place in range(len(slots)):
                scores[text + place] = _dot(query, keys[row, head], slots[place]) + bias[place]
            _softmax(scores)
            for channel in range(channels):
                total[channel] = _dot(on_text, text_values[prompt, head], channel)
            for place in range(len(slots)):
                _add(total, scores[text + place], values[row, head], slots[place])
    return attended.reshape(rows, -1)


@njit(inline="always")
def _rotate(x: ndarray, cos: ndarray, sin: ndarray, turned: ndarray) -> None:
    half = len(turned) // 2
    for i in range(half):
        turned[i] = x[i] * cos[i] + x[half + i] * sin[i]
        turned[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i]


@njit(inline="always")
def _dot(vector: ndarray, matrix: ndarray, row: int) -> float32:
    total = float32(0)
    for i in range(len(vector)):
        total += vector[i] * _load(matrix[row, i])
    return total


@njit(inline="always")
def _add(total: ndarray, factor: float32, matrix: ndarray, row: int) -> None:
    for i in range(len(total)):
        total[i] += factor * _load(matrix[row, i])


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
