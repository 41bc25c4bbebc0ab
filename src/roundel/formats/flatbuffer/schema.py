"""Maps the schema's generated classes to and from IR records, and lists TFLite's differences."""

import re
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from circle_schema import circle
from flatbuffers.number_types import to_numpy_type

from roundel.formats.flatbuffer.dialect import Dialect
from roundel.ir import DType, Record


@cache
def enum_codes(name: str) -> dict[str, int]:
    """Returns the code of each member of one of the schema's enumerations or unions."""
    members = vars(getattr(getattr(circle, name), name))
    codes = {member: code for member, code in members.items() if not member.startswith("_")}
    # Circle shares TFLite's type codes, and its schema has not caught up with this one.
    return codes | {"INT2": 19} if name == "TensorType" else codes


OPERATOR_NAMES = {code: name for name, code in enum_codes("BuiltinOperator").items()}
#: In the one-byte field of an operator code, this says that the 32-bit field holds the code.
WIDE_OPERATOR_CODE = 127

#: The two unions that hold an operator's options, with the schema's name for each one's field.
OPTION_UNIONS = {"BuiltinOptions": "builtin_options", "BuiltinOptions2": "builtin_options2"}
OPTION_TABLES = {
    union: {code: table for table, code in enum_codes(union).items()} for union in OPTION_UNIONS
}

_CIRCLE_TYPES = {DType[name]: code for name, code in enum_codes("TensorType").items()}
TYPE_CODES = {
    Dialect.CIRCLE: _CIRCLE_TYPES,
    Dialect.TFLITE: {t: code for t, code in _CIRCLE_TYPES.items() if code >= 0} | {DType.UINT4: 20},
}
QUANTIZATION_DETAIL_CODES = {
    Dialect.CIRCLE: {"CustomQuantization": 1, "MXQuantization": 2, "BlockwiseQuantization": 3},
    Dialect.TFLITE: {"CustomQuantization": 1, "BlockwiseQuantization": 2},
}
#: The field of a SubGraph that holds `debug_metadata_index`.
DEBUG_METADATA_FIELD = {Dialect.CIRCLE: 6, Dialect.TFLITE: 5}
#: Fields that newer TFLite schemas have and Circle cannot hold, by table and field number.
NEWER_TFLITE_FIELDS = {
    "Tensor": (10, "external_buffer"),
    "FullyConnectedOptions": (5, "quant_spec"),
    "BlockwiseQuantization": (3, "block_shape"),
}


def object_class(table: str) -> Any:
    return getattr(getattr(circle, table), f"{table}T")


@cache
def field_names(table: str) -> dict[str, str]:
    """Maps the schema's name for each field of a table to its generated class's attribute."""
    return {
        re.sub("(?=[A-Z])", "_", attribute).lower(): attribute
        for attribute in vars(object_class(table)())
    }


class FieldType(NamedTuple):
    #: A string has the kind "S".
    dtype: np.dtype[Any]
    is_vector: bool


@cache
def field_types(table: str) -> dict[str, FieldType]:
    """Returns the type of each field of a table that holds no other tables.

    The generated classes do not list their types, so each accessor is run on a stand-in for the
    file that answers with the type asked for.
    """
    reader = getattr(getattr(circle, table), table)()
    reader._tab = SimpleNamespace(
        Pos=0,
        Offset=lambda _: 1,
        String=lambda _: np.dtype(bytes),
        Get=lambda flags, _: to_numpy_type(flags),
        GetVectorAsNumpy=lambda flags, _: to_numpy_type(flags),
    )
    types = {}
    for name, attribute in field_names(table).items():
        accessor = attribute[0].upper() + attribute[1:]
        vector = getattr(reader, f"{accessor}AsNumpy", None)
        answer = (vector or getattr(reader, accessor))()
        types[name] = FieldType(
            np.dtype(bool if isinstance(answer, bool) else answer), bool(vector)
        )
    return types


def to_record(item: Any) -> Any:
    """Converts generated objects to records, recursively."""
    if isinstance(item, list):
        return tuple(map(to_record, item))
    if not hasattr(item, "Pack"):
        return item
    table = type(item).__name__.removesuffix("T")
    names = field_names(table).items()
    return Record(table, {name: to_record(getattr(item, attribute)) for name, attribute in names})


def from_record(item: Any) -> Any:
    if isinstance(item, Record):
        return build_object(item.table, **item.fields)
    if isinstance(item, tuple):
        return [from_record(element) for element in item]
    return item


def build_object(table: str, /, **fields: Any) -> Any:
    """Returns a generated object with these fields. Arrays must have the schema's type."""
    instance = object_class(table)()
    for name, value in fields.items():
        setattr(instance, field_names(table)[name], from_record(value))
    return instance
