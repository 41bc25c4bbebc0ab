"""Lowers comparisons, logical operators and SELECT to expressions. Booleans are int32 0 or 1."""

import operator
from collections.abc import Callable

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic import formulas
from roundel.kernels.arithmetic.requantize import scaled
from roundel.kernels.arithmetic.rescale import centred, dequantized, rescaled
from roundel.kernels.control import Action
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.lowering.math.elementwise import map_kernel
from roundel.kernels.lowering.registry import LoweringContext, always, expresses, lowers
from roundel.lang import I32, Value, select
from roundel.lang.targets import Isa
from roundel.ops.math import logic
from roundel.ops.numerics.fixed_point import Multiplier


def _predicate(relation: Callable[[Value, Value], Value]) -> Formula:
    return Formula(lambda _, a, b: relation(a, b).to(I32))


_RELATIONS: dict[type[logic.Comparison], Formula] = {
    logic.Equal: _predicate(Value.equals),
    logic.NotEqual: _predicate(Value.not_equal),
    logic.Less: _predicate(operator.lt),
    logic.LessEqual: _predicate(operator.le),
    logic.Greater: _predicate(operator.gt),
    logic.GreaterEqual: _predicate(operator.ge),
}
_and = _predicate(lambda a, b: a.not_equal(0) & b.not_equal(0))
# Any byte but 0 carries into the ninth bit, which is quicker than a comparison's mask.
_xor = Formula(lambda _, a, b: ((a + 255) ^ (b + 255)) >> 8)
_or = _predicate(lambda a, b: (a | b).not_equal(0))


@Formula
def _select(_: Isa, condition: Value, a: Value, b: Value) -> Value:
    return select(condition.not_equal(0), a, b)


@expresses(*_RELATIONS)
def comparison(op: logic.Comparison, a: Expression, b: Expression) -> Expression:
    def comparable(x: Expression, tensor: Tensor) -> Expression:
        if not op.is_quantized:
            # A file may store true as any byte but 0.
            return _RELATIONS[logic.NotEqual](x, 0) if tensor.dtype is DType.BOOL else x
        if not op.in_fixed_point:
            return dequantized(x, tensor)
        fine = formulas.multiply(centred(x, tensor), 1 << op.FRACTION_BITS)
        return scaled(fine, Multiplier.of(tensor.scale))

    if isinstance(op, logic.NotEqual) and op.a.dtype is DType.BOOL:
        return _xor(a, b)
    return _RELATIONS[type(op)](comparable(a, op.a), comparable(b, op.b))


@expresses(logic.LogicalAnd, logic.LogicalOr)
def connective(op: logic.Pairwise, a: Expression, b: Expression) -> Expression:
    return _and(a, b) if isinstance(op, logic.LogicalAnd) else _or(a, b)


@expresses(logic.LogicalNot)
def negation(_: logic.LogicalNot, x: Expression) -> Expression:
    return _RELATIONS[logic.Equal](x, 0)


@expresses(logic.Maximum, logic.Minimum)
def extreme(op: logic.MinMax, a: Expression, b: Expression) -> Expression:
    keep = formulas.maximum if isinstance(op, logic.Maximum) else formulas.minimum
    return keep(rescaled(a, op.a, op.output), rescaled(b, op.b, op.output))


@expresses(logic.Select, logic.SelectV2, when=lambda op: not op.added_axes)
def select_elements(
    op: logic.SelectV2, condition: Expression, a: Expression, b: Expression
) -> Expression:
    return _select(condition, rescaled(a, op.a, op.output), rescaled(b, op.b, op.output))


@lowers(logic.Select, fuses_epilogue=always)
def select_rows(op: logic.Select, context: LoweringContext) -> list[Action]:
    condition = context.view(op.condition).reshaped(op.condition.shape + op.added_axes)
    return [map_kernel(op, context, condition, context.view(op.a), context.view(op.b))]
