"""Imports ONNX models. Everything in this package needs the `onnx` extra.

`reader` is the entry point. `walker` visits the nodes and calls the `converters`, which add Circle
nodes through `builder`. `integer` turns QDQ patterns into integer operators.
"""

from roundel.extras import require

require("reading ONNX", "onnx")
