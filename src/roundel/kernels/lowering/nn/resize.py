"""Lowers nearest-neighbor and bilinear resizes, by tables of indices and weights.

The tables of an axis are constants if its sizes are fixed, and otherwise a kernel fills them.
"""

from typing import NamedTuple

import numpy as np

from roundel.ir import Dim, DType
from roundel.ir.dims import divide_exactly, is_static, product, size_hint
from roundel.kernels.arithmetic.float_fallback import round_to_output, subtract_zero_point
from roundel.kernels.arithmetic.rescale import rescaled
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT
from roundel.kernels.images.flat_rows import by_flat_rows, has_few_channels
from roundel.kernels.images.resize import Bilinear, Nearest
from roundel.kernels.images.resize_rows import (
    MAX_UNROLLED_VECTORS,
    BilinearByRows,
    FillRowTaps,
    NearestByRows,
    RowTaps,
)
from roundel.kernels.images.resize_tables import FillResizeTables
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target
from roundel.ops.nn.resize import WEIGHT_BITS, Resize, ResizeBilinear, ResizeNearestNeighbor

#: A byte times two weights with this many bits of fraction is exact in float32, as are the sums.
_EXACT_WEIGHT_BITS = 7
#: Enlarging by one of these gives coordinates that are exact in float32.
_EXACT_FACTORS = tuple(1 << bits for bits in range(_EXACT_WEIGHT_BITS))
#: Fewer output rows do not repay tables with an entry for each element.
_MIN_ROWS = 8


class _Tables(NamedTuple):
    indices: View
    weights: View | None
    #: The kernels that fill them.
    setup: list[Kernel]


def _is_fixed(op: Resize, axis: int) -> bool:
    return is_static([op.x.shape[axis], op.output.shape[axis]])


def _tables(op: Resize, axis: int, weight_type: DType | None = None) -> _Tables:
    if _is_fixed(op, axis):
        inputs, weights = op.taps(axis)
        if weight_type is DType.INT32 and weights.dtype.kind == "f":
            weights = np.ldexp(weights, WEIGHT_BITS).astype(np.int32)
        indices = View.constant(np.atleast_2d(inputs).astype(np.uint32))
        return _Tables(indices, View.constant(weights) if weight_type else None, [])
    # The taps of an output lie side by side, so that their distance is a constant.
    shape = op.output.shape[axis], 2 if weight_type else 1
    views = (
        View.scratch(DType.UINT32, shape).adjoint(),
        View.scratch(weight_type, shape).adjoint() if weight_type else None,
    )
    fill = FillResizeTables(op.x.shape[axis], op.align_corners, op.half_pixel_centers, *views)
    return _Tables(*views, [fill])


def _has_exact_weights(op: ResizeBilinear, axis: int) -> bool:
    if _is_fixed(op, axis):
        return not (op.taps(axis).weights * 2**_EXACT_WEIGHT_BITS % 1).any()
    factor = divide_exactly(op.output.shape[axis], op.x.shape[axis])
    return not op.align_corners and factor in _EXACT_FACTORS


def _row_taps(op: Resize, x: View, columns: _Tables, target: Target) -> FillRowTaps | None:
    """Returns None unless vectors should run along the rows."""
    if not has_few_channels(x, target) or size_hint(product(op.output.shape[:2])) < _MIN_ROWS:
        return None
    channels = require_static(x.shape[3])
    return RowTaps.filled(columns.indices, columns.weights, channels, target.isa.lanes)


def _line_length(x: View, target: Target) -> Dim:
    """Whole vectors are read from a line, so a few spare ones follow its pixels."""
    spare = MAX_UNROLLED_VECTORS if has_few_channels(x, target) else 1
    return x.shape[2] * x.shape[3] + spare * target.isa.lanes


def _as_repetition(op: ResizeNearestNeighbor, x: View, epilogue: Epilogue) -> Copy | None:
    """Returns a strided copy, if the resize only repeats each pixel a power of two times."""
    output = epilogue.output
    if op.align_corners or epilogue.expression is not RESULT:
        return None
    for axis in (2, 1):
        factor = divide_exactly(output.shape[axis], x.shape[axis]) if x.shape[axis] != 0 else None
        if factor is None or factor not in _EXACT_FACTORS:
            return None
        x, output = x.expanded(axis + 1), output.divided(axis, x.shape[axis], factor)
    return Copy.of(x, output)


@lowers(ResizeNearestNeighbor, layouts=Layouts.BORDERED, fuses_epilogue=always, shape_generic=True)
def nearest_neighbor(op: ResizeNearestNeighbor, context: LoweringContext) -> list[Kernel]:
    epilogue = context.epilogue(rescaled(RESULT, op.x, op.output))
    x, rows, columns = context.view(op.x), _tables(op, 1), _tables(op, 2)
    if has_few_channels(x, context.target) and (repeating := _as_repetition(op, x, epilogue)):
        return [repeating]
    setup, tables = [*rows.setup, *columns.setup], (rows.indices, columns.indices)
    if not (fill := _row_taps(op, x, columns, context.target)):
        return [*setup, Nearest(x, epilogue, *tables)]
    dtype = DType.FLOAT32 if x.element.is_float else DType.INT32
    line = View.scratch(dtype, (_line_length(x, context.target),))
    resize = by_flat_rows(epilogue, dtype, lambda e: NearestByRows(x, e, *tables, fill.taps, line))
    return [*setup, fill, *resize]


@lowers(ResizeBilinear, layouts=Layouts.BORDERED, fuses_epilogue=always, shape_generic=True)
def bilinear(op: ResizeBilinear, context: LoweringContext) -> list[Kernel]:
    result = (
        round_to_output(subtract_zero_point(op.x), op.output, unit=op.x.scale)
        if op.rescales
        else RESULT
    )
    is_exact = _has_exact_weights(op, 1) and _has_exact_weights(op, 2)
    needs_two_lines = op.rescales or (op.x.dtype is DType.UINT8 and not is_exact)
    # Where no float is rounded, fixed point gives the same, and a small core may have no FPU.
    avoids_floats = (
        op.x.dtype is DType.UINT8
        and not needs_two_lines
        and context.target.options.minimize_ram
        and _is_fixed(op, 1)
        and _is_fixed(op, 2)
    )
    weight_type = DType.INT32 if op.in_fixed_point or avoids_floats else DType.FLOAT32
    rows, columns = _tables(op, 1, weight_type), _tables(op, 2, weight_type)
    assert rows.weights and columns.weights
    x, epilogue, target = context.view(op.x), context.epilogue(result), context.target
    lines = View.scratch(weight_type, (2 if needs_two_lines else 1, _line_length(x, target)))
    setup = [*rows.setup, *columns.setup]
    fields = rows.indices, columns.indices, rows.weights, columns.weights, lines, not op.rescales
    if not (fill := _row_taps(op, x, columns, target)):
        return [*setup, Bilinear(x, epilogue, *fields)]
    dtype = DType.FLOAT32 if x.element.is_float or op.rescales else DType.INT32
    resize = by_flat_rows(epilogue, dtype, lambda e: BilinearByRows(x, e, *fields, fill.taps))
    return [*setup, fill, *resize]
