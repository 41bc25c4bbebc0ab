"""Chooses a layer's stored weights and its bias so that its output changes the least."""

from dataclasses import replace

import numpy as np

from roundel.ir import Array
from roundel.quantization.calibration.moments import Moments
from roundel.quantization.gptq import round_to_integers
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer

_LEAST_DAMPING = 0.01
#: Fewer patches than columns leave directions that seem free, but are only unseen.
_SCARCITY_DAMPING = 0.3
#: The shares of a filter's greatest weight that are tried as the end of a coarse grid.
_CLIPPING_TRIALS = np.linspace(1, 0.5, 11, dtype=np.float32)


def adjusted(
    layer: WeightedLayer, exact: Array, moments: Moments, *, rounding: bool, bias: bool
) -> Adjustment:
    """`exact` are the weights before any clipping."""
    patches, qparams, count = moments.patches, layer.qparams, moments.count
    if not np.isfinite(moments.products).all():
        return Adjustment()
    stored, weights = qparams.round(exact), patches.matrices(exact)
    if rounding and qparams.limits[1] < 256:
        along = [-1] + [1] * (exact.ndim - 1 - layer.axis)
        steps, zero_points = qparams.scales.reshape(along), qparams.zero_points.reshape(along)
        least, greatest = (patches.matrices(limit - zero_points) for limit in qparams.limits)
        centred = round_to_integers(
            weights,
            moments.products,
            patches.matrices(steps, 1),
            least,
            greatest,
            damping=_LEAST_DAMPING + _SCARCITY_DAMPING * weights.shape[-1] / count,
        )
        stored = qparams.clamped(patches.weights(centred) + zero_points)
    if not bias:
        return Adjustment(stored)
    errors = patches.matrices(qparams.real(stored)) - weights
    shift = patches.response(errors, moments.sums / count)
    shift += patches.response(weights, _significant_drift(moments))
    return Adjustment(stored, np.asarray(layer.bias - shift, np.float32))


def _significant_drift(moments: Moments) -> Array:
    """The mean error of each stored input, shrunk by the part of it that may be chance."""
    mean = moments.drift / moments.count
    chance = moments.drift_squared / moments.count**2
    return np.asarray(mean * (1 - chance / np.maximum(mean**2, 1e-60)).clip(min=0))


def clipped(layer: WeightedLayer, moments: Moments) -> Array:
    """The weights, cut to where finer steps gain more than the outliers lose."""
    patches, weights, qparams = moments.patches, layer.weights, layer.qparams
    energy = np.einsum("...ii->...i", moments.products).astype(np.float64)
    errors = []
    for share in _CLIPPING_TRIALS:
        finer = replace(qparams, scales=qparams.scales * share)
        lost = np.square(finer.real(finer.round(weights)) - weights)
        errors.append(patches.response(patches.matrices(lost), energy))
    totals = np.array(errors) if qparams.scales.size > 1 else np.sum(errors, axis=1, keepdims=True)
    ends = (
        qparams.scales * _CLIPPING_TRIALS[np.nan_to_num(totals).argmin(axis=0)] * qparams.limits[1]
    )
    ends = ends.reshape([-1] + [1] * (weights.ndim - 1 - layer.axis))
    return np.asarray(np.clip(weights, -ends, ends))
