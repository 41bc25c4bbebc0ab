"""Holds the cases of the operator sweep, a file per family. Importing registers them."""

from operators import (  # noqa: F401
    onnx_elementwise,
    onnx_images,
    onnx_layers,
    onnx_tensors,
    onnx_transformers,
    tflite_layers,
    tflite_tensors,
)
