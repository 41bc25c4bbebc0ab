"""Lowers ATAN2 to an elementwise expression."""

from roundel.kernels.expression import Expression, Formula
from roundel.kernels.lowering.math.elementwise import without_negative_zero
from roundel.kernels.lowering.registry import expresses
from roundel.lang.libm.arctangent import atan2
from roundel.ops.math.atan2 import Atan2

_atan2 = Formula(lambda _, y, x: atan2(y, x))


@expresses(Atan2)
def angle(op: Atan2, a: Expression, b: Expression) -> Expression:
    return _atan2(without_negative_zero(op, a), without_negative_zero(op, b))
