"""Implements dynamic quantization, in which int8 weights meet inputs quantized on each run."""

import numpy as np

from roundel.ir import Array
from roundel.ir.encodings import GGML_BLOCK
from roundel.ops.numerics.fixed_point import round_half_away

#: A block of smaller inputs counts as zeros, since the inverse of its scale might overflow.
MIN_BLOCK_ABSMAX = 2.0**-120
#: In int8 attention, a row's greatest magnitude gets this code, and counts as at least 2**-50.
INT8_PEAK, MIN_ROW_PEAK = 127, 2.0**-50
#: Int8 keys are stored in panels of this many, with four entries of each side by side.
KEY_PANEL = 16


def quantize_rows(rows: Array, *, asymmetric: bool) -> tuple[Array, Array]:
    """Quantizes each row to int8. Returns the values minus their zero point, and the scales.

    The scales keep a last dimension of 1. Every operation is in float32, so that a kernel can
    choose the same values.
    """
    least = rows.min(axis=-1, keepdims=True, initial=0)
    greatest = rows.max(axis=-1, keepdims=True, initial=0)
    if asymmetric:
        scales = (greatest - least) / np.float32(255)
        inverses = np.float32(1) / scales
        zero_points = _rounded(np.float32(-128) - least * inverses, -128)
    else:
        absmax = np.maximum(greatest, -least)
        scales, inverses = absmax / np.float32(127), np.float32(127) / absmax
        zero_points = np.zeros_like(scales)
    quantized = _rounded(rows * inverses + zero_points, -128 if asymmetric else -127)
    return np.asarray(quantized - zero_points, np.int64), scales


def fake_quantize_blocks(rows: Array, size: int = GGML_BLOCK) -> Array:
    """Fake-quantizes rows to int8 with a scale for each block, as GGML does its activations."""
    blocks = rows.reshape(-1, size)
    absmax = np.abs(blocks).max(axis=1, keepdims=True)
    quantized = np.rint(
        blocks * (np.float32(127) / np.maximum(absmax, np.float32(MIN_BLOCK_ABSMAX)))
    )
    return np.asarray(quantized.astype(np.float64) * (absmax / np.float32(127))).reshape(rows.shape)


def _rounded(x: Array, least: int) -> Array:
    return np.asarray(round_half_away(np.clip(np.nan_to_num(x), least, 127)), np.float32)


def hybrid_product(rows: Array, weights: Array, weight_scales: Array, *, asymmetric: bool) -> Array:
    """Returns rows @ (weights * weight_scales[:, None]).T, as float64."""
    quantized, scales = quantize_rows(rows, asymmetric=asymmetric)
    return np.asarray(quantized.astype(np.float64) @ weights.T * scales * weight_scales)
