"""Declares SLICE, STRIDED_SLICE and DYNAMIC_UPDATE_SLICE."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import ceil_div, maximum, size_hint
from roundel.ir.guards import is_bound_in_run, may_rely_on, must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_rank,
    has_known_dims,
    known,
    known_dims,
    known_list,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.dim_cases import (
    AtMost,
    clamped,
    if_negative,
    is_read_from_data,
    usually_at_most,
)
from roundel.ops.core.faults import Fault, index_out_of_range, quoted
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import AxisOrder, Changes, ScaleRule, Support, ValueFlow
from roundel.ops.core.value import Gradients, Value, int32s
from roundel.ops.numerics.fixed_point import INT32_MAX
from roundel.ops.tensor.base import DATA, INDEX, UnaryDataMovement, each_type, subarray

#: A step of this length already takes one entry at most.
_LONGEST_AXIS = 1 << 32


def expect_entry_for_each_axis(vector: Tensor, x: Tensor) -> None:
    expect(
        vector.rank == 1 and must_equal(vector.size, x.rank),
        f"tensor {vector} should hold a number for each axis of tensor {x}",
    )


@operator("SLICE", options="SliceOptions")
class Slice(UnaryDataMovement):
    """`size` elements from `begin` along each axis. A size of -1 takes the rest."""

    begin: Tensor
    size: Tensor

    signatures = each_type(DATA, INDEX, INDEX, DATA)
    shape_inputs = ("begin", "size")
    rescales = True
    litert = Support(indices="int64")
    tflite_micro = Support("float32 8 16 int32 bool", ranks=(0, 5), indices="int64")

    @property
    def unknown_shape_inputs(self) -> list[Tensor]:
        is_fixed = self.size.value is not None and -1 not in self.size.value
        return [] if is_fixed else super().unknown_shape_inputs

    @property
    def fault(self) -> Fault:
        """The error for a slice that is out of range. It takes the start, the axis and its size."""
        return Fault(
            f"the slice from {{0}} does not lie within axis {{1}} of {quoted(self.x)}, "
            "which has {2} entries"
        )

    def check(self) -> None:
        super().check()
        expect_entry_for_each_axis(self.begin, self.x)
        expect_entry_for_each_axis(self.size, self.x)

    def infer(self) -> InferredShape:
        is_free = not has_known_dims(self.begin) and not self.unknown_shape_inputs
        starts = [0] * self.x.rank if is_free else known_dims(self.begin)
        shape = []
        for axis, (start, size) in enumerate(zip(starts, known_dims(self.size), strict=True)):
            dim = self.x.shape[axis]
            expect(must_be_at_most(-1, size), f"tensor {self.size} holds the size {size}")
            shape.append(if_negative(size, dim - start, size))
            limits = (0, start), (start, dim), (start + shape[-1], dim)
            if not all(must_be_at_most(*limit) for limit in limits):
                raise ModelError(self.fault.problem.format(start, axis, dim))
        return shape

    def arrange(self, x: Array, begin: Array, size: Array) -> Array:
        return subarray(x, begin.tolist(), self.output.static_shape)

    def vjp(self, g: Value, y: Value, x: Value, begin: Value, size: Value) -> Gradients:
        if self.begin.value is None:
            return [
                g.builder.zeros(x.shape).apply("DYNAMIC_UPDATE_SLICE", g, begin.astype(DType.INT32))
            ]
        return [g.pad_to(self.begin.value.tolist(), x.shape)]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0] if all(tensor.value is not None for tensor in self.node.operands[1:]) else []

    def permuted(self, order: AxisOrder) -> Changes:
        return {"begin": known(self.begin)[list(order)], "size": known(self.size)[list(order)]}

    def vmap(self, batch: Batch) -> BatchResults:
        if not _can_batch(self):
            return None
        spans = zip(known_list(self.begin), self.output.static_shape, strict=True)
        return _batched_slice(batch, self.x, [range(first, first + n) for first, n in spans])


class AxisSlice(NamedTuple):
    """What a STRIDED_SLICE does to one axis of its input."""

    axis: int
    #: The axis of the output that it becomes, or None if one entry of it is picked.
    becomes: int | None
    #: The entries of `begin` and `end` that bound it. None stands for the end of the axis.
    begin: int | None = None
    end: int | None = None
    step: int = 1


def _is_beyond_any_axis(bound: Dim) -> bool:
    """Exporters write "to the end" as the greatest or least number of an index type."""
    return isinstance(bound, int) and abs(bound) >= INT32_MAX


def _resolve_bound(bound: Dim, dim: Dim, step: int, at_most: AtMost) -> Dim:
    """Wraps a negative bound and clamps it to the axis, as Python's `slice.indices` does."""
    low, high = (0, dim) if step > 0 else (-1, dim - 1)
    if _is_beyond_any_axis(bound) and not isinstance(dim, int):
        return high if require_static(bound) > 0 else low
    return clamped(if_negative(bound, bound + dim, bound, at_most), low, high, at_most)


