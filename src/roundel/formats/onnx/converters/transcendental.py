"""Converts exponentials, trigonometry and Erf, and recognizes a GELU written with Erf."""

from math import isclose, log, sqrt

from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import producer_of
from roundel.ir import DType
from roundel.ops.core.value import Value, where

_DIRECT = {op: op.upper() for op in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh")} | {"Erf": "Erf"}
#: Beyond this, 1 + x² is x² in float32.
_LARGE = 2.0**13
#: A minimax fit of atan(t) / t in powers of t², within 3e-8 for t up to tan(π / 8).
_ARCTANGENT_SERIES = 1.0, -0.333329491, 0.199777081, -0.138776558, 0.0805364266


@converts(*_DIRECT)
def direct(node: OnnxNode, x: Value) -> Value:
    return x.apply(_DIRECT[node.op])


def exp_minus_one(x: Value) -> Value:
    """Computes expm1, which stays accurate near zero."""
    exponential = x.apply("EXP")
    return where(abs(x) < 1, (x * 0.5).apply("TANH") * (exponential + 1), exponential - 1)


def log_one_plus(x: Value) -> Value:
    """Computes log1p, which stays accurate near zero."""
    series = x * (1 - x * (0.5 - x * (1 / 3 - x * 0.25)))
    return where(abs(x) < 0.02, series, (x + 1).apply("LOG"))


def _signed_as(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, magnitude)


@converts("Expm1")
def expm1(node: OnnxNode, x: Value) -> Value:
    return exp_minus_one(x)


@converts("Log1p")
def log1p(node: OnnxNode, x: Value) -> Value:
    return log_one_plus(x)


@converts("Tan")
def tan(node: OnnxNode, x: Value) -> Value:
    return x.apply("SIN") / x.apply("COS")


@converts("Cosh", "Sinh")
def hyperbolic(node: OnnxNode, x: Value) -> Value:
    cosh = (x - log(2)).apply("EXP") + (-log(2) - x).apply("EXP")
    return cosh if node.op == "Cosh" else cosh * x.apply("TANH")


@converts("Asinh")
def asinh(node: OnnxNode, x: Value) -> Value:
    size = abs(x)
    moderate = log_one_plus(size + x * x / (1 + (x * x + 1).apply("SQRT")))
    return _signed_as(x, where(size > _LARGE, size.apply("LOG") + log(2), moderate))


@converts("Acosh")
def acosh(node: OnnxNode, x: Value) -> Value:
    moderate = log_one_plus(x - 1 + (x - 1).apply("SQRT") * (x + 1).apply("SQRT"))
    return where(x > _LARGE, x.apply("LOG") + log(2), moderate)


@converts("Atanh")
def atanh(node: OnnxNode, x: Value) -> Value:
    return (log_one_plus(x) - log_one_plus(-x)) * 0.5


def _half_angle(tangent: Value) -> Value:
    """Returns tan(θ / 2), given tan θ."""
    return tangent / (1 + (tangent.apply("SQUARE") + 1).apply("SQRT"))


def _arctangent_times(factor: int, x: Value) -> Value:
    """Returns factor * atan(x), for x from -1 to 1, by a polynomial of the half angle's tangent."""
    t = _half_angle(x)
    square = t.apply("SQUARE")
    constant, *middle, highest = (2 * factor * c for c in _ARCTANGENT_SERIES)
    total = square * highest
    for coefficient in reversed(middle):
        total = (total + coefficient) * square
    return t * (total + constant)


@converts("Atan")
def atan(node: OnnxNode, x: Value) -> Value:
    return _arctangent_times(2, _half_angle(x.clip(-1e18, 1e18)))


@converts("Asin")
def asin(node: OnnxNode, x: Value) -> Value:
    """tan(θ / 2) = sin θ / (1 + cos θ)"""
    return _arctangent_times(2, x / (1 + ((1 - x) * (1 + x)).apply("SQRT")))


@converts("Acos")
def acos(node: OnnxNode, x: Value) -> Value:
    """tan(θ / 4) = √(1 - cos θ) / (√2 + √(1 + cos θ))"""
    return _arctangent_times(4, (1 - x).apply("SQRT") / ((1 + x).apply("SQRT") + sqrt(2)))


def as_gelu(a: Value, b: Value) -> Value | None:
    """Returns a * b as one GELU, if their factors are x, 1 + erf(x / √2) and any numbers."""
    if a.dtype is not DType.FLOAT32:
        return None
    for depths in ((0, 0), (1, 0), (0, 1), (1, 1)):
        (first, first_scale), (second, second_scale) = map(_unscaled, (a, b), depths)
        for x, gate in ((first, second), (second, first)):
            if (gated := _gated(gate)) and gated.tensor is x.tensor:
                return x.apply("GELU") * (2 * first_scale * second_scale)
    for doubled, half in ((a, b), (b, a)):
        gelu, scale = _unscaled(doubled, 1)
        if _operands(gelu, "GELU") and half.rank <= gelu.rank and scale * (half.number or 0) == 1:
            return gelu
    return None


def _operands(x: Value, op: str) -> list[Value]:
    producer = producer_of(x)
    if producer is None or (producer.custom_code or producer.op) != op:
        return []
    return [Value(x.builder, tensor) for tensor in producer.operands]


def _with_number(x: Value, op: str) -> tuple[Value, float] | None:
    """Returns the tensor and the scalar constant that `op` combined to give x, if it did."""
    operands = _operands(x, op)
    for pair in (operands, operands[::-1])[: 1 if op == "DIV" else 2]:
        if pair and pair[1].number is not None and pair[1].rank <= pair[0].rank:
            return pair[0], pair[1].number
    return None


def _unscaled(x: Value, depth: int) -> tuple[Value, float]:
    if depth and (found := _with_number(x, "MUL")):
        return found
    if depth and (found := _with_number(x, "DIV")) and found[1]:
        return found[0], 1 / found[1]
    return x, 1


def _gated(gate: Value) -> Value | None:
    """Returns x if the gate is 1 + erf(x / √2)."""
    added = _with_number(gate, "ADD")
    if added is None or added[1] != 1 or not (arguments := _operands(added[0], "Erf")):
        return None
    x, scale = _unscaled(arguments[0], 1)
    return x if isclose(scale, sqrt(0.5), rel_tol=1e-5) else None
