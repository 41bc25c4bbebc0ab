"""Holds the formulas that the decompositions of RMS, layer and instance normalization share.

Their order of operations is fixed: `reference.strict` defines each norm to round as they do, and
the fusion rules recognize them.
"""

from collections.abc import Sequence

from roundel.ops.core.value import Operand, Value


def center(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Returns the mean over `axes`, and x minus that mean."""
    mean = x.mean(axes, keepdims=True)
    return mean, x - mean


def mean_square(x: Value, axes: Sequence[int]) -> Value:
    return (x * x).mean(axes, keepdims=True)


def inverse_std(variance: Value, epsilon: Operand) -> Value:
    # The ADD stays even for an epsilon of 0, so that the fusion rules match.
    return variance.apply("ADD", epsilon).apply("RSQRT")


def rms_normalize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return x * inverse_std(mean_square(x, axes), epsilon)


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Returns x with a mean of 0 and a variance of 1 over `axes`."""
    _, centered = center(x, axes)
    return rms_normalize(centered, axes, epsilon)


def apply_gain(x: Value, gamma: Value) -> Value:
    """Multiplies by gamma, unless that is a constant of all ones."""
    return x if gamma.array is not None and (gamma.array == 1).all() else x * gamma
