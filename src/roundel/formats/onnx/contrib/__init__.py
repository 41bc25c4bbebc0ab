"""Converts the operators that onnxruntime's tools write, most of them in `com.microsoft`.

Each becomes the standard operators that it fuses, so the compiler treats both forms alike. Their
meaning is that of onnxruntime's ContribOperators.md and, where that is silent, of its CPU kernels.
"""

from roundel.formats.onnx.contrib import (  # noqa: F401
    attention,
    dynamic,
    fused,
    grouped_attention,
    low_bit,
    normalization,
    qlinear,
)
from roundel.formats.onnx.contrib.registry import CONTRIB

__all__ = ["CONTRIB"]
