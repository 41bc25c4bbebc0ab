"""Converts QuantizeLinear, DequantizeLinear, and the operators that have them built in."""

from dataclasses import replace

import numpy as np

from roundel.formats.onnx import integer
from roundel.formats.onnx.arrays import align_to_axis, positions, scalar
from roundel.formats.onnx.blockwise import bits_of, dequantize_blocks
from roundel.formats.onnx.converters.convolution import convolution
from roundel.formats.onnx.converters.matrices import matmul
from roundel.formats.onnx.document import NARROW_TYPES, TYPE_CODES, dtype_of
from roundel.formats.onnx.quantized_values import with_scales_and_bounds
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import DType, Quantization, Tensor
from roundel.ops import make_node
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.ops.core.value import Value

_REAL = DType.FLOAT32


def _aligned(node: OnnxNode, parameter: Value, x: Value) -> Value:
    """Shapes a per-tensor, per-channel or per-block scale or zero point to broadcast with x."""
    if block := node.get("block_size"):
        axis = x.resolve_axis(node["axis"])
        return parameter.take(positions(node.builder, x.shape[axis]) / int(block), axis)
    if parameter.size == 1:
        return scalar(parameter)
    return (
        parameter
        if parameter.rank > 1
        else align_to_axis(parameter, x.resolve_axis(node.get("axis", 1)), x.rank)
    )


def _fixed_scales(node: OnnxNode, scale: Value, zero: Value | None) -> Quantization | None:
    """Returns the quantization as the IR records it on a tensor, if it is constant."""
    zero_points = zero.array if zero else 0
    if scale.array is None or zero_points is None or node.get("block_size") or scale.rank > 1:
        return None
    if not (np.isfinite(scale.array) & (scale.array > 0)).all():
        return None
    return Quantization.of(scale.array.reshape(-1), np.ravel(zero_points))


def _quantized_type(node: OnnxNode, zero: Value | None) -> tuple[DType, tuple[int, int]]:
    """Returns the type and the range of QuantizeLinear's result. Bytes hold narrower integers."""
    code = node.get("output_dtype") or TYPE_CODES[DType.UINT8]
    if zero:
        dtype, bits = zero.dtype, bits_of(zero)
    elif code in NARROW_TYPES:
        bits, is_signed = NARROW_TYPES[code]
        dtype = DType.INT8 if is_signed else DType.UINT8
    else:
        dtype, bits = dtype_of(code), 8
    least, greatest = dtype.limits
    return dtype, (least >> (8 - bits), greatest >> (8 - bits))


@converts("QuantizeLinear", widening={})
def quantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype, limits = _quantized_type(node, zero)
    x, scales = x.astype(_REAL), _fixed_scales(node, scale, zero)
    is_plain = scales and scales.scales.size == 1 and dtype in QUANTIZED_TYPES and x.array is None
    is_plain = is_plain and limits == dtype.limits
    if is_plain and scales and (computed := integer.fuse_qdq(x, dtype, scales)):
        return computed
    rounded = (x / _aligned(node, scale.astype(_REAL), x)).apply("ROUND")
    rounded = rounded + _aligned(node, zero.astype(_REAL), x) if zero else rounded
    result = rounded.clip(*limits).astype(dtype)
    if is_plain:
        # That is ONNX's own rounding. Integer operators get the one node that stands for it.
        quantized_output = Tensor("", dtype, x.shape, scales)
        node.builder.composites[result.tensor] = make_node("QUANTIZE", [x.tensor], quantized_output)
    return result


@converts("DequantizeLinear", widening={}, takes_scales=True)
def dequantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    scales, zeros = _fixed_scales(node, scale, zero), zero.array if zero else None
    is_blocked = node.get("block_size") and x.dtype in (DType.INT8, DType.UINT8) and x.size != 0
    if (
        is_blocked
        and x.array is not None
        and scale.array is not None
        and (zeros is not None or not zero)
    ):
        axis, size = x.resolve_axis(node["axis"]), node["block_size"]
        return dequantize_blocks(x, x.array, bits_of(x), axis, size, scale.array, zeros).astype(
            dtype
        )
    if scales and scales.scales.size == 1 and x.dtype in QUANTIZED_TYPES and x.array is None:
        stored_value = with_scales_and_bounds(x, scales)
        return stored_value.apply("DEQUANTIZE", dtype=_REAL).astype(dtype)
    real = minus_zero_point(node, x, zero) * _aligned(node, scale.astype(_REAL), x)
    if scales and x.array is not None and x.dtype in QUANTIZED_TYPES:
        stored = replace(x.tensor, quantization=scales)
        node.builder.composites[real.tensor] = make_node("DEQUANTIZE", [stored], real.tensor)
    return real.astype(dtype)


def minus_zero_point(node: OnnxNode, x: Value, zero: Value | None) -> Value:
    return x.astype(_REAL) - _aligned(node, zero.astype(_REAL), x) if zero else x.astype(_REAL)


def on_axis(node: OnnxNode, axis: int) -> OnnxNode:
    return replace(node, attributes={"axis": axis})


@converts("QLinearConv", widening={}, takes_scales=True)
def quantized_convolution(node: OnnxNode, *inputs: Value) -> Value:
    x = dequantize(on_axis(node, 1), *inputs[:3])
    filters = dequantize(on_axis(node, 0), *inputs[3:6])
    bias = inputs[8].astype(_REAL) * (inputs[1] * inputs[4]) if any(inputs[8:]) else None
    return quantize(on_axis(node, 1), convolution(node, x, filters, bias), *inputs[6:8])


@converts("QLinearMatMul", widening={}, takes_scales=True)
def quantized_product(node: OnnxNode, *inputs: Value) -> Value:
    a = dequantize(on_axis(node, -2), *inputs[:3]).astype(_REAL)
    b = dequantize(on_axis(node, -1), *inputs[3:6]).astype(_REAL)
    return quantize(on_axis(node, -2), matmul(a, b), *inputs[6:8])
