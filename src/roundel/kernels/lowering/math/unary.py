"""Lowers unary functions to expressions: formulas for floats, mostly lookup tables if quantized."""

import numpy as np

from roundel.ir import DType
from roundel.kernels.arithmetic import fitted_activations, formulas, transcendental
from roundel.kernels.arithmetic.lookup_tables import by_table, with_small_table
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.arithmetic.rescale import centred, quantized_prelu
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.lowering.math.elementwise import (
    plain_result,
    requantized_result,
    without_negative_zero,
)
from roundel.kernels.lowering.registry import EXPRESSIONS, expresses, expression_candidate
from roundel.kernels.recurrent import lut_activations
from roundel.lang.targets import Target
from roundel.ops.math import unary
from roundel.ops.nn import activations
from roundel.ops.numerics.int16_luts import is_near_power_of_two

_FORMULAS: dict[type[unary.UnaryFunction], Formula] = {
    unary.Abs: formulas.absolute,
    unary.Neg: formulas.negate,
    unary.Square: formulas.square,
    unary.Sign: formulas.sign,
    unary.Sqrt: formulas.sqrt,
    unary.Rsqrt: formulas.rsqrt,
    unary.Floor: formulas.floor,
    unary.Ceil: formulas.ceil,
    unary.Round: formulas.round_to_even,
    unary.Exp: transcendental.exp,
    unary.Log: transcendental.log,
    unary.Erf: transcendental.erf,
    unary.Sin: transcendental.sin,
    unary.Cos: transcendental.cos,
    activations.Elu: transcendental.elu,
    activations.Logistic: transcendental.logistic,
    activations.Tanh: transcendental.tanh,
    activations.HardSwish: formulas.hard_swish,
}
_RECTIFIERS = activations.Relu, activations.Relu6, activations.ReluN1To1, activations.Relu0To1


def _lookup_table(op: unary.UnaryFunction, x: Expression) -> Expression:
    return by_table(op.evaluate, x, op.x.dtype)


@expresses(*_FORMULAS)
def function(op: unary.UnaryFunction, x: Expression) -> Expression:
    x = without_negative_zero(op, x) if isinstance(op, unary.Rsqrt) else x
    if _is_int16_sigmoid(op):
        is_tanh = isinstance(op, activations.Tanh)
        return (lut_activations.tanh if is_tanh else lut_activations.logistic)(x, op.x.scale)
    return _lookup_table(op, x) if op.is_quantized else plain_result(op, _FORMULAS[type(op)](x))


def _is_int16_sigmoid(op: unary.UnaryFunction) -> bool:
    """Whether TFLite's interpolation defines it, whose table takes 1 KiB in place of 128."""
    return (
        isinstance(op, activations.Sigmoid)
        and op.x.dtype is DType.INT16
        and is_near_power_of_two(op.output.scale, -15)
        and op.x.scale <= lut_activations.MAX_SCALE
        and op.x.zero_point == op.output.zero_point == 0
    )


@expresses(activations.Gelu)
def gelu(op: activations.Gelu, x: Expression) -> Expression:
    if op.is_quantized:
        return _lookup_table(op, x)
    if not op.node.strict:
        return fitted_activations.gelu(x, op.approximate)
    return transcendental.gelu_by_tanh(x) if op.approximate else transcendental.gelu(x)


@expresses(*_RECTIFIERS)
def rectifier(op: activations.Rectifier, x: Expression) -> Expression:
    if not op.is_quantized:
        return plain_result(op, x)
    # For 16 bits, arithmetic is faster than a table and far smaller.
    rescales = op.x.dtype is DType.INT16 and op.x.scale != op.output.scale
    return requantized_result(op, centred(x, op.x)) if rescales else _lookup_table(op, x)


@expresses(activations.LeakyRelu)
def leaky_relu(op: activations.LeakyRelu, x: Expression) -> Expression:
    if not op.is_quantized:
        return formulas.leaky(x, *parameters(np.float32, op.alpha))
    if op.x.dtype is DType.INT16 and op.alpha >= 0:
        return quantized_prelu(x, op.x, 1, op.multipliers(), op.output)
    return _lookup_table(op, x)


def int16_by_small_table(
    op: unary.UnaryFunction, target: Target, x: Expression
) -> Expression | None:
    """On a device, replaces the 128 KiB table of every int16 by a smaller, slower one."""
    if not (target.options.minimize_ram and op.is_quantized and op.x.dtype is DType.INT16):
        return None
    expression = EXPRESSIONS[op.name].express(op, x)
    return with_small_table(expression) or expression


for _operator in (*_FORMULAS, activations.Gelu, activations.LeakyRelu, *_RECTIFIERS):
    expression_candidate(_operator, priority=10)(int16_by_small_table)
