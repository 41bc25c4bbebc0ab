"""Replaces TensorFlow operators that files carry as custom ones by builtin operators."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import is_static
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.shapes import Padding, WindowAxis, broadcast
from roundel.ops.math.elementwise import AddV2
from roundel.ops.math.reduction import All
from roundel.ops.math.unary import Erf
from roundel.ops.nn.instance_norm import FusedBatchNorm
from roundel.ops.nn.matmul import BatchMatMulV2, MatMul
from roundel.ops.nn.pooling import MaxPoolWithArgmax
from roundel.ops.tensor.diagonals import MatrixBandPart
from roundel.ops.tensor.split import CustomSplitV
from roundel.ops.tensor.tile_reverse import BroadcastTo, CustomBroadcastTo
from roundel.passes.engine.affine import require_float
from roundel.passes.engine.build_helpers import floats, int32, transposed, vector
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import Changes, Effect, Use, rule, sweep

#: erf(x) = tanh(x * p(x * x)) within a relative 1e-7. The coefficients of p, highest first.
_ERF = (
    1.41852055e-7,
    -5.66847201e-6,
    8.76373006e-5,
    -6.19784573e-4,
    -1.91830921e-4,
    0.102769056,
    1.12837927,
)


@rule("resolve_customop_add", AddV2, use=Use.DEFAULT, any_shape=True)
def add(op: AddV2, g: Editor) -> Tensor:
    """AddV2 = ADD, which does any BroadcastTo of an operand itself"""
    operands = [op.a, op.b]
    for side, operand in enumerate(operands):
        source = g.producer(operand)
        if isinstance(source, BroadcastTo) and g.is_decided(op.node) and not operand.is_quantized:
            shapes = source.x.shape, operands[1 - side].shape
            if all(map(is_static, shapes)) and tuple(broadcast(*shapes)) == op.output.shape:
                operands[side] = source.x
    return g.add("ADD", *operands, quantization=op.output.quantization)


@rule("resolve_customop_batchmatmul", BatchMatMulV2, use=Use.DEFAULT, any_shape=True)
def batch_matmul(op: BatchMatMulV2, g: Editor) -> Tensor:
    """BatchMatMulV2 = BATCH_MATMUL"""
    return g.add("BATCH_MATMUL", op.lhs, op.rhs, adjoint_lhs=op.adj_x, adjoint_rhs=op.adj_y)


@rule("resolve_customop_matmul", MatMul, use=Use.DEFAULT, any_shape=True)
def matmul(op: MatMul, g: Editor) -> Tensor:
    """MatMul(a, b) = FC(a, b.T)"""
    if not g.is_decided(op.node) or (op.lhs.rank, op.rhs.rank) != (2, 2):
        left, right = op.transposed
        return g.add("BATCH_MATMUL", op.lhs, op.rhs, adjoint_lhs=left, adjoint_rhs=right)
    x = transposed(g, op.lhs) if op.transpose_a else op.lhs
    return g.add("FULLY_CONNECTED", x, op.rhs if op.transpose_b else transposed(g, op.rhs), None)


@rule("resolve_customop_splitv", CustomSplitV, use=Use.DEFAULT, any_shape=True)
def split(op: CustomSplitV, g: Editor) -> Sequence[Tensor]:
    """SplitV = SPLIT_V"""
    sizes, axis = (
        tensor if tensor.value is None else Tensor.constant(tensor.name, int32(tensor.value))
        for tensor in (op.sizes, op.axis)
    )
    outputs = [replace(tensor, name=g.fresh_name("split_v")) for tensor in op.outputs]
    return g.add_node(make_node("SPLIT_V", [op.x, sizes, axis], *outputs, num_splits=len(outputs)))


@rule("resolve_former_customop", CustomBroadcastTo, use=Use.DEFAULT, any_shape=True)
def broadcast_to(op: CustomBroadcastTo, g: Editor) -> Tensor:
    """BroadcastTo = BROADCAST_TO"""
    return g.add("BROADCAST_TO", op.x, op.shape, quantization=op.output.quantization)


@rule("resolve_former_customop", All, use=Use.DEFAULT, any_shape=True)
def reduce_all(op: All, g: Editor) -> Tensor:
    """All = REDUCE_ALL"""
    return g.add("REDUCE_ALL", op.x, op.axes, keep_dims=op.keep_dims)


def _windows(window: WindowAxis, length: int, padding: Padding) -> Array:
    """Returns pixel indices as [output, tap]. A tap in the padding repeats the nearest pixel."""
    count, (before, _) = window.outputs(length, padding), window.pads(length, padding)
    assert isinstance(count, int)
    starts = np.arange(count) * window.stride - before
    first = np.maximum(starts, 0)[:, np.newaxis]
    last = np.minimum(starts + window.taps, length)[:, np.newaxis] - 1
    return int32(np.minimum(first + np.arange(min(window.taps, length)), last))


@rule("resolve_customop_max_pool_with_argmax", MaxPoolWithArgmax, use=Use.DEFAULT)
def max_pool_with_argmax(op: MaxPoolWithArgmax, g: Editor) -> Sequence[Tensor]:
    """MaxPoolWithArgmax = MAX_POOL_2D, and an ARG_MAX over the pixels gathered for each window"""
    x, (values, indices), (down, across) = op.x, op.outputs, op.window_axes
    needed = x.shape[0 if op.include_batch_in_index else 1 :]
    require(is_static(needed) and 0 not in x.shape, "a dimension is dynamic or zero")
    count, height, width, depth = x.static_shape
    rows = _windows(down, height, op.padding_mode)
    columns = _windows(across, width, op.padding_mode)
    table_size = rows.size * columns.size
    require(table_size <= max(4 * height * width * depth, 1 << 20), "the windows overlap too much")
    pixels = int32(rows[:, np.newaxis, :, np.newaxis] * width + columns[:, np.newaxis, :])
    pixels = pixels.reshape(len(rows) * len(columns), -1)
    if x.dtype is DType.FLOAT32:
        is_number = g.add("EQUAL", x, x, dtype=DType.BOOL)
        x = g.add("SELECT_V2", is_number, x, np.array(-np.inf, np.float32), dtype=x.dtype)
    maxima = g.add(
        "MAX_POOL_2D",
        x,
        quantization=values.quantization,
        padding=op.padding_mode,
        stride_h=down.stride,
        stride_w=across.stride,
        filter_height=down.taps,
        filter_width=across.taps,
    )
    table = Tensor.constant(g.fresh_name("pixels"), pixels.reshape(-1))
    patches = g.add("GATHER", g.reshaped(x, (x.shape[0], height * width, depth)), table, axis=1)
    patches = g.reshaped(patches, (x.shape[0], *pixels.shape, depth))
    tap = g.add(
        "ARG_MAX", patches, int32(2), dtype=DType.INT32, output_type=INDEX_CODES[DType.INT32]
    )
    entry = g.add("ADD", tap, int32(np.arange(len(pixels))[:, np.newaxis] * pixels.shape[1]))
    images = np.arange(count if op.include_batch_in_index else 1) * height * width * depth
    flat_index = g.add("MUL", g.add("GATHER", table, entry), int32(depth))
    flat_index = g.add(
        "ADD", flat_index, int32(images[:, np.newaxis, np.newaxis] + np.arange(depth))
    )
    flat_index = g.reshaped(flat_index, indices.shape)
    if indices.dtype is not DType.INT32:
        flat_index = g.add("CAST", flat_index, dtype=indices.dtype)
    return maxima, flat_index


@rule("resolve_customops", MatrixBandPart, use=Use.DEFAULT)
def band(op: MatrixBandPart, g: Editor) -> Tensor:
    """MatrixBandPart(x) = SELECT_V2(row - column is within the band, x, 0)"""
    require_float(op)
    require(is_static(op.x.shape[-2:]) and op.x.rank <= 5, "the matrices' shape is dynamic")
    height, width = op.x.static_shape[-2:]
    below, above = (g.constant(bound, None).item() for bound in (op.lower, op.upper))
    rows, columns = np.arange(height)[:, np.newaxis], int32(np.arange(width))
    first = int32(rows - (height if below < 0 else min(below, height)))
    last = int32(rows + (width if above < 0 else min(above, width)))
    sides = (
        g.add("LESS_EQUAL", a, b, dtype=DType.BOOL) for a, b in ((first, columns), (columns, last))
    )
    return g.add("SELECT_V2", g.add("LOGICAL_AND", *sides), op.x, floats(0), dtype=DType.FLOAT32)


@rule("resolve_customops", FusedBatchNorm, effect=Effect.ROUNDING, use=Use.DEFAULT)
def batch_norm(op: FusedBatchNorm, g: Editor) -> dict[Tensor, Tensor]:
    """FusedBatchNormV3(x) = (x - mean) * (gamma * RSQRT(variance + epsilon)) + beta"""
    unused = not any(g.is_output(t) or any(g.consumers(t)) for t in op.outputs[1:])
    require(unused, "something needs its statistics")

    def by_channel(tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return g.reshaped(
            vector(g, tensor), (tensor.size, *[1] * (op.x.rank - 1 - op.channel_axis))
        )

    axes = int32(op.normalized_axes)
    mean = g.add("MEAN", op.x, axes, keep_dims=True) if op.is_training else by_channel(op.mean)
    deviations = g.add("SUB", op.x, mean)
    if op.is_training:
        variance = g.add("MEAN", g.add("SQUARE", deviations), axes, keep_dims=True)
    else:
        variance = by_channel(op.variance)
    inverse = g.add("RSQRT", g.add("ADD", variance, floats(op.epsilon)))
    scaled = g.add("MUL", deviations, g.add("MUL", inverse, by_channel(op.gamma)))
    return {op.output: g.add("ADD", scaled, by_channel(op.beta))}


@sweep("resolve_customops", effect=Effect.ROUNDING, use=Use.DEFAULT)
def error_function(g: Editor) -> Changes:
    """Erf(x) = TANH of a polynomial in x, for each Erf that has not become part of a GELU"""
    for node in g.nodes():
        op = g.operator(node) if node.kind == Erf.name and node in g else None
        if isinstance(op, Erf) and op.output.dtype is DType.FLOAT32:
            g.begin(node)
            square = g.add("SQUARE", op.x)
            total = g.add("ADD", g.add("MUL", square, floats(_ERF[0])), floats(_ERF[1]))
            for coefficient in _ERF[2:]:
                total = g.add("ADD", g.add("MUL", total, square), floats(coefficient))
            yield {op.output: g.add("TANH", g.add("MUL", total, op.x))}
