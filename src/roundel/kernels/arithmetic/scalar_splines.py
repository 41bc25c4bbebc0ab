"""Computes activations by piecewise cubics on scalar cores, for floats that are not strict.

There a lookup is cheaper than range reduction, clamps and a division. One integer comparison finds
an argument that the pieces do not cover, NaN included, and that one takes `libm`'s function. So
each result is accurate to a few parts in a million, however small it is.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeGuard

import numpy as np

from roundel.ir import Array
from roundel.lang import F32, I32, INDEX, U32, Value
from roundel.lang.libm import exponential
from roundel.lang.libm.float_bits import ROUNDER
from roundel.lang.targets import Isa
from roundel.lang.targets.microcontroller import Microcontroller

#: Four coefficients make a piece's address one shift of its number.
_DEGREE = 3


def uses_splines(isa: Isa, x: Value) -> TypeGuard[Microcontroller]:
    return isinstance(isa, Microcontroller) and isa.lanes == 1 and not x.builder.strict


def fit_piece(function: Callable[[Array], Array], degree: int, centre: float) -> list[float]:
    """Returns a polynomial in the distance from `centre`, which is at most a half."""
    nodes = np.polynomial.chebyshev.chebpts1(degree + 1) / 2
    fit = np.polynomial.polynomial.polyfit(nodes, function(centre + nodes), degree)
    return [float(term) for term in fit]


class _Spline(NamedTuple):
    function: Callable[[float], float]
    #: A power of two. Piece n is around n times this.
    width: float
    pieces: range

    def at(
        self, isa: Microcontroller, x: Value, other: Callable[[], Value], factor: Value | None
    ) -> Value:
        """Returns factor * function(x), or what `other` computes if no piece covers x."""
        builder, rounder = x.builder, ROUNDER * self.width
        shifted, first_bits = x + rounder, int(np.float32(rounder).view(np.int32))
        piece = (shifted.bitcast(I32) - (first_bits + self.pieces.start)).bitcast(U32)
        result = builder.variable(x)
        with builder.when(piece < len(self.pieces)):
            first = builder.table(F32, _coefficients(self)) + piece.to(INDEX) * (_DEGREE + 1)
            distance = x - (shifted - rounder)
            fitted = exponential.polynomial(distance, isa.load_floats(first, _DEGREE + 1))
            result.value = fitted if factor is None else fitted * factor
        with builder.otherwise():
            result.value = other()
        return result.value


@cache
def _coefficients(spline: _Spline) -> list[float]:
    function = np.vectorize(lambda position: spline.function(position * spline.width))
    fits = np.array([fit_piece(function, _DEGREE, piece) for piece in spline.pieces])
    return [float(term) for term in np.float32(fits / spline.width ** np.arange(_DEGREE + 1)).flat]


_EXP = _Spline(math.exp, 1 / 4, range(-63, 1))
_LOGISTIC = _Spline(lambda x: 1 / (1 + math.exp(-x)), 1 / 4, range(-32, 33))
#: Further out, an error could take tanh past 1.
_TANH_OVER_X = _Spline(lambda x: math.tanh(x) / x if x else 1.0, 1 / 8, range(48))
_NORMAL = _Spline(lambda x: math.erfc(-x * math.sqrt(0.5)) / 2, 1 / 8, range(-22, 34))


def exp_of_negative(isa: Microcontroller, x: Value, other: Callable[[], Value]) -> Value:
    """Returns e**x for x <= 0, or what `other` computes if that is tiny."""
    return _EXP.at(isa, x, other, None)


def logistic(isa: Microcontroller, x: Value) -> Value:
    return _LOGISTIC.at(isa, x, lambda: exponential.logistic(x), None)


def tanh(isa: Microcontroller, x: Value) -> Value:
    """Fits tanh(x) / x, which keeps the result odd and precise near zero."""
    return _TANH_OVER_X.at(isa, x.math("fabs"), lambda: exponential.tanh(x), x)


def gelu(isa: Microcontroller, x: Value) -> Value:
    """Fits the normal distribution function."""
    return _NORMAL.at(isa, x, lambda: exponential.gelu(x), x)
