"""Computes powers of two by a polynomial of any degree, for kernels whose floats are not strict."""

import math
from functools import cache

import numpy as np

from roundel.lang import F32, I32, Value
from roundel.lang.libm.exponential import polynomial
from roundel.lang.libm.float_bits import ROUNDER

LOG2_E = 1 / math.log(2)
#: Exponents must be clamped to these, which give exactly 0 and infinity.
LEAST_EXPONENT, GREATEST_EXPONENT = -126.0, 129.0
#: Adding this leaves in the low bits the biased exponent of half the nearest power of two.
_EXPONENT_ROUNDER = ROUNDER - LEAST_EXPONENT


@cache
def _fit(degree: int) -> list[float]:
    """Fits 2**(x + 1) from -1/2 to 1/2 by a polynomial that is exact at 0."""
    nodes = np.polynomial.chebyshev.chebpts1(4 * degree) / 2
    powers = nodes[:, np.newaxis] ** np.arange(1, degree + 1)
    fit, *_ = np.linalg.lstsq(powers * 2 ** -nodes[:, np.newaxis], 1 - 2**-nodes)
    return [2 * float(np.float32(term)) for term in (1, *fit)]


def exp2_factors(x: Value, degree: int, scale: float = 1.0) -> tuple[Value, Value]:
    """Returns two factors of 2**(x * scale), so that the caller can fuse their product."""
    shifted = x + _EXPONENT_ROUNDER if scale == 1 else x.muladd(scale, _EXPONENT_ROUNDER)
    negated = _EXPONENT_ROUNDER - shifted
    fraction = x + negated if scale == 1 else x.muladd(scale, negated)
    return polynomial(fraction, _fit(degree)), (shifted.bitcast(I32) << 23).bitcast(F32)


def exp2(x: Value, degree: int) -> Value:
    mantissa, power = exp2_factors(x, degree)
    return mantissa * power
