"""Implements `one-import-pytorch`."""
# ruff: noqa: RUF009 (`key` makes a field)

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roundel.compat.onecc.keys import key, split_list, unknown, whole_numbers
from roundel.compat.onecc.tool import Conversion, write_circle
from roundel.errors import OptionError, located
from roundel.formats.content import read_content
from roundel.formats.recognition import is_pt2
from roundel.ir import Array, DType, Tensor
from roundel.progress import Progress

_INPUT_TYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True, kw_only=True)
class ImportPytorch(Conversion):
    """Convert a .pt2 file, a state dict, a pickled module, TorchScript or a .mar file to Circle."""

    name = "one-import-pytorch"
    example = "-i weights.pth -p net.py -s 1,3,224,224 -t float32 -o net.circle"

    python_path: Path | None = key("A Python file to run, with the model's class.", None, short="p")
    input_shapes: str = key("The input shapes, as in 1,3,8,8:1,20.", "", short="s")
    input_types: str = key("The input types, as in float32,int64.", "", short="t")
    trust_code: bool = key("Let the input file run any code that it holds.", False)
    unroll_rnn: bool = key("Unroll each RNN instead of emitting a WHILE loop.", False)
    unroll_lstm: bool = key("Unroll each LSTM instead of emitting a WHILE loop.", False)
    save_intermediate: bool = key("Keep the .onnx file, beside the output.", False)
    model_format: str = key("No effect: TensorFlow is not used.", "")
    converter_version: str = key("No effect: TensorFlow is not used.", "")

    def run(self, progress: Progress) -> Iterator[str]:
        from roundel.formats.pytorch.exporter import Example, convert_torch
        from roundel.formats.pytorch.pt2 import load_program
        from roundel.formats.pytorch.saved_modules import saved_module

        unrolled = [op for op, on in (("RNN", self.unroll_rnn), ("LSTM", self.unroll_lstm)) if on]
        onnx = self.intermediate(self.output_path, ".onnx") if self.save_intermediate else None
        content = read_content(self.input_path)
        with located(self.input_path):
            if is_pt2(str(self.input_path), content):
                if self.input_shapes or self.input_types or self.python_path:
                    raise OptionError(
                        "a .pt2 file has its own inputs and graph",
                        remedy="leave out input_shapes, input_types and python_path",
                    )
                program = load_program(content, trust_code=self.trust_code)
                model = convert_torch(program, unrolled=unrolled, keep_onnx=onnx)
            else:
                example = Example(self._inputs(), {})
                is_mar = self.input_path.suffix.lower() == ".mar"
                with saved_module(
                    content, self.python_path, is_mar=is_mar, trust_code=self.trust_code
                ) as module:
                    model = convert_torch(module, example, unrolled=unrolled, keep_onnx=onnx)
        yield write_circle(model, self.output_path)

    def _inputs(self) -> tuple[Array, ...]:
        if not self.input_types:
            raise OptionError("it needs input_shapes and input_types")
        # An empty shape is a scalar's. ONE's help has colons between types, and its code commas.
        with located("input_shapes"):
            shapes = [whole_numbers(shape) for shape in self.input_shapes.split(":")]
        types = split_list(self.input_types.replace(":", ","))
        if len(shapes) != len(types) or (not self.input_shapes and len(types) == 1):
            raise OptionError(
                "input_shapes must have a shape for each of input_types",
                remedy="write them as in -s 1,3,8,8:1,20 -t float32,int64",
            )
        for shape, name in zip(shapes, types, strict=True):
            if name not in _INPUT_TYPES:
                raise unknown("input type", name, _INPUT_TYPES)
            if any(dim < 1 for dim in shape):
                raise OptionError(f"the input shape {shape} has a size below 1")
            Tensor("input", DType(name), tuple(shape)).check_limits()
        return tuple(map(np.ones, shapes, types))
