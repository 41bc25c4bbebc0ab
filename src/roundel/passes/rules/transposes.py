"""Merges transposes with each other, with reshapes, or into the operator that consumes them."""

from collections.abc import Sequence

from roundel.ir import Tensor
from roundel.ir.dims import divide_exactly, product
from roundel.ops.nn.matmul import BatchMatMul, FullyConnected
from roundel.ops.tensor.creation import ShapeOf
from roundel.ops.tensor.reshape import Transpose
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.reshape_helpers import (
    can_copy,
    constant_like,
    copy_if_port,
    is_plain_reshape,
    match_reshape,
    only_moves_data,
)
from roundel.passes.layout.permutation import (
    TRANSPOSE_PASSES,
    Permuted,
    as_permutation,
    inverse,
    keeps_element_order,
    match_transpose,
    materialize,
)
from roundel.passes.layout.runs import transposed_runs


@rule(f"remove_redundant_transpose {TRANSPOSE_PASSES}", Transpose, use=Use.ALWAYS)
def merge_transposes(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(TRANSPOSE(x)) = one TRANSPOSE, or none"""
    first = as_permutation(g.producer(op.x)) or decline("its input is not transposed")
    return copy_if_port(g, op.output, materialize(g, first.then(op.order)))


@rule(f"substitute_transpose_to_reshape {TRANSPOSE_PASSES}", Transpose, use=Use.ALWAYS)
def transpose_to_reshape(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(x) = RESHAPE(x), if only axes of size 1 move"""
    require(keeps_element_order(op.x.shape, op.order), "elements change places")
    return copy_if_port(g, op.output, g.reshaped(op.x, op.output.shape))


@rule(f"remove_unnecessary_transpose {TRANSPOSE_PASSES}", Transpose, use=Use.ALWAYS)
def remove_transpose_pair(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(RESHAPE(TRANSPOSE(x))) = RESHAPE(x), if the elements end in their first order"""
    first = match_transpose(g, match_reshape(g, op.x, shared=True).x, shared=True)
    require(0 not in op.x.shape and op.x.size == first.source.size, "the dimensions are not known")
    runs = transposed_runs([first, Permuted(op.x, op.order)])
    if runs is None:
        decline("the reshape cuts across an axis")
    require(len(runs) <= 1 and only_moves_data(op), "elements change places")
    return copy_if_port(g, op.output, g.reshaped(first.source, op.output.shape))


@rule(TRANSPOSE_PASSES, ShapeOf, use=Use.DEFAULT)
def shape_of_transposed(op: ShapeOf, g: Editor) -> Tensor:
    """SHAPE(TRANSPOSE(x, order)) = GATHER(SHAPE(x), order)"""
    permuted = match_transpose(g, op.x, shared=True)
    return g.add("GATHER", g.rebuilt(op, permuted.source)[0], int32(permuted.order))


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def transposed_left_side(op: BatchMatMul, g: Editor) -> Sequence[Tensor]:
    """BATCH_MATMUL(TRANSPOSE(a), b) = BATCH_MATMUL(a, b) with its option to transpose"""
    a, (*batch, rows, columns) = match_transpose(g, op.lhs)
    require(batch == list(range(a.rank - 2)) and rows > columns, "other axes are transposed")
    require(op.rhs.data is None, "a constant right side is better as FULLY_CONNECTED's weights")
    return g.rebuilt(op, a, op.rhs, adjoint_lhs=not op.adjoint_lhs)


@rule(TRANSPOSE_PASSES, FullyConnected, effect=Effect.ROUNDING, use=Use.ALWAYS)
def transposed_rows(op: FullyConnected, g: Editor) -> Sequence[Tensor]:
    """FC(RESHAPE(TRANSPOSE(x)), w) = FC(RESHAPE(x), w with its columns in the order of x)"""
    is_flattened = is_plain_reshape(g.producer(op.x))
    transposed = match_reshape(g, op.x).x if is_flattened else op.x
    x, order = match_transpose(g, transposed)
    first_moved = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    rows, depth = op.weights.static_shape
    block = transposed.shape[first_moved:]
    blocks = divide_exactly(depth, product(block))
    require(isinstance(blocks, int) and blocks, "elements move from one row to another")
    is_plain = can_copy(g, op.weights) and not op.has_shuffled_weights
    require(is_plain, "the weights are shared, or no plain constant")
    rearranged = g.reshaped(x, op.x.shape)
    restoring_order = [0, *(1 + axis for axis in inverse(order[first_moved:]))]
    weights = g.constant(op.weights, None).reshape(-1, *transposed.static_shape[first_moved:])
    moved = constant_like(g, op.weights, weights.transpose(restoring_order).reshape(rows, depth))
    return g.rebuilt(op, rearranged, moved, *op.node.inputs[2:])
