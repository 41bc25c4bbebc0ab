"""Reads and writes a custom operator's options, which by convention are a FlexBuffers map."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Node

_MAX_ITEMS = 4096


def custom_options(node: Node, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Returns the node's options, or just the named ones: numbers, text and lists of them."""
    stored = node.extras.get("custom_options")
    if stored is None or not len(stored):
        return {}
    from flatbuffers import flexbuffers

    try:
        entries = flexbuffers.GetRoot(bytes(stored)).AsMap
        keys = [key.AsKey for key in _items(entries.Keys)]
        wanted = keys if names is None else set(keys).intersection(names)
        return {key: _plain(entries[key], nested=False) for key in wanted}
    except (TypeError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise ModelError("its custom options are not a FlexBuffers map of plain values") from error


def encode_custom_options(options: dict[str, Any]) -> Array:
    from flatbuffers import flexbuffers

    return np.frombuffer(bytes(flexbuffers.Dumps(options)), np.uint8)


def _items(vector: Any) -> list[Any]:
    if len(vector) > _MAX_ITEMS:
        raise ValueError(len(vector))
    return [vector[number] for number in range(len(vector))]


def _plain(reference: Any, *, nested: bool) -> Any:
    # Offsets can form a cycle, so nothing deeper than one list is followed.
    if reference.IsMap or (reference.IsVector and nested):
        raise TypeError("nested")
    if reference.IsVector:
        return [_plain(item, nested=True) for item in _items(reference.AsVector)]
    return reference.Value
