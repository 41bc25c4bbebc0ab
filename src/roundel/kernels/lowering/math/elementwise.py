"""Lowers arithmetic on two or more tensors to elementwise expressions, which can be fused."""

from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from math import inf

import numpy as np

from roundel.ir import DType
from roundel.kernels.arithmetic import division, formulas
from roundel.kernels.arithmetic.casts import wrapping
from roundel.kernels.arithmetic.formulas import add, clamp, multiply, subtract
from roundel.kernels.arithmetic.lookup_tables import by_table, every_value, with_small_table
from roundel.kernels.arithmetic.quantized_add import fixed_point_add
from roundel.kernels.arithmetic.requantize import (
    Requantizer,
    bounded,
    parameters,
    scaled,
)
from roundel.kernels.arithmetic.rescale import (
    centred,
    dequantized,
    quantized,
    quantized_prelu,
    saturated,
)
from roundel.kernels.arithmetic.single_fma import cheapest_requant
from roundel.kernels.control import Action, Failing
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression, Table
from roundel.kernels.lowering.registry import (
    LoweringContext,
    always,
    expresses,
    expression_candidate,
    expression_of,
    lowers,
)
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.lang import U8
from roundel.lang.targets import Target
from roundel.ops import Operator
from roundel.ops.math import elementwise as ops
from roundel.ops.math.division import CheckedBinary, Div, FloorDiv, FloorDivision, FloorMod, Pow

#: An ADD_N of more is summed this many at a time, so that its code stays small.
_MAX_ADDENDS = 8


def map_kernel(op: Operator, context: LoweringContext, *operands: View) -> Map:
    """Returns the kernel of an operator that has an expression but cannot be fused."""
    views = operands or map(context.view, op.node.operands)
    return Map.of(context.epilogue(expression_of(op, context.target, *views)))


def plain_result(op: ops.Numeric, x: Expression) -> Expression:
    """Wraps an unquantized result to its type, and applies the fused activation."""
    dtype, (low, high) = op.output.dtype, op.bounds
    if dtype is DType.FLOAT32:
        return clamp(x, low, high)
    least, greatest = dtype.limits
    ends = -inf if low == least else low, inf if high == greatest else high
    return clamp(wrapping(dtype)(x), *ends)


def without_negative_zero(op: Operator, x: Expression) -> Expression:
    """Turns -0 into 0 where its sign would show in a strict result. See `reference.strict`."""
    return add(x, 0.0) if op.node.strict and op.output.dtype is DType.FLOAT32 else x


def requantized_result(op: ops.Requantizing, result: Expression) -> Expression:
    return Requantizer(op.multiplier(), op.output.zero_point, op.bounds).of(result)


def _tabulated(op: ops.Binary, a: Expression, b: Expression) -> Expression | None:
    """Returns a lookup table of one operand, if the other is a constant scalar."""
    if op.b.value is not None and op.b.size == 1:
        last = op.b.value.reshape(())
        return by_table(lambda x: op.evaluate(x, last), a, op.a.dtype)
    if op.a.value is not None and op.a.size == 1:
        return by_table(partial(op.evaluate, op.a.value.reshape(())), b, op.b.dtype)
    return None


def _lookup_table_if_unary(express: Callable[..., Expression]) -> Callable[..., Expression]:
    """Uses a lookup table where one operand is 8-bit quantized and the other a constant scalar."""

    @wraps(express)
    def expression(op: ops.Binary, a: Expression, b: Expression) -> Expression:
        is_8_bit = op.is_quantized and op.output.dtype is not DType.INT16
        return (_tabulated(op, a, b) if is_8_bit else None) or express(op, a, b)

    return expression


def _terms(op: ops.OnCommonScale, *operands: Expression) -> list[Expression]:
    """Returns the operands, rescaled to a common scale if they are quantized."""
    if not op.is_quantized:
        return list(operands)
    parts = zip(operands, op.node.operands, op.operand_multipliers(), strict=True)
    return [scaled(multiply(centred(x, t), 1 << op.headroom), factor) for x, t, factor in parts]


