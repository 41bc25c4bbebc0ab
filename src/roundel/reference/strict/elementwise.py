"""Strict elementwise operators.

The sign of a zero can differ between targets, since each has its own maximum and minimum. So where
that sign would show in the result, as in 1 / 0, a zero counts as positive.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from roundel.ir import Array
from roundel.lang import Value
from roundel.lang.interpreter import interpret
from roundel.lang.libm import exponential, trigonometric
from roundel.lang.libm.arctangent import atan2
from roundel.lang.libm.hypot import hypot
from roundel.lang.targets.base import PORTABLE
from roundel.ops.math import unary
from roundel.ops.math.atan2 import Atan2
from roundel.ops.math.conversion import ComplexAbs
from roundel.ops.math.division import Div, FloorDiv, Pow
from roundel.ops.nn import activations
from roundel.reference.strict.arithmetic import rsqrt
from roundel.reference.strict.registry import defines

_FUNCTIONS: dict[type[unary.Function], Callable[[Value], Value]] = {
    unary.Exp: exponential.exp,
    unary.Log: exponential.log,
    unary.Erf: exponential.erf,
    unary.Sin: partial(trigonometric.sin, PORTABLE),
    unary.Cos: partial(trigonometric.cos, PORTABLE),
    activations.Elu: exponential.elu,
    activations.Logistic: exponential.logistic,
    activations.Tanh: exponential.tanh,
}


def _without_negative_zero(x: Array) -> Array:
    return np.asarray(x + np.float32(0))


@defines(*_FUNCTIONS)
def _function(op: unary.Function, x: Array) -> Array:
    return interpret(_FUNCTIONS[type(op)], x)


@defines(activations.Gelu)
def _gelu(op: activations.Gelu, x: Array) -> Array:
    return interpret(exponential.gelu_by_tanh if op.approximate else exponential.gelu, x)


@defines(activations.HardSwish)
def _hard_swish(_: activations.HardSwish, x: Array) -> Array:
    return np.asarray(x * (np.clip(x + 3, 0, 6) * np.float32(1 / 6)))


@defines(activations.LeakyRelu)
def _leaky_relu(op: activations.LeakyRelu, x: Array) -> Array:
    return np.where(x >= 0, x, x * np.float32(op.alpha))


@defines(unary.Rsqrt)
def _rsqrt(_: unary.Rsqrt, x: Array) -> Array:
    return rsqrt(_without_negative_zero(x))


@defines(Div, FloorDiv)
def _divide(op: Div | FloorDiv, a: Array, b: Array) -> Array:
    return op.evaluate(a, _without_negative_zero(b))


@cache
def _whole_power(exponent: int) -> Callable[[Value], Value]:
    return partial(exponential.whole_power, exponent=exponent)


@defines(Pow)
def _power(_: Pow, a: Array, b: Array) -> Array:
    """Small whole exponents are multiplied out, whether they are constants or come at run time."""
    result = interpret(exponential.power, _without_negative_zero(a), b)
    for exponent in range(1, Pow.MOST_MULTIPLICATIONS + 1):
        if (b == exponent).any():
            result = np.where(b == exponent, interpret(_whole_power(exponent), a), result)
    return result


@defines(Atan2)
def _atan2(_: Atan2, a: Array, b: Array) -> Array:
    return interpret(atan2, _without_negative_zero(a), _without_negative_zero(b))


@defines(ComplexAbs)
def _complex_abs(_: ComplexAbs, x: Array) -> Array:
    return interpret(hypot, np.array(x.real), np.array(x.imag))
