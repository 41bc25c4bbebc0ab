"""Provides the checks that many operators share, so that each error is worded once."""

from collections.abc import Iterable

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.dim_cases import is_read_from_data

INDEX_TYPES = (DType.INT32, DType.INT64)
#: The schema's `TensorType` codes, for options that name an index type.
INDEX_CODES = {DType.INT32: 2, DType.INT64: 4}
#: The types that may have a scale and a zero point as activations.
QUANTIZED_TYPES = (DType.INT8, DType.UINT8, DType.INT16)
#: The types that stand for real numbers.
REAL_TYPES = (DType.FLOAT32, *QUANTIZED_TYPES)
NUMBER_TYPES = (*REAL_TYPES, *INDEX_TYPES)
#: The types of operators that only move elements about.
MOVABLE_TYPES = (
    DType.FLOAT32,
    DType.FLOAT16,
    *QUANTIZED_TYPES,
    *INDEX_TYPES,
    DType.UINT16,
    DType.UINT32,
    DType.UINT64,
    DType.BOOL,
    DType.COMPLEX64,
)
#: The types that can pass in and out of a graph. No kernel takes strings.
CARRIED_TYPES = (*MOVABLE_TYPES, DType.STRING)
_LARGEST_READ_SIZE = 2**31 - 1


def has_scale(tensor: Tensor) -> bool:
    """Whether a tensor's integers stand for real numbers. Converters write scale 0 for none."""
    return tensor.dtype in QUANTIZED_TYPES and tensor.is_quantized and bool(tensor.scales.any())


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def expect_rank(tensor: Tensor, least: int, most: int | None = None) -> None:
    most = least if most is None else most
    if not least <= tensor.rank <= most:
        wanted = f"at least {least}" if most == MAX_RANK else f"{least} to {most}"
        raise ModelError(f"tensor {tensor} should have rank {least if least == most else wanted}")


def expect_equal(what: str, first: Tensor, a: Dim, second: Tensor, b: Dim) -> None:
    if not must_equal(a, b):
        raise ModelError(f"{what} is {a} in tensor {first}, but {b} in tensor {second}")


def expect_positive(**options: int) -> None:
    for name, value in options.items():
        expect(value > 0, f"option `{name}` is {value}, but must be positive")


def expect_within(least: int, most: int, **options: int) -> None:
    for name, value in options.items():
        expect(least <= value <= most, f"option `{name}` is {value}, but must be {least} to {most}")


def expect_finite(**options: float) -> None:
    for name, value in options.items():
        expect(np.isfinite(value), f"option `{name}` is {value}")


def expect_one_element(*tensors: Tensor) -> None:
    for tensor in tensors:
        is_single = all(must_equal(dim, 1) for dim in tensor.shape)
        expect(is_single, f"tensor {tensor} must have one element")


def expect_numbered(count: Dim, tensor: Tensor, index_type: DType) -> None:
    expect(
        index_type is DType.INT64 or must_be_at_most(count, int(index_type.limits[1]) + 1),
        f"tensor {tensor} has more entries than {index_type} can number",
    )


def expect_quantized(*tensors: Tensor) -> None:
    """Checks that each tensor has one usable scale and zero point."""
    for tensor in tensors:
        _expect_scales(tensor)
        count = tensor.scales.size
        expect(count == 1, f"tensor {tensor} has {count} scales, but must have one")
        expect(tensor.scale > 0, f"tensor {tensor} has a scale of 0")
        expect_zero_point_in_range(tensor)


def expect_quantized_weights(weights: Tensor, axis: int) -> None:
    """Checks that the weights have one scale, or one for each entry of `axis`.

    The axis that the file names is ignored, as other engines ignore it: real files get it wrong.
    """
    _expect_scales(weights)
    expect(
        weights.scales.size == 1 or must_equal(weights.scales.size, weights.shape[axis]),
        f"tensor {weights} has {weights.scales.size} scales, "
        f"but must have one, or one for each entry of axis {axis}",
    )


def _expect_scales(tensor: Tensor) -> None:
    if tensor.quantization is not None and tensor.quantization.details is not None:
        raise UnsupportedError(f"with {tensor.quantization.details.table}")
    if tensor.quantization is None or not tensor.is_quantized:
        raise ModelError(f"tensor {tensor} has no scale and zero point")
    if not (np.isfinite(tensor.scales) & (tensor.scales >= 0)).all():
        raise ModelError(f"tensor {tensor} has a scale that is negative or not finite")


def expect_zero_point_in_range(tensor: Tensor) -> None:
    if tensor.zero_point:
        low, high = (0, 1) if tensor.dtype is DType.BOOL else tensor.dtype.limits
        if not low <= tensor.zero_point <= high:
            raise ModelError(
                f"tensor {tensor} has zero point {tensor.zero_point}, outside its type"
            )


def known(tensor: Tensor) -> Array:
    """Returns the value of one of an operator's `shape_inputs`, for a rule that needs numbers."""
    if tensor.value is None:
        raise ShapeUndecidedError
    return tensor.value


def known_dims(tensor: Tensor) -> list[Dim]:
    """Like `known_list`, for a rule that takes symbolic values too."""
    return list(known_list(tensor) if tensor.symbolic_value is None else tensor.symbolic_value)


def known_sizes(tensor: Tensor) -> list[Dim]:
    """Like `known_dims`, for elements that may not be negative."""
    sizes = known_dims(tensor)
    expect(all(must_be_at_most(0, size) for size in sizes), f"tensor {tensor} has a negative entry")
    # A number that is read from data could otherwise overflow, when it is added or multiplied.
    expect(
        all(must_be_at_most(size, _LARGEST_READ_SIZE) for size in sizes if is_read_from_data(size)),
        f"tensor {tensor} has an entry above {_LARGEST_READ_SIZE}",
    )
    return sizes


def has_known_dims(tensor: Tensor) -> bool:
    """Whether `known_dims` can give the tensor's elements."""
    return tensor.value is not None or tensor.symbolic_value is not None


def known_list(tensor: Tensor) -> list[int]:
    return [int(number) for number in known(tensor).reshape(-1)]


def resolve_axis(axis: int, tensor: Tensor) -> int:
    if not -tensor.rank <= axis < tensor.rank:
        raise ModelError(f"axis {axis} is outside tensor {tensor}")
    return axis % tensor.rank


def resolve_axes(axes: Iterable[int], tensor: Tensor) -> tuple[int, ...]:
    """Wraps negative axes and drops repeats."""
    return tuple(sorted({resolve_axis(axis, tensor) for axis in axes}))
