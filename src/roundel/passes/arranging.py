"""What the rules share that see through reshapes and transposes, and make them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Shape, Tensor
from roundel.ir.dims import is_static
from roundel.ops import Operator
from roundel.ops.movement import Densify, Reshaping, Transpose
from roundel.ops.moving import Moving
from roundel.passes.editor import Editor, decline, require, same_quantization

#: Axis i of the result is axis order[i] of the source.
Order = tuple[int, ...]
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
#: The passes that do all there is to do about transposes.
PROPAGATING = "propagate_transposes nchw_to_nhwc_input_shape nchw_to_nhwc_output_shape"
#: A constant of up to this many bytes may be made, or copied, without making a model larger.
SMALL_BYTES = 16 << 10
#: How many of a tensor's readers are looked at, so that time stays linear.
READERS_SEEN = 16
#: LiteRT broadcasts no more axes than this in every operator.
MOST_BROADCAST_AXES = 4


def indices(numbers: Iterable[object]) -> Array:
    return np.array(list(numbers), np.int32)


def has_channel_scales(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


def stores_alike(a: Tensor, b: Tensor) -> bool:
    """Whether a stored value means the same in both, wherever it stands."""
    return a.dtype is b.dtype and same_quantization(a, b) and not has_channel_scales(a)


def only_moves(op: Moving) -> bool:
    return all(stores_alike(tensor, op.output) for tensor in (*op.sources, *op.outputs))


def is_elementwise(op: Operator) -> bool:
    """A scale for each channel would tie it to an axis."""
    return op.is_elementwise and not any(map(has_channel_scales, (*op.node.operands, *op.outputs)))


def is_plain_reshape(op: Operator | None) -> bool:
    return isinstance(op, Reshaping) and not isinstance(op, Densify) and only_moves(op)


def reshape_behind(g: Editor, tensor: Tensor, *, private: bool = True) -> Reshaping:
    found = g.made_by(tensor, Reshaping, private=private)
    require(is_plain_reshape(found), "it does more than reshape")
    return found


def can_be_written(shape: Shape) -> bool:
    """Whether a RESHAPE's constant can give it."""
    return is_static(shape) or (sum(not isinstance(d, int) for d in shape) == 1 and 0 not in shape)


def extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of length 1 that one shape has beyond the other, if that is all the difference."""
    extra: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (dim,):
            extra.append(axis)
    is_all = len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra)
    return extra if is_all else None


def reshaped(g: Editor, x: Tensor, shape: Shape) -> Tensor:
    """Also with several dynamic lengths, if one SQUEEZE or EXPAND_DIMS does it."""
    if not can_be_written(shape):
        if dropped := extra_ones(x.shape, shape):
            return g.add("SQUEEZE", x, squeeze_dims=tuple(dropped))
        if (added := extra_ones(shape, x.shape)) and len(added) == 1:
            return g.add("EXPAND_DIMS", x, indices(added))
    return g.reshaped(x, shape)


def standing_for(g: Editor, old: Tensor, new: Tensor) -> Tensor:
    """`new`, or a copy of it if both are among the graph's inputs and outputs, with a name each."""
    return copied(g, new) if g.is_output(old) and (new in g.inputs or g.is_output(new)) else new


def copied(g: Editor, x: Tensor) -> Tensor:
    require(can_be_written(x.shape), "an output needs it")
    wanted = tuple(dim if isinstance(dim, int) else -1 for dim in x.shape)
    return g.add("RESHAPE", x, indices(wanted), new_shape=wanted)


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


class Turn(NamedTuple):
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

    def then(self, order: Order) -> "Turn":
        return Turn(self.source, composed(self.order, order))


def as_turn(op: Operator | None) -> Turn | None:
    """What a TRANSPOSE does, or a RESHAPE that only moves axes of length 1."""
    if isinstance(op, Transpose):
        return Turn(op.x, op.order) if only_moves(op) else None
    if not isinstance(op, Reshaping) or op.x.rank != op.output.rank:
        return None
    before, after = (
        sorted(range(t.rank), key=[dim == 1 for dim in t.shape].__getitem__)
        for t in (op.x, op.output)
    )
    turn = Turn(op.x, composed(tuple(before), inverse(after)))
    return turn if turn.shape == op.output.shape and is_plain_reshape(op) else None


def transpose_behind(g: Editor, tensor: Tensor, *, private: bool = True) -> Turn:
    return as_turn(g.made_by(tensor, Transpose, private=private)) or decline("its scales differ")


def turn_of(g: Editor, x: Tensor, order: Order) -> Turn:
    """The transposed tensor, from before any transpose that made it."""
    earlier = as_turn(g.producer(x))
    return earlier.then(order) if earlier else Turn(x, order)


def reading(g: Editor, tensor: Tensor, most: int | None = None) -> list[Operator | None]:
    """The operators that read a tensor. None stands for one that rules cannot look into."""
    nodes = islice(g.readers(tensor), most)
    return [g.producer(node.outputs[0]) if node.outputs else None for node in nodes]


def already_made(g: Editor, turn: Turn) -> Tensor | None:
    for op in reading(g, turn.source, READERS_SEEN):
        if op and (other := as_turn(op)) and other.key == turn.key:
            return op.output
    return None


def made(g: Editor, turn: Turn) -> Tensor:
    """At the least cost: as it is, as the graph has it already, as a RESHAPE or as a TRANSPOSE."""
    if turn.is_nothing:
        return turn.source
    if found := already_made(g, turn):
        return found
    if turn.is_reshape:
        return g.reshaped(turn.source, turn.shape)
    return g.add("TRANSPOSE", turn.source, indices(turn.order))


def can_copy(g: Editor, constant: Tensor) -> bool:
    """Whether a rearranged copy of a constant leaves the model no larger."""
    is_plain = "stored_type" not in constant.extras and constant.value is not None
    return is_plain and (constant.size_in_bytes <= SMALL_BYTES or g.is_private(constant))


def like(g: Editor, constant: Tensor, value: Array) -> Tensor:
    return Tensor.constant(g.fresh_name("constant"), value, constant.quantization)
