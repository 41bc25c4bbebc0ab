"""Converts the QOperator set: each is a float operator between DequantizeLinear and QuantizeLinear.

`formats.onnx.integer` then fuses the three into one integer operator, as it does in a QDQ model.
"""

from dataclasses import replace
from functools import partial

from roundel.formats.onnx.arrays import reduce_axes
from roundel.formats.onnx.contrib.fused import WINDOW_ATTRIBUTES
from roundel.formats.onnx.contrib.registry import (
    contributes,
    plus,
    required,
    standard,
    standard_node,
)
from roundel.formats.onnx.converters.activations import softmax
from roundel.formats.onnx.converters.dynamic_quantization import integer_matmul
from roundel.formats.onnx.converters.quantization import dequantize, on_axis, quantize
from roundel.formats.onnx.quantized_values import with_scales
from roundel.formats.onnx.registry import OnnxNode
from roundel.ir import DType
from roundel.ops.core.checks import expect, expect_one_element, expect_rank
from roundel.ops.core.value import Value

_UNARY = "X x_scale x_zero_point? y_scale y_zero_point?"
_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"
_qlinear = partial(contributes, widening={}, takes_scales=True)

_qlinear("QuantizeLinear", "x y_scale y_zero_point?", {"axis": 1})(quantize)
_qlinear("DequantizeLinear", "x x_scale x_zero_point?", {"axis": 1})(dequantize)


def _real(node: OnnxNode, x: Value, scale: Value, zero: Value | None) -> Value:
    expect(x.dtype in (DType.INT8, DType.UINT8), f"tensor {x.tensor} should be int8 or uint8")
    expect_one_element(scale.tensor, *([zero.tensor] if zero else []))
    return dequantize(on_axis(node, 0), x, scale, zero).astype(DType.FLOAT32)


def _stored(node: OnnxNode, y: Value, like: Value, scale: Value, zero: Value | None) -> Value:
    expect_one_element(scale.tensor, *([zero.tensor] if zero else []))
    return quantize(on_axis(node, 0), y, scale, zero or like.coerce(0))


@_qlinear("QLinearAdd", _BINARY)
@_qlinear("QLinearMul", _BINARY)
def binary(node: OnnxNode, *inputs: Value) -> Value:
    a, b = _real(node, *inputs[:3]), _real(node, *inputs[3:6])
    return _stored(node, a + b if node.op == "QLinearAdd" else a * b, inputs[0], *inputs[6:])


@_qlinear("QLinearSigmoid", _UNARY)
@_qlinear("QLinearLeakyRelu", _UNARY, {"alpha": 0.01})
@_qlinear("QLinearGlobalAveragePool", _UNARY, {"channels_last": 0})
@_qlinear(
    "QLinearAveragePool",
    _UNARY,
    {
        **WINDOW_ATTRIBUTES,
        **dict.fromkeys(("ceil_mode", "channels_last", "count_include_pad"), 0),
        "kernel_shape": required(list[int]),
    },
)
def unary(node: OnnxNode, *inputs: Value) -> Value:
    x, op = _real(node, *inputs[:3]), node.op.removeprefix("QLinear")
    if node.get("channels_last"):
        y = standard(node, op, x.moveaxis(-1, 1), **node.attributes).moveaxis(1, -1)
    else:
        y = standard(node, op, x, **node.attributes)
    return _stored(node, y, inputs[0], *inputs[3:])


@_qlinear("QLinearSoftmax", _UNARY, {"axis": -1, "opset": required(int)})
def quantized_softmax(node: OnnxNode, *inputs: Value) -> Value:
    original = replace(standard_node(node, "Softmax", axis=node["axis"]), opset=node["opset"])
    return _stored(node, softmax(original, _real(node, *inputs[:3])), inputs[0], *inputs[3:])


@_qlinear("QLinearReduceMean", _UNARY, {"axes": required(list[int]), "keepdims": required(int)})
def quantized_mean(node: OnnxNode, *inputs: Value) -> Value:
    x = _real(node, *inputs[:3])
    means = reduce_axes("MEAN", x, node["axes"] or range(x.rank), keepdims=bool(node["keepdims"]))
    return _stored(node, means, inputs[0], *inputs[3:])


@_qlinear("QLinearConcat", "Y_scale Y_zero_point inputs*", {"axis": required(int)})
def quantized_concat(node: OnnxNode, scale: Value, zero: Value, *inputs: Value) -> Value:
    expect(len(inputs) % 3 == 0 and all(inputs), "each tensor needs a scale and a zero point")
    parts = [_real(node, *inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    return _stored(node, standard(node, "Concat", *parts, axis=node["axis"]), zero, scale, zero)


@_qlinear(
    "QLinearWhere", "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
)
def quantized_where(node: OnnxNode, condition: Value, *inputs: Value) -> Value:
    chosen = standard(node, "Where", condition, _real(node, *inputs[:3]), _real(node, *inputs[3:6]))
    return _stored(node, chosen, inputs[0], *inputs[6:])


@_qlinear(
    "QGemm",
    "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?",
    {"alpha": 1.0, "transA": 0, "transB": 0},
)
def quantized_gemm(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None,
    scale: Value | None,
    zero: Value | None,
) -> Value:
    expect_rank(a.tensor, 2)
    expect_rank(b.tensor, 2)
    b_scale *= float(node["alpha"])
    if scale is None:
        left, right = (
            with_scales(x, None).transpose([1, 0] if node[flag] else [0, 1])
            for x, flag in ((a, "transA"), (b, "transB"))
        )
        sums = plus(integer_matmul(node, left, right, a_zero, b_zero), c)
        return sums.astype(DType.FLOAT32) * (a_scale * b_scale)
    weights = dequantize(on_axis(node, 0 if node["transB"] else 1), b, b_scale, b_zero)
    bias = c and c.astype(DType.FLOAT32) * (a_scale * b_scale)
    flags = {flag: node[flag] for flag in ("transA", "transB")}
    sums = standard(node, "Gemm", _real(node, a, a_scale, a_zero), weights, bias, **flags)
    return _stored(node, sums, a, scale, zero)
