"""Converts MatMulNBits and GatherBlockQuantized to layers on blockwise quantized constants."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.blockwise import bits_of, blockwise_constant, dequantize_blocks
from roundel.formats.onnx.contrib.registry import contributes, expect_shape, required, standard
from roundel.formats.onnx.converters.matrices import dense
from roundel.formats.onnx.registry import OnnxNode
from roundel.formats.onnx.values import constant_array
from roundel.ir import Array, DType
from roundel.ir.blockwise import CODE_TYPES, Blocks
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import unpack_bits
from roundel.ops.core.checks import expect, expect_positive
from roundel.ops.core.value import Value

#: The `accuracy_level` that allows the input to be quantized to int8.
_INT8_ACCURACY = 4


def _bits(node: OnnxNode) -> int:
    if (bits := int(node["bits"])) not in CODE_TYPES:
        raise UnsupportedError(f"with {bits} bits")
    return bits


def _unpacked(x: Value, role: str, bits: int, rows: int, columns: int, padded: int) -> Array:
    """Reads rows of `padded` unsigned integers, each of which starts a byte."""
    size = rows * ceil_div(padded * bits, 8)
    expect(
        x.dtype is DType.UINT8 and x.size == size,
        f"tensor {x.tensor} should be {size} bytes of `{role}`",
    )
    return unpack_bits(constant_array(x, role).reshape(rows, -1), bits, is_signed=False)[
        :, :columns
    ]


def _per_block(x: Value, role: str, shape: tuple[int, ...]) -> Array:
    expect(x.size == np.prod(shape), f"tensor {x.tensor} should be {list(shape)} `{role}`")
    return constant_array(x, role).reshape(shape)


@contributes(
    "MatMulNBits",
    "A B scales zero_points? g_idx? bias?",
    {
        **dict.fromkeys(("K", "N", "block_size"), required(int)),
        "accuracy_level": 0,
        "bits": 4,
        "weight_prepacked": 0,
    },
    widening={},
)
def low_bit_matmul(
    node: OnnxNode,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None,
    groups: Value | None,
    bias: Value | None,
) -> Value:
    bits, depth, channels, size = _bits(node), node["K"], node["N"], node["block_size"]
    expect_positive(K=depth, N=channels, block_size=size)
    if node["weight_prepacked"]:
        raise UnsupportedError("with weights that are packed for a GPU")
    expect(x.dtype in (DType.FLOAT32, DType.FLOAT16), f"tensor {x.tensor} should hold floats")
    expect_shape("bias", bias, channels)
    _, count = shape = Blocks.shape_for((channels, depth), size)
    codes = _unpacked(packed, "B", bits, channels, depth, count * size)
    if zero_points is None:
        zeros = np.full(shape, 2 ** (bits - 1))
    elif zero_points.dtype is DType.UINT8:
        zeros = _unpacked(zero_points, "zero_points", bits, channels, count, count)
    else:
        zeros = _per_block(zero_points, "zero_points", shape)
    rows = x.astype(DType.FLOAT32)
    if groups:
        order = _order_by_block(constant_array(groups, "g_idx").reshape(-1)[:depth], depth, size)
        if (order != np.arange(depth)).any():
            expect_shape("input", x, *x.shape[:-1], depth)
            rows, codes = rows.take(order, -1), codes[:, order]
    parameters = _per_block(scales, "scales", shape), zeros
    weights = x.coerce(blockwise_constant(packed.tensor.name, codes, bits, size, *parameters))
    if node["accuracy_level"] != _INT8_ACCURACY:
        weights = weights.apply("DEQUANTIZE", dtype=DType.FLOAT32)
    return dense(rows, weights, bias and bias.astype(DType.FLOAT32)).astype(x.dtype)


def _order_by_block(groups: Array, depth: int, size: int) -> Array:
    """Returns the order of columns that makes blocks of GPTQ's reordered groups."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(depth) // size):
        raise UnsupportedError("with a `g_idx` whose groups are not whole blocks")
    return order


@contributes(
    "GatherBlockQuantized",
    "data indices scales zero_points?",
    {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    widening={},
)
def low_bit_gather(
    node: OnnxNode, data: Value, indices: Value, scales: Value, zero_points: Value | None
) -> Value:
    expect(data.dtype in (DType.INT8, DType.UINT8), f"tensor {data.tensor} should hold integers")
    codes, per_block = constant_array(data, "data"), constant_array(scales, "scales")
    zeros = constant_array(zero_points, "zero_points") if zero_points else None
    if (bits := bits_of(data)) == 8 and data.dtype is DType.UINT8:
        # Bytes hold the narrower integers along their last axis.
        bits = _bits(node)
        codes = unpack_bits(codes, bits, is_signed=False)
        if zeros is None:
            zeros = np.full(per_block.shape, 2 ** (bits - 1))
        else:
            zeros = unpack_bits(zeros, bits, is_signed=False)[..., : per_block.shape[-1]]
    axis = data.resolve_axis(node["quantize_axis"])
    table = dequantize_blocks(data, codes, bits, axis, node["block_size"], per_block, zeros)
    return standard(node, "Gather", table, indices, axis=node["gather_axis"]).astype(scales.dtype)
