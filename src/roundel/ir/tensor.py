"""Defines tensors, the edges of a graph, and their affine quantization parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from roundel.errors import ModelError, located
from roundel.ir import encodings
from roundel.ir.blockwise import Blocks
from roundel.ir.dims import Dim, Shape, format_shape, product, shape_hint, size_hint
from roundel.ir.dtypes import Array, DType
from roundel.ir.ggml_blocks import GGML_FORMATS
from roundel.ir.guards import MAX_TENSOR_GIB, must_be_at_most, must_fit
from roundel.ir.mapping import drop_pages

MAX_RANK = 8
MAX_TENSOR_BYTES = MAX_TENSOR_GIB << 30
_CHUNK_ELEMENTS = 1 << 20


class Record(NamedTuple):
    """A FlatBuffers table that is kept uninterpreted, under the schema's field names."""

    table: str
    fields: Mapping[str, Any]

    def updated(self, changes: Mapping[str, Any]) -> Record:
        return self._replace(fields={**self.fields, **changes})


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair per tensor or per entry of `axis`.

    A calibrated float tensor has `minimum` and `maximum` and no scales.
    """

    scales: Array
    zero_points: Array
    axis: int = 0
    minimum: Array | None = None
    maximum: Array | None = None
    details: Record | None = None

    @classmethod
    def of(cls, scale: npt.ArrayLike, zero_point: npt.ArrayLike = 0, axis: int = 0) -> Quantization:
        scales = np.array(scale, np.float32, ndmin=1)
        return cls(scales, np.broadcast_to(zero_point, scales.shape).astype(np.int64), axis)

    def real(self, stored: Array) -> Array:
        """Dequantizes stored integers to float32. A vector's scales run along its only axis."""
        zero_points = self.zero_points if self.zero_points.size else np.zeros(1, np.int64)
        after = stored.ndim - 1 - self.axis % max(stored.ndim, 1)
        scales, offsets = (n.reshape(-1, *[1] * after) for n in (self.scales, zero_points))
        exact = np.float32 if stored.itemsize <= 2 else np.float64
        real = np.subtract(stored, offsets, dtype=exact) * scales
        return np.asarray(real, np.float32).reshape(stored.shape)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An edge of the graph. Tensors compare by identity: names need not be unique."""

    name: str
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None
    #: A constant's bytes, as a file stores them. They are a vector, but for a `strided_constant`.
    data: Array | None = field(default=None, repr=False)
    is_variable: bool = False
    #: Other schema fields, kept for saving. `sparsity` and `compression_type` mark encoded data.
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: For a variable of a linked graph, its key in the session's `State`.
    state_key: str = field(default="", repr=False)
    #: For a `decoded` constant, the type and any sparse format that `data` is stored in.
    stored_type: DType | None = field(default=None, repr=False)
    stored_sparsity: Record | None = field(default=None, repr=False)
    #: For an integer tensor that is computed from dimensions, its elements in row-major order.
    symbolic_value: tuple[Dim, ...] | None = field(default=None, repr=False)
    #: For a constant that is quantized blockwise, what its codes mean. It is `decoded` to float32.
    blocks: Blocks | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, name: str, value: Array, quantization: Quantization | None = None) -> Tensor:
        if value.dtype == object:
            dtype, data = DType.STRING, encodings.encode_strings(value)
        else:
            dtype = DType(value.dtype.name)
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        data.flags.writeable = False
        return cls(name, dtype, value.shape, quantization, data)

    @classmethod
    def int4_constant(
        cls, name: str, value: Array, quantization: Quantization | None = None
    ) -> Tensor:
        """Packs integers from -8 to 7 two to a byte, the first in the low half."""
        pairs = np.pad(value.reshape(-1), (0, value.size % 2)).reshape(-1, 2)
        packed = cls.constant(name, encodings.pack_nibbles(*pairs.T), quantization)
        return replace(packed, dtype=DType.INT4, shape=value.shape)

    @classmethod
    def strided_constant(
        cls, name: str, value: Array, quantization: Quantization | None = None
    ) -> Tensor:
        """Keeps a view of numbers, such as a transpose, as it is. Only the compiler takes these.

        Its `data` has the view's axes, and a last one for the bytes of an element.
        """
        data = value[..., np.newaxis].view(np.uint8)
        data.flags.writeable = False
        return cls(name, DType(value.dtype.name), value.shape, quantization, data)

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{format_shape(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_encoded(self) -> bool:
        """Whether the stored bytes are something other than the elements in order."""
        has_codes = self.blocks is not None and not self.is_decoded
        return has_codes or "sparsity" in self.extras or "compression_type" in self.extras

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape with each symbolic dimension replaced by its size hint."""
        return shape_hint(self.shape)

    @property
    def size_in_bytes(self) -> int:
        return self.dtype.bytes_for(size_hint(self.size)) or 0

    @cached_property
    def decoded(self) -> Tensor:
        """A plain view of a packed or sparse constant. It is unpacked when `value` is read."""
        if self.blocks and not self.is_decoded:
            return replace(self, dtype=DType.FLOAT32, stored_type=self.dtype)
        packed = self.dtype in encodings.DECODED_TYPES or "sparsity" in self.extras
        if self.data is None or not packed or "compression_type" in self.extras:
            return self
        dtype = encodings.DECODED_TYPES.get(self.dtype, self.dtype)
        if not dtype.in_numpy or dtype is DType.STRING:
            return self
        sparsity = self.extras.get("sparsity")
        return replace(
            self, dtype=dtype, extras={}, stored_type=self.dtype, stored_sparsity=sparsity
        )

    @property
    def is_decoded(self) -> bool:
        """Whether this is the `decoded` view of a packed or sparse constant."""
        return self.stored_type is not None

    @property
    def file_dtype(self) -> DType:
        """The element type in the file, which differs from `dtype` for a decoded constant."""
        return self.stored_type or self.dtype

    @cached_property
    def value(self) -> Array | None:
        """A constant's elements, read-only, or None if this is no readable constant."""
        if self.data is None or not self.is_constant:
            return None
        dtype, shape = self.file_dtype, self.static_shape
        if self.data.ndim > 1:
            return self.data.view(dtype.numpy).reshape(shape)
        with located(f"tensor {self.name!r}"):
            if sparsity := self.stored_sparsity:
                flat = encodings.densify(self.data, dtype, shape, sparsity)
            else:
                flat = encodings.elements(self.data, dtype, size_hint(self.size))
        flat = self.blocks.real(flat.reshape(shape)) if self.blocks else flat
        flat.flags.writeable = False
        return flat.reshape(shape)

    @property
    def is_constant(self) -> bool:
        """Whether the tensor has a `value`. This does not decode the data."""
        is_readable = self.data is not None and self.dtype.in_numpy and not self.is_encoded
        return is_readable and not self.is_variable

    def chunks(self) -> Iterator[Array]:
        """Yields a constant's elements in chunks, and frees a mapped file's pages after each."""
        assert self.value is not None
        flat = self.value.reshape(-1)
        for first in range(0, flat.size, _CHUNK_ELEMENTS):
            yield flat[first : first + _CHUNK_ELEMENTS]
            drop_pages(self.data)

    @property
    def block_type(self) -> DType | None:
        """The GGML type of a decoded matrix, if kernels can read its blocks directly."""
        stored = self.stored_type
        # Q8_1 is GGML's type for activations.
        if stored not in GGML_FORMATS or stored is DType.GGML_Q8_1 or not self.is_constant:
            return None
        if self.rank != 2 or 0 in self.shape or self.stored_sparsity:
            return None
        return None if self.static_shape[1] % GGML_FORMATS[stored].block_size else stored

    @property
    def stored_rows(self) -> Array:
        """The bytes of each row of a matrix that has a `block_type`."""
        assert self.data is not None and self.block_type
        with located(f"tensor {self.name!r}"):
            stored = encodings.bytes_of(self.data, self.block_type, size_hint(self.size))
        return stored.reshape(self.static_shape[0], -1)

    @property
    def initial_bytes(self) -> Array | int:
        """A variable's initial contents: its data, or one byte value that fills it."""
        if self.data is not None:
            return self.data
        return self.zero_point & 0xFF if self.dtype is DType.INT8 else 0

    @property
    def is_quantized(self) -> bool:
        return self.quantization is not None and self.quantization.scales.size > 0

    @property
    def scales(self) -> Array:
        assert self.quantization is not None
        return self.quantization.scales

    @property
    def scale(self) -> float:
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        """The stored value that means zero."""
        if self.quantization is None or self.dtype.startswith(("float", "complex", "str")):
            return 0
        return int(next(iter(self.quantization.zero_points), 0))

    def check_limits(self) -> None:
        if self.rank > MAX_RANK:
            raise ModelError(f"tensor {self.name!r} has rank {self.rank}; the limit is {MAX_RANK}")
        sizes = [dim for dim in self.shape if isinstance(dim, int)]
        if not all(must_be_at_most(0, dim) for dim in self.shape):
            raise ModelError(f"tensor {self} has a negative dimension")
        # An empty axis does not excuse the others: strides and loops are still made from them.
        count = prod(max(size, 1) for size in sizes)
        if (self.dtype.bytes_for(count) or count) > MAX_TENSOR_BYTES:
            raise ModelError(f"tensor {self} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")
        if len(sizes) < self.rank:
            must_fit(self.shape, MAX_TENSOR_BYTES // (self.dtype.bytes_for(1) or 1))
