"""Finds attention's queries, keys and values before they are split, scaled, transposed or repeated.

The fused kernel reads them there, so that a KV cache is not copied on each decoding step.
"""

from typing import NamedTuple

from roundel.compiler.patterns.int8_cache import StoredRows, is_dequantized_cache
from roundel.compiler.patterns.int8_rows import AlongAxis, before_centering, before_fake_quantizing
from roundel.compiler.patterns.operator_graph import (
    Alias,
    OperatorGraph,
    as_rearrangement,
    view_through,
)
from roundel.compiler.selections import Selection
from roundel.ir import Tensor
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.ops.tensor.tile_reverse import BroadcastTo
from roundel.passes.engine.matcher import activation_of, scalar

#: Scales beyond this range, or its inverse, may be all that keeps a product finite.
_MAX_SCALE = 2.0**16

_Steps = tuple[Transpose | Reshaping | Selection, ...]


class Operand(NamedTuple):
    """The queries, keys or values, as the fused kernel reads them."""

    source: Alias
    #: The factor by which the operand differs from its source.
    scale: float = 1.0
    #: How many consecutive heads of the operand each head of the source stands for.
    repeats: int = 1
    #: Whether the source's rows are rounded to int8, and whether their mean is subtracted first.
    is_int8: bool = False
    is_centered: bool = False
    #: The int8 KV cache that is read in place of the source.
    cache: StoredRows | None = None


def find_operand(
    tensor: Tensor,
    dataflow: OperatorGraph,
    *,
    scaled: bool,
    repeated: bool,
    int8_axis: int | None = None,
    mean_axis: int | None = None,
) -> Operand:
    """Looks back through rearrangements and, where allowed, a scale and repeated heads.

    Given their axes, it also looks through rounding to int8, and a subtracted mean before that.
    """
    found = current = Operand(Alias(View.dense(tensor)))
    steps: _Steps = ()

    def along(axis: int | None, inner: AlongAxis | None) -> Tensor | None:
        fits = axis is not None and inner and inner.has_rows_of(view_through(tensor, steps), axis)
        return inner.x if inner and fits else None

    while True:
        op = None if is_dequantized_cache(tensor, dataflow) else dataflow.producer(tensor)
        if (step := as_rearrangement(op) or Selection.of(op, tensor)) is not None:
            tensor, steps = step.x, (step, *steps)
        elif scaled and (scaling := _as_scaling(op)):
            tensor, current = scaling[0], current._replace(scale=current.scale * scaling[1])
        elif x := along(int8_axis, before_fake_quantizing(tensor, dataflow)):
            tensor, current, int8_axis = x, current._replace(is_int8=True), None
        elif current.is_int8 and (x := along(mean_axis, before_centering(tensor, dataflow))):
            tensor, current, mean_axis = x, current._replace(is_centered=True), None
        elif repeated and isinstance(op, BroadcastTo):
            return _before_repeating(op, steps, dataflow, current) or found
        else:
            return found
        if view := view_through(tensor, steps):
            found = current._replace(source=Alias(view))


def _as_scaling(op: Operator | None) -> tuple[Tensor, float] | None:
    if not isinstance(op, Mul) or activation_of(op):
        return None
    for x, other in ((op.a, op.b), (op.b, op.a)):
        factor = scalar(other)
        if factor and 1 / _MAX_SCALE <= factor <= _MAX_SCALE and x.shape == op.output.shape:
            return x, factor
    return None


def _before_repeating(
    op: BroadcastTo,
    steps: _Steps,
    dataflow: OperatorGraph,
    after: Operand,
) -> Operand | None:
    """Matches grouped-query attention's [*batch, head, 1, key, depth] to [*batch, heads, ...]."""
    if op.output.rank < 4:
        return None
    *batch, heads, repeats, keys, depth = op.output.shape
    if op.x.shape != (*batch, heads, 1, keys, depth) or not isinstance(repeats, int):
        return None
    merged = View.dense(op.output).reshaped((*batch, heads * repeats, keys, depth))
    source = dataflow.source(op.x).view.at(0, op.x.rank - 3)
    operand = view_through(op.output, steps)
    for whole, part in ((merged, source), (merged.adjoint(), source.adjoint())):
        if operand == whole:
            return after._replace(source=Alias(part), repeats=repeats)
    return None
