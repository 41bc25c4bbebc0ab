"""Reads an ONNX file with its external data, and decodes the tensors in them."""

import os
from collections.abc import Iterator
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from roundel.errors import FileError, ModelError, UnsupportedError
from roundel.files import inner_path
from roundel.formats.content import Content, read_content
from roundel.formats.onnx.messages import protos
from roundel.formats.onnx.raw_data import split_raw_data
from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ir.dtypes import INTERFACE_TYPES
from roundel.ir.encodings import unpack_bits
from roundel.ir.mapping import drop_pages

_TYPES: dict[int, DType] = {
    protos.TensorProto.FLOAT: DType.FLOAT32,
    protos.TensorProto.FLOAT16: DType.FLOAT16,
    protos.TensorProto.BFLOAT16: DType.BFLOAT16,
    protos.TensorProto.DOUBLE: DType.FLOAT64,
    protos.TensorProto.INT8: DType.INT8,
    protos.TensorProto.INT16: DType.INT16,
    protos.TensorProto.INT32: DType.INT32,
    protos.TensorProto.INT64: DType.INT64,
    protos.TensorProto.UINT8: DType.UINT8,
    protos.TensorProto.UINT16: DType.UINT16,
    protos.TensorProto.UINT32: DType.UINT32,
    protos.TensorProto.UINT64: DType.UINT64,
    protos.TensorProto.BOOL: DType.BOOL,
}
#: The bits of the integer types that are packed in bytes, and whether each is signed. Only
#: initializers may have them. Older releases of `onnx` have no names for the last two.
NARROW_TYPES = {21: (4, False), 22: (4, True), 25: (2, False), 26: (2, True)}
TYPE_CODES = {dtype: code for code, dtype in _TYPES.items()}
#: Where a tensor without raw data keeps its elements. Other types are in `int32_data`.
_TYPED_FIELDS = {
    DType.FLOAT32: ("float_data", np.float32),
    DType.FLOAT64: ("double_data", np.float64),
    DType.INT64: ("int64_data", np.int64),
    DType.UINT32: ("uint64_data", np.uint64),
    DType.UINT64: ("uint64_data", np.uint64),
}


def dtype_of(code: int) -> DType:
    """Returns the type in which an element type is computed."""
    dtype = declared_dtype(code)
    return DType.FLOAT32 if dtype in INTERFACE_TYPES else dtype


def declared_dtype(code: int) -> DType:
    if code in _TYPES:
        return _TYPES[code]
    if code and code in protos.TensorProto.DataType.values():
        raise UnsupportedError(f"of type {protos.TensorProto.DataType.Name(code).lower()}")
    raise ModelError(f"there is no element type {code}")


def text(field: str | bytes) -> str:
    """Decodes a string field, for which protobuf gives bytes if it is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def serialized(model: Any) -> bytes:
    """Returns the bytes of a user's `onnx.ModelProto`."""
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise FileError(
            f"the ModelProto cannot be serialized: {error}",
            remedy="if it is over 2 GB, save it with external data and pass the path",
        ) from error


