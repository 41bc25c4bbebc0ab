"""Reads and writes the settings in a model's CIRCLE_TRAINING metadata, a FlatBuffer of its own."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import Builder, number_types
from flatbuffers.table import Table

from roundel.errors import ModelError
from roundel.formats.flatbuffer.tables import field_slot
from roundel.ir import Model

METADATA_NAME, _IDENTIFIER = "CIRCLE_TRAINING", b"CTR0"
_OPTIMIZERS = ("sgd", "adam")
_LOSSES = ("sparse_categorical_crossentropy", "categorical_crossentropy", "mean_squared_error")
_REDUCTIONS = ("mean", "sum")
#: By the type of the union, the fields of its table.
_OPTIMIZER_OPTIONS = {1: ["learning_rate"], 2: ["learning_rate", "beta1", "beta2", "epsilon"]}
_BYTE, _INT, _FLOAT = number_types.Uint8Flags, number_types.Int32Flags, number_types.Float32Flags


def stored_settings(model: Model) -> dict[str, Any]:
    """Returns the settings under Roundel's names for them, without numbers left at zero."""
    stored = dict(model.metadata).get(METADATA_NAME)
    if stored is None:
        return {}
    try:
        if stored[4:8] != _IDENTIFIER:
            raise ValueError
        return _read(Table(bytes(stored), int.from_bytes(stored[:4], "little")))
    except (ValueError, TypeError, IndexError, struct.error) as error:
        raise ModelError(
            f"its {METADATA_NAME} metadata is damaged, or of an unknown kind"
        ) from error


def _field_offset(table: Table, field: int) -> int:
    return int(table.Offset(field_slot(field)))


def _number(table: Table, field: int, kind: object) -> Any:
    return table.GetSlot(field_slot(field), 0, kind)


def _read(root: Table) -> dict[str, Any]:
    def union(field: int) -> tuple[int, Table]:
        offset, inner = _field_offset(root, field + 1), Table(root.Bytes, 0)
        if offset:
            root.Union(inner, offset)
        return (_number(root, field, _BYTE) if offset else 0), inner

    numbers = {"epochs": _number(root, 7, _INT), "batch_size": _number(root, 8, _INT)}
    kind, options = union(2)
    for field, name in enumerate(_OPTIMIZER_OPTIONS.get(kind, ())):
        numbers[name] = _number(options, field, _FLOAT)
    settings = {name: value for name, value in numbers.items() if value}
    settings["optimizer"] = _OPTIMIZERS[_number(root, 1, _BYTE)]
    settings["loss"] = _LOSSES[_number(root, 4, _BYTE)]
    settings["reduction"] = _REDUCTIONS[_number(root, 9, _BYTE)]
    kind, options = union(5)
    if kind in (1, 2) and _number(options, 0, _BYTE):
        settings["from_logits"] = True
    if offset := _field_offset(root, 10):
        positions = root.GetVectorAsNumpy(_INT, offset).tolist()
        if positions and min(positions) >= 0:
            settings["layers"] = frozenset(positions)
    return settings


def encode_settings(
    settings: Mapping[str, Any], positions: Sequence[int]
) -> tuple[bytes, int, int] | None:
    """Returns the metadata, and the offsets in it of the learning rate and of the reduction.

    `positions` are those of the trained operators. Returns None if the schema lacks a setting.
    """
    if settings["loss"] not in _LOSSES or settings["momentum"] or not positions:
        return None
    optimizer, loss = _OPTIMIZERS.index(settings["optimizer"]), _LOSSES.index(settings["loss"])
    builder = Builder()
    builder.ForceDefaults(True)
    trained = builder.CreateNumpyVector(np.array(positions, np.int32))
    builder.StartObject(4)
    from_end = {}
    for field, name in enumerate(_OPTIMIZER_OPTIONS[optimizer + 1]):
        builder.PrependFloat32Slot(field, settings[name], 0)
        from_end[name] = builder.Offset()
    optimizer_options = builder.EndObject()
    builder.StartObject(1)
    if settings["from_logits"] and "crossentropy" in settings["loss"]:
        builder.PrependBoolSlot(0, True, False)
    loss_options = builder.EndObject()
    builder.StartObject(11)
    for field, table in ((3, optimizer_options), (6, loss_options), (10, trained)):
        builder.PrependUOffsetTRelativeSlot(field, table, 0)
    builder.PrependInt32Slot(8, settings["batch_size"], 0)
    for field, number in ((1, optimizer), (2, optimizer + 1), (4, loss), (5, loss + 1)):
        builder.PrependUint8Slot(field, number, 0)
    builder.PrependUint8Slot(9, _REDUCTIONS.index(settings["reduction"]), 0)
    from_end["reduction"] = builder.Offset()
    builder.Finish(builder.EndObject(), _IDENTIFIER)
    content = bytes(builder.Output())
    return content, len(content) - from_end["learning_rate"], len(content) - from_end["reduction"]
