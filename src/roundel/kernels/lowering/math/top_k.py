"""Lowers ARG_MAX, ARG_MIN and TOPK_V2."""

from roundel.ir.dims import product
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT
from roundel.kernels.indexing.short_top_k import fastest_top_k
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.reductions.arg_extreme import ArgExtreme
from roundel.kernels.reductions.fold import ReduceOp
from roundel.ops.math import top_k as ranking


@lowers(ranking.ArgMax, ranking.ArgMin, layouts=Layouts.UNSIGNED)
def arg_extreme(op: ranking.ArgMinMax, context: LoweringContext) -> list[Kernel]:
    outer, _, inner = op.outer_axis_inner
    x = context.view(op.x).reshaped(op.outer_axis_inner).transposed([0, 2, 1])
    output = Epilogue(context.view(op.output).reshaped([outer, inner]))
    return [ArgExtreme(x, output, ReduceOp.MAX if op.finds_max else ReduceOp.MIN)]


@lowers(ranking.TopK, layouts=Layouts.UNSIGNED, shape_generic=True)
def top_k(op: ranking.TopK, context: LoweringContext) -> list[Kernel]:
    rows = product(op.x.shape[:-1])
    x, values, indices = (
        context.view(t).reshaped([rows, t.shape[-1]]) for t in (op.x, *op.outputs)
    )
    epilogue = Epilogue.of(values, rescaled(RESULT, op.x, op.output))
    return [fastest_top_k(context.target, x, epilogue, indices)]
