"""Builds blockwise quantized constants, and finds them again behind a transpose."""

import numpy as np

from roundel.formats.onnx.values import builder_of, producer_of
from roundel.ir import Array, DType, Tensor
from roundel.ir.blockwise import CODE_TYPES, Blocks
from roundel.ir.encodings import pack_bits
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value


def bits_of(x: Value) -> int:
    """Returns the bits that the file gives an integer of at most eight."""
    return builder_of(x).narrow_bits.get(x.tensor, 8)


def blockwise_constant(
    name: str, codes: Array, bits: int, size: int, scales: Array, zero_points: Array | None
) -> Tensor:
    """Packs int8 or uint8 codes whose blocks lie along the last axis.

    Unsigned codes and their zero points are shifted down by half their range, which is exact.
    """
    shape = Blocks.shape_for(codes.shape, size)
    for role, given in (("scales", scales), ("zero points", zero_points)):
        expect(
            given is None or given.shape == shape,
            f"the {role} of {name!r} do not suit blocks of {size}",
        )
    expect(scales.dtype in (np.float16, np.float32), f"the scales of {name!r} are not floats")
    middle = 2 ** (bits - 1) if codes.dtype == np.uint8 else 0
    zeros = (np.zeros(shape) if zero_points is None else zero_points).astype(np.float32) - middle
    if zero_points is None or zero_points.dtype.kind != "f":
        zeros = zeros.astype(np.int8)
    data = pack_bits((codes - codes.dtype.type(middle)).reshape(-1), bits)
    data.flags.writeable = False
    blocks = Blocks(size, np.ascontiguousarray(scales), zeros.copy() if zeros.any() else None)
    return Tensor(name, CODE_TYPES[bits], codes.shape, data=data, blocks=blocks)


def dequantize_blocks(
    x: Value, codes: Array, bits: int, axis: int, size: int, scales: Array, zeros: Array | None
) -> Value:
    """Returns the real values of the constant x, whose codes have their blocks along `axis`."""
    expect(scales.ndim == codes.ndim, f"the scales of {x.tensor} have another rank")
    codes, scales = (np.moveaxis(array, axis, -1) for array in (codes, scales))
    zeros = None if zeros is None else np.moveaxis(zeros, axis, -1)
    packed = x.coerce(blockwise_constant(x.tensor.name, codes, bits, size, scales, zeros))
    return packed.apply("DEQUANTIZE", dtype=DType.FLOAT32).moveaxis(-1, axis)


def blockwise_rows(matrix: Value, *, is_transposed: bool) -> Value | None:
    """Returns the matrix, or else its transpose, if that is dequantized from blockwise rows."""
    node = producer_of(matrix)
    # A float16 model rounds the weights, by far less than their quantization did.
    while node and node.op == "CAST" and node.outputs[0].dtype in (DType.FLOAT16, DType.FLOAT32):
        node = producer_of(matrix.coerce(node.operands[0]))
    if is_transposed:
        is_transpose = node and node.op == "TRANSPOSE"
        node = producer_of(matrix.coerce(node.operands[0])) if node and is_transpose else None
    if node and node.op == "DEQUANTIZE" and node.operands[0].blocks and matrix.rank == 2:
        return matrix.coerce(node.outputs[0])
    return None
