"""Folds constants by running their nodes in the reference interpreter."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from roundel import reference
from roundel.errors import RoundelError
from roundel.ir import Array, Tensor
from roundel.ir.dims import is_static
from roundel.ops import Operator
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.math.conversion import Cast, Dequantize
from roundel.ops.math.division import Div
from roundel.ops.math.elementwise import Add, AddV2, Mul
from roundel.ops.nn.convolution import DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.tensor.creation import Fill, OneHot, Range, Rank, ShapeOf, ShapeQuery
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.reshape import Densify, Reshape, Squeeze
from roundel.ops.tensor.scatter import SparseToDense
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.tile_reverse import BroadcastTo, Tile
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import Use, rule
from roundel.passes.engine.reshape_helpers import MAX_CONSUMERS_SCANNED, SMALL_BYTES
from roundel.passes.simplify import feeds_smaller_constant

#: A compressed constant of up to this many bytes is a coefficient, not weights, and so is folded.
_SCALAR_BYTES = 8
_MAX_BYTES = 1 << 30
_MAX_MASK_BYTES = 1 << 20
#: The operators that each pass folds however large the result.
_FOLDED_BY_NAME: dict[str, tuple[type[Operator], ...]] = {
    "fold_constants": (Fill, Tile, BroadcastTo, Range, OneHot),
    "fold_add_v2": (AddV2,),
    "fold_cast": (Cast,),
    "fold_densify": (Densify,),
    "fold_dequantize": (Dequantize,),
    "fold_dwconv": (DepthwiseConv2D,),
    "fold_fully_connected": (FullyConnected,),
    "fold_gather": (Gather,),
    "fold_mul": (Mul,),
    "fold_reshape": (Reshape,),
    "fold_sparse_to_dense": (SparseToDense,),
    "fold_squeeze": (Squeeze,),
}


def _result_bytes(op: Operator) -> int:
    """Declines unless the inputs are constants that the operator accepts."""
    is_constant = all(t.data is not None and not t.is_encoded for t in op.node.operands)
    require(is_constant, "an input is no constant")
    try:
        return sum(tensor.size_in_bytes for tensor in reference.prepare(op.node).outputs)
    except (RoundelError, ShapeUndecidedError) as error:
        decline(f"it fails when it runs: {error}")


def _evaluate(op: Operator) -> list[Tensor]:
    try:
        results = reference.evaluate(op.node)
    except RoundelError as error:
        decline(f"it fails when it runs: {error}")
    return [reference.with_value(*both) for both in zip(op.outputs, results, strict=True)]


def _has_other_uses(tensor: Tensor, op: Operator, g: Editor) -> bool:
    return any(
        consumer.op != op.node.op for consumer in islice(g.consumers(tensor), MAX_CONSUMERS_SCANNED)
    )


@rule(" ".join(_FOLDED_BY_NAME), Operator, use=Use.DEFAULT, any_shape=True)
def fold(op: Operator, g: Editor) -> Sequence[Tensor]:
    """f(constants) = a constant, unless that makes the model larger"""
    size, operands = _result_bytes(op), op.node.operands
    if isinstance(op, Dequantize | Densify) or any(t.is_decoded for t in operands):
        require(size <= _SCALAR_BYTES, "compressed weights stay compressed")
    elif size > SMALL_BYTES:
        freed = sum(t.size_in_bytes for t in set(operands) if not _has_other_uses(t, op, g))
        pays = size <= freed + SMALL_BYTES or feeds_smaller_constant(op.node, freed, g.consumers)
        require(pays, "the model would grow")
    return _evaluate(op)


@rule("fold_masks", Operator, for_speed=True)
def fold_mask(op: Operator, g: Editor) -> Sequence[Tensor]:
    """f(constants) = a constant of up to 1 MiB, if f is elementwise or a reshape, as for a mask"""
    require(all(t.data is not None for t in op.node.operands), "an input is no constant")
    require(op.is_elementwise or isinstance(op, Reshape), "it is not elementwise")
    is_compressed = isinstance(op, Dequantize | Cast) or any(t.is_decoded for t in op.node.operands)
    require(not is_compressed, "compressed weights stay compressed")
    require(_result_bytes(op) <= _MAX_MASK_BYTES, "the result is too large")
    return _evaluate(op)


def fold_any_size(op: Operator, g: Editor) -> Sequence[Tensor]:
    """If asked for by name: the pass's own operators are folded whatever the size."""
    require(_result_bytes(op) <= _MAX_BYTES, f"the result is over {_MAX_BYTES >> 30} GiB")
    return _evaluate(op)


