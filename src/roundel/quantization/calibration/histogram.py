"""Chooses the range of an activation that should lose the least, on samples not yet seen too."""

from collections.abc import Iterable
from math import inf, log

import numpy as np

from roundel.ir import Array, Node
from roundel.ops import declaration_of
from roundel.ops.core.fused_activation import Activation, real_bounds
from roundel.ops.nn.activations import Rectifier
from roundel.ops.nn.softmax import Softmax
from roundel.quantization.calibration.ranges import Range
from roundel.quantization.calibration.statistics import Histogram, Statistics
from roundel.quantization.editing import option

_STEPS = 255
#: The shares of each extreme that are tried as a bound.
_TRIALS = np.geomspace(1, 1 / 32, 161)
#: Rounding errors cancel in the next layer's sums. Clipping errors all have one sign, and fall on
#: neighbouring pixels of the strongest features, so they count for more.
_CLIPPING_WEIGHT = 8.0
#: Ranges are widened to what about this many samples would have reached.
_SAMPLES_FORESEEN = 128
_FEWEST_LEVELS = 32


def felt_by(readers: Iterable[Node], seen: Statistics, bits: int) -> Range:
    """Beyond this range, no reader's result changes by half a step."""
    fade = (bits + 1) * log(2)

    def felt(node: Node) -> Range:
        if node.op == Softmax.name and (beta := option(node, "beta") or 0) > 0:
            # Twice as far, since a whole row of such values may add up.
            return seen.least_peak - 2 * fade / beta, inf
        return declaration_of(node).sensitive_range(fade)

    lows, highs = zip(*(list(map(felt, readers)) or [(-inf, inf)]), strict=True)
    return min(lows), max(highs)


def reached_by(producer: Node | None) -> Range:
    """What a node cannot exceed, whatever its inputs."""
    if producer is None:
        return -inf, inf
    fused = option(producer, "fused_activation_function")
    if fused in (Activation.RELU6, Activation.RELU_N1_TO_1):
        return real_bounds(Activation(fused))
    declaration = declaration_of(producer)
    return declaration.ends if issubclass(declaration, Rectifier) else (-inf, inf)


def lattice_range(levels: Array | None) -> Range | None:
    """The range whose steps hit every level exactly, as for pixels, if the levels span half."""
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


def foreseen(seen: Statistics) -> Range:
    """The factors by which more samples would stretch each end of the range.

    The greatest of n samples' extremes lies beyond their mean by a distance that grows as log n.
    """
    if not 1 < seen.samples < _SAMPLES_FORESEEN:
        return 1.0, 1.0
    growth = log(_SAMPLES_FORESEEN) / log(seen.samples) - 1

    def factor(extreme: float, total: float) -> float:
        return min(1 + growth * abs(1 - total / seen.samples / extreme), 2) if extreme else 1

    return factor(seen.low, seen.sum_of_lows), factor(seen.high, seen.sum_of_highs)


def least_error_range(histogram: Histogram, low: float, high: float) -> Range:
    """Within the given range, the one with the least squared error in eight bits."""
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
