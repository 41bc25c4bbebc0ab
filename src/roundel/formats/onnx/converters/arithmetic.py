"""Converts elementwise arithmetic, comparisons, logic and casts."""

from functools import reduce
from operator import add

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.converters.bitwise import (
    divide_unsigned,
    from_signed_order,
    with_signed_order,
)
from roundel.formats.onnx.converters.transcendental import as_gelu
from roundel.formats.onnx.document import declared_dtype
from roundel.formats.onnx.float_dims import truncated_dims
from roundel.formats.onnx.float_types import cast_to, is_double
from roundel.formats.onnx.registry import NUMBERS, WRAPPING_NUMBERS, OnnxNode, converts
from roundel.formats.onnx.values import symbolic_elements
from roundel.ir import DType
from roundel.ir.dims import size_hint
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.shape_values import is_shape_like
from roundel.ops.core.value import Value, where
from roundel.ops.numerics.fixed_point import INT32_MAX

_DIRECT = {
    "Add": "ADD",
    "Sub": "SUB",
    "Neg": "NEG",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Not": "LOGICAL_NOT",
    "Xor": "NOT_EQUAL",
}
_ROUNDINGS = {"Ceil": "CEIL", "Floor": "FLOOR", "Round": "ROUND"}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
}


@converts(*_DIRECT, widening=WRAPPING_NUMBERS)
def direct(node: OnnxNode, x: Value, *others: Value) -> Value:
    return x.apply(_DIRECT[node.op], *others)


@converts(*_ROUNDINGS)
def rounding(node: OnnxNode, x: Value) -> Value:
    return x.apply(_ROUNDINGS[node.op])


@converts(*_COMPARISONS, widening=NUMBERS)
def comparison(node: OnnxNode, a: Value, b: Value) -> Value:
    return with_signed_order(a).apply(_COMPARISONS[node.op], with_signed_order(b), dtype=DType.BOOL)


@converts("Mul", widening=WRAPPING_NUMBERS)
def multiply(node: OnnxNode, a: Value, b: Value) -> Value:
    return as_gelu(a, b) or a * b


@converts("Div", widening=NUMBERS)
def divide(node: OnnxNode, a: Value, b: Value) -> Value:
    """Divides dimensions in int32, since LiteRT needs dozens of operators to divide int64."""
    if a.dtype is DType.UINT64:
        return divide_unsigned(a, b)[0]
    if a.dtype is DType.INT64 and _holds_dims(a) and _holds_dims(b):
        return (a.astype(DType.INT32) / b.astype(DType.INT32)).astype(DType.INT64)
    return a / b


def _holds_dims(x: Value) -> bool:
    return is_shape_like(x.tensor) and all(
        dim is not None and abs(size_hint(dim)) <= INT32_MAX for dim in symbolic_elements(x)
    )


@converts("Abs", widening=NUMBERS)
def absolute(node: OnnxNode, x: Value) -> Value:
    return abs(x)


@converts("Sign", widening=NUMBERS)
def sign(node: OnnxNode, x: Value) -> Value:
    if x.dtype is DType.FLOAT32:
        return where(x.equal(x), x.apply("SIGN"), x)
    return x.clip(-1, 1)


@converts("Reciprocal")
def reciprocal(node: OnnxNode, x: Value) -> Value:
    return 1 / x


@converts("Max", "Min", widening=NUMBERS)
def extreme(node: OnnxNode, *values: Value) -> Value:
    keep = Value.maximum if node.op == "Max" else Value.minimum
    return from_signed_order(reduce(keep, map(with_signed_order, values)), values[0].dtype)


@converts("Sum", "Mean")
def total(node: OnnxNode, *values: Value) -> Value:
    summed: Value = reduce(add, values)
    return summed / len(values) if node.op == "Mean" else summed


@converts("Pow", widening=NUMBERS)
def power(node: OnnxNode, base: Value, exponent: Value) -> Value:
    if base.dtype is DType.INT64 and exponent.number == 2 and exponent.rank <= base.rank:
        return base * base
    common = DType.FLOAT32 if DType.FLOAT32 in (base.dtype, exponent.dtype) else base.dtype
    return base.astype(common).apply("POW", exponent.astype(common)).astype(base.dtype)


@converts("Mod", widening=NUMBERS)
def modulo(node: OnnxNode, a: Value, b: Value) -> Value:
    if a.dtype is DType.UINT64:
        return divide_unsigned(a, b)[1]
    if not node["fmod"]:
        return a % b
    if a.dtype is not DType.FLOAT32:
        return a - a / b * b
    remainder = abs(a) % abs(b)
    return where(a < 0, -remainder, remainder)


@converts("IsNaN")
def is_nan(node: OnnxNode, x: Value) -> Value:
    return ~x.equal(x)


@converts("IsInf")
def is_infinite(node: OnnxNode, x: Value) -> Value:
    if node["detect_negative"] and node["detect_positive"]:
        return abs(x).equal(np.inf)
    if node["detect_negative"]:
        return x.equal(-np.inf)
    # Nothing equals NaN.
    return x.equal(np.inf if node["detect_positive"] else np.nan)


@converts("Where", widening={})
def select(node: OnnxNode, condition: Value, a: Value, b: Value) -> Value:
    return where(condition, a, b)


@converts("Cast", widening={})
def cast(node: OnnxNode, x: Value) -> Value:
    dtype = declared_dtype(node["to"])
    if x.dtype is DType.FLOAT32 and dtype in INDEX_TYPES and (dims := truncated_dims(x)):
        return node.builder.shape_value(dims).reshape(x.shape).astype(dtype)
    return cast_to(x, dtype)


@converts("CastLike", widening={})
def cast_like(node: OnnxNode, x: Value, like: Value) -> Value:
    if bits := node.builder.narrow_bits.get(like.tensor):
        raise UnsupportedError(f"to integers of {bits} bits")
    return cast_to(x, DType.FLOAT64 if is_double(like) else like.dtype)