for _name, _roots in _FOLDED_BY_NAME.items():
    rule(_name, *_roots, any_shape=True)(fold_any_size)


@rule("fold_dequantize", Dequantize)
def dequantize_table(op: Dequantize, g: Editor) -> Tensor:
    """DEQUANTIZE(GATHER(constant, i)) = GATHER(DEQUANTIZE(constant), i)"""
    gather = g.match_producer(op.x, Gather, shared=True)
    table = gather.params
    if table.value is None:
        decline("the table is no constant")
    require(not op.x.is_quantized or op.x.scales.size == 1, "it has a scale for each channel")
    require(4 * table.value.size <= _MAX_BYTES, f"the result is over {_MAX_BYTES >> 30} GiB")
    floats = Tensor.constant(g.fresh_name("table"), op.convert(table.value))
    return g.add("GATHER", floats, gather.indices, axis=gather.axis, batch_dims=gather.batch_dims)


def _numbers(numbers: Array | Sequence[object] | int, like: Tensor) -> Tensor:
    return reference.with_value(like, np.array(numbers).astype(like.dtype.numpy))


@rule("fold_shape fold_constants", ShapeQuery, use=Use.DEFAULT)
def fold_shape_or_rank(op: ShapeQuery, g: Editor) -> Tensor:
    """RANK(x), and SHAPE(x) of a static shape = a constant"""
    if isinstance(op, Rank):
        return _numbers(op.x.rank, op.output)
    require(is_static(op.x.shape), "the shape is dynamic")
    return _numbers(op.x.shape, op.output)


@rule("fold_shape fold_constants", Gather, Slice, StridedSlice, use=Use.DEFAULT)
def fold_static_dims(op: Gather | Slice | StridedSlice, g: Editor) -> Tensor:
    """SHAPE(x)[i] = a constant, if those dimensions are static"""
    whole, *indices = op.node.operands
    shape = g.match_producer(whole, ShapeOf, shared=True).x.shape
    require(all(t.value is not None for t in indices), "the entries are chosen at run time")
    marked = _numbers(with_minus_ones(shape), whole)
    (picked,) = _evaluate(type(op)(op.node.rewired({whole: marked})))
    require((g.constant(picked, None) >= 0).all(), "a dimension is dynamic")
    return picked


@rule("fold_shape fold_constants", Reshape, use=Use.ALWAYS, any_shape=True)
def fold_reshape_target(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(x, a computed shape with one dynamic dimension) = RESHAPE(x, a constant with -1)"""
    require(op.unknown_shape_inputs and g.is_decided(op.node), "there is nothing to work out")
    wanted = with_minus_ones(op.output.shape)
    require(wanted.count(-1) <= 1 and 0 not in wanted, "more than one dimension is dynamic")
    return g.rebuilt(op, op.x, np.array(wanted, np.int32), new_shape=wanted)[0]


@rule("expand_broadcast_const", Add, Mul, Div)
def expand_constant(op: Add | Mul | Div, g: Editor) -> Sequence[Tensor]:
    """x + c = x + BROADCAST_TO(c), and likewise for MUL and DIV"""
    require(is_static(op.output.shape), "the shape is dynamic")
    require(0 < op.output.size_in_bytes <= _MAX_BYTES, "the result is empty or too large")
    small = [t for t in (op.a, op.b) if t.data is not None and t.shape != op.output.shape]
    require(small, "no constant is broadcast")
    full = np.broadcast_to(g.constant(small[0], None), op.output.static_shape)
    expanded = Tensor.constant(g.fresh_name("constant"), full, small[0].quantization)
    return g.rebuilt(op, *(expanded if t is small[0] else t for t in (op.a, op.b)))
