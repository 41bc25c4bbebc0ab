"""Cases of ONNX's elementwise operators, casts, reductions and random numbers."""

from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from operators.catalog import Case, Draw, Shape, cases
from operators.onnx_graphs import MICROSOFT, Constant, node

_LATER_OPSETS = {"Swish": 24, "CumProd": 26}


@cases("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity")
@cases("IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus")
@cases("Softsign Swish Tanh ThresholdedRelu Dropout")
def unary(draw: Draw, op: str) -> Case:
    return node(op, 2 * draw.normal(*draw.shape(3)), version=_LATER_OPSETS.get(op, 21))


@cases("Acos Acosh Asin Atanh Log Reciprocal Sqrt Tan")
def unary_in_a_domain(draw: Draw, op: str) -> Case:
    domains = dict.fromkeys(("Acos", "Asin", "Atanh", "Tan"), (-0.99, 0.99)) | {"Acosh": (1, 9)}
    return node(op, draw.uniform(*domains.get(op, (0.01, 9)), *draw.shape(3)))


@cases("Gelu", "tanh")
def approximate_gelu(draw: Draw, op: str, variant: str) -> Case:
    return node(op, draw.normal(*draw.shape(3)), approximate=variant)


@cases("BiasGelu FastGelu QuickGelu")
def fused_gelu(draw: Draw, op: str) -> Case:
    x = draw.normal(*draw.shape(3))
    bias = [] if op == "QuickGelu" else [Constant(draw.normal(x.shape[-1]))]
    return node(op, x, *bias, domain=MICROSOFT)


@cases("Clip")
def clip(draw: Draw, op: str) -> Case:
    return node(op, draw.normal(*draw.shape(3)), -1.0, 1.5)


@cases("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum")
def binary(draw: Draw, op: str) -> Case:
    shape = draw.shape(3)
    return node(op, draw.normal(*shape), draw.normal(*draw.choice(shape, shape, shape[1:], ())))


