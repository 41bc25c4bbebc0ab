"""Implements the `one-import-*` tools, which convert other formats to Circle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from roundel.compat.onecc import tensorflow
from roundel.compat.onecc.keys import key, split_list, whole_numbers
from roundel.compat.onecc.tool import Conversion, warn, write_circle
from roundel.errors import FileError, OptionError, located
from roundel.files import replacing
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.source import ModelFile
from roundel.ir import Model, Tensor
from roundel.ops.core.inference import check_model
from roundel.passes.rules.interface import single_batch
from roundel.progress import Progress

_TENSORFLOW_KEYS = (
    *("input_arrays", "input_shapes", "output_arrays"),
    *("converter_version", "model_format", "save_intermediate"),
)
_BCQ_MARK, _BCQ_VERSION = 1999999973, 1
#: The nodes that describe a BCQ matrix, in the order of its bundle. The matrix comes last.
_BCQ_COMPANIONS = (
    *("do_w_x", "alpha", "packed_binary_code"),
    *("number_of_clusters", "size_of_clusters", "qbits_of_clusters"),
)


@dataclass(frozen=True, kw_only=True)
class ImportTflite(Conversion):
    """Convert a TFLite model to Circle."""

    name = "one-import-tflite"
    example = "-i kws.tflite -o kws.circle"
    ignored_keys = _TENSORFLOW_KEYS

    def run(self, progress: Progress) -> Iterator[str]:
        file = ModelFile(self.input_path)
        yield write_circle(file.model, self.output_path, external_buffers=file.external_buffers)


@dataclass(frozen=True, kw_only=True)
class ImportOnnx(Conversion):
    """Convert an ONNX model to Circle."""

    name = "one-import-onnx"
    example = "-i resnet.onnx -o resnet.circle"
    ignored_keys = _TENSORFLOW_KEYS

    unroll_rnn: bool = key("Unroll each RNN instead of emitting a WHILE loop.", False)
    unroll_lstm: bool = key("Unroll each LSTM instead of emitting a WHILE loop.", False)
    dynamic_batch_to_single_batch: bool = key("Set a dynamic batch dimension to 1.", False)
    keep_io_order: bool = key("No effect: inputs and outputs always keep their order.", False)
    save_intermediate: bool = key("No effect: there is no intermediate file.", False)
    force_ext: bool = key("No effect: there is only one converter.", False)
    disable_ext: bool = key("No effect: there is only one converter.", False)
    experimental_disable_batchmatmul_unfold: bool = key("No effect: nothing is unfolded.", False)

    def run(self, progress: Progress) -> Iterator[str]:
        unrolled = [op for op, on in (("RNN", self.unroll_rnn), ("LSTM", self.unroll_lstm)) if on]
        model = ModelFile(self.input_path, unrolled=unrolled).model
        if self.dynamic_batch_to_single_batch:
            model = single_batch(model)
        yield write_circle(model, self.output_path)


@dataclass(frozen=True, kw_only=True)
class _FromTensorFlow(Conversion):
    input_arrays: str = key("The names of the inputs, comma-separated.", "", short="I")
    input_shapes: str = key("The input shapes, as in 1,4,4,3:1,20.", "", short="s")
    output_arrays: str = key("The names of the outputs, comma-separated.", "", short="O")
    converter_version: Literal["v1", "v2"] = key(
        "The converter's version.", "v1", bare_choices=True
    )
    save_intermediate: bool = key("Keep the .tflite file, beside the output.", False)

    @property
    def frozen_graph(self) -> tensorflow.FrozenGraph:
        inputs, outputs = split_list(self.input_arrays), split_list(self.output_arrays)
        if not inputs or not outputs:
            raise OptionError("a frozen graph needs input_arrays and output_arrays")
        with located("input_shapes"):
            shapes = [whole_numbers(shape) for shape in split_list(self.input_shapes, ":")]
        if shapes and len(shapes) != len(inputs):
            raise OptionError(
                f"input_arrays lists {len(inputs)} and input_shapes {len(shapes)}",
                remedy="give a shape for each input, as in 1,4,4,3:1,20",
            )
        return tensorflow.FrozenGraph(self.input_path, inputs, outputs, shapes)

    def _read(self, content: bytes) -> Model:
        if self.save_intermediate:
            with replacing(self.intermediate(self.output_path, ".tflite")) as file:
                file.write(content)
        with located(f"what TensorFlow made of {self.input_path}"):
            model = read_model(content, Dialect.TFLITE)
            check_model(model)
        return model


@dataclass(frozen=True, kw_only=True)
class ImportTf(_FromTensorFlow):
    """Convert a TensorFlow model to Circle, with TensorFlow's own converter."""

    name = "one-import-tf"
    example = "-i frozen.pb -I input -s 1,224,224,3 -O scores -o model.circle"

    model_format: Literal["graph_def", "saved_model", "keras_model"] = key(
        "The format of the input.", "graph_def", bare_choices=True
    )

    def run(self, progress: Progress) -> Iterator[str]:
        if self.model_format == "graph_def":
            content = self.frozen_graph.converted(self.converter_version)
        else:
            content = tensorflow.convert(self.input_path, self.model_format, self.converter_version)
        yield write_circle(self._read(content), self.output_path)


@dataclass(frozen=True, kw_only=True)
class ImportBcq(_FromTensorFlow):
    """Convert a frozen graph with binary-coded (BCQ) weights, ready for the fuse_bcq pass."""

    name = "one-import-bcq"
    example = "-i bcq.pb -I Placeholder -O MatMul -o bcq.circle"

    def run(self, progress: Progress) -> Iterator[str]:
        graph = self.frozen_graph
        bundles = _bundles(graph.node_names(), self.input_path)
        # The converter keeps only what an output needs.
        with_bundles = graph._replace(
            outputs=[*graph.outputs, *(name for b in bundles for name in b)]
        )
        model = self._read(with_bundles.converted(self.converter_version))
        if bundles:
            header = [-_BCQ_MARK, _BCQ_VERSION, len(graph.outputs), len(bundles[0]), _BCQ_MARK]
            first = Tensor.constant("one_compiler/bcqinfo_one_metadata", np.array(header, np.int32))
            main = replace(model.main, outputs=(first, *model.main.outputs))
            model = replace(model, graphs=(main, *model.graphs[1:]))
        else:
            warn(f"{self.input_path} holds no binary codes: no node's name has /bcqinfo_ in it")
        yield write_circle(model, self.output_path)


def _bundles(names: Sequence[str], path: Path) -> list[list[str]]:
    """Returns the node names for each BCQ matrix. The optional `dequant_weight` is unused."""
    present = set(names)
    matrices = dict.fromkeys(
        name.partition("/bcqinfo_")[0] for name in names if "/bcqinfo_" in name
    )
    matrices.pop("one_compiler", None)
    bundles = [[*(f"{m}/bcqinfo_{part}" for part in _BCQ_COMPANIONS), m] for m in matrices]
    for name in (name for bundle in bundles for name in bundle if name not in present):
        raise FileError(f"{path}: the binary codes are incomplete without the node {name!r:.200}")
    return bundles
