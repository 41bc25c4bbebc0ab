"""Converts sparsity parameters to and from recipe messages, and encodes dense constants as CSR."""

from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.formats.flatbuffer import schema
from roundel.formats.recipe.grammar import Message
from roundel.formats.recipe.language import INDEX_TABLES
from roundel.formats.recipe.records import blank_record, set_number, typed_array
from roundel.ir import Array, DType, Record, Tensor
from roundel.ops.core.value import int32s

_FORMATS = schema.enum_codes("DimensionType")
_ORDERS = ("traversal_order", "block_map")
_INDEX_VECTORS = ("array_segments", "array_indices")


def _axis(**fields: Any) -> Record:
    return Record("DimensionMetadata", {**blank_record("DimensionMetadata").fields, **fields})


def _index_fields(name: str, code: int, numbers: Any) -> dict[str, Any]:
    table = INDEX_TABLES[code - 1]
    values = typed_array(name, numbers, schema.field_types(table)["values"].dtype)
    return {f"{name}_type": code, name: Record(table, {"values": values})}


def read_sparsity(message: Message) -> Record:
    axes = []
    for axis in message.dim_metadata:
        fields = {"format": axis.format, "dense_size": axis.dense_size}
        for name in _INDEX_VECTORS:
            vector = getattr(axis, name)
            if vector.type:
                fields |= _index_fields(name, vector.type, vector.dim)
            elif vector.dim:
                raise ModelError(f"its `{name}` has no type", remedy="add `type: INT32VEC`")
        axes.append(_axis(**fields))
    orders = {
        name: int32s(getattr(message, name).dim) if message.HasField(name) else None
        for name in _ORDERS
    }
    return Record("SparsityParameters", {**orders, "dim_metadata": tuple(axes)})


def write_sparsity(record: Record, message: Message) -> None:
    message.SetInParent()
    for name in _ORDERS:
        if (order := record.fields.get(name)) is not None:
            getattr(message, name).SetInParent()
            getattr(message, name).dim.extend(np.asarray(order).tolist())
    for axis in record.fields.get("dim_metadata") or ():
        written = message.dim_metadata.add(dense_size=axis.fields.get("dense_size", 0))
        set_number(written, "format", axis.fields.get("format", 0))
        for name in _INDEX_VECTORS:
            if vector := axis.fields.get(name):
                getattr(written, name).type = INDEX_TABLES.index(vector.table) + 1
                getattr(written, name).dim.extend(_indices(vector).tolist())


def _indices(vector: Record | None) -> Array:
    values = vector and vector.fields.get("values")
    return np.asarray(() if values is None else values, np.int64)


def stored_count(sparsity: Record, dense_count: int) -> int:
    """Returns how many values a sparse constant stores, which is at most `dense_count`."""
    count = 1
    for axis in sparsity.fields.get("dim_metadata") or ():
        if axis.fields.get("format", 0) == _FORMATS["DENSE"]:
            count = min(count * max(axis.fields.get("dense_size", 0), 0), dense_count)
        else:
            count = _indices(axis.fields.get("array_indices")).size
    return min(count, dense_count)


def sparsify(tensor: Tensor) -> tuple[Array, Record]:
    """Returns the nonzero values' bytes and the sparsity record, with the last axis in CSR form."""
    dense = None if tensor.dtype is DType.STRING else tensor.value
    if dense is None or not dense.ndim or not dense.size:
        raise ModelError(
            "`make_sparse` needs a filler of numbers, at least one axis and no `sparsity`"
        )
    rows = dense.reshape(-1, dense.shape[-1])
    segments = np.concatenate([[0], np.count_nonzero(rows, axis=1).cumsum()])
    last = _axis(
        format=_FORMATS["SPARSE_CSR"],
        **_index_fields("array_segments", 1, segments),
        **_index_fields("array_indices", 1, np.nonzero(rows)[1]),
    )
    fields = {
        "traversal_order": int32s(range(dense.ndim)),
        "block_map": int32s(()),
        "dim_metadata": (*(_axis(dense_size=dim) for dim in dense.shape[:-1]), last),
    }
    return rows[rows != 0].view(np.uint8), Record("SparsityParameters", fields)
