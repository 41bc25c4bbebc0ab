"""Declares StableHLO's gather and scatter, which move windows that start at tuples of indices.

Both merge the axes along which the windows move into one, and compute each element's place along
it. What is left is a GATHER, or a scatter of rows.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from roundel.ir import Dim, DType, Shape, Tensor
from roundel.ir.dims import product
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.composite.base import (
    Composite,
    expect_axes,
    expect_entries,
    other_axes,
    with_axes_at,
)
from roundel.ops.composite.padding import pad
from roundel.ops.composite.stablehlo_elementwise import combining_builtin
from roundel.ops.composite.stablehlo_shaping import Moving, clamped_index, expect_box
from roundel.ops.core.checks import INDEX_TYPES, expect
from roundel.ops.core.declaration import require_static
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, where
from roundel.ops.tensor.scatter_into import SCATTER_SLICES_CODE, Combine

_COMBINES = {
    "ADD": Combine.ADD,
    "MUL": Combine.MUL,
    "MAXIMUM": Combine.MAX,
    "MINIMUM": Combine.MIN,
    "LOGICAL_OR": Combine.MAX,
    "LOGICAL_AND": Combine.MIN,
}


def _starts(
    indices: Value, vector_axis: int, axes: Sequence[int]
) -> tuple[Shape, dict[int, Value]]:
    """Returns the shape of the batch of windows, and a vector of their starts along each axis."""
    expect_axes(indices.rank + 1, index_vector_dim=[vector_axis])
    if vector_axis == indices.rank:
        indices = indices.expand_dims(vector_axis)
    tuples = indices.moveaxis(vector_axis, -1)
    *batch, depth = tuples.shape
    expect(depth == len(axes), f"its indices have {depth} entries for {len(axes)} axes")
    rows = tuples.reshape([product(batch), depth])
    columns = (rows.narrow(1, n, 1).reshape([product(batch)]) for n in range(len(axes)))
    return tuple(batch), dict(zip(axes, columns, strict=True))


def _coordinates(starts: Sequence[Value], sizes: Sequence[Dim]) -> list[Value]:
    """Returns each axis's coordinates in the windows. They broadcast to [window, *sizes]."""
    found = []
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        coordinate = start.reshape([start.size, *[1] * len(sizes)])
        if size != 1:
            offsets = start.coerce(0).apply("RANGE", require_static(size), 1)
            coordinate += offsets.reshape([size, *[1] * len(sizes[axis + 1 :])])
        found.append(coordinate)
    return found


def _row_major(coordinates: Sequence[Value], dims: Sequence[Dim]) -> Value:
    place, *others = coordinates
    for coordinate, dim in zip(others, dims[1:], strict=True):
        place = place * place.builder.dim_value(dim) + coordinate
    return place


@operator("STABLEHLO_GATHER", options="StablehloGatherOptions")
class StablehloGather(Moving):
    """A window of x at each tuple of indices, which is moved as far as it must be to fit."""

    x: Tensor
    indices: Tensor
    offset_dims: tuple[int, ...] = ()
    collapsed_slice_dims: tuple[int, ...] = ()
    start_index_map: tuple[int, ...] = ()
    index_vector_dim: int = 0
    slice_sizes: tuple[int, ...] = ()

    litert = Support()

    def define(self, x: Value, indices: Value) -> Value:
        sizes, collapsed = self.slice_sizes, self.collapsed_slice_dims
        expect_box(x, sizes)
        expect_axes(x.rank, collapsed_slice_dims=collapsed, start_index_map=self.start_index_map)
        expect(all(sizes[axis] == 1 for axis in collapsed), "a collapsed axis must have size 1")
        batch, starts = _starts(indices, self.index_vector_dim, self.start_index_map)
        window = [sizes[axis] for axis in other_axes(x.rank, collapsed)]
        rank = len(batch) + len(window)
        expect_entries(len(window), offset_dims=self.offset_dims)
        expect_axes(rank, offset_dims=self.offset_dims)
        moving = {axis: starts[axis] for axis in sorted(starts) if sizes[axis] != x.shape[axis]}
        x = x.slice([0] * x.rank, [x.shape[n] if n in moving else sizes[n] for n in range(x.rank)])
        windows = self._windows(x, moving) if moving else x.broadcast_to([product(batch), *sizes])
        places = [*other_axes(rank, self.offset_dims), *self.offset_dims]
        return with_axes_at(windows.reshape([*batch, *window]), places)

    def _windows(self, x: Value, starts: dict[int, Value]) -> Value:
        """Returns [window, *slice_sizes], for windows that span the axes that have no start."""
        axes = list(starts)
        dims, sizes = [x.shape[n] for n in axes], [self.slice_sizes[n] for n in axes]
        clamped = [
            clamped_index(start, 0, x.builder.dim_value(dim - size))
            for start, dim, size in zip(starts.values(), dims, sizes, strict=True)
        ]
        # The axes are merged where the first of them is, so adjacent ones need no copy of x.
        first, later = axes[0], other_axes(x.rank, range(axes[0]), axes)
        order = [*range(first), *axes, *later]
        merged = x.transpose(order).reshape(
            [*x.shape[:first], product(dims), *(x.shape[n] for n in later)]
        )
        taken = merged.take(_row_major(_coordinates(clamped, sizes), dims), first)
        places = [axis + 1 for axis in order]
        return with_axes_at(taken, [*places[:first], 0, *places[first:]])


