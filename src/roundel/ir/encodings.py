"""Decodes packed constants: narrow integers, GGML blocks, strings and sparse (CSR) tensors."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from roundel.errors import BrokenModelError
from roundel.ir.dims import ceil_div
from roundel.ir.dtypes import Array, DType
from roundel.ir.ggml_blocks import GGML_FORMATS

#: The type that each packed type is decoded to.
DECODED_TYPES = {
    DType.INT2: DType.INT8,
    DType.INT4: DType.INT8,
    DType.UINT4: DType.UINT8,
    DType.BFLOAT16: DType.FLOAT32,
    **dict.fromkeys(GGML_FORMATS, DType.FLOAT32),
}
GGML_BLOCK = 32
_DENSE = 0


def bytes_of(data: Array, dtype: DType, count: int) -> Array:
    """Returns the bytes that hold the first `count` elements."""
    size = dtype.bytes_for(count) or 0
    if data.size < size:
        raise BrokenModelError(f"{count} elements need {size} bytes, but there are {data.size}")
    return data[:size]


def unpack_bits(data: Array, bits: int, *, is_signed: bool) -> Array:
    """Splits the bytes of the last axis into integers of 2, 4 or 8 bits, the lowest bits first."""
    high = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], axis=-1)
    fields = high.view(np.int8 if is_signed else np.uint8) >> (8 - bits)
    return np.asarray(fields).reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def pack_bits(integers: Array, bits: int) -> Array:
    """Undoes `unpack_bits` for int8 or uint8, and fills up the last byte of a row with zeros."""
    per_byte = 8 // bits
    packed = np.zeros((*integers.shape[:-1], ceil_div(integers.shape[-1], per_byte)), np.uint8)
    for field in range(per_byte):
        part = integers[..., field::per_byte].view(np.uint8) & np.uint8(2**bits - 1)
        packed[..., : part.shape[-1]] |= part << (bits * field)
    return packed


def elements(data: Array, dtype: DType, count: int) -> Array:
    """Decodes the first `count` elements into a vector."""
    if dtype is DType.STRING:
        return _strings(data, count)
    data = bytes_of(data, dtype, count)
    if dtype not in DECODED_TYPES:
        return data.view(dtype.numpy)
    if dtype is DType.BFLOAT16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in (DType.INT2, DType.INT4, DType.UINT4):
        bits = 2 if dtype is DType.INT2 else 4
        return unpack_bits(data, bits, is_signed=dtype is not DType.UINT4)[:count]
    blocks = data.reshape(-1, dtype.bytes_for(1) or 1)
    return GGML_FORMATS[dtype].real(blocks).reshape(-1)[:count]


def pack_nibbles(low: Array, high: Array) -> Array:
    """Returns int8 that hold two arrays of 4-bit integers, one in each half."""
    return np.asarray(low.astype(np.int8) & 15 | high.astype(np.int8) << 4, np.int8)


def encode_strings(strings: Array) -> Array:
    """Encodes TFLite's string tensor: a count, a table of offsets, then the text."""
    items = strings.reshape(-1).tolist()
    offsets = np.cumsum([4 * (len(items) + 2), *map(len, items)])
    header = np.array([len(items), *offsets], np.int32).tobytes()
    return np.frombuffer(b"".join([header, *items]), np.uint8)


def _strings(data: Array, count: int) -> Array:
    if not count:
        return np.empty(0, object)
    header = data[: min(4 * (count + 2), data.size // 4 * 4)].view(np.int32)
    offsets = header[1:].tolist()
    if len(offsets) != count + 1 or header[0] != count or offsets != sorted(offsets):
        raise BrokenModelError(f"its buffer does not hold {count} strings")
    text = data.tobytes()
    return np.array([text[offsets[n] : offsets[n + 1]] for n in range(count)], object)


def densify(data: Array, dtype: DType, shape: Sequence[int], sparsity: Any) -> Array:
    """Expands TFLite's sparse form: a tree with a dense or compressed level for each axis."""
    order, blocked = (_numbers(sparsity.fields[name]) for name in ("traversal_order", "block_map"))
    levels, rank = [level.fields for level in sparsity.fields["dim_metadata"] or ()], len(shape)
    _expect(sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order))
    _expect(len(set(blocked)) == len(blocked) and set(blocked) <= set(range(rank)))
    sizes = [*shape, *(levels[order.index(rank + n)]["dense_size"] for n in range(len(blocked)))]
    strides = [prod(shape[axis + 1 :]) for axis in range(rank)]
    for axis, size in zip(blocked, sizes[rank:], strict=True):
        _expect(size > 0 and shape[axis] % size == 0)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = shape[axis] // size, strides[axis] * size
    offsets = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == _DENSE:
            offsets = (offsets[:, np.newaxis] + strides[axis] * np.arange(sizes[axis])).reshape(-1)
            continue
        segments, indices = (
            np.array(_numbers(level[name] and level[name].fields["values"]), np.int64)
            for name in ("array_segments", "array_indices")
        )
        counts = np.diff(segments)
        _expect(counts.size == offsets.size and counts.sum() == indices.size)
        _expect(((counts >= 0) & (counts <= sizes[axis])).all())
        _expect(((indices >= 0) & (indices < sizes[axis])).all())
        offsets = np.repeat(offsets, counts) + strides[axis] * indices
    stored = elements(data, dtype, offsets.size)
    dense = np.zeros(prod(shape), stored.dtype)
    dense[offsets] = stored
    return dense


def _numbers(stored: Any) -> list[int]:
    return [] if stored is None else [int(number) for number in stored]


def _expect(condition: object) -> None:
    if not condition:
        raise BrokenModelError("its sparsity parameters do not fit its shape")
