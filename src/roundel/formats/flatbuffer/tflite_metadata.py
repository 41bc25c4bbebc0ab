"""Reads what a model's TFLITE_METADATA, a FlatBuffer of its own, says about preparing data.

The field numbers are those of `metadata_schema.fbs` in TFLite Support.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from typing import NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from roundel.errors import ModelError
from roundel.formats.flatbuffer.tables import CheckedTable, field_slot
from roundel.ir import Model

_NAME, _IDENTIFIER = "TFLITE_METADATA", b"M001"
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_CONTENT, _TENSOR_PROCESS_UNITS, _TENSOR_FILES = 3, 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
#: Members of the unions ProcessUnitOptions and ContentProperties, and of AssociatedFileType.
_NORMALIZATION_OPTIONS, _AUDIO_PROPERTIES, _TENSOR_AXIS_LABELS = 1, 4, 2
_OFFSET_BYTES = 4


class Normalization(NamedTuple):
    """A value x becomes (x - mean) / deviation. Each has one number, or one for each channel."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class InputMetadata(NamedTuple):
    normalization: Normalization | None = None
    sample_rate: int | None = None


class GraphMetadata(NamedTuple):
    #: An entry for each input of the graph, or none at all.
    inputs: tuple[InputMetadata, ...] = ()
    #: The names of the classes, from the first output that has a label file attached.
    labels: tuple[str, ...] = ()


def read_tflite_metadata(model: Model, graph: int = 0) -> GraphMetadata:
    stored = dict(model.metadata).get(_NAME)
    if stored is None:
        return GraphMetadata()
    try:
        if stored[4:8] != _IDENTIFIER:
            raise ValueError
        root = _table_at(bytes(stored), 0)
        subgraphs = _tables(root, _MODEL_SUBGRAPHS)
        if graph >= len(subgraphs):
            return GraphMetadata()
        inputs = _tables(subgraphs[graph], _SUBGRAPH_INPUTS)
        if len(inputs) != len(model.graphs[graph].inputs):
            inputs = []
        return GraphMetadata(
            tuple(InputMetadata(_normalization(tensor), _sample_rate(tensor)) for tensor in inputs),
            _labels(_tables(subgraphs[graph], _SUBGRAPH_OUTPUTS), dict(model.attachments)),
        )
    except (ValueError, TypeError, IndexError, struct.error) as error:
        raise ModelError(
            f"the model's {_NAME} is damaged, or of an unknown kind",
            remedy="state what it should have said, with --mean and --std or with --classes",
        ) from error


def _normalization(tensor: Table) -> Normalization | None:
    for unit in _tables(tensor, _TENSOR_PROCESS_UNITS):
        if options := _union(unit, _NORMALIZATION_OPTIONS):
            mean, deviation = _floats(options, 0), _floats(options, 1)
            if not mean or not all(map(isfinite, mean + deviation)) or min(deviation) <= 0:
                raise ValueError
            if len({len(mean), len(deviation)} - {1}) > 1:
                raise ValueError
            return Normalization(mean, deviation)
    return None


def _sample_rate(tensor: Table) -> int | None:
    content = _child(tensor, _TENSOR_CONTENT)
    audio = content and _union(content, _AUDIO_PROPERTIES)
    rate = audio.GetSlot(field_slot(0), 0, number_types.Uint32Flags) if audio else 0
    return int(rate) or None


def with_labels(model: Model, labels: Sequence[str]) -> Model:
    """Writes new class names into the label files that are attached to the first graph, if any."""
    names: set[str] = set()
    # Metadata that is missing or damaged names no file.
    with suppress(KeyError, ValueError, TypeError, IndexError, struct.error):
        root = _table_at(bytes(dict(model.metadata)[_NAME]), 0)
        names.update(_label_files(_tables(_tables(root, _MODEL_SUBGRAPHS)[0], _SUBGRAPH_OUTPUTS)))
    text = "".join(f"{label}\n" for label in labels).encode(errors="replace")
    files = tuple((name, text if name in names else old) for name, old in model.attachments)
    return replace(model, attachments=files)


def _labels(outputs: list[Table], attachments: dict[str, bytes]) -> tuple[str, ...]:
    content = attachments.get(next(_label_files(outputs), ""), b"")
    return tuple(map(str.strip, content.decode("utf-8-sig", "replace").splitlines()))


def _label_files(outputs: list[Table]) -> Iterator[str]:
    for output in outputs:
        for file in _tables(output, _TENSOR_FILES):
            offset = file.Offset(field_slot(_FILE_NAME))
            if offset and _byte(file, _FILE_TYPE) == _TENSOR_AXIS_LABELS:
                yield file.String(file.Pos + offset).decode()


def _table_at(content: bytes, pointer: int) -> Table:
    return CheckedTable(Table(content, pointer + struct.unpack_from("<I", content, pointer)[0]))


def _child(table: Table, field: int) -> Table | None:
    offset = table.Offset(field_slot(field))
    return _table_at(table.Bytes, table.Pos + offset) if offset else None


def _tables(table: Table, field: int) -> list[Table]:
    if not (offset := table.Offset(field_slot(field))):
        return []
    start = table.Vector(offset)
    return [
        _table_at(table.Bytes, start + _OFFSET_BYTES * n) for n in range(table.VectorLen(offset))
    ]


def _union(table: Table, member: int) -> Table | None:
    """Returns the value of the table's leading union, if it has the given member type."""
    return _child(table, 1) if _byte(table, 0) == member else None


def _byte(table: Table, field: int) -> int:
    return int(table.GetSlot(field_slot(field), 0, number_types.Uint8Flags))


def _floats(table: Table, field: int) -> tuple[float, ...]:
    offset = table.Offset(field_slot(field))
    return (
        tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else ()
    )