@operator("STABLEHLO_SCATTER", options="StablehloScatterOptions")
class StablehloScatter(Composite):
    """x with windows replaced by, or combined with, `updates`. Elements outside x are dropped."""

    x: Tensor
    indices: Tensor
    updates: Tensor
    update_window_dims: tuple[int, ...] = ()
    inserted_window_dims: tuple[int, ...] = ()
    scatter_dims_to_operand_dims: tuple[int, ...] = ()
    index_vector_dim: int = 0
    update_computation_subgraph_index: int = 0

    body_option = "update_computation_subgraph_index"
    stays_in_files = True
    litert = Support()

    def _combine(self) -> Combine:
        body = self.body
        if len(body.inputs) == 2 and body.outputs == body.inputs[1:]:
            return Combine.NONE
        return _COMBINES[combining_builtin(body, self.x.dtype)]

    def _as_windows(self, x: Value, updates: Value, batch: Shape) -> Value:
        """Returns the updates as [window, *its size along each axis of x]."""
        inner, inserted = self.update_window_dims, self.inserted_window_dims
        expect_axes(updates.rank, update_window_dims=inner)
        expect_axes(x.rank, inserted_window_dims=inserted)
        expect_entries(x.rank - len(inserted), update_window_dims=inner)
        outer = other_axes(updates.rank, inner)
        spans = dict(zip(other_axes(x.rank, inserted), inner, strict=True))
        sizes = [updates.shape[spans[axis]] if axis in spans else 1 for axis in range(x.rank)]
        expect(
            len(outer) == len(batch)
            and all(map(must_equal, (updates.shape[axis] for axis in outer), batch))
            and all(must_be_at_most(sizes[axis], x.shape[axis]) for axis in spans),
            f"tensors {self.indices} and {self.updates} do not describe windows of {self.x}",
        )
        return updates.transpose([*outer, *inner]).reshape([product(batch), *sizes])

    def define(self, x: Value, indices: Value, updates: Value) -> Value:
        indexed, combine = self.scatter_dims_to_operand_dims, self._combine()
        expect_axes(x.rank, scatter_dims_to_operand_dims=indexed)
        batch, starts = _starts(indices, self.index_vector_dim, indexed)
        windows = self._as_windows(x, updates, batch)
        count, *sizes = windows.shape
        # Two dynamic dimensions are taken to be equal, which the reshape into rows then checks.
        is_whole = [
            n == dim or not isinstance(n, int) for n, dim in zip(sizes, x.shape, strict=True)
        ]
        axes = [axis for axis in range(x.rank) if axis in starts or not is_whole[axis]]
        others, dims = other_axes(x.rank, axes), [x.shape[axis] for axis in axes]
        rows, width = product(dims), product(x.shape[axis] for axis in others)
        zeros = x.builder.value(0, DType.INT32).broadcast_to([count])
        spans = [sizes[axis] for axis in axes]
        places = _rows([starts.get(axis, zeros) for axis in axes], spans, dims) if axes else zeros
        picks, order = product([count, *spans]), [*axes, *others]
        slices = windows.transpose([0, *(axis + 1 for axis in order)]).reshape([picks, width])
        matrix = x.transpose(order).reshape([rows, width])
        if combine and x.dtype.numpy.kind in "biu" and x.dtype not in INDEX_TYPES:
            matrix, slices = matrix.astype(DType.INT64), slices.astype(DType.INT64)
        # A spare row takes the updates that fall outside.
        scattered = pad(matrix, [(0, 1), (0, 0)]).apply(
            SCATTER_SLICES_CODE, places.reshape([picks, 1]), slices, combine=int(combine)
        )
        result = scattered.narrow(0, 0, rows).astype(x.dtype)
        return with_axes_at(result.reshape([x.shape[axis] for axis in order]), order)


def _rows(starts: Sequence[Value], sizes: Sequence[Dim], dims: Sequence[Dim]) -> Value:
    """Returns each element's place in the merged axes, or their length if it lies outside."""
    builder = starts[0].builder
    limits = [builder.dim_value(dim) for dim in dims]
    # A start that is far outside is brought near, so that no sum or product overflows.
    near = [
        clamped_index(start, -require_static(size), limit)
        for start, size, limit in zip(starts, sizes, limits, strict=True)
    ]
    coordinates = _coordinates(near, sizes)
    inside = ((c > -1) & (c < limit) for c, limit in zip(coordinates, limits, strict=True))
    spare = builder.dim_value(product(dims))
    return where(reduce(and_, inside), _row_major(coordinates, dims), spare)
