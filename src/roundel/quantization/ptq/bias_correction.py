"""Refines one layer by GPTQ rounding, weight clipping and bias correction.

Bias correction subtracts from the bias the mean output error that quantizing the weights and the
inputs causes.
"""

from dataclasses import replace

import numpy as np

from roundel.ir import Array
from roundel.quantization.calibration.moments import Moments
from roundel.quantization.gptq import round_to_integers
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer

_MIN_DAMPING = 0.01
#: Fewer patches than columns leave directions that seem free, but are only unseen.
_SCARCITY_DAMPING = 0.3
#: The fractions of a filter's greatest weight that are tried as its clipping threshold.
_CLIPPING_TRIALS = np.linspace(1, 0.5, 11, dtype=np.float32)


def refine_layer(
    layer: WeightedLayer, exact: Array, moments: Moments, *, rounding: bool, bias: bool
) -> Adjustment:
    """Returns a layer's GPTQ weights and corrected bias. `exact` are its unclipped weights."""
    patches, qparams, count = moments.patches, layer.qparams, moments.count
    if not np.isfinite(moments.products).all():
        return Adjustment()
    stored, weights = qparams.round(exact), patches.matrices(exact)
    if rounding and qparams.limits[1] < 256:
        broadcast_shape = [-1] + [1] * (exact.ndim - 1 - layer.axis)
        scales, zero_points = (
            qparams.scales.reshape(broadcast_shape),
            qparams.zero_points.reshape(broadcast_shape),
        )
        least, greatest = (patches.matrices(limit - zero_points) for limit in qparams.limits)
        centred = round_to_integers(
            weights,
            moments.products,
            patches.matrices(scales, 1),
            least,
            greatest,
            damping=_MIN_DAMPING + _SCARCITY_DAMPING * weights.shape[-1] / count,
        )
        stored = qparams.clamped(patches.weights(centred) + zero_points)
    if not bias:
        return Adjustment(stored)
    errors = patches.matrices(qparams.real(stored)) - weights
    shift = patches.response(errors, moments.sums / count)
    shift += patches.response(weights, _significant_drift(moments))
    return Adjustment(stored, np.asarray(layer.bias - shift, np.float32))


def _significant_drift(moments: Moments) -> Array:
    """Returns each input's mean quantization error, shrunk by the part that may be chance."""
    mean = moments.drift / moments.count
    variance_of_mean = moments.drift_squared / moments.count**2
    return np.asarray(mean * (1 - variance_of_mean / np.maximum(mean**2, 1e-60)).clip(min=0))


def clip_weights(layer: WeightedLayer, moments: Moments) -> Array:
    """Returns the weights, clipped to where a finer scale gains more than the outliers lose."""
    patches, weights, qparams = moments.patches, layer.weights, layer.qparams
    energy = np.einsum("...ii->...i", moments.products).astype(np.float64)
    errors = []
    for fraction in _CLIPPING_TRIALS:
        finer = replace(qparams, scales=qparams.scales * fraction)
        squared_errors = np.square(finer.real(finer.round(weights)) - weights)
        errors.append(patches.response(patches.matrices(squared_errors), energy))
    totals = np.array(errors) if qparams.scales.size > 1 else np.sum(errors, axis=1, keepdims=True)
    thresholds = (
        qparams.scales * _CLIPPING_TRIALS[np.nan_to_num(totals).argmin(axis=0)] * qparams.limits[1]
    )
    thresholds = thresholds.reshape([-1] + [1] * (weights.ndim - 1 - layer.axis))
    return np.asarray(np.clip(weights, -thresholds, thresholds))
