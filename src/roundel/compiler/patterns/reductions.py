"""Fuses into a float reduction the passes over its input that stand before or beside it."""

from math import inf

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph, is_number
from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.formulas import subtract
from roundel.kernels.expression import RESULT
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import (
    Layouts,
    LoweringContext,
    always,
    expression_of,
    lowers,
)
from roundel.kernels.reductions.fold import Average, ReduceOp, Reducer
from roundel.kernels.reductions.reduce import reduced
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul, Sub
from roundel.ops.math.logic import Equal, SelectV2
from roundel.ops.math.reduction import Mean, ReduceAll, ReduceMax, ReduceMinMax, Reduction, Sum
from roundel.ops.math.unary import Abs, Exp, Square
from roundel.passes.engine.matcher import activation_of


def _reduces_floats(op: Reduction) -> bool:
    return op.x.dtype is DType.FLOAT32 and op.axes.is_constant


class UnboundedExtreme(FusedOp):
    """A maximum or minimum that may be infinite, as ONNX's ReduceMax and ReduceMin may.

    The maximum is imported as where(all(x == -inf), -inf, REDUCE_MAX(x)).
    """

    name = "REDUCE_EXTREME"

    @classmethod
    def fuse_at(cls, last: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(last, SelectV2):
            return
        condition, start, found = last.node.operands
        extreme, every = dataflow.producer(found), dataflow.producer(condition)
        if not (isinstance(extreme, ReduceMinMax) and isinstance(every, ReduceAll)):
            return
        equal, bound = dataflow.producer(every.x), -inf if isinstance(extreme, ReduceMax) else inf
        if not (isinstance(equal, Equal) and _reduces_floats(extreme) and every.axes.is_constant):
            return
        x, compared = equal.node.operands
        if (
            (x, every.x.shape, every.reduced_axes) == (extreme.x, x.shape, extreme.reduced_axes)
            and condition.shape == found.shape == last.output.shape
            and all(is_number(tensor, bound) for tensor in (start, compared))
            and all(map(dataflow.has_one_use, (condition, found, every.x)))
        ):
            dataflow.fuse(cls(extreme, [equal, every, last], [x], last.outputs))


@lowers(UnboundedExtreme, layouts=Layouts.BORDERED, fuses_epilogue=always)
def unbounded_extreme(op: UnboundedExtreme, context: LoweringContext) -> list[Kernel]:
    assert isinstance(op.anchor, Reduction)
    reducer = Reducer(ReduceOp.MAX if isinstance(op.anchor, ReduceMax) else ReduceOp.MIN)
    x, axes = context.view(op.anchor.x), op.anchor.reduced_axes
    return reduced(context.target, reducer, x, axes, context.epilogue(RESULT))


class SumOfTerms(FusedOp):
    """A sum or mean of squares, magnitudes or exponentials, which are never stored.

    In a variance, a second input holds the means that are subtracted first. The differences then
    have one use fewer, so that a normalization computes them again rather than stores them.
    """

    name = "SUM_OF_TERMS"

    @classmethod
    def fuse_at(cls, total: Operator, dataflow: OperatorGraph) -> None:
        if not (
            isinstance(total, Sum) and _reduces_floats(total) and dataflow.has_one_use(total.x)
        ):
            return
        term = dataflow.producer(total.x)
        if isinstance(term, Abs | Exp | Mul | Square) and len(set(term.node.operands)) == 1:
            x = term.node.operands[0]
            inputs = _before_centering(x, total, dataflow) or [x]
            dataflow.fuse(cls(total, [term], inputs, total.outputs))


def _before_centering(x: Tensor, total: Sum, dataflow: OperatorGraph) -> list[Tensor]:
    """Returns the operands of the SUB that takes one number from each sum's terms, if one does."""
    sub = dataflow.producer(x)
    if not isinstance(sub, Sub) or activation_of(sub) or sub.node.touches_state:
        return []
    is_by_sum = sub.b.rank == x.rank and sub.b.shape == total.output.shape
    return [sub.a, sub.b] if is_by_sum and sub.a.shape == x.shape else []


@lowers(SumOfTerms, layouts=Layouts.BORDERED, fuses_epilogue=always)
def sum_of_terms(op: SumOfTerms, context: LoweringContext) -> list[Kernel]:
    total, term = op.parts
    assert isinstance(total, Sum)
    x, *means = map(context.view, op.node.operands)
    operand = subtract(RESULT, means[0]) if means else RESULT
    expression = expression_of(term, context.target, *[operand] * len(term.node.operands))
    reducer = Reducer(ReduceOp.SUM, expression, Average.REAL if isinstance(total, Mean) else None)
    return reduced(context.target, reducer, x, total.reduced_axes, context.epilogue(RESULT))
