"""Computes GELU cheaply, for a result that is about to be rounded to eight bits.

GELU is x times the normal distribution function, whose tail is fitted here to within 1e-5. Far
below zero that is not small beside the result, so other results get `libm`'s GELU.
"""

import math
from functools import cache
from itertools import pairwise

import numpy as np

from roundel.ir import Array
from roundel.kernels.expression import Formula
from roundel.lang import F32, I32, Value, maximum, minimum, select
from roundel.lang.libm.exponential import GELU_CUBIC, GELU_SLOPE, polynomial
from roundel.lang.libm.float_bits import ROUNDER
from roundel.lang.targets import Isa

#: The spline's pieces are centred on multiples of 1 / `_PIECES_PER_UNIT`. The last is zero.
_PIECES, _PIECES_PER_UNIT = 16, 3


def _tail(x: Array, by_tanh: bool) -> Array:
    """Returns the probability beyond x, or what GELU's tanh approximation has in its place."""
    if by_tanh:
        return np.asarray(1 / (1 + np.exp(2 * GELU_SLOPE * (x + GELU_CUBIC * x**3))))
    return np.asarray(np.vectorize(math.erfc)(x * math.sqrt(0.5)) / 2)


def _power_series(fit: np.polynomial.Chebyshev) -> list[float]:
    return [float(term) for term in fit.convert(kind=np.polynomial.Polynomial).coef]


@cache
def _spline(by_tanh: bool) -> list[list[int]]:
    """Returns, for each power of x, the bits of its coefficient in each cubic piece of the tail."""
    ends = (np.arange(_PIECES) - 0.5) / _PIECES_PER_UNIT
    pieces = [
        _power_series(np.polynomial.Chebyshev.interpolate(_tail, 3, domain, args=(by_tanh,)))
        for domain in pairwise(ends)
    ]
    tables: list[list[int]] = np.array([*pieces, [0] * 4], np.float32).view(np.int32).T.tolist()
    return tables


def _tail_by_spline(isa: Isa, x: Value, by_tanh: bool) -> Value:
    x = minimum(x, (_PIECES - 1) / _PIECES_PER_UNIT)
    piece = x.muladd(float(_PIECES_PER_UNIT), ROUNDER).bitcast(I32)
    tables = (x.builder.table(I32, table) for table in _spline(by_tanh))
    return polynomial(x, [isa.pick(table, piece).bitcast(F32) for table in tables])


@cache
def _log2_tail_fit(by_tanh: bool) -> list[float]:
    """Fits most closely where GELU is large. The leading term is negative, so it keeps falling."""
    x = np.linspace(0, 6, 241)
    tail = _tail(x, by_tanh)
    fit = np.polynomial.polynomial.polyfit(x, np.log2(tail), 5, w=tail * (1 + x))
    return [float(term) for term in fit]


@cache
def _exp2_fit() -> list[float]:
    return _power_series(np.polynomial.Chebyshev.interpolate(np.exp2, 4, (-0.5, 0.5)))


def _tail_by_exp2(x: Value, by_tanh: bool) -> Value:
    exponent = maximum(polynomial(x, _log2_tail_fit(by_tanh)), -127.0)
    # The low bits are then the biased exponent, and the least of those gives exactly 0.
    shifted = exponent + (ROUNDER + 127)
    fraction = exponent - (shifted - (ROUNDER + 127))
    return polynomial(fraction, _exp2_fit()) * (shifted.bitcast(I32) << 23).bitcast(F32)


@Formula
def coarse_gelu(isa: Isa, x: Value, by_tanh: bool) -> Value:
    """Uses a cubic spline where a register holds a coefficient of every piece."""
    magnitude = x.math("fabs")
    fits_register = x.lanes == isa.lanes == 2**isa.pick_bits == _PIECES
    if fits_register:
        tail = _tail_by_spline(isa, magnitude, by_tanh)
    else:
        tail = _tail_by_exp2(magnitude, by_tanh)
    return x * select(x < 0.0, tail, 1.0 - tail)
