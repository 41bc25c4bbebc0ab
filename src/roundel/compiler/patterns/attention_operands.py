"""Finds attention's queries, keys and values before they are scaled, transposed or repeated.

The fused kernel reads them there, so that a KV cache is not copied on each decoding step.
"""

from typing import NamedTuple

from roundel.compiler.patterns.operator_graph import (
    Alias,
    OperatorGraph,
    as_rearrangement,
    view_through,
)
from roundel.ir import Tensor
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul
from roundel.ops.tensor.reshape_pad import Reshaping, Transpose
from roundel.ops.tensor.tile_reverse import BroadcastTo
from roundel.passes.engine.matcher import activation_of, scalar

#: Scales beyond this range, or its inverse, may be all that keeps a product finite.
_MAX_SCALE = 2.0**16


class Operand(NamedTuple):
    source: Alias
    #: The factor by which the operand differs from its source.
    scale: float = 1.0
    #: How many consecutive heads of the operand each head of the source stands for.
    repeats: int = 1


def find_operand(
    tensor: Tensor, dataflow: OperatorGraph, *, scaled: bool, repeated: bool
) -> Operand:
    """Looks back through rearrangements and, where allowed, a scale and repeated heads."""
    found, scale = Operand(Alias(View.dense(tensor))), 1.0
    steps: tuple[Transpose | Reshaping, ...] = ()
    while True:
        op = dataflow.producer(tensor)
        if (step := as_rearrangement(op)) is not None:
            tensor, steps = step.x, (step, *steps)
        elif scaled and (scaling := _as_scaling(op)):
            tensor, scale = scaling[0], scale * scaling[1]
        elif repeated and isinstance(op, BroadcastTo):
            return _before_repeating(op, steps, dataflow, scale) or found
        else:
            return found
        if view := view_through(tensor, steps):
            found = Operand(Alias(view), scale)


def _as_scaling(op: Operator | None) -> tuple[Tensor, float] | None:
    if not isinstance(op, Mul) or activation_of(op):
        return None
    for x, other in ((op.a, op.b), (op.b, op.a)):
        factor = scalar(other)
        if factor and 1 / _MAX_SCALE <= factor <= _MAX_SCALE and x.shape == op.output.shape:
            return x, factor
    return None


def _before_repeating(
    op: BroadcastTo, steps: tuple[Transpose | Reshaping, ...], dataflow: OperatorGraph, scale: float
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
            return Operand(Alias(part), scale, repeats)
    return None
