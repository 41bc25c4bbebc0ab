"""Sinks a transpose through one operator, by the layout rule on its declaration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor, can_be_written
from roundel.passes.engine.reshape_helpers import can_copy, has_channel_scales, like
from roundel.passes.layout.permutation import (
    Order,
    Permuted,
    inverse,
    keeps_element_order,
    materialize,
    reordered,
    turn_of,
)


class Follower(NamedTuple):
    """An operator that can work on transposed inputs, and then gives transposed outputs."""

    op: Operator
    #: The numbers of the inputs that are transposed.
    carried: Sequence[int]
    rank: int

    @property
    def data(self) -> list[Tensor]:
        return [self.op.node.operands[number] for number in self.carried]

    @property
    def keeps_rank(self) -> bool:
        return self.op.output.rank == self.rank

    def back(self, order: Order) -> Order:
        """The permutation that makes the outputs what they were."""
        dropped = self.op.dropped_axes
        return inverse([axis for axis in order if axis not in dropped])

    def stored_unsigned(self, g: Editor, order: Order) -> list[Tensor]:
        """Equal outputs, which are computed with the axes in that order."""
        op = self.op
        changes: dict[str, Any] = op.permuted(order)
        inputs: list[Tensor | Array | None] = list(op.node.inputs)
        for number, name in enumerate(op.declared_inputs):
            if name in changes:
                inputs[number] = changes.pop(name)
        moved = {tensor: _transposed(g, tensor, order) for tensor in dict.fromkeys(self.data)}
        for number, tensor in zip(self.carried, self.data, strict=True):
            inputs[number] = moved[tensor]
        back = self.back(order)
        # Inference would name a new dynamic length after its axis, which is now another.
        results = [
            g.with_shape(new, reordered(old.shape, inverse(back)))
            for old, new in zip(op.outputs, g.rebuilt(op, *inputs, **changes), strict=True)
        ]
        return [materialize(g, Permuted(result, back)) for result in results]


def _transposed(g: Editor, x: Tensor, order: Order) -> Tensor:
    """One of lower rank is broadcast, so it gains leading axes first."""
    full = (1,) * (len(order) - x.rank) + x.shape
    shape = tuple(full[axis] for axis in order)
    if keeps_element_order(full, order) and shape == full:
        return x
    if x.value is not None:
        return like(g, x, x.value[(np.newaxis,) * (len(order) - x.rank)].transpose(order))
    if x.rank == len(order):
        return materialize(g, turn_of(g, x, order))
    if keeps_element_order(full, order):
        return g.reshaped(x, shape)
    return materialize(g, Permuted(g.reshaped(x, full), order))


def as_follower(g: Editor, op: Operator | None) -> Follower | None:
    if op is None or not (carried := op.permutable_inputs):
        return None
    data = [op.node.operands[number] for number in carried]
    rank = max(tensor.rank for tensor in data)
    if rank < 2 or any(map(has_channel_scales, (*data, *op.outputs))):
        return None
    for tensor in data:
        if tensor.data is not None and not can_copy(g, tensor):
            return None
        if tensor.rank < rank and not can_be_written(tensor.shape):
            return None
    return Follower(op, carried, rank)
