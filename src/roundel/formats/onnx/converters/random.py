"""Converts the random operators to TFLite's, which draw from standard distributions."""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx.document import dtype_of
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import Dim, DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, int32s


def _seeds(node: OnnxNode) -> dict[str, int]:
    """ONNX's seed is a float. Its bits are used, and `seed2` tells a seed of 0 from none."""
    if (seed := node.get("seed")) is None:
        return {}
    return {"seed": int(np.float32(seed).view(np.uint32)), "seed2": 1}


def _draw(node: OnnxNode, op: str, dims: Sequence[Dim]) -> Value:
    shape = node.builder.shape_value(dims)
    return shape.apply(op, dtype=DType.FLOAT32, shape=dims, **_seeds(node))


def _asked_type(node: OnnxNode, like: Value | None) -> DType:
    return like.dtype if like and "dtype" not in node.attributes else dtype_of(node["dtype"])


def _asked_shape(node: OnnxNode, like: Value | None) -> Sequence[Dim]:
    if like:
        return like.shape
    expect(min(node["shape"], default=0) >= 0, "its shape has a negative size")
    return list(node["shape"])


@converts("RandomNormal", "RandomNormalLike", widening={})
def normal(node: OnnxNode, like: Value | None = None) -> Value:
    standard = _draw(node, "RANDOM_STANDARD_NORMAL", _asked_shape(node, like))
    return (standard * float(node["scale"]) + float(node["mean"])).astype(_asked_type(node, like))


@converts("RandomUniform", "RandomUniformLike", widening={})
def uniform(node: OnnxNode, like: Value | None = None) -> Value:
    low, high = float(node["low"]), float(node["high"])
    fractions = _draw(node, "RANDOM_UNIFORM", _asked_shape(node, like))
    return (fractions * (high - low) + low).astype(_asked_type(node, like))


@converts("Bernoulli", widening={})
def bernoulli(node: OnnxNode, probability: Value) -> Value:
    fractions = _draw(node, "RANDOM_UNIFORM", probability.shape)
    return (fractions < probability.astype(DType.FLOAT32)).astype(_asked_type(node, probability))


@converts("Multinomial")
def multinomial(node: OnnxNode, logits: Value) -> Value:
    count = int32s(node["sample_size"])
    return logits.apply("MULTINOMIAL", count, dtype=dtype_of(node["dtype"]), **_seeds(node))
