"""Refines one layer by GPTQ rounding, weight clipping and bias correction.

Bias correction subtracts from the bias the mean output error that quantizing the weights and the
inputs causes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Tensor
from roundel.quantization.calibration.moments import Moments
from roundel.quantization.gptq import round_to_integers
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer

_MIN_DAMPING = 0.01
#: Fewer patches than columns leave directions that seem free, but are only unseen.
_SCARCITY_DAMPING = 0.3
#: The fractions of a filter's greatest weight that are tried as its clipping threshold.
_CLIPPING_TRIALS = np.linspace(1, 0.5, 11, dtype=np.float32)
_STRIP_ROWS = 64


def refine_layer(
    layer: WeightedLayer, moments: Moments, *, rounding: bool, bias: bool
) -> Adjustment:
    """Returns a layer's GPTQ weights and corrected bias."""
    patches, qparams, count = moments.patches, layer.qparams, moments.count
    # No product is larger than the squares on the diagonal.
    if not np.isfinite(np.einsum("...ii->...i", moments.products)).all():
        return Adjustment()
    # GPTQ goes column by column, and NumPy is slow on operands whose layouts differ.
    weights, noise = _by_columns(patches.matrices(layer.weights)), _InputNoise.of(layer.x, moments)
    scales = patches.by_row(qparams.scales)
    zero_points = patches.by_row(qparams.zero_points.astype(np.float32))
    if rounding and qparams.limits[1] < 256:
        centred = round_to_integers(
            weights,
            moments.products,
            scales,
            *(limit - zero_points for limit in qparams.limits),
            damping=_MIN_DAMPING + _SCARCITY_DAMPING * weights.shape[-1] / count,
            noise=noise.variance * count,
        )
        stored = patches.weights(qparams.clamped(centred + zero_points))
    else:
        stored = qparams.round(layer.weights)
        centred = patches.matrices(stored) - zero_points
    if not bias:
        return Adjustment(stored)
    errors = centred * scales
    errors -= weights
    shift = patches.response(errors, moments.sums / count) + patches.response(weights, noise.drift)
    return Adjustment(stored, np.asarray(layer.bias - shift, np.float32))


def _by_columns(matrices: Array) -> Array:
    """Returns a copy whose columns are contiguous, made in strips that stay in the cache."""
    copy = np.empty(matrices.mT.shape, matrices.dtype).mT
    for first in range(0, matrices.shape[-2], _STRIP_ROWS):
        strip = np.s_[..., first : first + _STRIP_ROWS, :]
        copy[strip] = matrices[strip]
    return copy


class _InputNoise(NamedTuple):
    """The error from quantizing a layer's input, in the layout of a patch."""

    #: Its mean, shrunk by the part that may be chance.
    drift: Array
    variance: Array

    @classmethod
    def of(cls, x: Tensor, moments: Moments) -> "_InputNoise":
        if not x.is_quantized or x.dtype.numpy.kind == "f" or moments.is_pooled:
            return cls(np.zeros_like(moments.sums), np.zeros_like(moments.sums))
        step, (least, most) = np.float32(x.scale), (end - x.zero_point for end in x.dtype.limits)
        count = sum(map(len, moments.pixels))
        mean, mean_square = np.zeros((2, moments.pixels[0].shape[1]))
        for pixels in moments.pixels:
            steps = pixels / step
            errors = np.rint(steps).clip(least, most) - steps
            mean += errors.sum(axis=0) / count
            mean_square += np.einsum("ij,ij->j", errors, errors) / count
        drift = mean * (1 - mean_square / count / np.maximum(mean**2, 1e-60)).clip(min=0)
        # What is beyond half a step comes from clipping, which is no independent noise.
        variance = np.minimum(mean_square, 1 / 4) * float(step) ** 2
        return cls(moments.as_patch(drift * step), moments.as_patch(variance))


def with_clipping(layer: WeightedLayer, moments: Moments) -> WeightedLayer:
    """Clips a layer's symmetric weights to where a finer scale gains more than outliers lose."""
    patches, qparams = moments.patches, layer.qparams
    energy = np.einsum("...ii->...i", moments.products).astype(np.float64)
    energy = np.nan_to_num(energy / max(energy.max(), np.finfo(np.float32).tiny))
    in_steps = patches.matrices(layer.weights) / patches.by_row(qparams.scales)
    costs = []
    for fraction in _CLIPPING_TRIALS:
        finer = in_steps / fraction
        finer -= np.rint(finer).clip(*qparams.limits)
        costs.append(patches.response(np.square(finer, out=finer), energy) * fraction**2)
    totals = np.array(costs) if qparams.scales.size > 1 else np.sum(costs, axis=1, keepdims=True)
    scales = qparams.scales * _CLIPPING_TRIALS[totals.argmin(axis=0)]
    return replace(layer, threshold=scales * qparams.limits[1])
