"""Encodes weights as GGML's q4_0 and q8_0: blocks of 32 integers, each with a float16 scale."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType
from roundel.quantization.gptq import BlockDiagonalGptq

BLOCK = 32
_LIMITS = {DType.GGML_Q4_0: (-8, 7), DType.GGML_Q8_0: (-127, 127)}
#: The quantized magnitudes tried for a q4_0 block's largest value. The first is GGML's own rule.
_PEAK_CANDIDATES = (8, 7, 7.5, 8.5, 9)
#: The greatest float16, and the least that still has a few significant bits.
_MAX_SCALE, _MIN_SCALE = 65504.0, 2.0**-20


def blocks_obstacle(weights: Array, dtype: DType) -> str:
    """Returns why the weights must stay float, if they must. Raises if they are too large."""
    if (columns := weights.shape[1]) % BLOCK:
        return f"its rows of {columns} are no multiple of {BLOCK}"
    largest = max(float(weights.max()), -float(weights.min()))
    scale = largest / -_LIMITS[dtype][0]
    if scale > _MAX_SCALE:
        raise UnsupportedError(
            f"a weight of {largest:.3g} needs a scale beyond float16, in which {dtype} keeps them",
            remedy="use w8 or a binary code",
        )
    return "its weights are too small for float16 scales" if 0 < scale < _MIN_SCALE else ""


def encode_blocks(weights: Array, dtype: DType, gptq: BlockDiagonalGptq | None = None) -> Array:
    """Returns the stored bytes of each row, rounded by GPTQ if that is given."""
    rows, (least, most) = len(weights), _LIMITS[dtype]
    columns = np.ascontiguousarray(weights.T)
    costs = gptq.column_costs if gptq else np.ones(len(columns), np.float32)
    pairs = zip(columns.reshape(-1, BLOCK, rows), costs.reshape(-1, BLOCK), strict=True)
    scales = np.stack([_scales(block, cost, dtype) for block, cost in pairs])
    steps = scales.astype(np.float32)
    inverses = _inverse(steps)

    def nearest(column: int, values: Array) -> Array:
        integers = np.rint(values * inverses[column // BLOCK])
        return np.asarray(np.minimum(np.maximum(integers, least), most) * steps[column // BLOCK])

    targets = gptq.compensate(columns, nearest) if gptq else columns
    scaled = targets.reshape(-1, BLOCK, rows) * inverses[:, np.newaxis]
    integers = np.rint(scaled).clip(least, most).astype(np.int8).transpose(2, 0, 1)
    if dtype is DType.GGML_Q4_0:
        low, high = np.split((integers + 8).view(np.uint8), 2, axis=2)
        integers = low | high << 4
    scale_bytes = np.ascontiguousarray(scales.T)[..., np.newaxis].view(np.uint8)
    return np.concatenate([scale_bytes, integers.view(np.uint8)], axis=2).reshape(rows, -1)


def _inverse(values: Array) -> Array:
    is_usable = np.abs(values) > np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=is_usable))


def _scales(block: Array, costs: Array, dtype: DType) -> Array:
    """Returns a float16 scale for each row of a block that is laid out [32, rows]."""
    low, high = block.min(axis=0), block.max(axis=0)
    peaks = np.where(high > -low, high, low)
    if dtype is DType.GGML_Q8_0:
        return np.asarray(np.abs(peaks) / _LIMITS[dtype][1], np.float16)
    steps = -peaks * _best_steps(block * -_inverse(peaks), costs)
    return np.asarray(steps.clip(-_MAX_SCALE, _MAX_SCALE), np.float16)


def _best_steps(normalized: Array, costs: Array) -> Array:
    """Returns the least-squares scale of the best candidate, for blocks whose peak is -1."""
    weighted = normalized * costs[:, np.newaxis]
    best, explained = np.zeros((2, normalized.shape[1]), np.float32)
    for peak_value in _PEAK_CANDIDATES:
        integers = np.rint(normalized * np.float32(peak_value)).clip(*_LIMITS[DType.GGML_Q4_0])
        correlation = np.einsum("cr,cr->r", weighted, integers)
        steps = correlation * _inverse(costs @ np.square(integers))
        best = np.where(steps * correlation > explained, steps, best)
        explained = np.maximum(explained, steps * correlation)
    return best