def _to_output(op: ops.Requantizing, result: Expression) -> Expression:
    return requantized_result(op, result) if op.is_quantized else plain_result(op, result)


def _sum_of_bytes(
    op: ops.Additive, a: Expression, b: Expression, *, by_dot: bool = False
) -> Expression | None:
    if not op.is_quantized or op.output.dtype is DType.INT16:
        return None
    values = np.sort(every_value(op.output.dtype))
    slopes = op.a.scale / op.output.scale, op.sign * op.b.scale / op.output.scale
    intercept = op.output.zero_point - slopes[0] * op.a.zero_point - slopes[1] * op.b.zero_point
    expected = op.evaluate(values[:, np.newaxis], values)
    return fixed_point_add(a, b, expected, slopes, intercept, op.bounds, by_dot=by_dot)


@expresses(ops.Add, ops.AddV2, ops.Sub)
def additive(op: ops.Additive, a: Expression, b: Expression) -> Expression:
    formula = add if op.sign > 0 else subtract
    return _sum_of_bytes(op, a, b) or _to_output(op, formula(*_terms(op, a, b)))


@expression_candidate(ops.Add, priority=10, isa=lambda isa: isa.dot_input == U8)
def sum_by_dot(op: ops.Add, _: Target, a: Expression, b: Expression) -> Expression | None:
    return _sum_of_bytes(op, a, b, by_dot=True)


def _total(terms: Sequence[Expression]) -> Expression:
    return reduce(add, terms)


def _is_short(op: ops.AddN) -> bool:
    """A fused expression holds a copy of an addend for each use, so repeats would multiply."""
    return len(set(op.addends)) == len(op.addends) <= _MAX_ADDENDS


@expresses(ops.AddN, when=_is_short)
def short_sum(op: ops.AddN, *addends: Expression) -> Expression:
    return _to_output(op, _total(_terms(op, *addends)))


@lowers(ops.AddN, fuses_epilogue=always)
def long_sum(op: ops.AddN, context: LoweringContext) -> list[Action]:
    terms = _terms(op, *map(context.view, op.addends))
    wide = op.output.dtype if op.output.dtype.numpy.itemsize >= 4 else DType.INT32
    sums = View.scratch(wide, op.output.shape)
    actions: list[Action] = []
    for first in range(0, len(terms), _MAX_ADDENDS):
        so_far = [sums] if first else []
        total = _total([*so_far, *terms[first : first + _MAX_ADDENDS]])
        actions.append(Map.of(Epilogue.of(sums, total)))
    return [*actions, Map.of(context.epilogue(_to_output(op, sums)))]


@expresses(ops.SquaredDifference)
@_lookup_table_if_unary
def squared_difference(op: ops.SquaredDifference, a: Expression, b: Expression) -> Expression:
    return _to_output(op, formulas.square(subtract(*_terms(op, a, b))))


@expresses(ops.Mul)
@_lookup_table_if_unary
def product(op: ops.Mul, a: Expression, b: Expression) -> Expression:
    if op.is_quantized:
        return requantized_result(op, multiply(centred(a, op.a), centred(b, op.b)))
    return plain_result(op, multiply(a, b))


@expression_candidate(ops.Mul, priority=10)
def int8_product(op: ops.Mul, target: Target, a: Expression, b: Expression) -> Expression | None:
    """Multiplies 8-bit tensors, whose small products mostly allow a cheaper requantization."""
    operands, dtype = op.node.operands, op.output.dtype
    if (
        not op.is_quantized
        or dtype is DType.INT16
        or target.isa.lanes == 1
        or target.options.minimize_ram
    ):
        return None
    if any(t.scales.size > 1 or (t.is_constant and t.size == 1) for t in operands):
        return None
    corners = np.outer(*(np.subtract(t.dtype.limits, t.zero_point) for t in operands))
    rescaling = Requantizer(op.multiplier(), op.output.zero_point, op.bounds)
    products, limits = multiply(centred(a, op.a), centred(b, op.b)), [corners.min(), corners.max()]
    return cheapest_requant(target.isa, rescaling, products, np.array(limits), -dtype.limits[0])


