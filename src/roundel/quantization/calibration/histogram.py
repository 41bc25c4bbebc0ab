"""Chooses an activation's range from its histogram, for the least squared error.

The range is then widened for samples that were not seen.
"""

from math import inf, log

import numpy as np

from roundel.ir import Array, Node
from roundel.ops import declaration_of
from roundel.ops.core.fused_activation import Activation, real_bounds
from roundel.ops.nn.activations import Rectifier
from roundel.quantization.calibration.ranges import Range
from roundel.quantization.calibration.statistics import Histogram, Statistics
from roundel.quantization.editing import option

_STEPS = 255
#: The fractions of each extreme that are tried as a bound.
_TRIALS = np.geomspace(1, 1 / 32, 161)
#: Rounding errors cancel in the next layer's sums. Clipping errors all have one sign, and fall on
#: neighbouring pixels of the strongest features, so they count for more.
_CLIPPING_WEIGHT = 8.0
#: Ranges are widened to what about this many samples would have reached.
_EXTRAPOLATED_SAMPLES = 128
_FEWEST_LEVELS = 32


def output_bounds(producer: Node | None) -> Range:
    """Returns the range that a node cannot exceed, whatever its inputs."""
    if producer is None:
        return -inf, inf
    fused = option(producer, "fused_activation_function")
    if fused in (Activation.RELU6, Activation.RELU_N1_TO_1):
        return real_bounds(Activation(fused))
    declaration = declaration_of(producer)
    return declaration.ends if issubclass(declaration, Rectifier) else (-inf, inf)


def lattice_range(levels: Array | None) -> Range | None:
    """Returns a range that stores evenly spaced levels, such as pixels, exactly.

    The levels must span at least half of the 8-bit values.
    """
    if levels is None or levels.size < _FEWEST_LEVELS:
        return None
    low, high = min(float(levels[0]), 0), max(float(levels[-1]), 0)
    count = round((high - low) / float(np.diff(levels.astype(np.float64)).min()))
    if not _STEPS // 2 < count <= _STEPS:
        return None
    step = (high - low) / count
    if np.abs(levels / step - np.rint(levels / step)).max() > 0.01:
        return None
    below = round((_STEPS - count) * -low / (high - low))
    return low - below * step, high + (_STEPS - count - below) * step


def extrapolation_factors(observed: Statistics) -> Range:
    """Returns the factors by which more samples would stretch each end of the range.

    The greatest of n samples' extremes lies beyond their mean by a distance that grows as log n.
    """
    if not 1 < observed.samples < _EXTRAPOLATED_SAMPLES:
        return 1.0, 1.0
    growth = log(_EXTRAPOLATED_SAMPLES) / log(observed.samples) - 1

    def factor(extreme: float, total: float) -> float:
        return min(1 + growth * abs(1 - total / observed.samples / extreme), 2) if extreme else 1

    return factor(observed.low, observed.sum_of_lows), factor(observed.high, observed.sum_of_highs)


def least_error_range(histogram: Histogram, low: float, high: float) -> Range:
    """Returns the part of the given range with the least squared error in eight bits."""
    low, high = min(low, 0), max(high, 0)
    values = np.clip(histogram.centres, low, high)
    lows, highs = low * _TRIALS, high * _TRIALS
    below = np.minimum(values - lows[:, None], 0) ** 2 @ histogram.counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ histogram.counts
    # Zero is stored exactly.
    rounded = histogram.counts[np.abs(values) > np.finfo(np.float32).tiny].sum()
    noise = rounded * ((highs - lows[:, None]) / _STEPS) ** 2 / 12
    errors = noise + _CLIPPING_WEIGHT * (below[:, None] + above)
    best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[best_low]), float(highs[best_high])
