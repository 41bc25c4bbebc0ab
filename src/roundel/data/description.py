"""Finds what a model says about its data: normalization, sample rate, labels and aliases."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from roundel.errors import InputError
from roundel.ir import Model, Tensor

if TYPE_CHECKING:
    from roundel.formats.flatbuffer.tflite_metadata import GraphMetadata, InputMetadata


class Description:
    """A model's metadata about its data. A path is parsed only when the metadata is needed."""

    def __init__(self, model: Model | Path | None = None, signature: str | None = None) -> None:
        self._source, self._signature = model, signature

    @cached_property
    def _model(self) -> Model | None:
        if not isinstance(self._source, Path):
            return self._source
        from roundel.formats.package.detection import compiled_file_of
        from roundel.formats.source import ModelFile

        # A compiled package keeps no metadata.
        return None if compiled_file_of(str(self._source)) else ModelFile(self._source).model

    @cached_property
    def _tflite(self) -> Model | None:
        """The model, unless it is ONNX or `.pt2`, which have no signatures or TFLite metadata."""
        suffix = self._source.suffix.lower() if isinstance(self._source, Path) else ""
        return None if suffix in (".onnx", ".pt2") else self._model

    def _graph(self, model: Model) -> int:
        return next((s.graph for s in model.signatures if s.key == self._signature), 0)

    @cached_property
    def metadata(self) -> "GraphMetadata":
        from roundel.formats.flatbuffer.tflite_metadata import GraphMetadata, read_tflite_metadata

        model = self._tflite
        return read_tflite_metadata(model, self._graph(model)) if model else GraphMetadata()

    def input(self, number: int) -> "InputMetadata":
        from roundel.formats.flatbuffer.tflite_metadata import InputMetadata

        inputs = self.metadata.inputs
        return inputs[number] if number < len(inputs) else InputMetadata()

    def aliases(self, number: int) -> list[str]:
        """Returns an input's tensor name, and its names in the model's signatures."""
        if not (model := self._tflite):
            return []
        tensor = model.graphs[self._graph(model)].inputs[number]
        named = (entry for signature in model.signatures for entry in signature.inputs)
        return [tensor.name, *(name for name, other in named if other is tensor)]

    @cached_property
    def class_counts(self) -> list[int]:
        """The number of classes of each output that looks like a row of scores."""
        if not (model := self._model):
            return []
        counts = map(_class_count, model.graphs[self._graph(model)].outputs)
        return sorted(set(filter(None, counts)))


class PairDescription(Description):
    """The metadata of two models that get the same samples. The second fills the first's gaps."""

    def __init__(self, first: Model, second: Model, partners: Sequence[int]) -> None:
        """`partners` has the position of each of the first model's inputs among the second's."""
        super().__init__(first)
        self._second, self._partners = Description(second), partners

    def input(self, number: int) -> "InputMetadata":
        first, second = super().input(number), self._second.input(self._partners[number])
        if first.normalization and second.normalization not in (None, first.normalization):
            raise InputError(
                "the metadata of the two models gives different scales for their images",
                remedy="give each its own data, with --data and --second-data",
            )
        return first._replace(
            normalization=first.normalization or second.normalization,
            sample_rate=first.sample_rate or second.sample_rate,
        )


def _class_count(output: Tensor) -> int | None:
    row = output.shape[1:] if len(output.shape) > 1 else output.shape
    dims = [dim for dim in row if dim != 1]
    if not dims:
        # One score tells two classes apart, but one plain integer may name any class.
        return 2 if output.is_quantized or output.dtype.startswith("float") else None
    return dims[0] if len(dims) == 1 and isinstance(dims[0], int) else None
