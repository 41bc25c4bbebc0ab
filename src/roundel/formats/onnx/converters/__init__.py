"""Holds a converter for each ONNX operator, a file per family. Importing registers them."""

from roundel.formats.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    bitwise,
    control,
    convolution,
    creation,
    detection,
    dynamic_quantization,
    indexing,
    matrices,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    rotary,
    sampling,
    scatter,
    sequences,
    shaping,
    signal,
    slicing,
    transcendental,
)
from roundel.formats.onnx.registry import CONVERTERS

__all__ = ["CONVERTERS"]
