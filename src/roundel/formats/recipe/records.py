"""Converts the schema's flat tables, such as operator options, to and from recipe messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.flatbuffer import schema
from roundel.formats.recipe import language
from roundel.formats.recipe.grammar import Message
from roundel.ir import Array, Record


def typed_array(name: str, numbers: Sequence[Any] | Array, dtype: np.dtype[Any]) -> Array:
    try:
        return np.array(numbers if isinstance(numbers, np.ndarray) else list(numbers), dtype)
    except OverflowError as error:
        raise ModelError(f"`{name}` has a value outside the range of {dtype}") from error


def blank_record(table: str) -> Record:
    """Returns a record with the schema's defaults for the table."""
    record: Record = schema.to_record(schema.object_class(table)())
    return record


def read_record(table: str, message: Message) -> Record:
    fields: dict[str, Any] = {}
    for name, (dtype, is_vector) in schema.field_types(table).items():
        field = _field_name(name, message)
        value = getattr(message, field)
        if is_vector:
            absent = not value and field in message.absent
            fields[name] = None if absent else typed_array(field, value, dtype)
        elif dtype.kind == "S":
            fields[name] = value if message.HasField(field) else None
        else:
            fields[name] = typed_array(field, [value], dtype).item()
    return Record(table, fields)


def _field_name(name: str, message: Message) -> str:
    other = language.TFLCHEF_OPTION_NAMES.get(name)
    if other is None or not message.HasField(other):
        return language.OPTION_NAMES.get(name, name)
    if message.HasField(name):
        raise ModelError(f"has both `{other}` and `{name}`, which are the same option")
    return other


def write_record(record: Record, message: Message, *, tflchef: bool = False) -> None:
    names = language.OPTION_NAMES | (language.TFLCHEF_OPTION_NAMES if tflchef else {})
    blank = blank_record(record.table).fields
    message.SetInParent()
    for name, (dtype, is_vector) in schema.field_types(record.table).items():
        field, value = names.get(name, name), record.fields.get(name, blank[name])
        if value is None:
            if is_vector:
                message.absent.append(field)
        elif is_vector:
            getattr(message, field).extend(np.asarray(value, dtype).tolist())
        elif dtype.kind == "S":
            setattr(message, field, value.encode() if isinstance(value, str) else value)
        elif value != blank[name] or name not in language.ADDED_OPTIONS.get(record.table, ()):
            set_number(message, field, dtype.type(value).item())


def set_number(message: Message, field: str, number: float) -> None:
    enumeration = message.DESCRIPTOR.fields_by_name[field].enum_type
    if enumeration and number not in enumeration.values_by_number:
        raise UnsupportedError(f"`{field}` is {number}, which is no {enumeration.name}")
    setattr(message, field, number)
