"""Converts activation functions and the softmaxes."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import fill, flatten, positions, reduce_axes, scalar
from roundel.formats.onnx.converters.reduction import first_extreme
from roundel.formats.onnx.converters.transcendental import exp_minus_one, log_one_plus
from roundel.formats.onnx.registry import HALVES, NUMBERS, OnnxNode, converts
from roundel.ir import DType
from roundel.ops.core.value import Value, where

_DIRECT = {"Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH"}
_CLAMPS = {(0, None): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@converts(*_DIRECT)
def direct(node: OnnxNode, x: Value) -> Value:
    return x.apply(_DIRECT[node.op])


@converts("Relu", widening=NUMBERS)
def relu(node: OnnxNode, x: Value) -> Value:
    return x.apply("RELU") if x.dtype is DType.FLOAT32 else x.maximum(0)


@converts("Clip", widening=NUMBERS)
def clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.opset < 11:
        low, high = x.coerce(node.get("min", -np.inf)), x.coerce(node.get("max", np.inf))
    if x.dtype is DType.FLOAT32 and low and (high is None or high.number is not None):
        for bounds, op in _CLAMPS.items():
            if bounds == (low.number, high and high.number):
                return x.apply(op)
    x = x.maximum(scalar(low)) if low else x
    return x.minimum(scalar(high)) if high else x


@converts("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Value) -> Value:
    return x.apply("LEAKY_RELU", alpha=node["alpha"])


@converts("PRelu")
def prelu(node: OnnxNode, x: Value, slope: Value) -> Value:
    return x.apply("PRELU", slope) if x.dtype is DType.FLOAT32 else where(x < 0, x * slope, x)


def _elu(x: Value, alpha: float) -> Value:
    return x.apply("ELU") if alpha == 1 else where(x < 0, exp_minus_one(x) * alpha, x)


@converts("Elu")
def elu(node: OnnxNode, x: Value) -> Value:
    return _elu(x, node["alpha"])


@converts("Selu")
def selu(node: OnnxNode, x: Value) -> Value:
    return _elu(x, node["alpha"]) * float(node["gamma"])


@converts("Celu")
def celu(node: OnnxNode, x: Value) -> Value:
    alpha = float(node["alpha"])
    return x.maximum(0) + (exp_minus_one(x / alpha) * alpha).minimum(0)


@converts("Gelu")
def gelu(node: OnnxNode, x: Value) -> Value:
    return x.apply("GELU", approximate=node.choice("approximate", "none", "tanh") == "tanh")


@converts("HardSigmoid")
def hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return (x * float(node["alpha"]) + float(node["beta"])).apply("RELU_0_TO_1")


@converts("Softplus")
def softplus(node: OnnxNode, x: Value) -> Value:
    return x.apply("RELU") + log_one_plus((-abs(x)).apply("EXP"))


@converts("Softsign")
def softsign(node: OnnxNode, x: Value) -> Value:
    return x / (abs(x) + 1)


@converts("ThresholdedRelu")
def thresholded_relu(node: OnnxNode, x: Value) -> Value:
    return where(x > node["alpha"], x, 0)


@converts("Shrink")
def shrink(node: OnnxNode, x: Value) -> Value:
    real, bias, bound = x.astype(DType.FLOAT32), node["bias"], node["lambd"]
    return where(real < -bound, real + bias, where(real > bound, real - bias, 0)).astype(x.dtype)


def _half_softmax(rows: Value) -> Value:
    """Rounds after each step of ONNX's definition, since in float16 that shows in the result."""

    def rounded(x: Value) -> Value:
        return x.astype(DType.FLOAT16).astype(DType.FLOAT32)

    exponentials = rounded(
        rounded(rows - reduce_axes("REDUCE_MAX", rows, [-1], keepdims=True)).apply("EXP")
    )
    return exponentials / rounded(reduce_axes("SUM", exponentials, [-1], keepdims=True))


@converts("Softmax", "LogSoftmax", "Hardmax", widening={})
def softmax(node: OnnxNode, x: Value) -> Value:
    axis, dtype, x = x.resolve_axis(node["axis"]), x.dtype, x.astype(HALVES.get(x.dtype, x.dtype))
    # Before opset 13, all the axes from that one on count as one.
    is_joint = node.opset < 13 and axis < x.rank - 1
    rows = flatten(x, axis) if is_joint else x.moveaxis(axis, -1)
    if node.op == "Hardmax":
        winner = first_extreme("ARG_MAX", rows, -1, DType.INT32).expand_dims(-1)
        rows = winner.equal(positions(node.builder, rows.shape[-1])).astype(x.dtype)
    elif node.op == "Softmax" and dtype is DType.FLOAT16:
        rows = _half_softmax(rows)
    else:
        rows = rows.apply("SOFTMAX" if node.op == "Softmax" else "LOG_SOFTMAX")
    return (rows.reshape(x.shape) if is_joint else rows.moveaxis(-1, axis)).astype(dtype)


@converts("Dropout", widening={})
def dropout(
    node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    if training and training.number != 0 and not (ratio and ratio.number == 0):
        raise UnsupportedError("that may be in training mode")
    return [x, fill(x.coerce(np.array(True)), x.shape)] if node.output_count > 1 else [x]
