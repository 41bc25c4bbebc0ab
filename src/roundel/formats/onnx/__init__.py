"""Imports ONNX models. Everything in here needs the `onnx` extra."""

from roundel.extras import require

require("reading ONNX", "onnx")
