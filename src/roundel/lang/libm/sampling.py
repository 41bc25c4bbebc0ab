"""Turns uniform random numbers into normal ones, and logits into the weights of classes."""

from math import inf, pi

from roundel.lang import Value, maximum, select
from roundel.lang.libm.exponential import exp_of_negative, log
from roundel.lang.libm.trigonometric import cos, sin
from roundel.lang.targets import Isa

#: This lower bound, which TensorFlow has too, keeps the logarithm finite.
_LEAST_UNIFORM = 1e-7


def box_muller(isa: Isa, first: Value, second: Value) -> tuple[Value, Value]:
    """Returns two independent standard normal numbers, from two uniform ones below 1."""
    radius = (log(maximum(first, _LEAST_UNIFORM)) * -2.0).math("sqrt")
    angle = second * (2 * pi)
    return sin(isa, angle) * radius, cos(isa, angle) * radius


def class_weight(logit: Value, greatest: Value) -> Value:
    """Returns 2**30 * e**(logit - greatest), or 0 if the logit is not finite.

    Weights are truncated to integers, whose sums are exact however many classes there are.
    """
    is_finite = logit.math("fabs") < inf
    weight = exp_of_negative(select(is_finite, logit - greatest, 0.0))
    return select(is_finite, weight, 0.0) * 2.0**30
