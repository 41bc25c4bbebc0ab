"""Composes axis permutations, and finds or adds the node that performs one.

That node is a TRANSPOSE, or a RESHAPE where only axes of size 1 move.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.ir import Shape, Tensor
from roundel.ops import Operator
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, decline, fits_reshape_constant
from roundel.passes.engine.reshape_helpers import (
    MAX_CONSUMERS_SCANNED,
    consumer_ops,
    is_plain_reshape,
    only_moves_data,
)

#: Axis i of the result is axis order[i] of the source.
Order = tuple[int, ...]
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
#: The passes that enable every rewrite of transposes.
TRANSPOSE_PASSES = "propagate_transposes nchw_to_nhwc_input_shape nchw_to_nhwc_output_shape"


def inverse(order: Sequence[int]) -> Order:
    """Returns the inverse permutation. Given only some axes, it sorts those back into order."""
    return tuple(order.index(axis) for axis in sorted(order))


def composed(first: Order, second: Order) -> Order:
    return tuple(first[axis] for axis in second)


def reordered(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def keeps_element_order(shape: Shape, order: Order) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


class Permuted(NamedTuple):
    """A tensor with its axes in another order, which need not exist in the graph yet."""

    source: Tensor
    order: Order

    @property
    def shape(self) -> Shape:
        return reordered(self.source.shape, self.order)

    @property
    def is_identity(self) -> bool:
        shape = self.source.shape
        return self.shape == shape and keeps_element_order(shape, self.order)

    @property
    def is_reshape(self) -> bool:
        return keeps_element_order(self.source.shape, self.order) and fits_reshape_constant(
            self.shape
        )

    @property
    def key(self) -> tuple[Tensor, Shape, Order]:
        """A value that is equal for equal results, however axes of size 1 are exchanged."""
        return self.source, self.shape, tuple(a for a in self.order if self.source.shape[a] != 1)

    def then(self, order: Order) -> "Permuted":
        return Permuted(self.source, composed(self.order, order))


def _unit_axes_last(shape: Shape) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda axis: shape[axis] == 1))


def as_permutation(op: Operator | None) -> Permuted | None:
    """Returns the permutation of a TRANSPOSE, or of a RESHAPE that only moves axes of size 1."""
    if isinstance(op, Transpose):
        return Permuted(op.x, op.order) if only_moves_data(op) else None
    if not isinstance(op, Reshaping) or op.x.rank != op.output.rank:
        return None
    before, after = _unit_axes_last(op.x.shape), _unit_axes_last(op.output.shape)
    permuted = Permuted(op.x, composed(before, inverse(after)))
    return permuted if permuted.shape == op.output.shape and is_plain_reshape(op) else None


def match_transpose(g: Editor, tensor: Tensor, *, shared: bool = False) -> Permuted:
    transpose = g.match_producer(tensor, Transpose, shared=shared)
    return as_permutation(transpose) or decline("its scales differ")


def permuted_from_source(g: Editor, x: Tensor, order: Order) -> Permuted:
    """Returns x permuted, composed with the transpose that produces x if there is one."""
    earlier = as_permutation(g.producer(x))
    return earlier.then(order) if earlier else Permuted(x, order)


def find_existing(g: Editor, permuted: Permuted) -> Tensor | None:
    for op in consumer_ops(g, permuted.source, MAX_CONSUMERS_SCANNED):
        if op and (other := as_permutation(op)) and other.key == permuted.key:
            return op.output
    return None


def materialize(g: Editor, permuted: Permuted) -> Tensor:
    """Returns the permuted tensor, reusing an existing one or a RESHAPE before a TRANSPOSE."""
    if permuted.is_identity:
        return permuted.source
    if found := find_existing(g, permuted):
        return found
    if permuted.is_reshape:
        return g.reshaped(permuted.source, permuted.shape)
    return g.add("TRANSPOSE", permuted.source, int32(permuted.order))
