"""Computes a channel shuffle by vector permutes, together with the concatenation before it."""

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.kernels.control import Action
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import concatenate_views, copy_view
from roundel.kernels.view import require_static
from roundel.ops import Operator
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.gather import Gather
from roundel.passes.engine.reshape_helpers import only_moves_data

#: More inputs than this are not interleaved by vectors.
_MAX_INTERLEAVED = 8


class ChannelShuffle(FusedOp):
    """Takes an entry from each group in turn. Its inputs are the groups, or one that has all."""

    name = "CHANNEL_SHUFFLE"
    axis: int
    groups: int

    @classmethod
    def fuse_at(cls, gather: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(gather, Gather) or not (groups := _shuffled_groups(gather)):
            return
        axis, x = gather.indexed_axes.start, gather.params
        joining = dataflow.producer(x) if dataflow.has_one_use(x) else None
        if (
            isinstance(joining, Concatenation)
            and (joining.concat_axis, len(joining.values)) == (axis, groups)
            and groups <= _MAX_INTERLEAVED
            and len({value.shape for value in joining.values}) == 1
            and only_moves_data(joining)
            and not joining.is_activated
            and not joining.node.touches_state
        ):
            fused = cls(gather, [joining], joining.values, gather.outputs)
        else:
            fused = cls(gather, [], [x], gather.outputs)
        fused.axis, fused.groups = axis, groups
        dataflow.fuse(fused)


def _shuffled_groups(op: Gather) -> int | None:
    """Returns the number of groups, if the indices interleave equal parts of the whole axis."""
    indices, length = op.indices.value, op.params.shape[op.indexed_axes.start]
    if indices is None or indices.shape != (length,) or indices.size < 4 or op.batch_dims:
        return None
    size = int(indices[1])
    if not 1 < size < indices.size or indices.size % size or op.params.is_constant:
        return None
    expected = np.arange(indices.size).reshape(-1, size).T.reshape(-1)
    return indices.size // size if (indices == expected).all() and only_moves_data(op) else None


@lowers(ChannelShuffle, layouts=Layouts.BORDERED)
def channel_shuffle(op: ChannelShuffle, context: LoweringContext) -> list[Action]:
    axis, sources = op.axis, list(map(context.view, op.node.operands))
    size = require_static(op.output.shape[axis]) // op.groups
    output = context.view(op.output).divided(axis, size, op.groups)
    if len(sources) == 1:
        order = [*range(axis), axis + 1, axis, *range(axis + 2, output.rank)]
        return copy_view(sources[0].divided(axis, op.groups, size).transposed(order), output)
    pairs = [(x.expanded(axis + 1), output.sliced(axis + 1, n, 1)) for n, x in enumerate(sources)]
    return concatenate_views(context, pairs, output, axis + 1)
