"""Writes ONE's profile data: metadata that maps each operator to its source operators.

Each table is a count, then for each entry its number, a length and that many items: the bytes of a
name that ends in NUL, or the numbers of sources. Every number is a little-endian uint32.
"""

import struct
from collections.abc import Mapping
from dataclasses import replace

from roundel.errors import ModelError
from roundel.ir import Model

_SOURCES, _OPERATORS = "ONE_source_table", "ONE_op_table"
_WORD = struct.Struct("<I")
_ENTRY = struct.Struct("<II")


def with_origins(model: Model, source: Model | None) -> Model:
    """Records where each node of the main graph came from in `source`.

    If `source` has tables of its own, they are followed back. With no source, this only drops the
    tables, whose positions are stale.
    """
    metadata = [entry for entry in model.metadata if entry[0] not in (_SOURCES, _OPERATORS)]
    if source is not None:
        tables, nodes = dict(source.metadata), source.main.nodes
        if _SOURCES in tables and _OPERATORS in tables:
            names, earlier = tables[_SOURCES], _read_operators(tables[_OPERATORS])
        else:
            texts = (node.outputs[0].name if node.outputs else node.op for node in nodes)
            names = _table({n: f"{t}\0".encode(errors="replace") for n, t in enumerate(texts)}, 1)
            earlier = {number: _WORD.pack(number) for number in range(len(nodes))}
        origins = {
            number: earlier[node.origin]
            for number, node in enumerate(model.main.nodes)
            if node.origin in earlier
        }
        metadata += [(_SOURCES, names), (_OPERATORS, _table(origins, _WORD.size))]
    return replace(model, metadata=tuple(metadata))


def _table(entries: Mapping[int, bytes], item_bytes: int) -> bytes:
    rows = (_ENTRY.pack(n, len(items) // item_bytes) + items for n, items in entries.items())
    return b"".join([_WORD.pack(len(entries)), *rows])


def _read_operators(table: bytes) -> dict[int, bytes]:
    entries, end = {}, _WORD.size
    while end + _ENTRY.size <= len(table):
        number, count = _ENTRY.unpack_from(table, end)
        start = end + _ENTRY.size
        end = start + count * _WORD.size
        entries[number] = table[start:end]
    if end != len(table):
        raise ModelError(f"its metadata {_OPERATORS} is damaged")
    return entries
