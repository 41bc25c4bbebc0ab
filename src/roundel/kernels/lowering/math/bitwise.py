"""Lowers the bitwise operators, the shifts and BITCAST to elementwise expressions."""

from roundel.kernels.arithmetic import casts
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.lowering.registry import expresses
from roundel.lang import Value, maximum, minimum
from roundel.lang.targets import Isa
from roundel.ops.math import bitwise as ops

_CONNECTIVES: dict[type[ops.Bitwise], Formula] = {
    ops.BitwiseAnd: Formula(lambda _, a, b: a & b),
    ops.BitwiseOr: Formula(lambda _, a, b: a | b),
    ops.BitwiseXor: Formula(lambda _, a, b: a ^ b),
}
_shift_left = Formula(lambda _, a, b: a << b)
_shift_right = Formula(lambda _, a, b: a >> b)


@Formula
def _clamped(_: Isa, amount: Value, longest: int) -> Value:
    return minimum(maximum(amount, 0) if amount.type.is_signed else amount, longest)


@expresses(*_CONNECTIVES)
def connective(op: ops.Bitwise, a: Expression, b: Expression) -> Expression:
    return _CONNECTIVES[type(op)](a, b)


@expresses(ops.RightShift)
def right_shift(op: ops.RightShift, a: Expression, b: Expression) -> Expression:
    return _shift_right(a, _clamped(b, op.longest))


@expresses(ops.LeftShift)
def left_shift(op: ops.LeftShift, a: Expression, b: Expression) -> Expression:
    return casts.wrapping(op.output.dtype)(_shift_left(a, _clamped(b, op.longest)))


@expresses(ops.Bitcast)
def bitcast(op: ops.Bitcast, x: Expression) -> Expression:
    return casts.bitcast(op.output.dtype)(x)
