"""Builds and validates a tensor from the fields that a model file or a recipe gives for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, Quantization, Record, Symbol, Tensor
from roundel.ir.dims import is_static, shape_hint, size_hint


def symbol_prefixes(count: int, inputs: Sequence[int]) -> list[str]:
    """Returns, for each of a graph's tensors, the prefix that names its dynamic dimensions."""
    positions = {index: position for position, index in enumerate(inputs)}
    return [f"input{positions[i]}" if i in positions else f"tensor{i}" for i in range(count)]


def shape_signature(tensor: Tensor) -> list[int] | None:
    if is_static(tensor.shape):
        return None
    return [dim if isinstance(dim, int) else -1 for dim in tensor.shape]


def validated_tensor(
    stored: Tensor, signature: Sequence[int], prefix: str, *, written: bool
) -> Tensor:
    """Validates a stored tensor, and returns it with a symbol for each dimension given as -1."""
    dims = shape_hint(stored.shape)
    # A file cannot tell no bytes from no data.
    data = stored.data if stored.data is not None and stored.data.size else None
    if len(signature) != len(dims):
        signature = dims
    shape: list[Dim] = list(dims)
    for axis, dim in enumerate(dims):
        if data is None and -1 in (dim, signature[axis]):
            shape[axis] = Symbol(f"{prefix}_axis{axis}", abs(dim)).dim
    # A sparse constant of nothing but zeros has no bytes either.
    is_empty = 0 in dims or ("sparsity" in stored.extras and not stored.is_variable)
    if data is None and not written and is_empty:
        data, shape = np.frombuffer(b"", np.uint8), list(dims)
    tensor = replace(stored, shape=tuple(shape), data=data)
    tensor.check_limits()
    needed = tensor.dtype.bytes_for(size_hint(tensor.size))
    if data is not None and not tensor.is_encoded and needed not in (None, data.size):
        raise ModelError(f"tensor {tensor} needs {needed} bytes, but its buffer has {data.size}")
    return tensor


def quantization_from(
    vectors: Sequence[Array | None], axis: int, details: Record | None
) -> Quantization | None:
    """Builds a quantization from scales, zero points, minima and maxima, any of them None."""
    if details is None and all(values is None for values in vectors):
        return None
    scales, zero_points, minimum, maximum = vectors
    return Quantization(
        np.empty(0, np.float32) if scales is None else scales,
        np.empty(0, np.int64) if zero_points is None else zero_points,
        axis,
        minimum,
        maximum,
        details,
    )


def named_indices(tensor: Tensor) -> dict[str, int]:
    """Returns the indices of the tensors that hold blockwise scales and zero points."""
    details = tensor.quantization and tensor.quantization.details
    if not details or details.table != "BlockwiseQuantization":
        return {}
    return {name: details.fields[name] for name in ("scales", "zero_points")}


def reindexed(tensor: Tensor, new_indices: Mapping[int, int]) -> Tensor:
    moved = {name: new_indices.get(old, old) for name, old in named_indices(tensor).items()}
    if not (moved and tensor.quantization and (details := tensor.quantization.details)):
        return tensor
    details = details.updated(moved)
    return replace(tensor, quantization=replace(tensor.quantization, details=details))
