"""Writes the TFLite model of a case, with the tests' builder of random models."""

from collections.abc import Callable
from typing import Any

from operators.catalog import Case, Draw, Shape, cases, describe
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import DType, Quantization, Tensor
from tests.support.cases.recurrent import Layers

#: Takes a `Draw`, the builder and the operator's name, and returns the outputs.
Build = Callable[[Draw, Any, str], Any]


def tflite_cases(
    operators: str, dtypes: str = "int8", variant: str = "", steps: int = 1
) -> Callable[[Build], Build]:
    """Registers a case for each type. Integer results may differ from LiteRT's by `steps`."""

    def register(build: Build) -> Build:
        def make(draw: Draw, op: str, variant: str) -> Case:
            sketch = Layers(draw.between(0, 2**31), DType(variant.partition("_")[0]))
            outputs = build(draw, sketch, op)
            model, inputs = sketch.case(*([outputs] if isinstance(outputs, Tensor) else outputs))
            node = model.main.nodes[-1]
            constants = [x.value for x in node.inputs if x is not None and x.value is not None]
            options = node.options.fields if node.options else {}
            shown = describe([*inputs, *constants], {k: v for k, v in options.items() if v})
            is_float = model.main.outputs[0].dtype in (DType.FLOAT32, DType.COMPLEX64)
            tolerance = Case.tolerance if is_float else steps
            return Case("tflite", serialize(model, Dialect.TFLITE), inputs, shown, tolerance)

        suffix = f"_{variant}" if variant else ""
        cases(operators, " ".join(dtype + suffix for dtype in dtypes.split()))(make)
        return build

    return register


def pixels(draw: Draw, channels: int | None = None, share: float = 1, axes: int = 2) -> Shape:
    """Returns the shape of an image with its channels last."""
    batch, channels, *sides = draw.image(channels, axes, share)
    return (batch, *sides, channels)


def scaled(sketch: Any, scale: float, zero_point: int = 0) -> Quantization | None:
    return Quantization.of(scale, zero_point) if sketch.dtype is DType.INT8 else None
