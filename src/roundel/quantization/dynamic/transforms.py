"""Chooses a change of basis that makes a layer's input easy to quantize for each token.

A transformer's activations have a few outlier channels, which set each token's scale and leave the
other channels few levels. Smoothing (Xiao et al., 2023) divides each channel by a factor, and
multiplies the weights by it. A Hadamard rotation (Ashkboos et al., 2024) then spreads what is left
of an outlier over a block of channels. Neither changes the layer's result in float.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from roundel.ir import Array
from roundel.ir.dims import is_static
from roundel.ops.core.value import Value, int32s

_BLOCKS = (64, 32, 16)
#: The share of a channel's imbalance that smoothing moves into the weights. Over a half is best,
#: since GPTQ removes much of the error of the weights that meet large inputs.
_SMOOTHING = 0.6
#: A channel that the samples hardly excite may only seem weak, so it counts as this share of the
#: median one.
_WEAKEST_CHANNEL = 0.3
#: GPTQ leaves about this share of the squared error of rounding weights to nearest.
GPTQ_GAIN = 0.4
#: A transform takes time, so it must bring the squared error down to this share.
_WORTHWHILE = 0.8
_ROWS_TO_CHOOSE = 256


def hadamard(size: int) -> Array:
    """Returns Sylvester's Hadamard matrix, scaled so that it is its own inverse."""
    pair = np.array([[1, 1], [1, -1]], np.float32)
    return np.asarray(reduce(np.kron, [pair] * (size.bit_length() - 1)) / np.float32(size**0.5))


@dataclass(frozen=True, eq=False)
class InputTransform:
    """Multiplies each channel by a factor, and then rotates each block of channels."""

    factors: Array | None = None
    block: int = 1

    def _rotated(self, rows: Array) -> Array:
        if self.block == 1:
            return rows
        return np.asarray(rows.reshape(-1, self.block) @ hadamard(self.block)).reshape(rows.shape)

    def of_rows(self, rows: Array) -> Array:
        return self._rotated(rows if self.factors is None else rows * self.factors)

    def of_weights(self, weights: Array) -> Array:
        """Returns the weights that give the same products with the transformed rows."""
        return self._rotated(weights if self.factors is None else weights / self.factors)

    def emit(self, x: Value) -> Value:
        """Adds the transform in builtin operators, which the compiler fuses into one pass."""
        scaled = x if self.factors is None else x * self.factors
        if self.block == 1:
            return scaled
        blocks = scaled.apply("RESHAPE", int32s((-1, self.block)))
        rotated = blocks.apply("FULLY_CONNECTED", hadamard(self.block), None)
        if is_static(x.shape[1:]):
            return rotated.apply("RESHAPE", int32s((-1, *x.shape[1:])), shape=x.shape)
        return rotated.apply("RESHAPE", x.runtime_shape(), shape=x.shape)

    def __str__(self) -> str:
        if self.block > 1:
            return "rotated"
        return "plain" if self.factors is None else "smoothed"


def _rotation(factors: Array) -> InputTransform | None:
    """Adds fixed random signs, without which a mean that channels share would become an outlier."""
    block = next((size for size in _BLOCKS if len(factors) % size == 0), None)
    signs = np.where(np.random.default_rng(0).random(len(factors)) < 0.5, -1, 1)
    return InputTransform((factors * signs).astype(np.float32), block) if block else None


def rounding_variance(low: Array, high: Array, levels: int) -> Array:
    """Returns the variance of the error of rounding a range, with zero, to that many steps."""
    step = (np.maximum(high, 0) - np.minimum(low, 0)) / levels
    return np.asarray(np.square(step, dtype=np.float64) / 12)


def error_variances(rows: Array, weights: Array) -> Array:
    """Estimates each output channel's squared error, with rows and weights both in int8."""
    of_rows = rounding_variance(rows.min(axis=1), rows.max(axis=1), 255).mean()
    peaks = np.abs(weights).max(axis=1)
    of_weights = GPTQ_GAIN * rounding_variance(-peaks, peaks, 254)
    weight_energy = np.einsum("rc,rc->r", weights, weights, dtype=np.float64)
    return np.asarray(of_rows * weight_energy + of_weights * rows.var(0, np.float64).sum())


def choose_transform(rows: Array | None, weights: Array) -> InputTransform:
    """Returns the simplest transform that is about as good as any, for a sample of input rows.

    `weights` are those of all the layers that read the input. With no sample it is a rotation,
    which costs little where it does not help.
    """
    plain, ones = InputTransform(), np.ones(weights.shape[1], np.float32)
    if rows is None:
        return _rotation(ones) or plain
    sizes = [
        np.sqrt(np.square(matrix, dtype=np.float64).mean(axis=0)) for matrix in (rows, weights)
    ]
    of_rows, of_weights = (np.maximum(s, _WEAKEST_CHANNEL * np.median(s) + 1e-30) for s in sizes)
    factors = of_weights ** (1 - _SMOOTHING) / of_rows**_SMOOTHING
    factors = (factors / np.median(factors)).clip(1e-4, 1e4).astype(np.float32)
    few_rows, few_weights = (m[:: max(len(m) // _ROWS_TO_CHOOSE, 1)] for m in (rows, weights))

    def error(transform: InputTransform) -> float:
        return float(
            error_variances(transform.of_rows(few_rows), transform.of_weights(few_weights)).sum()
        )

    best, least = plain, error(plain)
    rotations = [rotation for rotation in map(_rotation, (ones, factors)) if rotation]
    for candidates in ([InputTransform(factors)], rotations):
        errors = {candidate: error(candidate) for candidate in candidates}
        if errors and min(errors.values()) < _WORTHWHILE * least:
            best = min(errors, key=errors.__getitem__)
            least = errors[best]
    return best
