"""Builds single layers that each spend their time in one microkernel, with a goal for each."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from arm.counts import Goals
from roundel.ir import DType, Tensor
from roundel.ops.core.shapes import Padding
from tests.support.cases import language
from tests.support.sketch import Sketch

F32, I8, U8 = DType.FLOAT32, DType.INT8, DType.UINT8
UNPADDED = {"padding": Padding.VALID}
DEPTH, CHANNELS = 1024, 192


class Layer(NamedTuple):
    #: Returns a model and its inputs.
    make: Callable[[], Any]
    macs: int
    goals: Goals


def _weighted(op: str, dtype: DType, image: list[int], filters: list[int]) -> Any:
    """Returns a layer whose weights omit the type's lowest value, as converters' weights do."""
    sketch = Sketch(dtype=dtype)
    axis = 3 if op == "DEPTHWISE_CONV_2D" else 0
    x, values = sketch.operand(image), sketch.random(dtype, filters)
    if dtype is F32:
        return sketch.case(sketch.add(op, x, Tensor.constant("weights", values), **UNPADDED))
    lowest, scale = dtype.limits[0], sketch.quantization(0.01)
    zero_points = np.array([120 if dtype is U8 else 0])
    quantization = replace(scale, zero_points=zero_points)
    weights = Tensor.constant("weights", np.maximum(values, lowest + 1), quantization)
    spread = 6000 * (values.size // filters[axis]) ** 0.5
    output = sketch.output_quantization(x.scale * 0.01, spread)
    return sketch.case(sketch.add(op, x, weights, quantization=output, **UNPADDED))


def convolution(dtype: DType, side: int, goals: Goals) -> Layer:
    make = partial(_weighted, "CONV_2D", dtype, [1, side, side, DEPTH], [CHANNELS, 1, 1, DEPTH])
    return Layer(make, side * side * DEPTH * CHANNELS, goals)


def depthwise(dtype: DType, goals: Goals) -> Layer:
    make = partial(_weighted, "DEPTHWISE_CONV_2D", dtype, [1, 50, 50, 32], [1, 3, 3, 32])
    return Layer(make, 48 * 48 * 32 * 9, goals)


def ggml_matmul(dtype: DType, tokens: int, goals: Goals) -> Layer:
    def make() -> Any:
        sketch = Sketch(dtype=F32)
        weights = language.block_matrix(sketch, dtype, DEPTH, DEPTH // 32)
        return sketch.case(sketch.add("FULLY_CONNECTED", sketch.operand([tokens, DEPTH]), weights))

    return Layer(make, tokens * DEPTH * DEPTH, goals)


def bcq_matmul(tokens: int, goals: Goals) -> Layer:
    def make() -> Any:
        sketch = Sketch(dtype=F32)
        x, clusters = sketch.operand([tokens, DEPTH]), np.array([(3, DEPTH)], np.int32)
        return sketch.case(language.grouped_codes(sketch, x, [128] * (DEPTH // 128), clusters))

    return Layer(make, tokens * DEPTH * DEPTH, goals)


def attention(goals: Goals) -> Layer:
    def make() -> Any:
        sketch = Sketch(dtype=F32)
        return sketch.case(language.encoder_attention(sketch, 1, 192, 1, 64, mask=None))

    return Layer(make, 2 * 192 * 192 * 64, goals)


LAYERS = {
    "int8 convolution": convolution(I8, 12, (0.235, 0.088, 0.055)),
    "int8, one pixel": convolution(I8, 1, (0.27, 0.115, 0.115)),
    "uint8 convolution": convolution(U8, 12, (0.28, 0.1, 0.065)),
    "float convolution": convolution(F32, 12, (0.35, 0.34, 0.34)),
    "int8 depthwise 3×3": depthwise(I8, (0.6, 0.47, 0.47)),
    "uint8 depthwise 3×3": depthwise(U8, (0.75, 0.59, 0.59)),
    "float depthwise 3×3": depthwise(F32, (0.52, 0.52, 0.52)),
    "q4_0, one token": ggml_matmul(DType.GGML_Q4_0, 1, (0.47, 0.24, 0.27)),
    "q4_0, 16 tokens": ggml_matmul(DType.GGML_Q4_0, 16, (0.35, 0.16, 0.15)),
    "q8_0, one token": ggml_matmul(DType.GGML_Q8_0, 1, (0.44, 0.2, 0.23)),
    "q8_0, 16 tokens": ggml_matmul(DType.GGML_Q8_0, 16, (0.38, 0.15, 0.14)),
    "bcq3, one token": bcq_matmul(1, (0.53, 0.53, 0.53)),
    "bcq3, 12 tokens": bcq_matmul(12, (0.53, 0.53, 0.53)),
    "attention": attention((0.35, 0.35, 0.35)),
}
