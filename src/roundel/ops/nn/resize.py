"""Declares nearest-neighbour and bilinear resizing of NHWC images, rounding as TFLite does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import format_shape, product, size_hint
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import INDEX_TYPES, REAL_TYPES, expect, expect_rank, known_dims
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, ValueFlow
from roundel.ops.core.value import Gradients, Value
from roundel.ops.math.conversion import needs_rescaling, rescale
from roundel.ops.numerics.fixed_point import round_half_away, rounding_shift
from roundel.ops.numerics.float_fallback import round_to_output

#: Beyond this, float32 cannot tell neighbouring positions apart.
MAX_RESIZED_LENGTH = 1 << 24
#: The bits of fraction in the positions and weights of int8 and int16.
WEIGHT_BITS = 10


class ResizeTaps(NamedTuple):
    """The two input indices that each output interpolates, and their weights: each [2, outputs]."""

    inputs: Array
    weights: Array


class Resize(Operator):
    x: Tensor
    size: Tensor
    align_corners: bool = False
    half_pixel_centers: bool = False

    shape_inputs = ("size",)
    keeps_range = True
    tflite_scale = ScaleRule.SHARED

    def check(self) -> None:
        expect_rank(self.x, 4)
        expect(
            must_equal(self.size.size, 2), f"tensor {self.size} should hold a height and a width"
        )
        has_pixels = all(must_be_at_most(1, length) for length in self.x.shape[1:3])
        expect(has_pixels, f"tensor {self.x} has no pixels to resize")
        needs_rescaling(self.x, self.output)

    def infer(self) -> InferredShape:
        size = known_dims(self.size)
        expect(
            all(must_be_at_most(1, n) and must_be_at_most(n, MAX_RESIZED_LENGTH) for n in size),
            f"the size is {format_shape(size)}, "
            f"but each dimension must be from 1 to {MAX_RESIZED_LENGTH}",
        )
        return [self.x.shape[0], *size, self.x.shape[3]]

    def ratio(self, axis: int) -> tuple[int, int]:
        """Returns the scale factor of an axis as (input pixels, output pixels)."""
        old, new = size_hint(self.x.shape[axis]), size_hint(self.output.shape[axis])
        return (old - 1, new - 1) if self.align_corners and new > 1 else (old, new)

    def centres(self, axis: int) -> Array:
        """Returns each output's coordinate in the input, in float32."""
        old, new = self.ratio(axis)
        outputs = np.arange(size_hint(self.output.shape[axis]), dtype=np.float32)
        scale = np.float32(old) / np.float32(new)
        return np.asarray((outputs + np.float32(self.half_pixel_centers / 2)) * scale)

    def inside(self, axis: int, pixels: Array) -> Array:
        return np.asarray(np.clip(pixels.astype(np.int64), 0, size_hint(self.x.shape[axis]) - 1))

    def taps(self, axis: int) -> ResizeTaps:
        raise NotImplementedError

    def vjp(self, g: Value, y: Value, x: Value, size: Value) -> Gradients:
        """Along each axis, resizing is a product with a matrix."""
        for axis in (1, 2):
            old, new = require_static(x.shape[axis]), require_static(y.shape[axis])
            inputs, weights = self.taps(axis)
            matrix = np.zeros((old, new), np.float32)
            np.add.at(matrix, (inputs, np.arange(new)), weights)
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            lines = g.reshape([product(before), new, product(after)])
            g = g.builder.value(matrix).matmul(lines).reshape([*before, old, *after])
        return [g]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)


@operator("RESIZE_NEAREST_NEIGHBOR", options="ResizeNearestNeighborOptions")
class ResizeNearestNeighbor(Resize):
    """Each output pixel is the input pixel that it falls in, or the nearest if corners align."""

    signatures = tuple((dtype, INDEX_TYPES, dtype) for dtype in (*REAL_TYPES, *INDEX_TYPES))
    value_flow = ValueFlow.COPIED
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 8 u8 16 int32")
    tflite_micro = Support("float32 8 16")

    def sources(self, axis: int) -> Array:
        centres = self.centres(axis)
        return self.inside(axis, round_half_away(centres) if self.align_corners else centres)

    def taps(self, axis: int) -> ResizeTaps:
        return ResizeTaps(self.sources(axis), np.ones((), np.float32))

    def evaluate(self, x: Array, size: Array) -> Array:
        return rescale(x[:, self.sources(1)[:, np.newaxis], self.sources(2)], self.x, self.output)


@operator("RESIZE_BILINEAR", options="ResizeBilinearOptions")
class ResizeBilinear(Resize):
    """Each output pixel is a blend of the four input pixels around it."""

    signatures = tuple((dtype, INDEX_TYPES, dtype) for dtype in REAL_TYPES)
    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("float32 8 u8 16 int32")
    tflite_micro = Support("float32 8")

    def check(self) -> None:
        super().check()
        expect(
            not (self.align_corners and self.half_pixel_centers),
            "options `align_corners` and `half_pixel_centers` cannot both be set",
        )

    @property
    def rescales(self) -> bool:
        """Whether the scales differ, which TFLite leaves undefined. The blend then rounds once."""
        return needs_rescaling(self.x, self.output)

    @property
    def in_fixed_point(self) -> bool:
        """Whether the weights are fixed-point. Otherwise they are float32, even for uint8."""
        return self.x.dtype in (DType.INT8, DType.INT16) and not self.rescales

    def taps(self, axis: int) -> ResizeTaps:
        if not self.in_fixed_point:
            positions = self.centres(axis) - np.float32(self.half_pixel_centers / 2)
            inputs = self.inside(axis, np.stack([np.floor(positions), np.ceil(positions)]))
            fractions = positions - inputs[0].astype(np.float32)
            return ResizeTaps(inputs, np.stack([1 - fractions, fractions]))
        one = 1 << WEIGHT_BITS
        old, new = self.ratio(axis)
        step = (one * old + new // 2) // new
        fixed = np.arange(size_hint(self.output.shape[axis])) * step
        if self.half_pixel_centers:
            fixed += step // 2 - one // 2
        inputs = self.inside(axis, np.stack([fixed, fixed + one - 1]) // one)
        return ResizeTaps(inputs, np.stack([one - fixed % one, fixed % one]).astype(np.int32))

    def evaluate(self, x: Array, size: Array) -> Array:
        if not x.size:
            return np.empty(self.output.static_shape, x.dtype)
        (rows, row_weights), (columns, column_weights) = self.taps(1), self.taps(2)
        real = np.float64 if self.x.dtype is DType.FLOAT32 else np.float32
        wide = np.int64 if self.in_fixed_point else real
        lines = x[:, rows].astype(wide).swapaxes(0, 1) * row_weights[:, None, :, None, None]
        # In float32 the order of these four terms decides some roundings.
        blend = np.zeros((), wide)
        for inputs, weights in zip(columns, column_weights, strict=True):
            for line in lines:
                blend = blend + line[:, :, inputs] * weights[:, None]
        if self.rescales:
            return round_to_output(
                blend - np.float32(self.x.zero_point), self.output, unit=self.x.scale
            )
        if self.x.dtype is DType.UINT8:
            blend = np.clip(blend + np.float32(0.5), 0, 255)
        elif self.x.dtype is not DType.FLOAT32:
            blend = rounding_shift(blend, 2 * WEIGHT_BITS)
        return blend.astype(x.dtype)