@operator("STRIDED_SLICE", options="StridedSliceOptions")
class StridedSlice(UnaryDataMovement):
    """NumPy's x[begin:end:stride, ...]. With `offset`, each end counts from its begin."""

    begin: Tensor
    end: Tensor
    strides: Tensor
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False

    signatures = each_type(DATA, INDEX, INDEX, INDEX, DATA)
    shape_inputs = ("begin", "end", "strides")
    one_scale = ScaleRule.FROM_INPUT
    litert = Support()
    tflite_micro = Support("float32 8 16 int32 bool", ranks=(1, 4))

    def _marked(self, mask: int) -> set[int]:
        return {
            entry for entry in range(min(size_hint(self.strides.size), 32)) if mask >> entry & 1
        }

    @property
    def unknown_shape_inputs(self) -> list[Tensor]:
        """Bounds that are masked, or that pick one entry, have no bearing on the shape."""
        if self.strides.value is None or self.strides.value.size > 32:
            return super().unknown_shape_inputs
        unbounded = self.shrink_axis_mask | self.ellipsis_mask | self.new_axis_mask
        return [
            bound
            for bound, mask in ((self.begin, self.begin_mask), (self.end, self.end_mask))
            if bound.value is None and self._marked(~(unbounded | mask))
        ]

    @property
    def backward_shrunk_axes(self) -> list[int]:
        """The entries of `shrink_axis_mask` that have a negative stride."""
        steps = self.strides.value
        shrunk = self._marked(self.shrink_axis_mask & ~(self.ellipsis_mask | self.new_axis_mask))
        return [] if steps is None else [entry for entry in sorted(shrunk) if steps[entry] < 0]

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.begin, self.x)._replace(remedy="")

    def check(self) -> None:
        for vector in (self.begin, self.end, self.strides):
            expect_rank(vector, 1)
            expect(
                must_equal(vector.size, self.strides.size),
                f"tensors {vector} and {self.strides} must have the same length",
            )

    def cuts(self) -> tuple[list[AxisSlice], int]:
        """Returns the slice of each axis of the input, and the rank of the output."""
        steps = known_list(self.strides)
        ellipses = self._marked(self.ellipsis_mask)
        added = self._marked(self.new_axis_mask) - ellipses
        unnamed = self.x.rank - (len(steps) - len(ellipses) - len(added))
        expect(len(ellipses) <= 1, "option `ellipsis_mask` marks more than one entry")
        expect(unnamed >= 0, f"tensor {self.begin} names more axes than tensor {self.x} has")
        cuts: list[AxisSlice] = []
        rank = 0
        for entry in range(len(steps) + (not ellipses)):
            if entry in ellipses or entry == len(steps):
                cuts += [AxisSlice(len(cuts) + n, rank + n) for n in range(unnamed)]
                rank += unnamed
            elif entry in added:
                rank += 1
            else:
                expect(steps[entry], f"tensor {self.strides} holds a stride of 0")
                shrinks = self.shrink_axis_mask >> entry & 1
                begin, end = (
                    None if mask >> entry & 1 else entry
                    for mask in (self.begin_mask, self.end_mask | self.shrink_axis_mask)
                )
                cuts.append(
                    AxisSlice(len(cuts), None if shrinks else rank, begin, end, steps[entry])
                )
                rank += 1 - shrinks
        return cuts, rank

    def start(self, cut: AxisSlice, at_most: AtMost = usually_at_most) -> Dim:
        """Returns the index of the first entry that is taken."""
        dim = self.x.shape[cut.axis]
        if cut.begin is None:
            return 0 if cut.step > 0 else dim - 1
        begin = known_dims(self.begin)[cut.begin]
        if cut.becomes is None:
            return if_negative(begin, begin + dim, begin, at_most)
        return _resolve_bound(begin, dim, cut.step, at_most)

    def count(self, cut: AxisSlice) -> Dim:
        """Returns how many entries are taken."""
        dim = self.x.shape[cut.axis]
        if cut.becomes is None or self._takes_one_entry(cut):
            return 1
        start, stop = self.start(cut), dim if cut.step > 0 else -1
        if cut.end is not None:
            end = known_dims(self.end)[cut.end]
            end += start if self.offset and not _is_beyond_any_axis(end) else 0
            stop = _resolve_bound(end, dim, cut.step, usually_at_most)
        distance = stop - start if cut.step > 0 else start - stop
        distance = distance if usually_at_most(0, distance) else maximum(distance, 0)
        return ceil_div(distance, min(abs(cut.step), _LONGEST_AXIS))

    def _takes_one_entry(self, cut: AxisSlice) -> bool:
        """Assumes that x[i : i + 1] or x[-1:] is within the axis, even if that depends on data.

        Loops take such slices, and what follows them often needs the size to be a static 1.
        """
        if cut.step < 0 or self.offset:
            return False
        dim = self.x.shape[cut.axis]
        end = INT32_MAX if cut.end is None else known_dims(self.end)[cut.end]
        begin = 0 if cut.begin is None else known_dims(self.begin)[cut.begin]
        if begin == -1 and _is_beyond_any_axis(end) and require_static(end) > 0:
            begin, end = dim - 1, dim
        depends_on_data = is_read_from_data(begin) or is_bound_in_run(dim + begin)
        is_index = depends_on_data and end - begin == 1
        return is_index and may_rely_on(0, begin) and may_rely_on(end, dim)

    def _check_index(self, cut: AxisSlice) -> None:
        dim = self.x.shape[cut.axis]
        if cut.begin is not None and not has_known_dims(self.begin):
            return  # The kernel checks it.
        index = -(cut.step < 0) if cut.begin is None else known_dims(self.begin)[cut.begin]
        if not (must_be_at_most(-dim, index) and must_be_at_most(index + 1, dim)):
            raise ModelError(self.fault.problem.format(index, cut.axis, dim))

    def infer(self) -> InferredShape:
        cuts, rank = self.cuts()
        shape: list[Dim] = [1] * rank
        for cut in cuts:
            if cut.becomes is None:
                self._check_index(cut)
            else:
                shape[cut.becomes] = self.count(cut)
        return shape

    def arrange(self, x: Array, *_: Array) -> Array:
        for cut in self.cuts()[0]:
            if cut.becomes is None:
                self._check_index(cut)
            first, count = require_static(self.start(cut)), require_static(self.count(cut))
            x = x.swapaxes(0, cut.axis)[first :: cut.step][:count].swapaxes(0, cut.axis)
        return x.reshape(self.output.static_shape)

    def taken(self) -> list[range]:
        """Returns the indices taken from each axis of the input, whose shape must be static."""
        if any(tensor.value is None for tensor in (self.begin, self.end)):
            raise UnsupportedError("with bounds that come at run time")
        cuts = self.cuts()[0]
        spans = [(*map(require_static, (self.start(c), self.count(c))), c.step) for c in cuts]
        return [range(first, first + count * step, step) for first, count, step in spans]

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        taken = self.taken()
        backward = [axis for axis, entries in enumerate(taken) if entries.step < 0]
        ordered = g.reshape(list(map(len, taken))).flip(*backward)
        spread = ordered.dilate([abs(entries.step) for entries in taken])
        return [spread.pad_to(list(map(min, taken)), x.shape)]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        is_constant = all(tensor.value is not None for tensor in self.node.operands[1:])
        names_each_axis = self.begin.size == self.x.rank and not self.ellipsis_mask
        return [0] if is_constant and names_each_axis and not self.new_axis_mask else []

    def permuted(self, order: AxisOrder) -> Changes:
        changes: Changes = {}
        for name in ("begin_mask", "end_mask", "shrink_axis_mask"):
            mask = getattr(self, name)
            changes[name] = sum((mask >> old & 1) << new for new, old in enumerate(order))
        for name in ("begin", "end", "strides"):
            changes[name] = known(getattr(self, name))[list(order)]
        return changes

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.rank) if self.shrink_axis_mask >> axis & 1)

    def vmap(self, batch: Batch) -> BatchResults:
        return _batched_slice(batch, self.x, self.taken()) if _can_batch(self) else None


