"""Encodes and decodes the FlexBuffers options of the custom operators that tflchef knows."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from flatbuffers import flexbuffers

from roundel.formats.flatbuffer import schema
from roundel.formats.recipe.grammar import Message
from roundel.formats.recipe.records import read_record

_TYPES = schema.enum_codes("TensorType")
# Longer than any map that is made here, even with every number at its widest.
_MAX_KNOWN_BYTES = 512
# How the FlexBuffers library, or protobuf, reports bytes that are not the map expected.
_DECODE_ERRORS = (struct.error, LookupError, OverflowError, TypeError, ValueError)


class _Custom(NamedTuple):
    #: The field of an operation that holds the options.
    field: str
    to_map: Callable[[Message], dict[str, Any]]
    #: The inverse: the fields of that message, from the map.
    from_map: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}


def _picking(*keys: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda stored: {key: stored[key] for key in keys}


def _adjoints(options: Message) -> dict[str, Any]:
    fields = read_record("BatchMatMulOptions", options).fields
    return {"adj_x": fields["adjoint_lhs"], "adj_y": fields["adjoint_rhs"]}


def _pool_to_map(options: Message) -> dict[str, Any]:
    # TensorFlow has the height first, but tflchef writes the width first.
    return {
        "ksize": [1, options.filter_width, options.filter_height, 1],
        "strides": [1, options.stride_w, options.stride_h, 1],
        "Targmax": options.output_type,
        "padding": ("SAME", "VALID")[options.padding],
        "include_batch_in_index": options.include_batch_in_index,
    }


def _pool_from_map(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        "padding": schema.enum_codes("Padding")[stored["padding"]],
        "stride_w": stored["strides"][1],
        "stride_h": stored["strides"][2],
        "filter_width": stored["ksize"][1],
        "filter_height": stored["ksize"][2],
        "output_type": stored["Targmax"],
        "include_batch_in_index": stored["include_batch_in_index"],
    }


_FLOAT = {"T": _TYPES["FLOAT32"]}
KNOWN = {
    "AddV2": _Custom("", lambda _: _FLOAT),
    "All": _Custom(
        "all_options",
        lambda o: {"Tidx": _TYPES["INT32"], "keep_dims": o.keep_dims},
        _picking("keep_dims"),
    ),
    "BatchMatMulV2": _Custom(
        "batch_matmul_options", lambda o: _adjoints(o) | _FLOAT, _picking("adj_x", "adj_y")
    ),
    "BroadcastTo": _Custom("", lambda _: _FLOAT | {"Tidx": _TYPES["INT32"]}),
    "Erf": _Custom("", lambda _: _FLOAT),
    "MatMul": _Custom(
        "matmul_options",
        lambda o: {"transpose_a": o.transpose_a, "transpose_b": o.transpose_b} | _FLOAT,
        _picking("transpose_a", "transpose_b"),
    ),
    "MatrixBandPart": _Custom("", lambda _: _FLOAT | {"Tindex": _TYPES["INT64"]}),
    "MaxPoolWithArgmax": _Custom(
        "max_pool_with_argmax_options", lambda o: _pool_to_map(o) | _FLOAT, _pool_from_map
    ),
}


def _map_of(operation: Message) -> dict[str, Any]:
    known = KNOWN[operation.custom_code]
    return known.to_map(getattr(operation, known.field, None))


def encode_options(operation: Message) -> bytes:
    """Returns the FlexBuffers map for an operation whose custom code is in `KNOWN`."""
    builder = flexbuffers.Builder()
    with builder.Map():
        for key, value in _map_of(operation).items():
            builder.Key(key)
            if isinstance(value, list):
                builder.TypedVectorFromElements(value)
            else:
                builder.Add(value)
    return bytes(builder.Finish())


def describe_options(operation: Message, stored: bytes, *, same_bytes: bool) -> bool:
    """Sets tflchef's own field for these options, and returns whether it can express them."""
    known = KNOWN.get(operation.custom_code)
    if known is None or len(stored) > _MAX_KNOWN_BYTES:
        return False
    with suppress(*_DECODE_ERRORS):
        entries = _shallow_map(stored)
        for name, value in known.from_map(entries).items():
            setattr(getattr(operation, known.field), name, value)
        if encode_options(operation) == stored if same_bytes else _map_of(operation) == entries:
            return True
    if known.field:
        operation.ClearField(known.field)
    return False


def _shallow_map(stored: bytes) -> dict[str, Any]:
    """Decodes a map of scalars and integer vectors only, since nested ones could form a cycle."""
    root = flexbuffers.GetRoot(stored).AsMap
    entries = {}
    for key, value in zip(_elements(root.Keys), _elements(root.Values), strict=True):
        if value.IsTypedVector:
            entries[key.AsKey] = [number.AsInt for number in _elements(value.AsTypedVector)]
        elif value.IsInt or value.IsBool or value.IsString:
            entries[key.AsKey] = value.Value
        else:
            raise TypeError(key.AsKey)
    return entries


def _elements(vector: Any) -> list[Any]:
    return [vector[index] for index in range(min(len(vector), _MAX_KNOWN_BYTES))]
