"""Declares StableHLO's operators that reshape, slice, pad and count."""

from roundel.ir import DType, Tensor
from roundel.ir.guards import must_be_at_most
from roundel.ops.composite.base import Composite, expect_axes, expect_entries, with_axes_at
from roundel.ops.composite.padding import pad_inside, strided_slice
from roundel.ops.core.checks import expect, expect_one_element
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support, ValueFlow
from roundel.ops.core.value import Value, concatenate, int32s, stack


class Moving(Composite):
    """A composite that only copies elements, and so takes quantized ones too."""

    value_flow = ValueFlow.COPIED


def clamped_index(index: Value, low: Value | int, high: Value | int) -> Value:
    """Returns indices of any integer type as int32, once they are moved within the bounds."""
    expect(index.dtype.numpy.kind in "iu", f"tensor {index.tensor} must hold integers")
    if index.dtype is not DType.INT32:
        index = index.astype(DType.INT64).clip(*DType.INT32.limits).astype(DType.INT32)
    return index.clip(low, high)


@operator("STABLEHLO_RESHAPE")
class StablehloReshape(Moving):
    """x in the shape that the output declares."""

    x: Tensor

    def define(self, x: Value) -> Value:
        return x.apply("RESHAPE", int32s(self.declared_shape))


@operator("STABLEHLO_TRANSPOSE", options="StablehloTransposeOptions")
class StablehloTranspose(Moving):
    """Axis i of the output is axis permutation[i] of the input."""

    x: Tensor
    permutation: tuple[int, ...] = ()

    def define(self, x: Value) -> Value:
        expect_axes(x.rank, permutation=self.permutation)
        return x.transpose(self.permutation)


@operator("STABLEHLO_BROADCAST_IN_DIM", options="StablehloBroadcastInDimOptions")
class StablehloBroadcastInDim(Moving):
    """Broadcasts x to the shape that the output declares, with its axes at the listed places."""

    x: Tensor
    broadcast_dimensions: tuple[int, ...] = ()

    def define(self, x: Value) -> Value:
        shape, places = self.declared_shape, self.broadcast_dimensions
        expect_entries(x.rank, broadcast_dimensions=places)
        expect_axes(len(shape), broadcast_dimensions=places)
        dims = dict(zip(places, x.shape, strict=True))
        aligned = with_axes_at(x, places).reshape([dims.get(n, 1) for n in range(len(shape))])
        return aligned.broadcast_to(shape)


@operator("STABLEHLO_CONCATENATE", options="StablehloConcatenateOptions")
class StablehloConcatenate(Moving):
    """Another name for CONCATENATION."""

    values: tuple[Tensor, ...]
    dimension: int = 0

    def define(self, *values: Value) -> Value:
        expect(values, "it has no input")
        return concatenate(values, values[0].resolve_axis(self.dimension))


@operator("STABLEHLO_SLICE", options="StablehloSliceOptions")
class StablehloSlice(Moving):
    """x[start:limit:stride] along each axis, by its options."""

    x: Tensor
    start_indices: tuple[int, ...] = ()
    limit_indices: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def define(self, x: Value) -> Value:
        starts, limits, strides = self.start_indices, self.limit_indices, self.strides
        expect_entries(x.rank, start_indices=starts, limit_indices=limits, strides=strides)
        bounds = list(map(slice, starts, limits, strides))
        for bound, dim in zip(bounds, x.shape, strict=True):
            fits = 0 <= bound.start <= bound.stop and must_be_at_most(bound.stop, dim)
            expect(fits and bound.step > 0, f"its slice does not lie within tensor {self.x}")
        return strided_slice(x, dict(enumerate(bounds)))


def _corner(x: Value, starts: tuple[Value, ...]) -> Value:
    expect(len(starts) == x.rank, f"it needs one start for each axis of tensor {x.tensor}")
    expect_one_element(*(start.tensor for start in starts))
    return clamped_index(stack([start.reshape([]) for start in starts], 0), 0, 2**31 - 1)


@operator("STABLEHLO_DYNAMIC_SLICE", options="StablehloDynamicSliceOptions")
class StablehloDynamicSlice(Moving):
    """A box of fixed sizes at `starts`, which is moved as far as it must be to fit."""

    x: Tensor
    starts: tuple[Tensor, ...]
    slice_sizes: tuple[int, ...] = ()

    def define(self, x: Value, *starts: Value) -> Value:
        sizes = self.slice_sizes
        expect_box(x, sizes)
        if not x.rank and not starts:
            return x
        last = x.builder.shape_value([dim - n for dim, n in zip(x.shape, sizes, strict=True)])
        return x.apply("SLICE", _corner(x, starts).minimum(last), int32s(sizes), shape=sizes)


def expect_box(x: Value, slice_sizes: tuple[int, ...]) -> None:
    expect_entries(x.rank, slice_sizes=slice_sizes)
    for size, dim in zip(slice_sizes, x.shape, strict=True):
        fits = 0 <= size < 2**31 and must_be_at_most(size, dim)
        expect(fits, f"a slice of the sizes {list(slice_sizes)} does not fit in tensor {x.tensor}")


@operator("STABLEHLO_DYNAMIC_UPDATE_SLICE")
class StablehloDynamicUpdateSlice(Moving):
    """DYNAMIC_UPDATE_SLICE, with a scalar input for each start."""

    x: Tensor
    update: Tensor
    starts: tuple[Tensor, ...]

    def define(self, x: Value, update: Value, *starts: Value) -> Value:
        if not (x.rank or update.rank or starts):
            return update
        return x.apply("DYNAMIC_UPDATE_SLICE", update, _corner(x, starts))


@operator("STABLEHLO_PAD", options="StablehloPadOptions")
class StablehloPad(Moving):
    """Puts `value` before, after and between the entries of each axis. A negative pad crops."""

    x: Tensor
    value: Tensor
    edge_padding_low: tuple[int, ...] = ()
    edge_padding_high: tuple[int, ...] = ()
    interior_padding: tuple[int, ...] = ()

    litert = Support()

    def define(self, x: Value, value: Value) -> Value:
        low, high, interior = self.edge_padding_low, self.edge_padding_high, self.interior_padding
        expect_entries(x.rank, edge_padding_low=low, edge_padding_high=high)
        expect_entries(x.rank, interior_padding=interior)
        return pad_inside(x, list(zip(low, high, strict=True)), interior, value)


@operator("STABLEHLO_IOTA", options="StablehloIotaOptions")
class StablehloIota(Composite):
    """Each element's index along one axis, in the shape that the output declares."""

    iota_dimension: int = 0

    def define(self) -> Value:
        shape, axis = self.declared_shape, self.iota_dimension
        expect_axes(len(shape), iota_dimension=[axis])
        numbers = self.builder.value(0, DType.INT32).apply("RANGE", shape[axis], 1)
        column = numbers.astype(self.output.dtype).reshape(
            [shape[axis], *[1] * len(shape[axis + 1 :])]
        )
        return column.broadcast_to(shape)
