"""Lowers gathers and products on binary-coded (BCQ) matrices, by dequantizing their bit planes.

A product with constant codes is a fused pattern (`compiler/patterns`), and never comes here.
"""

import numpy as np

from roundel.ir import Array, DType, Symbol
from roundel.ir.dims import ceil_div, product
from roundel.kernels.arithmetic.formulas import add, subtract
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Formula
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.indexing import flat_indices, gather_rows, gather_slices
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.lang import Value, select
from roundel.lang.targets import Isa
from roundel.ops.nn.bcq import WORD_BITS, BcqFullyConnected, BcqGather, BcqMatrix


@Formula
def _with_plane(_: Isa, total: Value, scale: Value, word: Value, bit: Value) -> Value:
    return total + select(((word >> bit) & 1).not_equal(0), scale, -scale)


def _add_plane(total: View, scale: View, word: View) -> Map:
    bits = View.constant(np.arange(WORD_BITS, dtype=np.int32))
    return Map.of(Epilogue.of(total, _with_plane(total, scale, word, bits)))


def _dequantize_matrix(matrix: BcqMatrix, context: LoweringContext) -> tuple[View, list[Action]]:
    words = ceil_div(matrix.columns, WORD_BITS)
    expanded = View.scratch(DType.FLOAT32, (matrix.rows, words, WORD_BITS))
    plane = Symbol("plane")
    actions: list[Action] = [Copy.filling(expanded, 0)] if matrix.rows else []
    for first_row, rows, first_plane, planes in filter(lambda c: c.rows, matrix.clusters()):
        first = first_plane + plane.dim
        scale = context.view(matrix.scales).restrided((rows, 1, 1), (planes, 0, 0), first)
        word = context.view(matrix.binary).restrided(
            (rows, words, 1), (planes * words, 1, 0), first * words
        )
        total = expanded.sliced(0, first_row, rows)
        actions.append(Repeat(plane, planes, [_add_plane(total, scale, word)]))
    return expanded.restrided((matrix.rows, matrix.columns), (words * WORD_BITS, 1)), actions


@lowers(BcqFullyConnected)
def fully_connected(op: BcqFullyConnected, context: LoweringContext) -> list[Action]:
    weights, actions = _dequantize_matrix(op.matrix, context)
    bias = context.view(op.bias).reshaped(weights.shape[:1]) if op.bias else None
    # Both x and the output have the batch last.
    x, output = (View.scratch(DType.FLOAT32, t.shape[::-1]) for t in (op.x, op.output))
    transposed = context.view(op.x).transposed([1, 0])
    operands = GemmOperands(as_filters(weights), bias, op.bounds)
    return [
        *actions,
        # x + (x - x) turns an infinity into NaN, as the operator defines.
        Map.of(Epilogue.of(x, add(transposed, subtract(transposed, transposed)))),
        *matmul(context.target, x, operands, lambda sums: Epilogue.of(output, sums)),
        Copy.of(output.transposed([1, 0]), context.view(op.output)),
    ]


def _gather_constant_rows(
    op: BcqGather, context: LoweringContext, scales: Array, binary: Array
) -> list[Action]:
    """Dequantizes only the selected rows. A row with fewer bit planes gets zero ones."""
    matrix, count = op.matrix, product(op.indices.shape)
    bits, firsts = matrix.planes_by_row()
    max_planes, words = int(bits.max()), binary.shape[1]
    indices = context.view(op.indices).reshaped([count, 1])
    offsets, actions = flat_indices(indices, (matrix.rows,), 0, op.fault)
    if (bits == max_planes).all():
        tables = scales.reshape(-1, max_planes), binary.reshape(-1, max_planes * words)
    else:
        planes = np.arange(max_planes) + firsts[:, np.newaxis]
        planes[np.arange(max_planes) >= bits[:, np.newaxis]] = len(scales)
        offsets = gather_rows(View.constant(planes.astype(np.uint32)), offsets, actions)
        offsets = offsets.reshaped([count * max_planes])
        tables = np.pad(scales, (0, 1))[:, np.newaxis], np.pad(binary, [(0, 1), (0, 0)])
    scale_rows, word_rows = (
        gather_rows(View.constant(table), offsets, actions) for table in tables
    )
    plane, total = Symbol("plane"), View.scratch(DType.FLOAT32, (count, words, WORD_BITS))
    scale = scale_rows.restrided((count, 1, 1), (max_planes, 0, 0), plane.dim)
    word = word_rows.restrided((count, words, 1), (max_planes * words, 1, 0), plane.dim * words)
    decoded = total.restrided((count, matrix.columns), (words * WORD_BITS, 1))
    return [
        *actions,
        Copy.filling(total, 0),
        Repeat(plane, max_planes, [_add_plane(total, scale, word)]),
        Copy.of(decoded, context.view(op.output).reshaped(decoded.shape)),
    ]


@lowers(BcqGather)
def gather(op: BcqGather, context: LoweringContext) -> list[Action]:
    scales, binary = op.scales.value, op.binary.value
    if scales is not None and binary is not None and scales.size and not op.axis:
        return _gather_constant_rows(op, context, scales, binary)
    matrix, actions = _dequantize_matrix(op.matrix, context)
    params = matrix.expanded(2) if op.axis else matrix.expanded(0)
    outer, length, inner = params.shape
    picks = product(op.indices.shape)
    indices = context.view(op.indices).reshaped([picks, 1])
    offsets, locating = flat_indices(indices, (length,), op.axis, op.fault)
    output = context.view(op.output).reshaped([1, outer, picks, inner])
    return [*actions, *locating, *gather_slices(params.expanded(0), offsets.expanded(0), output)]
