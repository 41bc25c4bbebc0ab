"""Lowers pruned 1x1 float convolutions to a sparse-dense matrix product (SpMM)."""

from collections.abc import Sequence

from roundel.kernels.control import Action
from roundel.kernels.conv.sparse import sparse
from roundel.kernels.lowering.nn.convolution import conv_operands, window_of
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.weighted import Arithmetic


def _is_pointwise_float(op: Conv2D) -> bool:
    return op.arithmetic is Arithmetic.FLOAT and op.weights.shape[1:3] == (1, 1)


@lowering_candidate(Conv2D, priority=10, when=_is_pointwise_float)
def sparse_convolution(op: Conv2D, context: LoweringContext) -> Sequence[Action] | None:
    if context.target.options.strict:
        return None
    layer = conv_operands(op, context)
    return sparse(context.target, window_of(op, context, layer.x), layer.gemm, layer.epilogue)
