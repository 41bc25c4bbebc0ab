"""Layout, as one propagation of transposes through the operators that can follow them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from roundel.ir import Tensor
from roundel.ops.math.reduction import Mean
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.pooling import Pooling
from roundel.ops.nn.resize import Resize
from roundel.ops.nn.transpose_conv import TransposedConvolution
from roundel.ops.tensor.reshape_pad import Transpose
from roundel.ops.tensor.space_to_depth import DepthToSpace, SpaceToDepth
from roundel.passes.engine.editor import Editor, decline
from roundel.passes.engine.registry import Use, rule, sweep
from roundel.passes.engine.reshape_helpers import (
    extra_ones,
    is_plain_reshape,
    only_moves,
    reading,
    reshape_behind,
    reshaped,
)
from roundel.passes.engine.rewrite_builder import DeclinedError
from roundel.passes.layout.permutation import (
    PROPAGATING,
    TO_NCHW,
    TO_NHWC,
    Order,
    Permuted,
    as_turn,
    inverse,
    materialize,
    transpose_behind,
)
from roundel.passes.layout.regions import Region, regions
from roundel.passes.layout.transpose_sinking import as_follower

_ON_NHWC_IMAGES = (Convolution, TransposedConvolution, Pooling, Resize, DepthToSpace, SpaceToDepth)
#: Fewer transposes are no gain if they move more than this many times the bytes.
_MOST_GROWTH = 2
_Changes = Iterator[Mapping[Tensor, Tensor]]


def _propagated(g: Editor, *, from_inputs: bool) -> _Changes:
    candidates = (node for node in g.nodes() if node.op in ("TRANSPOSE", "RESHAPE"))
    turns = [node for node in candidates if node.outputs and as_turn(g.producer(node.outputs[0]))]
    ends = dict.fromkeys(t for node in turns for t in (node.operands[0], node.outputs[0]))
    is_settled, compared = True, slice(None if from_inputs else -1)
    for region in regions(g, ends):
        now = region.cost()
        costs = [(region.cost_if_flipped(order), order) for order in region.promising_orders()]
        for cost, order in sorted(costs):
            is_less = cost[compared] < now[compared]
            if is_less and cost.bytes_moved <= _MOST_GROWTH * now.bytes_moved:
                is_settled = False
                yield from region.flip(order)
                break
    # Any sooner, this could part two transposes that would have cancelled.
    if is_settled:
        yield from _in_fewer_axes(g)


def _in_fewer_axes(g: Editor) -> _Changes:
    """Transposes pass reshapes that add or drop axes of length 1, to the side with fewer axes.

    Those around convolutions in one dimension then meet the operators that lie between them.
    """
    for output in [n.outputs[0] for n in g.nodes() if n.op == "TRANSPOSE" and n.outputs]:
        if not isinstance(op := g.producer(output), Transpose) or not only_moves(op):
            continue
        for attempt in (_before_adding_axes, _after_dropping_axes):
            if op.node in g:
                g.begin(op.node)
                with suppress(DeclinedError):
                    yield attempt(g, op)


def _without(order: Order, axes: Sequence[int]) -> Order:
    """The order of the others, once they are numbered anew."""
    return inverse(inverse([axis for axis in order if axis not in axes]))


def _before_adding_axes(g: Editor, op: Transpose) -> dict[Tensor, Tensor]:
    x = reshape_behind(g, op.x, shared=True).x
    added = extra_ones(op.x.shape, x.shape) or decline("no axes are added")
    return {
        op.output: reshaped(
            g, materialize(g, Permuted(x, _without(op.order, added))), op.output.shape
        )
    }


def _after_dropping_axes(g: Editor, op: Transpose) -> dict[Tensor, Tensor]:
    reader, *_ = *reading(g, op.output, 1), None
    if not reader or not is_plain_reshape(reader) or not g.has_one_use(op.output):
        decline("no reshape alone reads it")
    gone = extra_ones(op.output.shape, reader.output.shape) or decline("no axes are dropped")
    dropped = [op.order[axis] for axis in gone]
    shape = tuple(dim for axis, dim in enumerate(op.x.shape) if axis not in dropped)
    return {
        reader.output: materialize(
            g, Permuted(reshaped(g, op.x, shape), _without(op.order, dropped))
        )
    }


@sweep(PROPAGATING, use=Use.ALWAYS)
def propagating(g: Editor) -> _Changes:
    """f(TRANSPOSE(x)) = TRANSPOSE(f(x)), for whole regions and wherever that saves transposes"""
    return _propagated(g, from_inputs=False)


@sweep("forward_transpose_op")
def forwarding(g: Editor) -> _Changes:
    """f(TRANSPOSE(x)) = TRANSPOSE(f(x)), for whole regions and unless that costs transposes"""
    return _propagated(g, from_inputs=True)


def _is_nhwc(region: Region) -> bool:
    ends = ((region.entering, TO_NHWC), (region.leaving, TO_NCHW))
    if any(turn.key == Permuted(turn.source, order).key for turns, order in ends for turn in turns):
        return True
    return any(isinstance(op, _ON_NHWC_IMAGES) for op in region.neighbours())


@sweep("convert_nchw_to_nhwc", comes_first=True)
def converting(g: Editor) -> _Changes:
    """Operators of rank 4 work in NHWC, between transposes, unless they are seen to already."""
    images = (t for node in g.nodes() for t in node.operands if t.rank == 4 and t.data is None)
    for region in regions(g, dict.fromkeys(images)):
        if region.rank == 4 and not region.is_knotted and not _is_nhwc(region):
            yield from region.flip(TO_NHWC)


@rule("fuse_transpose_with_mean", Mean, use=Use.DEFAULT)
def mean_of_transposed(op: Mean, g: Editor) -> Sequence[Tensor]:
    """MEAN(TRANSPOSE(x), axes) = MEAN(x, the axes that those were)"""
    turn = transpose_behind(g, op.x)
    follower = as_follower(g, op) or decline("its axes cannot be moved")
    return follower.stored_unsigned(g, inverse(turn.order))
