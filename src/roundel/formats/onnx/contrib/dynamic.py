"""Converts the fused layers of dynamically quantized models to integer products.

As in onnxruntime, each product's whole input has one scale and zero point.
"""

from functools import partial

from roundel.errors import UnsupportedError
from roundel.formats.onnx.contrib.registry import contributes, plus, plus_bias, standard_node
from roundel.formats.onnx.converters import recurrent
from roundel.formats.onnx.converters.dynamic_quantization import (
    integer_dense,
    integer_matmul,
    quantize_to_range,
)
from roundel.formats.onnx.registry import OnnxNode
from roundel.ir import DType
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value


@contributes("MatMulIntegerToFloat", "A B a_scale b_scale a_zero_point? b_zero_point? bias?")
def scaled_matmul(
    node: OnnxNode,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    expect(
        b_scale.size == 1 or b_scale.shape[-1] == b.shape[-1],
        f"tensor {b_scale.tensor} should hold one scale, or one for each column of {b.tensor}",
    )
    sums = integer_matmul(node, a, b, a_zero, b_zero)
    return plus_bias(sums.astype(DType.FLOAT32) * (a_scale * b_scale), bias)


@contributes("DynamicQuantizeMatMul", "A B b_scale b_zero_point? bias?")
def dynamic_matmul(
    node: OnnxNode, a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Value:
    quantized, scale, zero = quantize_to_range(a)
    return scaled_matmul(node, quantized, b, scale, b_scale, zero, b_zero, bias)


def _dynamic_dense(
    scales: Value, zeros: Value, x: Value, weights: Value, bias: Value | None
) -> Value:
    quantized, scale, zero = quantize_to_range(x)
    sums = integer_dense(quantized, weights, zero, zeros)
    return plus(sums.astype(DType.FLOAT32) * (scale * scales), bias)


def _products(weights: Value, scales: Value, zeros: Value) -> list[recurrent.Product]:
    """Returns the product for each direction of weights [direction, input, gate and unit]."""
    expect_rank(weights.tensor, 3)
    if weights.array is None:
        raise UnsupportedError("with weights that come at run time")
    directions, _, columns = weights.static_shape
    for parameter in (scales, zeros):
        expect(
            parameter.shape in ((directions,), (directions, columns)),
            f"tensor {parameter.tensor} does not suit the weights {weights.tensor}",
        )
    expect(directions in (1, 2), f"tensor {weights.tensor} should have one or two directions")
    return [partial(_dynamic_dense, scales.take(n), zeros.take(n)) for n in range(directions)]


@contributes(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    {
        "activation_alpha": list[float],
        "activation_beta": list[float],
        "activations": list[str],
        "clip": float,
        "direction": "forward",
        "hidden_size": int,
        "input_forget": 0,
    },
    outputs=3,
)
def dynamic_lstm(node: OnnxNode, x: Value, w: Value, r: Value, *others: Value) -> list[Value]:
    *optional, w_scales, w_zeros, r_scales, r_zeros = others
    pairs = zip(_products(w, w_scales, w_zeros), _products(r, r_scales, r_zeros), strict=True)
    lstm = standard_node(node, "LSTM", **node.attributes)
    matrices = (weights.transpose([0, 2, 1]) for weights in (w, r))
    return recurrent.layer(lstm, x, *matrices, *optional, products=list(pairs))