class Document:
    def __init__(self, content: Content, path: str | None) -> None:
        self._path, self._own_size = None if path is None else Path(path), len(content)
        self.model = protos.ModelProto()
        #: The bits of each initializer that was unpacked.
        self.narrow_bits: WeakKeyDictionary[Tensor, int] = WeakKeyDictionary()
        structure, self._raw_data = split_raw_data(content)
        drop_pages(content)
        try:
            self.model.ParseFromString(structure)
        except DecodeError as error:
            raise FileError("the ONNX file is truncated, damaged or nested too deeply") from error
        if not self.model.HasField("graph") or not self.model.opset_import:
            raise FileError("the ONNX file lacks its graph or its opset, so may be truncated")

    @property
    def size(self) -> int:
        """The size in bytes, with the external data."""
        return self._own_size + sum(map(len, self.external_files.values()))

    @cached_property
    def external_files(self) -> dict[str, Content]:
        """The external data, by the location that the model gives."""
        # One file can be named in any number of ways.
        read_once = cache(read_content)
        return {location: read_once(path) for location, path in self.external_paths.items()}

    @cached_property
    def external_paths(self) -> dict[str, Path]:
        tensors = list(_tensors_of(self.model.graph))
        for function in self.model.functions:
            tensors += (tensor for node in function.node for tensor in _tensors_in(node))
        locations = {_entries(t).get("location", "") for t in tensors if _is_external(t)}
        return {location: self._locate(location) for location in sorted(locations)}

    def _locate(self, location: str) -> Path:
        if not location or "\0" in location:
            raise ModelError("a tensor's external data has no usable location")
        if self._path is None:
            raise FileError(
                f"its external data {location!r} is in another file",
                remedy="pass the model's path, so that the file can be found",
            )
        inner = inner_path(location)
        path = Path(os.path.realpath(self._path.parent / inner)) if inner else None
        # Download caches make links of the model and its data, to files that lie side by side.
        folders = Path(os.path.realpath(self._path.parent)), self._path.resolve().parent
        if path is None or not any(map(path.is_relative_to, folders)):
            raise FileError(
                f"its external data {location!r} lies outside the model's folder",
                remedy="keep the data in that folder, under a relative name",
            )
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for too long a name)
            raise FileError(
                f"its external data {location!r} is missing", remedy="put it beside the model"
            )
        return path

    def constant(self, proto: protos.TensorProto) -> Tensor:
        """Reads an initializer. Narrow integers become bytes, and `narrow_bits` notes them."""
        if proto.data_type not in NARROW_TYPES:
            return Tensor.constant(text(proto.name), self.array(proto))
        bits, is_signed = NARROW_TYPES[proto.data_type]
        declared = Tensor(text(proto.name), DType.UINT8, tuple(proto.dims))
        declared.check_limits()
        as_bytes = protos.TensorProto()
        as_bytes.CopyFrom(proto)
        as_bytes.data_type = protos.TensorProto.UINT8
        as_bytes.dims[:] = [ceil_div(prod(proto.dims) * bits, 8)]
        integers = unpack_bits(self.array(as_bytes), bits, is_signed=is_signed)
        tensor = Tensor.constant(declared.name, integers[: prod(proto.dims)].reshape(proto.dims))
        self.narrow_bits[tensor] = bits
        return tensor

    def dense_constant(self, proto: protos.SparseTensorProto) -> Tensor:
        return Tensor.constant(text(proto.values.name), self.dense_array(proto))

    def array(self, proto: protos.TensorProto) -> Array:
        """Decodes a tensor. bfloat16 becomes float32, which is exact."""
        dtype = declared_dtype(proto.data_type)
        if dtype is not DType.BFLOAT16:
            return self._array(proto, dtype)
        bits = self._array(proto, DType.UINT16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)

    def _array(self, proto: protos.TensorProto, dtype: DType) -> Array:
        declared = Tensor(text(proto.name), dtype, tuple(proto.dims))
        declared.check_limits()
        try:
            if not _is_external(proto):
                return self._elements(proto, declared.dtype).reshape(declared.static_shape)
            entries = _entries(proto)
            stored = self.external_files[entries["location"]]
            offset, count = int(entries.get("offset", 0)), prod(proto.dims)
            flat = np.frombuffer(stored, declared.dtype.numpy, count, offset)
            if int(entries.get("length", flat.nbytes)) == flat.nbytes:
                return flat.reshape(declared.static_shape)
        except (ValueError, OverflowError, KeyError):
            pass
        raise ModelError(f"the data of tensor {declared} does not fill its shape")

    def _elements(self, proto: protos.TensorProto, dtype: DType) -> Array:
        """Returns the elements that the model itself holds. Large raw data is not copied."""
        if proto.HasField("segment"):
            raise ValueError
        if proto.HasField("raw_data"):
            raw = proto.raw_data
            return np.frombuffer(self._raw_data.get(raw, raw), dtype.numpy)
        field, stored_type = _TYPED_FIELDS.get(dtype, ("int32_data", np.int32))
        stored = np.array(getattr(proto, field), stored_type)
        if dtype is DType.FLOAT16:
            return stored.astype(np.uint16).view(np.float16)
        return stored.astype(dtype.numpy, copy=False)

    def dense_array(self, proto: protos.SparseTensorProto) -> Array:
        values, indices = self.array(proto.values), self.array(proto.indices)
        declared = Tensor(text(proto.values.name), DType(values.dtype.name), tuple(proto.dims))
        declared.check_limits()
        dense = np.zeros(declared.static_shape, values.dtype)
        try:
            flat = indices if indices.ndim == 1 else np.ravel_multi_index([*indices.T], dense.shape)
            dense.reshape(-1)[flat] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"the indices of tensor {declared} do not suit it") from error
        return dense


def _is_external(tensor: protos.TensorProto) -> bool:
    return tensor.data_location == protos.TensorProto.EXTERNAL


def _entries(tensor: protos.TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in tensor.external_data}


def _tensors_of(graph: protos.GraphProto) -> Iterator[protos.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _tensors_in(node)


def _tensors_in(node: protos.NodeProto) -> Iterator[protos.TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _tensors_of(attribute.g)
