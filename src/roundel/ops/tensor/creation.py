"""Declares the operators that read a shape, or make a tensor from one or from a few numbers."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.dims import ceil_div, maximum
from roundel.ir.guards import must_be_at_most
from roundel.ops.core.checks import (
    CARRIED_TYPES,
    expect,
    expect_one_element,
    expect_rank,
    known,
    known_dims,
)
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.dim_cases import if_negative
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, ValueFlow, Versions
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.tensor.base import DATA, INDEX, DataMovement, each_type, filled, zero_of
from roundel.ops.tensor.reshape import resolve_new_axis


class ShapeQuery(Operator):
    """The base of SHAPE and RANK, which take a tensor of any type and ignore its values."""

    x: Tensor

    signatures = ((CARRIED_TYPES, INDEX),)
    reads_only_shapes = True


@operator("SHAPE", options="ShapeOptions")
class ShapeOf(ShapeQuery):
    """The dimensions of the input, in the output's type."""

    litert = Support()
    tflite_micro = Support("numbers float16 uint32 uint64 bool complex64", output_indices="int32")

    def infer(self) -> InferredShape:
        return [self.x.rank]

    def evaluate(self, x: Array) -> Array:
        return np.array(x.shape, np.int64).astype(self.output.dtype.numpy)


@operator("RANK", options="RankOptions")
class Rank(ShapeQuery):
    """The number of axes."""

    litert = Support(output_indices="int32")

    def infer(self) -> InferredShape:
        return []

    def evaluate(self, x: Array) -> Array:
        return np.array(x.ndim, self.output.dtype.numpy)


@operator("BROADCAST_ARGS")
class BroadcastArgs(Operator):
    """The shape that two shapes broadcast to."""

    a: Tensor
    b: Tensor

    signatures = each_type(DATA, DATA, DATA, among=INDEX)
    litert = Support()
    tflite_micro = Support()

    @property
    def fault(self) -> Fault:
        """The error for shapes that do not broadcast. It takes the two dimensions."""
        return Fault(
            f"the shapes in {quoted(self.a)} and {quoted(self.b)} do not broadcast: "
            "{0} meets {1}"
        )

    def check(self) -> None:
        expect_rank(self.a, 1)
        expect_rank(self.b, 1)

    def infer(self) -> InferredShape:
        return [maximum(self.a.size, self.b.size)]

    def evaluate(self, a: Array, b: Array) -> Array:
        rank = max(len(a), len(b))
        a, b = (np.concatenate([np.ones(rank - len(s), s.dtype), s]) for s in (a, b))
        for axis in np.flatnonzero((a != b) & (a != 1) & (b != 1))[:1]:
            raise self.fault.error(a[axis], b[axis])
        return np.where(a == 1, b, a)


@operator("ZEROS_LIKE", options="ZerosLikeOptions")
class ZerosLike(Operator):
    """Zeros in the input's shape. A quantized zero is the output's zero point."""

    x: Tensor

    signatures = each_type(DATA, DATA)
    quantized_forms = Forms.ONE
    litert = Support("float32 int32 int64")
    tflite_micro = Support("float32 int8 int32 int64")

    def check(self) -> None:
        zero_of(self.output)

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array) -> Array:
        return filled(self.output, zero_of(self.output))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return []


@operator("FILL", options="FillOptions")
class Fill(DataMovement):
    """A tensor of shape `dims` with `value` in every element."""

    dims: Tensor
    value: Tensor

    signatures = each_type(INDEX, DATA, DATA)
    shape_inputs = ("dims",)
    rescales = True
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.INT8 | Forms.ONE
    tflite_scale = ScaleRule.FROM_OUTPUT
    litert = Support(indices="int64")
    tflite_micro = Support("float32 8 int32", indices="int64")

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.value]

    def check(self) -> None:
        super().check()
        expect_rank(self.dims, 1)
        expect_one_element(self.value)

    def infer(self) -> InferredShape:
        return known_dims(self.dims)

    def evaluate(self, dims: Array, value: Array) -> Array:
        return filled(self.output, self.requantized(value, self.value, self.output))

    def vjp(self, g: Value, y: Value, dims: Value, value: Value) -> Gradients:
        return [None, g.sum(range(g.rank), keepdims=True).reshape(value.shape)]


