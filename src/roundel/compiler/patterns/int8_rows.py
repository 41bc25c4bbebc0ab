"""Matches rows that are quantized to int8 by their own absolute maximum, as in int8 attention.

`quantization/dynamic/attention.py` builds this pattern.
"""

from typing import NamedTuple

import numpy as np

from roundel.compiler.patterns.operator_graph import OperatorGraph
from roundel.ir import Tensor
from roundel.kernels.view import View
from roundel.ops.math.reduction import Reduction
from roundel.ops.numerics.hybrid import INT8_PEAK, MIN_ROW_PEAK
from roundel.passes.engine.matcher import (
    Const,
    Match,
    Op,
    Pattern,
    Var,
    activation_of,
    find_matches,
)

_PEAKS = Op(
    "MAXIMUM",
    Op("REDUCE_MAX", Op("ABS", Var("x"), shared=True), name="greatest", shared=True),
    Const(value=MIN_ROW_PEAK),
    shared=True,
)
_STEP = Const(value=float(np.float32(1 / INT8_PEAK)))
_SCALES = Op("MUL", _PEAKS, _STEP, name="scales", commutative=True, shared=True)
#: The codes of x, still as floats.
CODES = Op("ROUND", Op("DIV", Var("x"), _SCALES, shared=True), shared=True)
_FAKE_QUANTIZED = Op("MUL", CODES, Var("scales")) | Op("MUL", Var("scales"), CODES)
_CENTERED = Op("SUB", Var("x"), Op("MEAN", Var("x"), name="mean", shared=True))


class AlongAxis(NamedTuple):
    """The input of an operation that treats each row along one axis by itself."""

    x: Tensor
    axis: int

    def has_rows_of(self, view: View | None, axis: int) -> bool:
        """Whether those rows lie along this axis of a rearranged view of the result."""
        dense = View.dense(self.x)
        own = dense.shape[self.axis], dense.strides[self.axis]
        return view is not None and (view.shape[axis], view.strides[axis]) == own


def match_at(pattern: Pattern, tensor: Tensor, dataflow: OperatorGraph) -> Match | None:
    """Matches a pattern at the operator that produces a tensor, if that has no activation."""
    op = dataflow.producer(tensor)
    if op is None or activation_of(op):
        return None
    return next(find_matches(dataflow, pattern, op), None)


def _along_one_axis(found: Match, reduction: str) -> AlongAxis | None:
    op = found.op(reduction, Reduction)
    if not (op.keep_dims and op.axes.is_constant and len(op.reduced_axes) == 1):
        return None
    return AlongAxis(found["x"], *op.reduced_axes)


def quantized_input(found: Match | None) -> AlongAxis | None:
    """Returns the floats that a match of `CODES` quantizes, and the axis that shares a scale."""
    return None if found is None else _along_one_axis(found, "greatest")


def before_fake_quantizing(tensor: Tensor, dataflow: OperatorGraph) -> AlongAxis | None:
    """Matches codes * scales."""
    return quantized_input(match_at(_FAKE_QUANTIZED, tensor, dataflow))


def before_centering(tensor: Tensor, dataflow: OperatorGraph) -> AlongAxis | None:
    """Matches x - MEAN(x)."""
    found = match_at(_CENTERED, tensor, dataflow)
    return None if found is None else _along_one_axis(found, "mean")
