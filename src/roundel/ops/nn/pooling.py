"""Declares average, L2 and max pooling over NHWC images. Padding takes no part in a window."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import size_hint
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    INDEX_TYPES,
    REAL_TYPES,
    expect,
    expect_numbered,
    expect_positive,
    expect_quantized,
    expect_rank,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.fused_activation import Activated, without_zero_point
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.traits import Forms, ScaleRule, Support, Versions
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.math.conversion import needs_rescaling, rescale
from roundel.ops.nn.window_gradients import PoolingCells, WindowGeometry
from roundel.ops.numerics.float_fallback import round_to_output, rounded_quotient


class Pooling(Operator):
    x: Tensor

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 4)
        if self.x.dtype is not DType.FLOAT32:
            expect_quantized(self.x, self.output)

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        raise NotImplementedError

    @property
    def padding_mode(self) -> Padding:
        raise NotImplementedError

    def infer(self) -> InferredShape:
        batch, height, width, depth = self.x.shape
        rows, columns = self.window_axes
        mode = self.padding_mode
        return [batch, rows.outputs(height, mode), columns.outputs(width, mode), depth]

    def windows(self, axis: int) -> list[slice]:
        """Returns the input rows (axis 1) or columns (axis 2) that each output covers."""
        window_axis = self.window_axes[axis - 1]
        before, _ = window_axis.pads(size_hint(self.x.shape[axis]), self.padding_mode)
        starts = (
            n * window_axis.stride - before for n in range(size_hint(self.output.shape[axis]))
        )
        return [slice(max(start, 0), start + window_axis.taps) for start in starts]

    def along(self, axis: int, x: Array, reduce: Callable[..., Array]) -> Array:
        lines = np.moveaxis(x, axis, 0)
        reduced = [reduce(lines[window], axis=0) for window in self.windows(axis)]
        return np.stack(reduced, axis)

    def pooled(self, x: Array, reduce: Callable[..., Array]) -> Array:
        """Reduces every window, along its rows first."""
        if not x.size:
            return np.empty(self.output.static_shape, x.dtype)
        return self.along(1, self.along(2, x, reduce), reduce)


class Pool(Pooling, Activated):
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    filter_height: int = 1
    filter_width: int = 1

    signatures = tuple((dtype, dtype) for dtype in REAL_TYPES)

    def check(self) -> None:
        super().check()
        expect_positive(
            stride_h=self.stride_h,
            stride_w=self.stride_w,
            filter_height=self.filter_height,
            filter_width=self.filter_width,
        )

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        rows = WindowAxis(self.filter_height, self.stride_h)
        return rows, WindowAxis(self.filter_width, self.stride_w)

    @property
    def padding_mode(self) -> Padding:
        return self.padding

    @property
    def unit(self) -> float:
        """The input's scale, or 1 for floats."""
        return 1.0 if self.x.dtype is DType.FLOAT32 else self.x.scale

    def counts(self, x: Array) -> Array:
        return self.pooled(np.ones_like(x[:1, :, :, :1], np.int64), np.sum)

    def means(self, terms: Array) -> Array:
        """Returns each window's mean. Exact sums of integers are divided in float32."""
        real = np.float64 if terms.dtype.kind == "f" else np.float32
        return np.asarray(self.pooled(terms, np.sum).astype(real) / self.counts(terms).astype(real))

    def to_output(self, x: Array) -> Array:
        """Rounds values in units of the input's scale to the output's, and activates them."""
        return round_to_output(x, self.output, self.fused_activation_function, self.unit)

    def cells(self, x: Value, y: Value) -> PoolingCells:
        return PoolingCells(WindowGeometry.over(x, self.window_axes, self.padding), x, y)

    def average_gradient(self, g: Value, x: Value) -> Value:
        """Divides each output's gradient equally among the pixels of its window."""
        height, width = map(require_static, x.shape[1:3])
        shares = (1 / self.counts(np.empty((1, height, width, 1)))).astype(np.float32)
        return self.cells(x, g).overlaid([PoolingCells.for_each_window(g * shares)])

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)


