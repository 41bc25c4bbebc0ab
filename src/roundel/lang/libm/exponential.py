"""Computes exp, log and the functions built on them, by range reduction and polynomials.

Each is accurate to a few parts in a million of its result, however small, and propagates NaN.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from math import factorial, inf, nan

import numpy as np

from roundel.lang import F32, I32, Value, maximum, minimum, select
from roundel.lang.libm.float_bits import ROUNDER, is_odd, rounded_integer, times_sign_of
from roundel.lang.targets.base import PORTABLE, Isa
from roundel.lang.values import Operand

#: In the approximate GELU, tanh is taken of GELU_SLOPE * (x + GELU_CUBIC * x³).
GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_LN2 = math.log(2)
#: So few bits of ln 2 that their product with any exponent is exact.
_LN2_HEAD = 0.693359375


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    total = x.muladd(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.muladd(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    """Returns 2**exponent. Only the low bits of the exponent count."""
    return ((exponent + 127) << 23).bitcast(F32)


def _reduce_range(x: Value) -> tuple[Value, Value]:
    """Returns n + ROUNDER and r, where x = n ln 2 + r and r is as small as can be."""
    shifted = x.muladd(1 / _LN2, ROUNDER)
    exponent = shifted - ROUNDER
    return shifted, exponent.muladd(_LN2_HEAD - _LN2, exponent.muladd(-_LN2_HEAD, x))


_EXP_SERIES = [1 / factorial(power) for power in range(8)]


def exp_of_negative(x: Value) -> Value:
    """Returns e**x for x <= 0, within two units in the last place. Below 2**-126 it is 0."""
    floor = -126 * _LN2
    shifted, reduced = _reduce_range(maximum(x, floor))
    power = polynomial(reduced, _EXP_SERIES) * _power_of_two(shifted.bitcast(I32))
    return select(x < floor, 0.0, power)


def expm1_of_negative(x: Value) -> Value:
    """Returns e**x - 1 for x <= 0."""
    shifted, reduced = _reduce_range(maximum(x, -20.0))
    scale = _power_of_two(shifted.bitcast(I32))
    return (polynomial(reduced, _EXP_SERIES[1:]) * reduced).muladd(scale, scale - 1.0)


def exp(x: Value, isa: Isa = PORTABLE) -> Value:
    # What rounds to 0 is set aside, since arithmetic that underflows is slow.
    underflows = x < -104.0
    shifted, reduced = _reduce_range(select(underflows, 0.0, minimum(x, 89.0)))
    series = polynomial(reduced, _EXP_SERIES)
    if x.lanes == 1 or (power := isa.scale_by_power_of_two(series, shifted - ROUNDER)) is None:
        # In two halves, the power of two reaches both infinity and the subnormal numbers.
        exponent = rounded_integer(shifted)
        half = exponent >> 1
        power = series * _power_of_two(half) * _power_of_two(exponent - half)
    return select(underflows, 0.0, power)


def log_parts(x: Value) -> tuple[Value, Value]:
    """Returns n and ln m, where the finite and positive x is m * 2**n with m nearest to 1."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast(I32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    mantissa = (bits - (exponent << 23)).bitcast(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial(ratio * ratio, [2 / odd for odd in range(1, 11, 2)])
    return select(subnormal, exponent - 23, exponent).to(F32), ratio * series


def log(x: Value) -> Value:
    exponent, log_mantissa = log_parts(x)
    ordinary = select(x < inf, exponent.muladd(_LN2, log_mantissa), x)
    return select(x > 0.0, ordinary, select(x.equals(0.0), -inf, x * nan))


def logistic(x: Value) -> Value:
    """Returns the sigmoid, flushed to 0 below 2**-126."""
    power = exp_of_negative(-x.math("fabs"))
    return select(x < 0.0, power, 1.0) / (power + 1.0)


def tanh(x: Value) -> Value:
    expm1 = expm1_of_negative(x.math("fabs") * -2.0)
    return times_sign_of((expm1 / (expm1 + 2.0)).math("fabs"), x)


@cache
def _erfc_fit() -> list[float]:
    """Fits erfc(x) / (t * e**(-x*x)) by a polynomial in t = 2 / (2 + x), for x from 0 to 10."""

    def exact(t: float) -> float:
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 8, (1 / 6, 1))
    return [float(term) for term in fit.convert(kind=np.polynomial.Polynomial).coef]


def erfc_of_positive(x: Value) -> Value:
    """Returns 1 - erf(x) for x >= 0."""
    t = 2.0 / (x + 2.0)
    return polynomial(t, _erfc_fit()) * t * exp_of_negative(-x * x)


def erf(x: Value) -> Value:
    magnitude = x.math("fabs")
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (factorial(n) * (2 * n + 1)) for n in range(6)]
    far = times_sign_of(1.0 - erfc_of_positive(magnitude), x)
    return select(magnitude < 0.5, polynomial(x * x, terms) * x, far)


def elu(x: Value) -> Value:
    return select(x < 0.0, expm1_of_negative(minimum(x, 0.0)), x)


def gelu(x: Value) -> Value:
    tail = erfc_of_positive(x.math("fabs") * math.sqrt(0.5)) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


def gelu_by_tanh(x: Value) -> Value:
    """Returns approximate GELU by the sigmoid, which unlike 1 + tanh is precise far below zero."""
    slope = 2 * GELU_SLOPE
    return x * logistic(x * (x * x).muladd(slope * GELU_CUBIC, slope))


def power(a: Value, b: Value) -> Value:
    """Returns a to the power b, with the special cases of C's pow."""
    magnitude = a.math("fabs")
    exponent, log_mantissa = log_parts(magnitude)
    logarithm = select(
        magnitude.equals(0.0),
        -inf,
        select(magnitude < inf, exponent.muladd(_LN2, log_mantissa), magnitude),
    )
    result = exp(select(b.equals(0.0) | magnitude.equals(1.0), 0.0, logarithm * b))
    whole = b.equals(b.math("floor"))
    result = select(whole & is_odd(b), times_sign_of(result, a), result)
    return select((a < 0.0) & (a > -inf), select(whole, result, nan), result)


def whole_power(a: Value, exponent: int) -> Value:
    """Returns a to a small, positive power, by repeated multiplication."""
    return reduce(Value.__mul__, [a] * exponent)


def log1p(x: Value) -> Value:
    """Returns ln(1 + x) for x >= 0, by its series where adding the one would round x away."""
    return select(x < 0.02, x * (1.0 - x * (0.5 - x * (1 / 3))), log(x + 1.0))
