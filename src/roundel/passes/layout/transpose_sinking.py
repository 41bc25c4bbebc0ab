"""Sinks transposes through the graph until they cancel (transpose sinking, layout propagation).

Many operators work in any order of axes: f(TRANSPOSE(x)) = TRANSPOSE(f(x)), once f's axis
arguments are renumbered. Connected operators of that kind form a region. For each region next to a
transpose, the pass tries the permutations that would cancel a transpose on its boundary, and
rewrites the whole region in the cheapest one if that lowers the cost. So in TRANSPOSE, RELU, ADD of
a constant, inverse TRANSPOSE, both transposes disappear.

Moving a region at a time, and not a node, gets past residual connections, where any single step
would add a transpose. Transposes move in either direction. The driver repeats the pass until
nothing changes, and `rules/transposes.py` merges those that end up adjacent.
"""

from collections.abc import Sequence
from contextlib import suppress

from roundel.ir import Tensor
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.pooling import Pooling
from roundel.ops.nn.resize import Resize
from roundel.ops.nn.transpose_conv import TransposedConvolution
from roundel.ops.tensor.reshape import Transpose
from roundel.ops.tensor.space_to_depth import DepthToSpace, SpaceToDepth
from roundel.passes.engine.editor import Editor, decline
from roundel.passes.engine.registry import Changes
from roundel.passes.engine.reshape_helpers import (
    consumer_ops,
    extra_unit_axes,
    is_plain_reshape,
    match_reshape,
    only_moves_data,
    reshaped,
)
from roundel.passes.engine.rewrite_builder import DeclinedError
from roundel.passes.layout.permutation import (
    TO_NCHW,
    TO_NHWC,
    Order,
    Permuted,
    as_permutation,
    inverse,
    materialize,
)
from roundel.passes.layout.regions import Region, regions

_ON_NHWC_IMAGES = (Convolution, TransposedConvolution, Pooling, Resize, DepthToSpace, SpaceToDepth)
#: A rewrite is rejected if it multiplies the bytes that are transposed by more than this.
_MAX_BYTES_GROWTH = 2


def sink_transposes(g: Editor, *, from_inputs: bool) -> Changes:
    """Permutes each region where that lowers the cost of the transposes on its boundary.

    With `from_inputs`, transposes also move away from the graph's inputs where that costs nothing.
    """
    candidates = (node for node in g.nodes() if node.op in ("TRANSPOSE", "RESHAPE"))
    permutations = [
        node for node in candidates if node.outputs and as_permutation(g.producer(node.outputs[0]))
    ]
    ends = dict.fromkeys(t for node in permutations for t in (node.operands[0], node.outputs[0]))
    is_fixed_point = True
    # The last field of a Cost counts the transposes of graph inputs.
    compared = slice(None) if from_inputs else slice(-1)
    for region in regions(g, ends):
        current_cost = region.cost()
        costs = [(region.cost_if_permuted(order), order) for order in region.candidate_orders()]
        for cost, order in sorted(costs):
            is_less = cost[compared] < current_cost[compared]
            if is_less and cost.bytes_moved <= _MAX_BYTES_GROWTH * current_cost.bytes_moved:
                is_fixed_point = False
                yield from region.permute(order)
                break
    # Any sooner, this could separate two transposes that would have cancelled.
    if is_fixed_point:
        yield from _move_across_unit_reshapes(g)


def _move_across_unit_reshapes(g: Editor) -> Changes:
    """Moves transposes past reshapes that add or drop axes of size 1, to the lower-rank side.

    The transposes around 1-D convolutions then meet the operators that lie between them.
    """
    for output in [n.outputs[0] for n in g.nodes() if n.op == "TRANSPOSE" and n.outputs]:
        if not isinstance(op := g.producer(output), Transpose) or not only_moves_data(op):
            continue
        for attempt in (_before_adding_axes, _after_dropping_axes):
            if op.node in g:
                g.begin(op.node)
                with suppress(DeclinedError):
                    yield attempt(g, op)


def _order_without(order: Order, axes: Sequence[int]) -> Order:
    """Returns the permutation of the remaining axes, renumbered from 0."""
    # Inverting twice replaces each axis by its rank among them.
    return inverse(inverse([axis for axis in order if axis not in axes]))


def _before_adding_axes(g: Editor, op: Transpose) -> dict[Tensor, Tensor]:
    x = match_reshape(g, op.x, shared=True).x
    added = extra_unit_axes(op.x.shape, x.shape) or decline("no axes are added")
    transposed = materialize(g, Permuted(x, _order_without(op.order, added)))
    return {op.output: reshaped(g, transposed, op.output.shape)}


def _after_dropping_axes(g: Editor, op: Transpose) -> dict[Tensor, Tensor]:
    consumer = next(iter(consumer_ops(g, op.output, 1)), None)
    if not consumer or not is_plain_reshape(consumer) or not g.has_one_use(op.output):
        decline("no reshape alone reads it")
    unit_axes = extra_unit_axes(op.output.shape, consumer.output.shape)
    if not unit_axes:
        decline("no axes are dropped")
    dropped = [op.order[axis] for axis in unit_axes]
    shape = tuple(dim for axis, dim in enumerate(op.x.shape) if axis not in dropped)
    transposed = Permuted(reshaped(g, op.x, shape), _order_without(op.order, dropped))
    return {consumer.output: materialize(g, transposed)}


def _is_nhwc(region: Region) -> bool:
    """Whether the transposes or the operators around a region show that it is NHWC already."""
    ends = ((region.entering, TO_NHWC), (region.leaving, TO_NCHW))
    if any(
        permuted.key == Permuted(permuted.source, order).key
        for permutations, order in ends
        for permuted in permutations
    ):
        return True
    return any(isinstance(op, _ON_NHWC_IMAGES) for op in region.neighbours())


def convert_regions_to_nhwc(g: Editor) -> Changes:
    """Permutes every region of rank 4 to NHWC, whatever that costs."""
    images = (t for node in g.nodes() for t in node.operands if t.rank == 4 and t.data is None)
    for region in regions(g, dict.fromkeys(images)):
        if region.rank == 4 and not region.has_conflict and not _is_nhwc(region):
            yield from region.permute(TO_NHWC)