@operator("AVERAGE_POOL_2D", options="Pool2DOptions")
class AveragePool2D(Pool):
    """The mean of each window. Quantized, it is rounded once, with ties away from zero."""

    keeps_range = True
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.SHARED
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    @property
    def averages_stored_values(self) -> bool:
        return self.x.dtype is not DType.FLOAT32 and not needs_rescaling(self.x, self.output)

    def evaluate(self, x: Array) -> Array:
        if not self.averages_stored_values:
            return self.to_output(self.means(without_zero_point(x, self.x)))
        sums = self.pooled(x.astype(np.int64), np.sum)
        return self.activate(rounded_quotient(sums, self.counts(x)))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [self.average_gradient(g, x)]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@operator("L2_POOL_2D", options="Pool2DOptions")
class L2Pool2D(Pool):
    """The root of the mean square of each window."""

    quantized_forms = Forms.ONE
    litert = Support("float32")
    tflite_micro = Support("float32")

    def evaluate(self, x: Array) -> Array:
        return self.to_output(np.sqrt(self.means(without_zero_point(x, self.x) ** 2)))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [self.average_gradient(where(y > 0, g / y, 0), x) * x]


@operator("MAX_POOL_2D", options="Pool2DOptions")
class MaxPool2D(Pool):
    """The greatest value of each window."""

    keeps_range = True
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.SHARED
    litert = Support("float32 qint8 quint8 qint16")
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def evaluate(self, x: Array) -> Array:
        return self.activate(rescale(self.pooled(x, np.max), self.x, self.output))

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        """Pixels that tie share the gradient."""
        cells, greatest = self.cells(x, y), PoolingCells.for_each_window(y)
        hits = [piece.equal(greatest).astype(DType.FLOAT32) for piece in cells.pieces(-inf)]
        first, *others = (hit.sum((2, 4), keepdims=True) for hit in hits)
        share = PoolingCells.for_each_window(g) / sum(others, first).apply("MAXIMUM", 1)
        return [cells.overlaid([hit * share for hit in hits])]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@custom_operator("MaxPoolWithArgmax")
class MaxPoolWithArgmax(Pooling):
    """The first greatest of each window, and its flat index. NaN counts as minus infinity."""

    ksize: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: str = ""
    include_batch_in_index: bool = False

    signatures = tuple((dtype, dtype, INDEX_TYPES) for dtype in REAL_TYPES)
    output_count = 2
    quantized_forms = Forms.ONE

    def check(self) -> None:
        super().check()
        modes = Padding.__members__
        expect(
            self.padding in modes, f"option `padding` is {self.padding!r:.40}, not SAME or VALID"
        )
        for name, numbers in (("ksize", self.ksize), ("strides", self.strides)):
            expect(
                len(numbers) == 4 and all(0 < number < 2**31 for number in numbers),
                f"option `{name}` is {list(numbers)!s:.60}, but must be four positive numbers",
            )
            if numbers[::3] != (1, 1):
                raise UnsupportedError("across images or channels")
        expect_numbered(self.x.size, self.x, self.outputs[1].dtype)

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        rows, columns = map(WindowAxis, self.ksize[1:3], self.strides[1:3])
        return rows, columns

    @property
    def padding_mode(self) -> Padding:
        return Padding[self.padding]

    def infer_all(self) -> list[InferredShape]:
        return [self.infer()] * 2

    def evaluate(self, x: Array) -> list[Array]:
        flat = (np.where(np.isnan(x), -inf, x) if x.dtype.kind == "f" else x).reshape(-1)

        def first_greatest(places: Array, axis: int) -> Array:
            return np.asarray(np.take_along_axis(places, flat[places].argmax(axis)[None], axis)[0])

        places = self.pooled(np.arange(x.size).reshape(x.shape), first_greatest)
        values = rescale(flat[places], self.x, self.output)
        if x.size and not self.include_batch_in_index:
            places %= x[0].size
        return [values, places.astype(self.outputs[1].dtype.numpy)]
