"""GGML's q4_0 and q8_0: blocks of 32 whole numbers, each with a float16 scale."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType
from roundel.quantization.gptq import BlockDiagonalGptq

BLOCK = 32
_LIMITS = {DType.GGML_Q4_0: (-8, 7), DType.GGML_Q8_0: (-127, 127)}
#: The steps that a block's largest value is tried at, in q4_0. The first is GGML's own rule.
_REACHES = (8, 7, 7.5, 8.5, 9)
#: Of float16, and the least that it still holds to a few bits.
_MOST_SCALE, _LEAST_SCALE = 65504.0, 2.0**-20


def blocks_obstacle(weights: Array, dtype: DType) -> str:
    """Why the weights must stay float, if they must. Raises if they are too large."""
    if (columns := weights.shape[1]) % BLOCK:
        return f"its rows of {columns} are no multiple of {BLOCK}"
    largest = max(float(weights.max()), -float(weights.min()))
    scale = largest / -_LIMITS[dtype][0]
    if scale > _MOST_SCALE:
        raise UnsupportedError(
            f"a weight of {largest:.3g} needs a scale beyond float16, in which {dtype} keeps them",
            remedy="use w8 or a binary code",
        )
    return "its weights are too small for float16 scales" if 0 < scale < _LEAST_SCALE else ""


def encode_blocks(weights: Array, dtype: DType, gptq: BlockDiagonalGptq | None = None) -> Array:
    """The stored bytes of each row."""
    rows, (least, most) = len(weights), _LIMITS[dtype]
    columns = np.ascontiguousarray(weights.T)
    costs = gptq.column_costs if gptq else np.ones(len(columns), np.float32)
    pairs = zip(columns.reshape(-1, BLOCK, rows), costs.reshape(-1, BLOCK), strict=True)
    scales = np.stack([_scales(block, cost, dtype) for block, cost in pairs])
    steps = scales.astype(np.float32)
    inverses = _inverse(steps)

    def nearest(column: int, values: Array) -> Array:
        whole = np.rint(values * inverses[column // BLOCK])
        return np.asarray(np.minimum(np.maximum(whole, least), most) * steps[column // BLOCK])

    targets = gptq.compensate(columns, nearest) if gptq else columns
    scaled = targets.reshape(-1, BLOCK, rows) * inverses[:, np.newaxis]
    whole = np.rint(scaled).clip(least, most).astype(np.int8).transpose(2, 0, 1)
    if dtype is DType.GGML_Q4_0:
        low, high = np.split((whole + 8).view(np.uint8), 2, axis=2)
        whole = low | high << 4
    heads = np.ascontiguousarray(scales.T)[..., np.newaxis].view(np.uint8)
    return np.concatenate([heads, whole.view(np.uint8)], axis=2).reshape(rows, -1)


def _inverse(values: Array) -> Array:
    is_usable = np.abs(values) > np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=is_usable))


def _scales(block: Array, costs: Array, dtype: DType) -> Array:
    """For [32, rows], a float16 for each row."""
    low, high = block.min(axis=0), block.max(axis=0)
    peaks = np.where(high > -low, high, low)
    if dtype is DType.GGML_Q8_0:
        return np.asarray(np.abs(peaks) / _LIMITS[dtype][1], np.float16)
    steps = -peaks * _best_steps(block * -_inverse(peaks), costs)
    return np.asarray(steps.clip(-_MOST_SCALE, _MOST_SCALE), np.float16)


def _best_steps(shares: Array, costs: Array) -> Array:
    """For values whose largest is -1: each reach's rounding, with its least-squares step."""
    weighted = shares * costs[:, np.newaxis]
    best, explained = np.zeros((2, shares.shape[1]), np.float32)
    for reach in _REACHES:
        whole = np.rint(shares * np.float32(reach)).clip(*_LIMITS[DType.GGML_Q4_0])
        along = np.einsum("cr,cr->r", weighted, whole)
        steps = along * _inverse(costs @ np.square(whole))
        best = np.where(steps * along > explained, steps, best)
        explained = np.maximum(explained, steps * along)
    return best
