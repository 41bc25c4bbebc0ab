"""Defines the public `Model`, and resolves arguments that are a model in any other form."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from roundel import ir
from roundel.compiler.program import Port
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.formats.package.detection import compiled_file_of
from roundel.formats.pytorch import is_torch_model
from roundel.formats.source import ModelFile
from roundel.ir.locks import importing
from roundel.llm.gguf.location import names_gguf
from roundel.runtime.code_cache.model_cache import open_model

if TYPE_CHECKING:
    from roundel.formats.package.compiled import CompiledFile


class Model:
    """A validated model. It is immutable, and does not depend on the file that it came from."""

    def __init__(self, source: ir.Model | ModelFile) -> None:
        self._source = source
        self._ir = source.model if isinstance(source, ModelFile) else source

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"<roundel.Model {inputs} -> {outputs}>"

    @cached_property
    def _inferred(self) -> ir.Graph:
        from roundel.ops.core.inference import infer
        from roundel.ops.core.linking import link

        return infer(link(self._ir)).graph

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(Port.of, self._inferred.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(map(Port.of, self._inferred.outputs))

    def with_outputs(self, names: str | Iterable[str]) -> "Model":
        """Returns a model whose outputs are the named tensors, without unused nodes."""
        from roundel.passes.surgery.edit import with_outputs

        return Model(with_outputs(self._ir, names))

    def select(
        self, positions: str | int | Iterable[int] = (), *, names: str | Iterable[str] = ()
    ) -> "Model":
        """Returns a model of the nodes at some positions, as in "1-3,5", or with some names."""
        from roundel.passes.surgery.edit import selected

        return Model(selected(self._ir, positions, names))

    def with_input_shapes(
        self, shapes: str | Sequence[Sequence[int] | None] | Mapping[str, Sequence[int]]
    ) -> "Model":
        """Returns the model with new input shapes, in order or by name. -1 is dynamic."""
        from roundel.passes.surgery.edit import with_input_shapes

        return Model(with_input_shapes(self._ir, shapes))

    def save(self, path: PathLike, *, weights: bool | None = None) -> None:
        """Writes `.circle`, `.tflite` or `.recipe`, by the suffix.

        For `.tflite`, what LiteRT lacks or miscomputes is rewritten, or else refused by name. By
        default a recipe leaves out the weights only if another file still has them. A failure
        leaves any old file whole.
        """
        from roundel.formats.saving import save_model
        from roundel.passes.legalization import for_litert

        external = isinstance(self._source, ModelFile) and self._source.external_buffers
        path = as_path(path, "a path")
        if weights is None:
            weights = not self._is_stored_apart_from(path)
        model = for_litert(self._ir) if path.lower().endswith(".tflite") else self._ir
        save_model(model, path, weights=weights, external_buffers=external)

    def _is_stored_apart_from(self, path: str) -> bool:
        """Returns whether a file other than `path` holds this model unchanged."""
        if not isinstance(self._source, ModelFile) or self._source.is_in_memory:
            return False
        source = Path(self._source.name)
        return source.exists() and not (Path(path).exists() and source.samefile(path))


class ModelProto(Protocol):
    """An `onnx.ModelProto`, described without importing `onnx`."""

    @property
    def ir_version(self) -> int: ...

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class ExportedProgram(Protocol):
    """A `torch.export.ExportedProgram`, described without importing `torch`."""

    @property
    def graph_signature(self) -> object: ...


StoredModel: TypeAlias = PathLike | bytes | bytearray | memoryview | ModelProto | ExportedProgram
AnyModel: TypeAlias = Model | StoredModel


def load(path: StoredModel, *, seed: int = 0) -> Model:
    """Reads and checks a TFLite, Circle, ONNX, .pt2 or GGUF file, a recipe or an nnpackage.

    In place of a path, it takes a file's bytes, an `onnx.ModelProto` or an `ExportedProgram`.
    `seed` seeds the constants that a recipe fills with random values.
    """
    file = _in_memory(path, seed)
    return Model(file or model_file(as_path(path, "the path or the bytes of a model"), seed=seed))


def model_file(path: PathLike, *, seed: int = 0) -> ModelFile:
    """Opens a model in any format. A GGUF one is converted, unless the code cache has it."""
    return _gguf_file(os.fspath(path)) or ModelFile(path, seed=seed)


def _gguf_file(name: str) -> ModelFile | None:
    if not names_gguf(name):
        return None
    with importing():
        from roundel.llm.gguf.opening import open_gguf

    return open_gguf(name)


def _in_memory(model: object, seed: int = 0) -> ir.Model | ModelFile | None:
    """Returns a copy of a model that is given as bytes, as an ONNX message or by PyTorch."""
    if is_torch_model(model):
        with importing():
            from roundel.formats.pytorch.exporter import convert_torch

        return convert_torch(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelFile.of_bytes(bytes(model), seed=seed)
    if getattr(getattr(model, "DESCRIPTOR", None), "full_name", "") != "onnx.ModelProto":
        return None
    from roundel.formats.onnx.document import serialized

    return ModelFile.of_bytes(serialized(model), format="onnx")


def ir_of(model: AnyModel) -> ir.Model:
    return (model if isinstance(model, Model) else load(model))._ir


def inlined_ir_of(model: AnyModel) -> ir.Model:
    """Returns the model with its composites inlined, for a tool that works layer by layer."""
    from roundel.passes.rules.composites import without_composites

    return without_composites(ir_of(model))


def source_of(model: object, *, mapped: bool = False) -> ir.Model | ModelFile:
    if isinstance(model, Model):
        return model._source
    if file := _in_memory(model):
        return file
    name = as_path(model, "a Model or the path of one")
    return _gguf_file(name) or open_model(name, mapped=mapped)


def compiled_package(model: object) -> "CompiledFile | None":
    """Opens the argument if it is the path of a compiled package. That executes none of it."""
    if not isinstance(model, str | os.PathLike):
        return None
    name = as_path(model, "a Model or the path of one")
    if not (path := compiled_file_of(name)):
        return None
    with importing():
        from roundel.formats.package.compiled import CompiledFile

    return CompiledFile(path, name)


def as_path(value: object, expected: str) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise OptionError(f"expected {expected}, but got {value!r:.40}")
    return os.fsdecode(value)
