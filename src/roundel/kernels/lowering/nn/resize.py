"""Lowers nearest-neighbor and bilinear resizes, by precomputed tables of indices and weights."""

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.arithmetic.float_fallback import round_to_output, subtract_zero_point
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.expression import RESULT
from roundel.kernels.images.resize import Bilinear, Nearest
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.view import View, require_static
from roundel.ops.nn.resize import (
    WEIGHT_BITS,
    Resize,
    ResizeBilinear,
    ResizeNearestNeighbor,
    ResizeTaps,
)

#: A byte times two weights with this many bits of fraction is exact in float32, as are the sums.
_EXACT_WEIGHT_BITS = 7


def _image(op: Resize, context: LoweringContext) -> View:
    batch, height, width, depth = op.x.shape
    image = context.view(op.x)
    # The tables are made for one size.
    return image.restrided(
        (batch, require_static(height), require_static(width), depth), image.strides
    )


def _table(inputs: Array) -> View:
    return View.constant(np.atleast_2d(inputs).astype(np.uint32))


@lowers(ResizeNearestNeighbor, layouts=Layouts.BORDERED, fuses_epilogue=always)
def nearest_neighbor(op: ResizeNearestNeighbor, context: LoweringContext) -> list[Kernel]:
    epilogue = context.epilogue(rescaled(RESULT, op.x, op.output))
    return [Nearest(_image(op, context), epilogue, _table(op.sources(1)), _table(op.sources(2)))]


@lowers(ResizeBilinear, layouts=Layouts.BORDERED, fuses_epilogue=always)
def bilinear(op: ResizeBilinear, context: LoweringContext) -> list[Kernel]:
    result = (
        round_to_output(subtract_zero_point(op.x), op.output, unit=op.x.scale)
        if op.rescales
        else RESULT
    )
    ends = _image(op, context), context.epilogue(result)
    rows, columns = op.taps(1), op.taps(2)
    is_exact = not any((t.weights * 2**_EXACT_WEIGHT_BITS % 1).any() for t in (rows, columns))
    if (
        op.x.dtype is DType.UINT8
        and is_exact
        and context.target.options.minimize_ram
        and not op.rescales
    ):
        # No float is rounded, so fixed point gives the same, and a small core may have no FPU.
        rows, columns = (
            ResizeTaps(t.inputs, np.ldexp(t.weights, WEIGHT_BITS).astype(np.int32))
            for t in (rows, columns)
        )
    weights = View.constant(rows.weights), View.constant(columns.weights)
    needs_two_lines = op.rescales or (op.x.dtype is DType.UINT8 and not is_exact)
    length = op.x.shape[2] * op.x.shape[3] + context.target.isa.lanes
    lines = View.scratch(weights[0].dtype, (2 if needs_two_lines else 1, length))
    indices = _table(rows.inputs), _table(columns.inputs)
    return [Bilinear(*ends, *indices, *weights, lines, rounds=not op.rescales)]
