"""Sinks a transpose through one operator, by the layout rule on its declaration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor, fits_reshape_constant
from roundel.passes.engine.reshape_helpers import can_copy, constant_like, has_channel_scales
from roundel.passes.layout.permutation import (
    Order,
    Permuted,
    inverse,
    keeps_element_order,
    materialize,
    permuted_from_source,
    reordered,
)


class Permutable(NamedTuple):
    """An operator that can work on transposed inputs, and then gives transposed outputs."""

    op: Operator
    #: The indices of the inputs that are transposed.
    permuted_inputs: Sequence[int]
    rank: int

    @property
    def data_inputs(self) -> list[Tensor]:
        return [self.op.node.operands[number] for number in self.permuted_inputs]

    @property
    def keeps_rank(self) -> bool:
        return self.op.output.rank == self.rank

    def restoring_order(self, order: Order) -> Order:
        """Returns the permutation that takes the permuted outputs back to their first layout."""
        dropped = self.op.dropped_axes
        return inverse([axis for axis in order if axis not in dropped])

    def rebuild_permuted(self, g: Editor, order: Order) -> list[Tensor]:
        """Returns equal outputs, computed as: transpose by `order`, operate, transpose back."""
        op = self.op
        changes: dict[str, Any] = op.permuted(order)
        inputs: list[Tensor | Array | None] = list(op.node.inputs)
        for number, name in enumerate(op.declared_inputs):
            if name in changes:
                inputs[number] = changes.pop(name)
        moved = {
            tensor: _transposed(g, tensor, order) for tensor in dict.fromkeys(self.data_inputs)
        }
        for number, tensor in zip(self.permuted_inputs, self.data_inputs, strict=True):
            inputs[number] = moved[tensor]
        restoring_order = self.restoring_order(order)
        # Inference would name a new dynamic dimension after its axis, which is now another.
        results = [
            g.with_shape(new, reordered(old.shape, inverse(restoring_order)))
            for old, new in zip(op.outputs, g.rebuilt(op, *inputs, **changes), strict=True)
        ]
        return [materialize(g, Permuted(result, restoring_order)) for result in results]


def _transposed(g: Editor, x: Tensor, order: Order) -> Tensor:
    """Returns x permuted. An x of lower rank is broadcast, so it gains leading axes first."""
    full = (1,) * (len(order) - x.rank) + x.shape
    shape = reordered(full, order)
    if keeps_element_order(full, order) and shape == full:
        return x
    if x.value is not None:
        return constant_like(g, x, x.value[(np.newaxis,) * (len(order) - x.rank)].transpose(order))
    if x.rank == len(order):
        return materialize(g, permuted_from_source(g, x, order))
    if keeps_element_order(full, order):
        return g.reshaped(x, shape)
    return materialize(g, Permuted(g.reshaped(x, full), order))


def as_permutable(g: Editor, op: Operator | None) -> Permutable | None:
    """Returns None unless a transpose can pass the operator without growing the model."""
    if op is None or not (permuted_inputs := op.permutable_inputs):
        return None
    data = [op.node.operands[number] for number in permuted_inputs]
    rank = max(tensor.rank for tensor in data)
    if rank < 2 or any(map(has_channel_scales, (*data, *op.outputs))):
        return None
    for tensor in data:
        if tensor.data is not None and not can_copy(g, tensor):
            return None
        if tensor.rank < rank and not fits_reshape_constant(tensor.shape):
            return None
    return Permutable(op, permuted_inputs, rank)
