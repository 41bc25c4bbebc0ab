"""Calls TensorFlow's own converter, if the user has installed TensorFlow."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from roundel.errors import FileError, RoundelError, UnsupportedError
from roundel.extras import install_command
from roundel.formats.content import read_content


@contextmanager
def _tensorflow(path: Path, remedy: str = "") -> Iterator[Any]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises if the path may not be read)
        raise FileError(f"cannot read {path}: No such file or directory")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        yield importlib.import_module("tensorflow")
    except RoundelError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "tensorflow":
            raise UnsupportedError(
                f"converting {path} needs TensorFlow, which is not installed",
                remedy="import a .tflite or .onnx file, or add it with: "
                + install_command("tensorflow"),
            ) from error
        reason = " ".join(str(error).split()) or type(error).__name__
        raise FileError(
            f"TensorFlow cannot convert {path}: {reason:.500}", remedy=remedy
        ) from error


def _run(converter: Any) -> bytes:
    converter.allow_custom_ops = True
    return bytes(converter.convert())


def convert(path: Path, model_format: str, version: str) -> bytes:
    """Returns the TFLite file for a `saved_model` or a `keras_model`."""
    # Keras 3 has dropped what the v1 converter needs.
    with _tensorflow(path, "try converter_version=v2" if version == "v1" else "") as tf:
        converters = (tf.compat.v1 if version == "v1" else tf).lite.TFLiteConverter
        if model_format == "saved_model":
            return _run(converters.from_saved_model(str(path)))
        if version == "v1":
            return _run(converters.from_keras_model_file(str(path)))
        return _run(converters.from_keras_model(tf.keras.models.load_model(str(path))))


class FrozenGraph(NamedTuple):
    path: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    #: A shape for each input, or empty to keep the graph's own.
    shapes: Sequence[Sequence[int]]

    def node_names(self) -> list[str]:
        with _tensorflow(self.path) as tf:
            return [node.name for node in self._definition(tf).node]

    def converted(self, version: str) -> bytes:
        with _tensorflow(self.path) as tf:
            if version == "v2":
                return _run(tf.lite.TFLiteConverter.from_concrete_functions([self._function(tf)]))
            shapes = dict(zip(self.inputs, self.shapes, strict=False)) or None
            make = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph
            return _run(make(str(self.path), self.inputs, self.outputs, shapes))

    def _definition(self, tf: Any) -> Any:
        definition = tf.compat.v1.GraphDef()
        definition.ParseFromString(bytes(read_content(self.path)))
        return definition

    def _function(self, tf: Any) -> Any:
        definition = self._definition(tf)
        whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
        feeds, fetches = (
            [name if ":" in name else f"{name}:0" for name in side]
            for side in (self.inputs, self.outputs)
        )
        function = whole.prune(feeds, fetches)
        for tensor, shape in zip(function.inputs, self.shapes, strict=False):
            tensor.set_shape(shape)
        return function
