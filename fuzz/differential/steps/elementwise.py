"""Adds elementwise operators: arithmetic, unary functions, comparisons and type conversions."""

import numpy as np

from fuzz.differential.generator import F32, GraphGenerator, require
from fuzz.differential.steps.layers import activation, fixed_quantization, is_real, some_axes
from fuzz.differential.steps.registry import StepKind, step
from fuzz.differential.values import QUANTIZED, dequantize, fit_quantization
from roundel.ir import DType, Tensor

_BOOL = DType.BOOL


def broadcast_operand(g: GraphGenerator, x: Tensor) -> Tensor:
    """Returns an operand of x's type that broadcasts with it: a result, an input or a constant."""
    if g.chance(0.45):
        return g.twin(x)
    axes = g.pick([], [x.rank - 1], [x.rank - 1], range(x.rank), x.rank and some_axes(g, x)) or []
    if not g.depth and g.chance(0.2) and x.is_quantized == (x.dtype in QUANTIZED):
        return g.input(x.dtype, [dim if axis in axes else 1 for axis, dim in enumerate(x.shape)])
    shape = [n if axis in axes and isinstance(n, int) else 1 for axis, n in enumerate(x.shape)]
    if 1 in x.shape and g.chance(0.1):
        shape[x.shape.index(1)] = 2
    while shape[:1] == [1] and g.chance(0.7):
        shape.pop(0)
    if g.chance(0.05):
        return g.add(g.pick("ABS", "NEG", "RELU"), g.constant(g.rng.normal(size=shape) * 3, x))
    if g.chance(0.15):
        return g.constant(np.full(shape, g.pick(0, 1, -1, 6, 0.5)), x)
    size = g.pick(1, g.magnitude(x) / 3) if is_real(x) else g.pick(3, 50)
    return g.constant(g.rng.uniform(0.3, 2, shape) * g.rng.choice([1, 1, -1], shape) * size, x)


@step(StepKind.ELEMENTWISE, 7)
def arithmetic(g: GraphGenerator, x: Tensor) -> Tensor:
    a, b = (x, broadcast_operand(g, x))[:: g.pick(1, 1, -1)]
    if x.dtype is _BOOL:
        return g.add(g.pick("LOGICAL_AND", "LOGICAL_OR", "NOT_EQUAL"), a, b)
    if g.chance(0.75):
        return g.add(g.pick("ADD", "ADD", "MUL", "MUL", "SUB"), a, b, **activation(g))
    if g.chance(0.15):
        return g.add("ADD_N", x, g.twin(x), g.twin(x))
    return g.add(g.pick("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"), a, b)


@step(StepKind.ELEMENTWISE, 0.7)
def division(g: GraphGenerator, x: Tensor) -> Tensor:
    divisor = broadcast_operand(g, x)
    if is_real(x):
        return g.add("DIV", x, divisor, **activation(g))
    require(divisor.is_constant)
    return g.add(g.pick("DIV", "FLOOR_DIV", "FLOOR_MOD"), x, divisor)


@step(StepKind.ELEMENTWISE, 4)
def unary(g: GraphGenerator, x: Tensor) -> Tensor:
    if x.dtype is _BOOL:
        return g.add("LOGICAL_NOT", x)
    op = g.pick(
        *("RELU", "RELU", "RELU", "RELU6", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ABS", "NEG"),
        *("TANH", "LOGISTIC", "LOGISTIC", "HARD_SWISH", "LEAKY_RELU", "ELU", "GELU", "SQUARE"),
        *("EXP", "LOG", "SQRT", "RSQRT", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "SIGN"),
    )
    if op in ("LOG", "SQRT", "RSQRT") and g.chance(0.8):
        x = g.add("ADD", g.add("ABS", x), g.constant(0.25, x))
    if op == "LEAKY_RELU":
        return g.add(op, x, alpha=g.pick(0.125, 0.3, -0.5, 2.0))
    if op == "GELU":
        return g.add(op, x, approximate=g.chance(0.5))
    y = g.add(op, x, quantization=fixed_quantization(g, op, x))
    return g.add("MUL", x, y) if op == "LOGISTIC" and g.chance(0.5) else y


def comparison(g: GraphGenerator, x: Tensor) -> Tensor:
    op = g.pick("LESS", "GREATER", "LESS_EQUAL", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
    return g.add(op, x, broadcast_operand(g, x), dtype=_BOOL)


@step(StepKind.ELEMENTWISE, 1.2)
def selection(g: GraphGenerator, x: Tensor) -> Tensor:
    condition = x if x.dtype is _BOOL else comparison(g, x)
    if x is not condition and g.chance(0.2):
        return condition
    a = g.any_that(lambda t: t.shape == x.shape) if x is condition else x
    a, b = (a, broadcast_operand(g, a))[:: g.pick(1, -1)]
    return g.add("SELECT_V2", condition, a, b, dtype=a.dtype, quantization=a.quantization)


@step(StepKind.CONVERSION, 2)
def requantization(g: GraphGenerator, x: Tensor) -> Tensor:
    require(is_real(x))
    if x.is_quantized and g.chance(0.5):
        return g.add("DEQUANTIZE", x, dtype=F32)
    dtype = g.pick(DType.INT8, *QUANTIZED)
    quantization = fit_quantization(g.rng, dequantize(x, g.value(x)), dtype)
    return g.add("QUANTIZE", x, dtype=dtype, quantization=quantization)


@step(StepKind.CONVERSION)
def cast(g: GraphGenerator, x: Tensor) -> Tensor:
    dtype = g.pick(F32, F32, F32, DType.INT32, DType.INT32, DType.INT64, _BOOL, *QUANTIZED)
    if x.dtype is F32 and g.chance(0.7):
        x = g.add("MUL", x, g.constant(100 / g.magnitude(x), x))
    has_scale = dtype in QUANTIZED and g.chance(0.7)
    quantization = fit_quantization(g.rng, g.rng.normal(size=8), dtype) if has_scale else None
    return g.add("CAST", x, dtype=dtype, quantization=quantization)
