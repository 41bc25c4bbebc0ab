"""Permutations of axes, which a TRANSPOSE makes, or a RESHAPE that moves only axes of length 1."""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.ir import Shape, Tensor
from roundel.ops import Operator
from roundel.ops.tensor.reshape_pad import Reshaping, Transpose
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, can_be_written, decline
from roundel.passes.engine.reshape_helpers import (
    READERS_SEEN,
    is_plain_reshape,
    only_moves,
    reading,
)

#: Axis i of the result is axis order[i] of the source.
Order = tuple[int, ...]
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
#: The passes that do all there is to do about transposes.
PROPAGATING = "propagate_transposes nchw_to_nhwc_input_shape nchw_to_nhwc_output_shape"


def inverse(order: Sequence[int]) -> Order:
    """Of a part of a permutation too: it puts those axes back into their first order."""
    return tuple(order.index(axis) for axis in sorted(order))


def composed(first: Order, second: Order) -> Order:
    return tuple(first[axis] for axis in second)


def reordered(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def keeps_element_order(shape: Shape, order: Order) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


class Permuted(NamedTuple):
    """A tensor with its axes in another order."""

    source: Tensor
    order: Order

    @property
    def shape(self) -> Shape:
        return reordered(self.source.shape, self.order)

    @property
    def is_nothing(self) -> bool:
        shape = self.source.shape
        return self.shape == shape and keeps_element_order(shape, self.order)

    @property
    def is_reshape(self) -> bool:
        return keeps_element_order(self.source.shape, self.order) and can_be_written(self.shape)

    @property
    def key(self) -> tuple[Tensor, Shape, Order]:
        """Equal for equal results: axes of length 1 can be exchanged unnoticed."""
        return self.source, self.shape, tuple(a for a in self.order if self.source.shape[a] != 1)

    def then(self, order: Order) -> "Permuted":
        return Permuted(self.source, composed(self.order, order))


def as_turn(op: Operator | None) -> Permuted | None:
    """What a TRANSPOSE does, or a RESHAPE that only moves axes of length 1."""
    if isinstance(op, Transpose):
        return Permuted(op.x, op.order) if only_moves(op) else None
    if not isinstance(op, Reshaping) or op.x.rank != op.output.rank:
        return None
    before, after = (
        sorted(range(t.rank), key=[dim == 1 for dim in t.shape].__getitem__)
        for t in (op.x, op.output)
    )
    turn = Permuted(op.x, composed(tuple(before), inverse(after)))
    return turn if turn.shape == op.output.shape and is_plain_reshape(op) else None


def transpose_behind(g: Editor, tensor: Tensor, *, shared: bool = False) -> Permuted:
    return as_turn(g.match_producer(tensor, Transpose, shared=shared)) or decline(
        "its scales differ"
    )


def turn_of(g: Editor, x: Tensor, order: Order) -> Permuted:
    """The transposed tensor, from before any transpose that made it."""
    earlier = as_turn(g.producer(x))
    return earlier.then(order) if earlier else Permuted(x, order)


def already_made(g: Editor, turn: Permuted) -> Tensor | None:
    for op in reading(g, turn.source, READERS_SEEN):
        if op and (other := as_turn(op)) and other.key == turn.key:
            return op.output
    return None


def materialize(g: Editor, turn: Permuted) -> Tensor:
    """At the least cost: as it is, as the graph has it already, as a RESHAPE or as a TRANSPOSE."""
    if turn.is_nothing:
        return turn.source
    if found := already_made(g, turn):
        return found
    if turn.is_reshape:
        return g.reshaped(turn.source, turn.shape)
    return g.add("TRANSPOSE", turn.source, int32(turn.order))
