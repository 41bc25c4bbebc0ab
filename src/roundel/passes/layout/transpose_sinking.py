"""How operators follow a permutation of their inputs' axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.checks import known, known_list, resolve_axes
from roundel.ops.math.elementwise import Broadcasting, Unary
from roundel.ops.math.reduction import AlongAxis, ReduceProd, Reduction
from roundel.ops.math.top_k import ArgExtreme
from roundel.ops.tensor.concat_split import Concatenation, Split, SplitV, Unpack
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.reshape_pad import Surrounding
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.tile_reverse import Reverse, Tile
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, can_be_written
from roundel.passes.engine.reshape_helpers import can_copy, has_channel_scales, is_elementwise, like
from roundel.passes.layout.permutation import (
    Order,
    Permuted,
    inverse,
    keeps_element_order,
    materialize,
    reordered,
    turn_of,
)

#: The new values of inputs and options, by name.
_Changes = dict[str, Any]


def _moved_axis(axis: int, order: Order) -> Array:
    return np.array(order.index(axis), np.int32)


def _moved_entries(op: Operator, order: Order, *names: str) -> _Changes:
    return {name: known(getattr(op, name))[list(order)] for name in names}


def _moved_axes(op: Reduction | Reverse, order: Order) -> _Changes:
    return {"axes": int32(sorted(map(order.index, resolve_axes(known_list(op.axes), op.x))))}


def _moved_bounds(op: StridedSlice, order: Order) -> _Changes:
    masks = {
        name: sum((getattr(op, name) >> old & 1) << new for new, old in enumerate(order))
        for name in ("begin_mask", "end_mask", "shrink_axis_mask")
    }
    return masks | _moved_entries(op, order, "begin", "end", "strides")


_CHANGES: dict[type[Operator], Callable[[Any, Order], _Changes]] = {
    Unary: lambda op, order: {},
    Broadcasting: lambda op, order: {},
    Concatenation: lambda op, order: {"axis": order.index(op.joined_axis)},
    Unpack: lambda op, order: {"axis": order.index(op.parted_axis)},
    Split: lambda op, order: {"axis": _moved_axis(op.parted_axis, order)},
    SplitV: lambda op, order: {"axis": _moved_axis(op.parted_axis, order)},
    AlongAxis: lambda op, order: {"axis": _moved_axis(op.chosen_axis, order)},
    Gather: lambda op, order: {"axis": order.index(op.indexed_axes.start)},
    Surrounding: lambda op, order: _moved_entries(op, order, "paddings"),
    Tile: lambda op, order: _moved_entries(op, order, "multiples"),
    Slice: lambda op, order: _moved_entries(op, order, "begin", "size"),
    StridedSlice: _moved_bounds,
    Reduction: _moved_axes,
    Reverse: _moved_axes,
}
_KINDS = tuple(_CHANGES)


def _can_follow(op: Operator) -> bool:
    """The conditions that are particular to an operator."""
    if isinstance(op, Unary | Broadcasting):
        return is_elementwise(op)
    if isinstance(op, Gather):
        return op.indices.rank <= 1 and not op.batch_dims and op.params.data is None
    if isinstance(op, Slice | Reverse | StridedSlice):
        is_fixed = all(t.value is not None for t in op.node.operands[1:])
        if not isinstance(op, StridedSlice):
            return is_fixed
        return is_fixed and op.begin.size == op.x.rank and not op.ellipsis_mask | op.new_axis_mask
    # A quantized product is rounded after each factor, so their order matters.
    return not isinstance(op, ReduceProd) or op.x.dtype is DType.FLOAT32


def _dropped_axes(op: Operator) -> tuple[int, ...]:
    match op:
        case Reduction(keep_dims=False):
            return op.reduced_axes
        case ArgExtreme():
            return (op.chosen_axis,)
        case Unpack():
            return (op.parted_axis,)
        case Gather() if not op.indices.rank:
            return tuple(op.indexed_axes)
        case StridedSlice():
            return tuple(axis for axis in range(op.x.rank) if op.shrink_axis_mask >> axis & 1)
    return ()


class Follower(NamedTuple):
    """An operator that can work on transposed inputs, and then gives transposed outputs."""

    op: Operator
    #: The numbers of the inputs that are transposed.
    carried: range
    rank: int

    @property
    def data(self) -> list[Tensor]:
        return [self.op.node.operands[number] for number in self.carried]

    @property
    def keeps_rank(self) -> bool:
        return self.op.output.rank == self.rank

    def back(self, order: Order) -> Order:
        """The permutation that makes the outputs what they were."""
        dropped = _dropped_axes(self.op)
        return inverse([axis for axis in order if axis not in dropped])

    def stored_unsigned(self, g: Editor, order: Order) -> list[Tensor]:
        """Equal outputs, which are computed with the axes in that order."""
        op = self.op
        changes = next(_CHANGES[kind] for kind in _KINDS if isinstance(op, kind))(op, order)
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
    if not isinstance(op, _KINDS) or not _can_follow(op):
        return None
    operands = op.node.operands
    if isinstance(op, Broadcasting | Concatenation):
        carried = range(len(operands))
    else:
        carried = range(1, 2) if isinstance(op, Split) else range(1)
    data = [operands[number] for number in carried]
    rank = max(tensor.rank for tensor in data)
    if rank < 2 or any(map(has_channel_scales, (*data, *op.outputs))):
        return None
    for tensor in data:
        if tensor.data is not None and not can_copy(g, tensor):
            return None
        if tensor.rank < rank and not can_be_written(tensor.shape):
            return None
    return Follower(op, carried, rank)
