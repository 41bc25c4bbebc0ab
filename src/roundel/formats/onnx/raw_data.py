"""Cuts the weights out of a serialized ONNX model, so that protobuf does not copy them.

It walks the wire format, and replaces each large `raw_data` field with a short key. It enters only
large messages, and leaves anything that it does not understand for protobuf to judge.
"""

import os
from collections.abc import Iterator

from roundel.formats.content import Content
from roundel.formats.varint import decode_varint, encode_varint

#: A shorter field is quicker to copy than to cut out.
_MIN_BYTES = 4096
_MAX_DEPTH = 100
#: The wire types that come before raw data.
_VARINT, _LENGTH_DELIMITED = 0, 2
#: For each kind of message, the fields that lead to raw data, by their numbers in onnx.proto.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}


def split_raw_data(content: Content) -> tuple[bytes, dict[bytes, memoryview]]:
    """Returns the model with keys in place of its large raw data, and a view for each key."""
    views: dict[bytes, memoryview] = {}
    # No file can hold a key by chance or by design.
    prefix = os.urandom(16)

    def without_data(message: memoryview, kind: str, depth: int) -> bytes:
        if kind == "raw_data":
            key = prefix + encode_varint(len(views))
            views[key] = message
            return key
        pieces: list[bytes | memoryview] = []
        copied = 0
        for number, length_start, start, end in _large_fields(message):
            if number in _FIELDS[kind] and depth < _MAX_DEPTH:
                inner = without_data(message[start:end], _FIELDS[kind][number], depth + 1)
                pieces += [message[copied:length_start], encode_varint(len(inner)), inner]
                copied = end
        return b"".join([*pieces, message[copied:]])

    return without_data(memoryview(content), "model", 0), views


def _large_fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yields the number of each large field, where its length starts, and its start and end."""
    position = 0
    try:
        while position + _MIN_BYTES < len(message):
            tag, position = decode_varint(message, position)
            number, wire_type = divmod(tag, 8)
            if not number:
                return
            if wire_type == _LENGTH_DELIMITED:
                length, start = decode_varint(message, position)
                if length >= _MIN_BYTES and start + length <= len(message):
                    yield number, position, start, start + length
                position = start + length
            elif wire_type == _VARINT:
                _, position = decode_varint(message, position)
            else:
                return
    except ValueError:
        return