@expresses(ops.Prelu)
def prelu(op: ops.Prelu, x: Expression, alpha: Expression) -> Expression:
    if op.is_quantized:
        return quantized_prelu(x, op.x, centred(alpha, op.alpha), op.multipliers(), op.output)
    return formulas.leaky(x, alpha)


def _cannot_fail(op: CheckedBinary) -> bool:
    refusal = op.invalid_values
    return refusal is None or (op.b.value is not None and not refusal.among(op.b.value).size)


@lowers(Div, FloorDiv, FloorMod, Pow, fuses_epilogue=always)
def checked_at_run_time(op: CheckedBinary, context: LoweringContext) -> list[Action]:
    """Checks the second operand at run time, as for a zero divisor, and then computes."""
    assert op.invalid_values
    least, greatest, fault = op.invalid_values
    check = division.RejectRange(context.view(op.b).reshaped([op.b.size]), least, greatest)
    return [Failing(check, fault), map_kernel(op, context)]


@expresses(Div, when=_cannot_fail)
@_lookup_table_if_unary
def quotient(op: Div, a: Expression, b: Expression) -> Expression:
    if not op.is_quantized:
        return plain_result(op, division.truncating_divide(a, without_negative_zero(op, b)))
    *factor, zero_point = parameters(np.int32, *op.multiplier(), op.output.zero_point)
    unclamped = division.quantized_divide(centred(a, op.a), centred(b, op.b), *factor)
    return bounded(add(unclamped, zero_point), op.bounds)


@expresses(FloorDiv, FloorMod, when=_cannot_fail)
@_lookup_table_if_unary
def flooring(op: FloorDivision, a: Expression, b: Expression) -> Expression:
    formula = division.floor_divide if isinstance(op, FloorDiv) else division.floor_remainder
    if op.is_quantized:
        return quantized(formula(dequantized(a, op.a), dequantized(b, op.b)), op.output)
    return plain_result(op, formula(a, without_negative_zero(op, b)))


@expresses(Pow, when=_cannot_fail)
@_lookup_table_if_unary
def power(op: Pow, a: Expression, b: Expression) -> Expression:
    if op.is_quantized:
        tables = map(Table.of, (op.logarithms(every_value(op.a.dtype)), *op.power_tables()))
        (zero_point,) = parameters(np.int32, op.a.zero_point)
        (log_of_step,) = parameters(np.float32, op.log_of_step)
        unclamped = division.quantized_power(
            a, zero_point, dequantized(b, op.b), log_of_step, *tables
        )
        return saturated(unclamped, op.output)
    exponent = op.b.value.item() if op.b.value is not None and op.b.size == 1 else None
    if exponent is not None and exponent in range(1, Pow.MOST_MULTIPLICATIONS + 1):
        return plain_result(op, division.whole_power(a, int(exponent)))
    power = division.power(without_negative_zero(op, a), b)
    if op.node.strict and op.a.dtype is DType.FLOAT32 and exponent is None:
        power = division.with_whole_powers(power, a, b)
    return plain_result(op, power)


@expression_candidate(Pow, priority=10)
def int16_power(op: Pow, target: Target, a: Expression, b: Expression) -> Expression | None:
    """On a device, avoids the table of all int16 logarithms if an operand is a constant scalar."""
    if not (target.options.minimize_ram and op.is_quantized and op.output.dtype is DType.INT16):
        return None
    table = _tabulated(op, a, b)
    return table and (with_small_table(table) or table)