@operator("RANGE", options="RangeOptions")
class Range(Operator):
    """From `start` to short of `limit`, each number `delta` more than the one before."""

    start: Tensor
    limit: Tensor
    delta: Tensor

    signatures = each_type(DATA, DATA, DATA, DATA, among=(DType.FLOAT32, *INDEX))
    shape_inputs = ("start", "limit", "delta")
    litert = Support("float32 int32 int64")
    tflite_versions = Versions(int64=2)

    def check(self) -> None:
        expect_one_element(self.start, self.limit, self.delta)

    def infer(self) -> InferredShape:
        if self.output.dtype is not DType.FLOAT32:
            return [self._integer_count()]
        start, limit, delta = (known(t).reshape(()) for t in (self.start, self.limit, self.delta))
        problem = f"steps of {delta} do not lead from {start} to {limit}"
        expect((delta > 0 and start <= limit) or (delta < 0 and start >= limit), problem)
        with np.errstate(all="ignore"):
            count = (limit - start) / delta
        expect(np.isfinite(count), problem)
        return [ceil(count)]

    def _integer_count(self) -> Dim:
        (start,), (limit,), (delta,) = map(known_dims, (self.start, self.limit, self.delta))
        step, distance = maximum(delta, -delta), if_negative(delta, start - limit, limit - start)
        expect(
            must_be_at_most(1, step) and must_be_at_most(0, distance),
            f"steps of {delta} do not lead from {start} to {limit}",
        )
        return ceil_div(distance, step)

    @property
    def has_computed_shape(self) -> bool:
        return self.output.dtype is DType.FLOAT32

    def computed_shape(self, *bounds: Value) -> tuple[Value, Shape]:
        start, limit, delta = (bound.reshape([]) for bound in bounds)
        steps = (limit - start) / delta
        is_valid = steps.apply("GREATER_EQUAL", 0, dtype=DType.BOOL)
        return where(is_valid, steps.apply("CEIL").minimum(2**40), -1).astype(DType.INT64), ()

    def evaluate(self, start: Array, limit: Array, delta: Array) -> Array:
        steps = filled(self.output, delta)
        steps[:1] = start.reshape(())
        return np.cumsum(steps, dtype=steps.dtype)


@operator("ONE_HOT", options="OneHotOptions")
class OneHot(DataMovement):
    """A new axis with `on` at each index and `off` elsewhere. An index out of range has no `on`."""

    indices: Tensor
    depth: Tensor
    on: Tensor
    off: Tensor
    axis: int = -1

    signatures = each_type(INDEX, INDEX, DATA, DATA, DATA)
    shape_inputs = ("depth",)
    rescales = True
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.ONE
    one_scale = ScaleRule.FROM_OUTPUT
    litert = Support("float32 8 u8 int32 int64 bool")

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.on, self.off]

    @property
    def new_axis(self) -> int:
        return resolve_new_axis(self.axis, self.indices)

    def check(self) -> None:
        super().check()
        expect_one_element(self.depth, self.on, self.off)

    def infer(self) -> InferredShape:
        shape, axis = self.indices.shape, self.new_axis
        return [*shape[:axis], *known_dims(self.depth), *shape[axis:]]

    def evaluate(self, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        result = filled(self.output, self.requantized(off, self.off, self.output))
        rows = np.moveaxis(result, self.new_axis, -1)[np.newaxis]
        indices = indices[np.newaxis]
        valid = (indices >= 0) & (indices < rows.shape[-1])
        marked = (*np.nonzero(valid), indices[valid])
        rows[marked] = self.requantized(on, self.on, self.output).reshape(1)
        return result
