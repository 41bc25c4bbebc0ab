"""What the rules share that see through reshapes and other moves of elements, and make them."""

from itertools import islice

from roundel.ir import Array, Shape, Tensor
from roundel.ops import Operator
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.reshape_pad import Densify, Reshaping
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, can_be_written, require, same_quantization

#: A constant of up to this many bytes may be made, or copied, without making a model larger.
SMALL_BYTES = 16 << 10
#: How many of a tensor's readers are looked at, so that time stays linear.
READERS_SEEN = 16
#: LiteRT broadcasts no more axes than this in every operator.
MOST_BROADCAST_AXES = 4


def has_channel_scales(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


def stores_alike(a: Tensor, b: Tensor) -> bool:
    """Whether a stored value means the same in both, wherever it stands."""
    return a.dtype is b.dtype and same_quantization(a, b) and not has_channel_scales(a)


def only_moves(op: DataMovement) -> bool:
    return all(stores_alike(tensor, op.output) for tensor in (*op.sources, *op.outputs))


def is_elementwise(op: Operator) -> bool:
    """A scale for each channel would tie it to an axis."""
    return op.is_elementwise and not any(map(has_channel_scales, (*op.node.operands, *op.outputs)))


def is_plain_reshape(op: Operator | None) -> bool:
    return isinstance(op, Reshaping) and not isinstance(op, Densify) and only_moves(op)


def reshape_behind(g: Editor, tensor: Tensor, *, shared: bool = False) -> Reshaping:
    found = g.match_producer(tensor, Reshaping, shared=shared)
    require(is_plain_reshape(found), "it does more than reshape")
    return found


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
            return g.add("EXPAND_DIMS", x, int32(added))
    return g.reshaped(x, shape)


def standing_for(g: Editor, old: Tensor, new: Tensor) -> Tensor:
    """`new`, or a copy of it if both are among the graph's inputs and outputs, with a name each."""
    return copied(g, new) if g.is_output(old) and (new in g.inputs or g.is_output(new)) else new


def copied(g: Editor, x: Tensor) -> Tensor:
    require(can_be_written(x.shape), "an output needs it")
    wanted = with_minus_ones(x.shape)
    return g.add("RESHAPE", x, int32(wanted), new_shape=wanted)


def reading(g: Editor, tensor: Tensor, most: int | None = None) -> list[Operator | None]:
    """The operators that read a tensor. None stands for one that rules cannot look into."""
    nodes = islice(g.consumers(tensor), most)
    return [g.producer(node.outputs[0]) if node.outputs else None for node in nodes]


def can_copy(g: Editor, constant: Tensor) -> bool:
    """Whether a rearranged copy of a constant leaves the model no larger."""
    is_plain = not constant.is_decoded and constant.value is not None
    return is_plain and (constant.size_in_bytes <= SMALL_BYTES or g.has_one_use(constant))


def like(g: Editor, constant: Tensor, value: Array) -> Tensor:
    return Tensor.constant(g.fresh_name("constant"), value, constant.quantization)