@operator("DYNAMIC_UPDATE_SLICE", options="DynamicUpdateSliceOptions")
class DynamicUpdateSlice(UnaryDataMovement):
    """x with `update` written at `start`, which is moved as far as it must be to fit."""

    update: Tensor
    start: Tensor

    signatures = each_type(DATA, DATA, (DType.INT16, *INDEX), DATA)
    rescales = True
    value_flow = ValueFlow.MERGED
    tflite_scale = ScaleRule.FROM_OUTPUT
    litert = Support("any", indices="int64")
    tflite_micro = Support("float32 8 16 int32", ranks=(1, 6), indices="int64")

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.x, self.update]

    def check(self) -> None:
        super().check()
        expect_entry_for_each_axis(self.start, self.x)
        expect_rank(self.update, self.x.rank)
        for small, large in zip(self.update.shape, self.x.shape, strict=True):
            expect(
                must_be_at_most(small, large),
                f"tensor {self.update} does not fit into tensor {self.x}",
            )

    def infer(self) -> InferredShape:
        return self.x.shape

    def arrange(self, x: Array, update: Array, start: Array) -> Array:
        corner = np.clip(start, 0, np.subtract(x.shape, update.shape))
        updated = x.copy()
        subarray(updated, corner, update.shape)[...] = self.requantized(
            update, self.update, self.output
        )
        return updated

    def vjp(self, g: Value, y: Value, x: Value, update: Value, start: Value) -> Gradients:
        room = g.builder.shape_value([a - b for a, b in zip(x.shape, update.shape, strict=True)])
        corner = start.astype(DType.INT32).apply("MAXIMUM", int32s(0)).apply("MINIMUM", room)
        cleared = g.apply(self.name, g.builder.zeros(update.shape), start)
        sizes = g.builder.shape_value(update.shape)
        return [cleared, g.apply("SLICE", corner, sizes, shape=update.shape)]

    def vmap(self, batch: Batch) -> BatchResults:
        if self.start.value is None:
            return None
        x, update = batch.operand(self.x, True), batch.operand(self.update, True)
        return batch.apply(self, x=x, update=update, start=batch.indices([0, *self.start.value]))


def _can_batch(op: Slice | StridedSlice) -> bool:
    is_constant = all(tensor.value is not None for tensor in op.node.operands[1:])
    return is_constant and op.x.rank > 0 and not op.converts(op.x, op.output)


def _batched_slice(batch: Batch, source: Tensor, taken: Sequence[range]) -> BatchResults:
    new_axis = taken[0] != range(source.static_shape[0])
    x = batch.operand(source, new_axis)
    taken = [range(x.static_shape[0]), *(taken if new_axis else taken[1:])]
    # Counted from the end, a stop before the first entry is still before it.
    stops = [r.stop if r.stop >= 0 else -n - 1 for r, n in zip(taken, x.static_shape, strict=True)]
    bounds = [r.start for r in taken], stops, [r.step for r in taken]
    return [x.apply(StridedSlice.name, *map(int32s, bounds))]
