"""Registers the layout passes. `passes/layout/transpose_sinking.py` has their algorithm."""

from collections.abc import Sequence

from roundel.ir import Tensor
from roundel.ops.math.reduction import Mean
from roundel.passes.engine.editor import Editor, decline
from roundel.passes.engine.registry import Changes, Use, rule, sweep
from roundel.passes.layout.permutable import as_permutable
from roundel.passes.layout.permutation import (
    TRANSPOSE_PASSES,
    inverse,
    match_transpose,
)
from roundel.passes.layout.transpose_sinking import (
    convert_regions_to_nhwc,
    sink_transposes,
)


@sweep(TRANSPOSE_PASSES, use=Use.ALWAYS)
def propagate_transposes(g: Editor) -> Changes:
    """f(TRANSPOSE(x)) = TRANSPOSE(f(x)), for whole regions and wherever that saves transposes"""
    return sink_transposes(g, from_inputs=False)


@sweep("forward_transpose_op")
def forward_transposes(g: Editor) -> Changes:
    """f(TRANSPOSE(x)) = TRANSPOSE(f(x)), for whole regions and unless that costs transposes"""
    return sink_transposes(g, from_inputs=True)


@sweep("convert_nchw_to_nhwc", comes_first=True)
def convert_to_nhwc(g: Editor) -> Changes:
    """Operators of rank 4 work in NHWC, between transposes, unless they visibly do already."""
    return convert_regions_to_nhwc(g)


@rule("fuse_transpose_with_mean", Mean, use=Use.DEFAULT)
def mean_of_transposed(op: Mean, g: Editor) -> Sequence[Tensor]:
    """MEAN(TRANSPOSE(x), axes) = MEAN(x, the axes that those were)"""
    permuted = match_transpose(g, op.x)
    permutable = as_permutable(g, op) or decline("its axes cannot be moved")
    return permutable.rebuild_permuted(g, inverse(permuted.order))
