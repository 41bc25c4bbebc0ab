"""Computes GELU and SiLU by polynomial fits, in fewer instructions than `libm`'s functions take.

GELU is x times the normal distribution function, which is found from its tail beyond |x|. Where a
register holds one coefficient of all sixteen pieces of a spline, a permutation looks it up.
Elsewhere the tail is a Gaussian times a rational function.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic import scalar_splines
from roundel.kernels.arithmetic.fitted_exp2 import (
    GREATEST_EXPONENT,
    LEAST_EXPONENT,
    LOG2_E,
    exp2,
    exp2_factors,
)
from roundel.kernels.expression import Formula
from roundel.lang import F32, I32, Value, maximum, minimum, select
from roundel.lang.libm.exponential import GELU_CUBIC, GELU_SLOPE, polynomial
from roundel.lang.libm.float_bits import ROUNDER
from roundel.lang.targets import Isa

_PIECES = 16
#: The pieces in each unit of x. The coarse spline ends where the tail is 1e-6, the fine at 2**-125.
_COARSE_DENSITY, _FINE_DENSITY = 3.0, 1.125
#: Here exp(-x² / 2) has the least exponent, which gives exactly 0.
_TAIL_END = math.sqrt(-2 * LEAST_EXPONENT / LOG2_E)


def _tail(x: Array, by_tanh: bool) -> Array:
    """Returns the probability beyond x, or what GELU's tanh approximation has in its place."""
    if by_tanh:
        return np.asarray(1 / (1 + np.exp(2 * GELU_SLOPE * (x + GELU_CUBIC * x**3))))
    return np.asarray(np.vectorize(math.erfc)(x * math.sqrt(0.5)) / 2)


def _spline(function: Callable[[Array], Array], degree: int, last: float) -> list[list[int]]:
    """Returns the bits of each power's coefficients. Piece n is around n, and the last constant."""
    pieces = [scalar_splines.fit_piece(function, degree, n) for n in range(_PIECES - 1)]
    pieces.append([last] + [0.0] * degree)
    tables: list[list[int]] = np.array(pieces, np.float32).view(np.int32).T.tolist()
    return tables


@cache
def _coarse_spline(by_tanh: bool) -> list[list[int]]:
    return _spline(lambda n: _tail(n / _COARSE_DENSITY, by_tanh), 3, 0.0)


@cache
def _fine_spline() -> list[list[int]]:
    return _spline(lambda n: np.log2(_tail(n / _FINE_DENSITY, False)), 4, LEAST_EXPONENT)


def _has_spline(isa: Isa, x: Value) -> bool:
    return x.lanes == isa.lanes == 2**isa.pick_bits == _PIECES


def _on_spline(isa: Isa, x: Value, density: float, tables: list[list[int]]) -> Value:
    x = minimum(x, (_PIECES - 1) / density)
    shifted = x.muladd(density, ROUNDER)
    piece = shifted.bitcast(I32)
    coefficients = [isa.pick(x.builder.table(I32, table), piece).bitcast(F32) for table in tables]
    return polynomial(x.muladd(density, ROUNDER - shifted), coefficients)


@cache
def _log2_tail_fit(by_tanh: bool) -> list[float]:
    """Fits most closely where GELU is large. The leading term is negative, so it keeps falling."""
    x = np.linspace(0, 6, 241)
    tail = _tail(x, by_tanh)
    fit = np.polynomial.polynomial.polyfit(x, np.log2(tail), 5, w=tail * (1 + x))
    return [float(term) for term in fit]


@cache
def _tail_ratio_fit() -> tuple[list[float], list[float]]:
    """Fits the tail over exp(-x² / 2) by a ratio of polynomials, by iterated least squares."""
    x = _TAIL_END * (1 + np.polynomial.chebyshev.chebpts2(64)) ** 2 / 4
    ratio, powers = _tail(x, False) * np.exp(x * x / 2), x[:, np.newaxis] ** np.arange(1, 6)
    terms, below = np.hstack([powers[:, :-1], -ratio[:, np.newaxis] * powers]), np.ones(6)
    for _ in range(4):
        weights = 1 / (ratio * np.polynomial.polynomial.polyval(x, below))
        fit, *_ = np.linalg.lstsq(terms * weights[:, np.newaxis], (ratio - 0.5) * weights)
        below = np.append(1, fit[4:])
    return [0.5, *map(float, fit[:4])], [*map(float, below)]


def _rational_tail(x: Value) -> Value:
    """Computes the tail with no permutation, by three polynomials that run side by side."""
    x = minimum(x, _TAIL_END)
    above, below = (polynomial(x, terms) for terms in _tail_ratio_fit())
    mantissa, power = exp2_factors(x * x, 5, -LOG2_E / 2)
    return above / below * mantissa * power


def _from_tail(x: Value, tail: Value) -> Value:
    return x * select(x < 0.0, tail, 1.0 - tail)


@Formula
def coarse_gelu(isa: Isa, x: Value, by_tanh: bool) -> Value:
    """Computes GELU for a result that is then rounded to eight bits. Its tail is within 1e-5."""
    magnitude = x.math("fabs")
    if _has_spline(isa, x):
        return _from_tail(x, _on_spline(isa, magnitude, _COARSE_DENSITY, _coarse_spline(by_tanh)))
    exponent = maximum(polynomial(magnitude, _log2_tail_fit(by_tanh)), LEAST_EXPONENT)
    return _from_tail(x, exp2(exponent, 4))


def _times_sigmoid(isa: Isa, x: Value, gate: Value) -> Value:
    if scalar_splines.uses_splines(isa, x):
        return x * scalar_splines.logistic(isa, gate)
    gate = minimum(maximum(gate, -GREATEST_EXPONENT / LOG2_E), -LEAST_EXPONENT / LOG2_E)
    mantissa, power = exp2_factors(gate, 5, -LOG2_E)
    return x / mantissa.muladd(power, 1.0)


@Formula
def times_sigmoid(isa: Isa, x: Value, gate: Value) -> Value:
    """Computes x * sigmoid(gate), which is SiLU if the gate is x, as accurately as `libm`."""
    return _times_sigmoid(isa, x, gate)


@Formula
def gelu(isa: Isa, x: Value, by_tanh: bool) -> Value:
    """Computes GELU as accurately as `libm`, but not with its bits, which strict floats need."""
    if by_tanh:
        slope = 2 * GELU_SLOPE
        return _times_sigmoid(isa, x, x * (x * x).muladd(slope * GELU_CUBIC, slope))
    if scalar_splines.uses_splines(isa, x):
        return scalar_splines.gelu(isa, x)
    if not _has_spline(isa, x):
        return _from_tail(x, _rational_tail(x.math("fabs")))
    exponent = _on_spline(isa, x.math("fabs"), _FINE_DENSITY, _fine_spline())
    return _from_tail(x, exp2(exponent, 5))
