"""Operators that find the greatest or least elements."""

from roundel.ir.dims import product
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT
from roundel.kernels.indexing.top_k import TopK
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, Site, lowers
from roundel.kernels.reductions.arg_extreme import ArgExtreme
from roundel.kernels.reductions.fold import Fold
from roundel.ops.math import top_k as ranking


@lowers(ranking.ArgMax, ranking.ArgMin, layouts=Layouts.FLIPPED)
def arg_extreme(op: ranking.ArgExtreme, site: Site) -> list[Kernel]:
    outer, _, inner = op.in_three
    x = site.view(op.x).reshaped(op.in_three).transposed([0, 2, 1])
    output = Epilogue(site.view(op.output).reshaped([outer, inner]))
    return [ArgExtreme(x, output, Fold.MAX if op.seeks_greatest else Fold.MIN)]


@lowers(ranking.TopK, layouts=Layouts.FLIPPED, any_sizes=True)
def top_k(op: ranking.TopK, site: Site) -> list[Kernel]:
    rows = product(op.x.shape[:-1])
    x, values, indices = (site.view(t).reshaped([rows, t.shape[-1]]) for t in (op.x, *op.outputs))
    return [TopK.of(x, Epilogue.of(values, rescaled(RESULT, op.x, op.output)), indices)]