@cases("Add Less", "channel column outer tiny_rows tiny_columns")
@cases("Div PRelu", "channel")
def broadcast(draw: Draw, op: str, variant: str) -> Case:
    a, b, c = draw.shape(3)
    tiny = draw.between(2, 5)
    shapes: dict[str, list[Shape]] = {
        "channel": [(1, a, b, c), (a, 1, 1)],
        "column": [(a, b, c), (a, b, 1)],
        "outer": [(a, b, 1), (a, 1, c)],
        "tiny_rows": [(a * b, c // tiny + 1, tiny), (tiny,)],
        "tiny_columns": [(a * b, c // tiny + 1, tiny), (a * b, c // tiny + 1, 1)],
    }
    return node(op, *(draw.normal(*shape) for shape in shapes[variant]))


@cases("Add Div Equal Max Mod Mul", "int64")
@cases("Div Mod Mul", "int32")
@cases("Add", "float16")
@cases("Mod", "float32")
@cases("And Or Xor", "bool")
@cases("BitwiseAnd BitwiseOr BitwiseXor", "int32")
def binary_of_a_type(draw: Draw, op: str, variant: str) -> Case:
    shape = draw.shape(2)
    a, b = draw.values(variant, *shape), draw.values(variant, *shape)
    if op in ("Div", "Mod"):
        b = np.where(b == 0, 7, b)
    if variant == "float32":
        return node(op, a, b, fmod=1)
    return node(op, a, b)


@cases("Not", "bool")
@cases("BitwiseNot", "int32")
@cases("Abs Neg", "int64")
def unary_of_a_type(draw: Draw, op: str, variant: str) -> Case:
    return node(op, draw.values(variant, *draw.shape(2)))


@cases("BitShift")
def shift(draw: Draw, op: str) -> Case:
    shape, dtype = draw.shape(2), draw.choice("uint8", "uint32", "uint64")
    counts = draw.integers(0, 8, *shape, dtype=dtype)
    return node(op, draw.values(dtype, *shape), counts, direction=draw.choice("LEFT", "RIGHT"))


@cases("Pow", "whole fraction tensor")
def power(draw: Draw, op: str, variant: str) -> Case:
    x = draw.uniform(0.1, 4, *draw.shape(3))
    exponents = {"whole": draw.choice(2.0, 3.0, 4.0), "fraction": draw.choice(0.5, 2.2, -0.75)}
    return node(op, x, exponents.get(variant) or draw.normal(*x.shape))


@cases("Where", "same mask")
def where(draw: Draw, op: str, variant: str) -> Case:
    x = draw.normal(*draw.shape(3))
    if variant == "mask":
        return node(op, draw.values(bool, *x.shape[1:]), x, -1e4)
    return node(op, draw.values(bool, *x.shape), x, draw.normal(*x.shape))


@cases("Cast", "uint8_float32 float32_uint8 float32_int64 int64_float32 int64_int32 int32_int64")
@cases("Cast", "float32_float16 float16_float32 bool_float32 float32_bool int64_bool")
@cases("CastLike", "float32_int32")
@cases("BitCast", "float32_int32")
def cast(draw: Draw, op: str, variant: str) -> Case:
    source, target = variant.split("_")
    x = draw.uniform(0, 200, *draw.shape(2)).astype(source)
    if op == "CastLike":
        return node(op, x, Constant(np.zeros(1, target)))
    version = 26 if op == "BitCast" else 21
    return node(op, x, to=np_dtype_to_tensor_dtype(np.dtype(target)), version=version)


@cases("QuantizeLinear DequantizeLinear", "tensor axis")
def quantize(draw: Draw, op: str, variant: str) -> Case:
    shape, axis, dtype = draw.shape(3), draw.between(0, 2), draw.choice("int8", "uint8")
    count = shape[axis : axis + 1] if variant == "axis" else ()
    x = draw.values("float32" if op == "QuantizeLinear" else dtype, *shape)
    scale, zero = draw.uniform(0.01, 0.05, *count), draw.values(dtype, *count)
    return node(
        op, x, Constant(scale), Constant(zero), axis=axis, tolerance=1 if x.itemsize > 1 else 1e-6
    )


@cases("DynamicQuantizeLinear")
def dynamic_quantize(draw: Draw, op: str) -> Case:
    return node(op, draw.normal(*draw.shape(3)), outputs=3)


@cases("QLinearAdd QLinearMul QLinearLeakyRelu QLinearSigmoid QLinearSoftmax")
@cases("QLinearConcat QLinearWhere")
def quantized(draw: Draw, op: str) -> Case:
    shape = draw.shape(3)
    scales = [(scale, Constant(np.array(128, np.uint8))) for scale in (0.05, 0.04, 0.07)]
    a, b = ((draw.integers(0, 256, *shape, dtype=np.uint8), *pair) for pair in scales[:2])
    operands = {
        "QLinearConcat": (*scales[2], *a, *b),
        "QLinearWhere": (draw.values(bool, *shape), *a, *b, *scales[2]),
        **dict.fromkeys(("QLinearAdd", "QLinearMul"), (*a, *b, *scales[2])),
        "QLinearLeakyRelu": (*a, *scales[2]),
    }.get(op, (*a, 1 / 256, Constant(np.array(0, np.uint8))))
    attributes: dict[str, dict[str, Any]] = {
        "QLinearConcat": {"axis": 1},
        "QLinearSoftmax": {"axis": -1, "opset": 13},
    }
    return node(op, *operands, domain=MICROSOFT, tolerance=1, **attributes.get(op, {}))


def _with_axes(draw: Draw, variant: str) -> tuple[tuple[int, ...], list[int]]:
    """Returns a shape, and the axes of it that the variant reduces."""
    if variant == "tiny":
        tiny = draw.between(2, 7)
        return (*draw.shape(2, 1 / tiny), tiny), [2]
    if variant == "tiny_kept":
        tiny = draw.between(2, 7)
        return (*draw.shape(2, 1 / tiny), tiny), [1]
    if variant == "long":
        rows = draw.between(1, 8)
        return (rows, *draw.shape(1, 1 / rows)), [1]
    axes = {"first": [0], "middle": [1], "last": [2], "all": [0, 1, 2], "ends": [0, 2]}
    return draw.shape(3), axes.get(variant) or [draw.between(0, 2)]


@cases("ReduceMax ReduceSum", "first middle last all ends tiny tiny_kept int64")
@cases("ReduceMean ReduceL2", "middle last")
@cases("ReduceL1 ReduceLogSum ReduceLogSumExp ReduceMin ReduceProd ReduceSumSquare", "any")
def reduction(draw: Draw, op: str, variant: str) -> Case:
    shape, axes = _with_axes(draw, variant)
    x = draw.values(variant, *shape) if variant == "int64" else draw.uniform(0.9, 1.1, *shape)
    return node(op, x, axes, keepdims=draw.between(0, 1))


@cases("ArgMax Softmax", "first middle last tiny long")
@cases("LogSoftmax LpNormalization", "middle last")
@cases("ArgMin Hardmax", "any")
def along_an_axis(draw: Draw, op: str, variant: str) -> Case:
    shape, (axis,) = _with_axes(draw, variant)
    return node(op, 3 * draw.normal(*shape), axis=axis)


@cases("CumSum", "middle last long int64")
@cases("CumProd", "any")
def running(draw: Draw, op: str, variant: str) -> Case:
    shape, (axis,) = _with_axes(draw, variant)
    x = draw.values(variant, *shape) if variant == "int64" else draw.uniform(0.9, 1.1, *shape)
    return node(op, x, axis, reverse=draw.choice(0, 0, 1), version=_LATER_OPSETS.get(op, 21))


@cases("TopK", "middle last long sort")
def top_k(draw: Draw, op: str, variant: str) -> Case:
    shape, (axis,) = _with_axes(draw, "last" if variant == "sort" else variant)
    k = shape[axis] if variant == "sort" else min(draw.choice(1, 5, 10, 100, 300), shape[axis])
    largest = draw.choice(1, 1, 0)
    return node(op, draw.normal(*shape), [k], outputs=2, axis=axis, largest=largest)


@cases("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(draw: Draw, op: str) -> Case:
    rows, classes = draw.shape(2)
    return node(op, draw.normal(rows, classes), draw.integers(0, classes, rows), reduction="none")


@cases("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(draw: Draw, op: str) -> Case:
    shape = draw.shape(2, 0.2)
    if op in ("RandomNormal", "RandomUniform"):
        return node(op, shape=shape, tolerance=np.inf)
    return node(op, draw.uniform(0, 1, *shape), tolerance=np.inf)
