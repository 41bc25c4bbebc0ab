"""Transposes that merge with each other, with reshapes, or into the operator that reads them."""

from collections.abc import Sequence

from roundel.ir import Dim, Shape, Tensor
from roundel.ir.dims import divide_exactly, product
from roundel.ops.nn.matmul import BatchMatMul, FullyConnected
from roundel.ops.tensor.creation import ShapeOf
from roundel.ops.tensor.reshape_pad import Transpose
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.reshape_helpers import (
    can_copy,
    is_plain_reshape,
    like,
    only_moves,
    reshape_behind,
    standing_for,
)
from roundel.passes.layout.permutation import (
    PROPAGATING,
    Permuted,
    as_turn,
    inverse,
    keeps_element_order,
    materialize,
    transpose_behind,
)

#: A length, and the distance in the first tensor from one of its elements to the next.
_Run = tuple[Dim, Dim]


@rule(f"remove_redundant_transpose {PROPAGATING}", Transpose, use=Use.ALWAYS)
def two_transposes(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(TRANSPOSE(x)) = one TRANSPOSE, or none"""
    first = as_turn(g.producer(op.x)) or decline("its input is not transposed")
    return standing_for(g, op.output, materialize(g, first.then(op.order)))


@rule(f"substitute_transpose_to_reshape {PROPAGATING}", Transpose, use=Use.ALWAYS)
def transposing_ones(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(x) = RESHAPE(x), if only axes of length 1 move"""
    require(keeps_element_order(op.x.shape, op.order), "elements change places")
    return standing_for(g, op.output, g.reshaped(op.x, op.output.shape))


def _joined(runs: Sequence[_Run]) -> list[_Run]:
    joined: list[_Run] = []
    for length, stride in runs:
        if joined and joined[-1][1] == length * stride:
            joined[-1] = joined[-1][0] * length, stride
        elif length != 1:
            joined.append((length, stride))
    return joined


def _runs_by_axis(turn: Permuted, shape: Shape) -> list[list[_Run]]:
    """What each axis is made of once the transposed tensor is reshaped."""
    lengths = turn.source.shape
    left = _joined([(lengths[axis], product(lengths[axis + 1 :])) for axis in turn.order])
    axes: list[list[_Run]] = []
    for dim in shape:
        axes.append([])
        wanted: Dim | None = dim
        while wanted != 1:
            if wanted is None or not left:
                decline("the reshape cuts across an axis")
            length, stride = left.pop(0)
            if rest := divide_exactly(length, wanted):
                left[:0] = [(rest, stride)] * (rest != 1)
                length, stride = wanted, stride * rest
            axes[-1].append((length, stride))
            wanted = divide_exactly(wanted, length)
    return axes


@rule(f"remove_unnecessary_transpose {PROPAGATING}", Transpose, use=Use.ALWAYS)
def transposing_there_and_back(op: Transpose, g: Editor) -> Tensor:
    """TRANSPOSE(RESHAPE(TRANSPOSE(x))) = RESHAPE(x), if the elements end in their first order"""
    first = transpose_behind(g, reshape_behind(g, op.x, shared=True).x, shared=True)
    require(0 not in op.x.shape and op.x.size == first.source.size, "the lengths are not known")
    axes = _runs_by_axis(first, op.x.shape)
    runs = _joined([run for axis in op.order for run in axes[axis]])
    require(len(runs) <= 1 and only_moves(op), "elements change places")
    return standing_for(g, op.output, g.reshaped(first.source, op.output.shape))


@rule(PROPAGATING, ShapeOf, use=Use.DEFAULT)
def shape_of_transposed(op: ShapeOf, g: Editor) -> Tensor:
    """SHAPE(TRANSPOSE(x, order)) = GATHER(SHAPE(x), order)"""
    turn = transpose_behind(g, op.x, shared=True)
    return g.add("GATHER", g.rebuilt(op, turn.source)[0], int32(turn.order))


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def transposed_left_side(op: BatchMatMul, g: Editor) -> Sequence[Tensor]:
    """BATCH_MATMUL(TRANSPOSE(a), b) = BATCH_MATMUL(a, b) with its option to transpose"""
    a, (*batch, rows, columns) = transpose_behind(g, op.lhs)
    require(batch == list(range(a.rank - 2)) and rows > columns, "other axes are transposed")
    require(op.rhs.data is None, "a constant right side is better as FULLY_CONNECTED's weights")
    return g.rebuilt(op, a, op.rhs, adjoint_lhs=not op.adjoint_lhs)


@rule(PROPAGATING, FullyConnected, effect=Effect.ROUNDING, use=Use.ALWAYS)
def transposed_rows(op: FullyConnected, g: Editor) -> Sequence[Tensor]:
    """FC(RESHAPE(TRANSPOSE(x)), w) = FC(RESHAPE(x), w with its columns in the order of x)"""
    is_flattened = is_plain_reshape(g.producer(op.x))
    transposed = reshape_behind(g, op.x).x if is_flattened else op.x
    x, order = transpose_behind(g, transposed)
    still = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    rows, depth = op.weights.static_shape
    block = transposed.shape[still:]
    blocks = divide_exactly(depth, product(block))
    require(isinstance(blocks, int) and blocks, "elements move from one row to another")
    is_plain = can_copy(g, op.weights) and not op.has_shuffled_weights
    require(is_plain, "the weights are shared, or no plain constant")
    rearranged = g.reshaped(x, op.x.shape)
    back = [0, *(1 + axis for axis in inverse(order[still:]))]
    weights = g.constant(op.weights, None).reshape(-1, *transposed.static_shape[still:])
    moved = like(g, op.weights, weights.transpose(back).reshape(rows, depth))
    return g.rebuilt(op, rearranged, moved, *op.node.inputs[2:])
