"""Helps rules to match and to add reshapes and other operators that only move data."""

from itertools import islice

from roundel.ir import Array, Shape, Tensor
from roundel.ops import Operator
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.reshape import Densify, Reshaping
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, can_reshape_to, require, same_quantization

#: A constant of up to this many bytes may be made, or copied, without making a model larger.
SMALL_BYTES = 16 << 10
#: How many of a tensor's consumers are looked at, so that time stays linear.
MAX_CONSUMERS_SCANNED = 16
#: LiteRT broadcasts no more axes than this in every operator.
MAX_BROADCAST_RANK = 4


def has_channel_scales(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


def same_encoding(a: Tensor, b: Tensor) -> bool:
    """Whether a stored value means the same in both tensors, at any position."""
    return a.dtype is b.dtype and same_quantization(a, b) and not has_channel_scales(a)


def only_moves_data(op: DataMovement) -> bool:
    """Whether the operator copies stored values without converting or requantizing them."""
    return all(same_encoding(tensor, op.output) for tensor in (*op.sources, *op.outputs))


def is_elementwise(op: Operator) -> bool:
    """Whether the operator is elementwise, with no per-channel scale to tie it to an axis."""
    return op.is_elementwise and not any(map(has_channel_scales, (*op.node.operands, *op.outputs)))


def is_plain_reshape(op: Operator | None) -> bool:
    return isinstance(op, Reshaping) and not isinstance(op, Densify) and only_moves_data(op)


def match_reshape(g: Editor, tensor: Tensor, *, shared: bool = False) -> Reshaping:
    found = g.match_producer(tensor, Reshaping, shared=shared)
    require(is_plain_reshape(found), "it does more than reshape")
    return found


def extra_unit_axes(longer: Shape, shorter: Shape) -> list[int] | None:
    """Returns the axes of size 1 that `longer` adds, if the shapes differ in nothing else."""
    extra: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (dim,):
            extra.append(axis)
    fits = len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra)
    return extra if fits else None


def reshaped(g: Editor, x: Tensor, shape: Shape) -> Tensor:
    """Reshapes x, even with several dynamic dimensions if one SQUEEZE or EXPAND_DIMS does it."""
    if not can_reshape_to(shape):
        if dropped := extra_unit_axes(x.shape, shape):
            return g.add("SQUEEZE", x, squeeze_dims=tuple(dropped))
        if (added := extra_unit_axes(shape, x.shape)) and len(added) == 1:
            return g.add("EXPAND_DIMS", x, int32(added))
    return g.reshaped(x, shape)


def copy_if_port(g: Editor, old: Tensor, new: Tensor) -> Tensor:
    """Returns `new` to replace `old`, or a copy where both are graph ports and need a name each."""
    are_both_ports = g.is_output(old) and (new in g.inputs or g.is_output(new))
    return identity_copy(g, new) if are_both_ports else new


def identity_copy(g: Editor, x: Tensor) -> Tensor:
    require(can_reshape_to(x.shape), "an output needs it")
    return g.add_reshape(x, x.shape)


def consumer_ops(g: Editor, tensor: Tensor, most: int | None = None) -> list[Operator | None]:
    """Returns the operators that consume a tensor. None stands for one that rules cannot see."""
    nodes = islice(g.consumers(tensor), most)
    return [g.producer(node.outputs[0]) if node.outputs else None for node in nodes]


def can_copy(g: Editor, constant: Tensor) -> bool:
    """Whether a rearranged copy of a constant leaves the model no larger."""
    is_plain = not constant.is_decoded and constant.value is not None
    return is_plain and (constant.size_in_bytes <= SMALL_BYTES or g.has_one_use(constant))


def constant_like(g: Editor, constant: Tensor, value: Array) -> Tensor:
    """Returns a new constant with the quantization of another."""
    return Tensor.constant(g.fresh_name("constant"), value, constant.quantization)
