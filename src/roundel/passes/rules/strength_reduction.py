"""Replaces operators by cheaper ones that do the same work (strength reduction)."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from roundel.ir import DType, Tensor
from roundel.ir.dims import is_static, shape_hint
from roundel.ops import make_node
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.math.reduction import Mean
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.reshape import Reshaping
from roundel.ops.tensor.split import SplitV
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.reshape_helpers import (
    copy_if_port,
    is_plain_reshape,
    match_reshape,
    reshaped,
    same_encoding,
)
from roundel.passes.layout.permutation import match_transpose

#: LiteRT slices no more axes than this.
_MAX_SLICE_RANK = 5


@rule("substitute_splitv_to_split", SplitV, use=Use.DEFAULT)
def splitv_to_split(op: SplitV, g: Editor) -> Sequence[Tensor]:
    """SPLIT_V(x, equal sizes) = SPLIT(x)"""
    whole = op.x.shape[op.split_axis]
    require(len(set(op.lengths)) == 1 and is_static([whole]), "the sizes may differ")
    axis = Tensor.constant(g.fresh_name("axis"), np.array(op.split_axis, np.int32))
    outputs = (replace(tensor, name=g.fresh_name("split")) for tensor in op.outputs)
    return g.add_node(make_node("SPLIT", [axis, op.x], *outputs, num_splits=op.num_splits))


@rule("substitute_gather_to_slice", Gather, for_speed=True)
def entry_to_slice(op: Gather, g: Editor) -> Tensor:
    """GATHER(x, i) = RESHAPE(SLICE(x)), for one constant i"""
    picked, x, axis = g.constant(op.indices, None), op.params, op.indexed_axes.start
    require(picked.size == 1 and x.data is None and not op.batch_dims, "it is no single entry")
    require(x.symbolic_value is None and 1 < x.rank <= _MAX_SLICE_RANK, "it is too small or large")
    length, index = x.shape[axis], int(picked.item())
    require(isinstance(length, int) and 0 <= index < length, "the index may not fit")
    require(same_encoding(x, op.output), "the scales differ")
    begin = int32([index if number == axis else 0 for number in range(x.rank)])
    size = int32([1 if number == axis else -1 for number in range(x.rank)])
    return reshaped(g, g.add("SLICE", x, begin, size), op.output.shape)


@rule("substitute_gather_to_slice", Gather, use=Use.ALWAYS)
def gather_to_slice(op: Gather, g: Editor) -> Tensor:
    """GATHER(x, [i, i + 1, ...]) = SLICE(x)"""
    picked, x, axis = g.constant(op.indices, None), op.params, op.indexed_axes.start
    require(x.data is None and not op.batch_dims, "it is a constant, or in batches")
    require(picked.ndim == 1 and picked.size > 1, "the indices are no list")
    require((np.diff(picked.astype(np.int64)) == 1).all(), "the indices are no range")
    length = x.shape[axis]
    require(isinstance(length, int) and 0 <= picked[0] < picked[-1] < length, "they may not fit")
    require(same_encoding(x, op.output) and x.rank <= _MAX_SLICE_RANK, "SLICE cannot do it")
    if picked.size == length:
        return copy_if_port(g, op.output, x)
    begin = int32([picked[0] if number == axis else 0 for number in range(x.rank)])
    size = int32(with_minus_ones(op.output.shape))
    return g.add("SLICE", x, begin, size)


@rule("fuse_mean_with_mean", Mean, effect=Effect.ROUNDING, use=Use.ALWAYS)
def merge_means(op: Mean, g: Editor) -> Tensor:
    """MEAN(MEAN(x)) = MEAN(x) over the axes of both"""
    first = g.match_producer(op.x, Mean)
    require(op.x.dtype is DType.FLOAT32, "a mean of integers is rounded")
    left = [a for a in range(first.x.rank) if first.keep_dims or a not in first.reduced_axes]
    axes = sorted({*first.reduced_axes, *(left[axis] for axis in op.reduced_axes)})
    mean = g.add("MEAN", first.x, int32(axes), keep_dims=first.keep_dims and op.keep_dims)
    return g.reshaped(mean, op.output.shape)


@rule("substitute_shuffle_to_gather", Reshaping, for_speed=True)
def channel_shuffle_to_gather(op: Reshaping, g: Editor) -> Tensor:
    """RESHAPE(TRANSPOSE(RESHAPE(x))) = GATHER(x), if it shuffles the groups of an image's channels

    Unlike those three operators, a GATHER lets a transpose pass, so the network can stay in NHWC.
    """
    divided, order = match_transpose(g, op.x)
    x = match_reshape(g, divided).x
    require(is_plain_reshape(op) and x.shape == op.output.shape, "the shape changes")
    require(x.rank in (3, 4) and divided.rank >= 3, "it is no image or signal")
    axis = next((n for n, source in enumerate(order) if n != source), 0)
    swapped = (*range(axis), axis + 1, axis, *range(axis + 2, divided.rank))
    require(order == swapped and axis in (1, x.rank - 1), "it does not swap two axes of channels")
    groups = divided.shape[axis : axis + 2]
    is_split = (
        is_static(groups)
        and (*divided.shape[:axis], prod(shape_hint(groups))) == x.shape[: axis + 1]
    )
    require(is_split, "the swapped axes are not the channels")
    indices = np.arange(prod(shape_hint(groups))).reshape(shape_hint(groups)).T
    return g.add("GATHER", x, int32(indices.reshape(-1)), axis=axis)
