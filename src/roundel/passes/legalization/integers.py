"""Legalizes integer arithmetic, using the few operators that LiteRT has for every integer type."""

from functools import reduce

import numpy as np

from roundel.formats.runtimes import LITERT, Runtime
from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, require
from roundel.passes.legalization.registry import legalizes, retyped

#: Each estimate of a quotient is made this much too small, which outweighs float32's rounding.
_SHORTFALL = np.array(1 - 2**-20, np.float32)
#: Each estimate finds over 19 bits of the quotient's 63.
_ESTIMATES = 4


def _plain_operands(op: Operator, *dtypes: DType) -> tuple[Tensor, ...]:
    x = op.node.operands[0]
    require(x.dtype in dtypes and not has_scale(x), "the type is another")
    return op.node.operands


def _number(value: int, like: Tensor) -> Array:
    return np.array(value, like.dtype.numpy)


def _is_negative(g: Editor, x: Tensor) -> Tensor:
    return g.add("LESS", x, _number(0, x), dtype=DType.BOOL)


@legalizes("DIV FLOOR_DIV")
def long_division(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """int64 a / b by long division, whose digits are float32 estimates that never overshoot

    The remainder is exact in int64 and keeps the sign of a, so nothing overflows. It ends below
    twice the divisor, and one comparison settles the last unit.
    """
    a, b = _plain_operands(op, DType.INT64)
    require(runtime is LITERT, "it has no int64 arithmetic")
    factor = g.add("DIV", _SHORTFALL, g.add("CAST", b, dtype=DType.FLOAT32))
    remainder, digits = a, []
    for _ in range(_ESTIMATES):
        estimate = g.add("MUL", g.add("CAST", remainder, dtype=DType.FLOAT32), factor)
        digits.append(g.add("CAST", estimate, dtype=DType.INT64))
        remainder = g.add("SUB", remainder, g.add("MUL", digits[-1], b))
    # Magnitudes are compared as negative numbers, since the least int64 cannot be negated.
    left, divisor = (g.add("MINIMUM", x, g.add("NEG", x)) for x in (remainder, b))
    fits = g.add("CAST", g.add("LESS_EQUAL", left, divisor, dtype=DType.BOOL), dtype=DType.INT64)
    is_negative = g.add("NOT_EQUAL", _is_negative(g, a), _is_negative(g, b))
    sign = g.add("SELECT_V2", is_negative, _number(-1, a), _number(1, a), dtype=DType.INT64)
    quotient = reduce(lambda x, y: g.add("ADD", x, y), [*digits, g.add("MUL", fits, sign)])
    return quotient if op.name == "DIV" else _floored(g, quotient, a, b)


def _floored(g: Editor, truncated: Tensor, a: Tensor, b: Tensor) -> Tensor:
    is_inexact = g.add("NOT_EQUAL", g.add("MUL", truncated, b), a, dtype=DType.BOOL)
    is_negative = g.add("NOT_EQUAL", _is_negative(g, a), _is_negative(g, b))
    rounded_up = g.add("CAST", g.add("LOGICAL_AND", is_inexact, is_negative), dtype=a.dtype)
    return g.add("SUB", truncated, rounded_up)


@legalizes("FLOOR_DIV FLOOR_MOD", slow=True)
def floor_division(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """int32 FLOOR_DIV = DIV, less one where that rounded up, and FLOOR_MOD is what it leaves"""
    a, b = _plain_operands(op, DType.INT32)
    quotient = _floored(g, g.add("DIV", a, b), a, b)
    return quotient if op.name == "FLOOR_DIV" else g.add("SUB", a, g.add("MUL", quotient, b))


@legalizes("ABS SIGN SQUARE SQUARED_DIFFERENCE ADD_N")
def simpler_arithmetic(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """Each of these in terms of MAXIMUM, MINIMUM, ADD, SUB and MUL"""
    x, *others = _plain_operands(op, DType.INT32, DType.INT64)
    if op.name == "ABS":
        return g.add("MAXIMUM", x, g.add("SUB", _number(0, x), x))
    if op.name == "SIGN":
        return g.add("MINIMUM", g.add("MAXIMUM", x, _number(-1, x)), _number(1, x))
    if op.name == "ADD_N":
        require(others, "there is one addend")
        return reduce(lambda a, b: g.add("ADD", a, b), others, x)
    base = g.add("SUB", x, *others) if others else x
    return g.add("MUL", base, base)


@legalizes("POW")
def repeated_squaring(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """An int64 power with one constant exponent, by squaring and multiplying"""
    base, exponents = _plain_operands(op, DType.INT64)
    values = g.constant(exponents, DType.INT64)
    require(values.size == 1 and values.item() > 0, "there is no one positive exponent")
    power = g.add("MUL", base, np.ones_like(values))
    for bit in f"{values.item():b}"[1:]:
        power = g.add("MUL", power, power)
        if bit == "1":
            power = g.add("MUL", power, base)
    return power


@legalizes("ARG_MAX ARG_MIN")
def first_extreme(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """ARG_MAX(x) in int64 = the first place where x equals its maximum, and likewise ARG_MIN"""
    x, axis = _plain_operands(op, DType.INT64)
    axes = int32(g.constant(axis, None).reshape(1))
    extreme = g.add(op.name.replace("ARG", "REDUCE"), x, axes, keep_dims=True)
    test = "EQUAL" if op.name == "ARG_MAX" else "NOT_EQUAL"
    return retyped(g, op, [g.add(test, x, extreme, dtype=DType.BOOL), axis], op.outputs)[0]
