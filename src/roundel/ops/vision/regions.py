"""Declares the pooling of regions of interest (RoI), which two-stage detectors classify."""

from itertools import product

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import INDEX_TYPES, expect, expect_equal, expect_rank, expect_within
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, index_out_of_range, quoted
from roundel.ops.core.registry import custom_operator
from roundel.ops.tensor.gather import flat_indices

ROI_ALIGN_CODE = "RoundelRoiAlign"
ROI_MAX_CODE = "RoundelRoiMax"
#: A bin may have this many more samples along an axis than the image has pixels. Without a limit,
#: one wild box would take hours.
MAX_EXTRA_SAMPLES = 256
MAX_BINS = 1 << 15


class RegionPool(Operator):
    """Divides regions of NHWC images into bins. The result is [region, row, column, channel]."""

    x: Tensor
    #: The image that each region lies in.
    images: Tensor

    def check(self) -> None:
        expect_rank(self.x, 4)
        expect_rank(self.images, 1)
        has_pixels = all(must_be_at_most(1, dim) for dim in self.x.shape[1:3])
        expect(has_pixels, f"tensor {self.x} has no pixels")

    def expect_for_each_region(self, tensor: Tensor, rank: int, numbers: int) -> None:
        expect_rank(tensor, rank)
        expect_equal("the region count", tensor, tensor.shape[0], self.images, self.images.size)
        expect(must_equal(tensor.shape[-1], numbers), f"tensor {tensor} must end in {numbers}")

    @property
    def image_fault(self) -> Fault:
        return index_out_of_range(self.images, self.x)

    def checked_images(self, images: Array) -> Array:
        return flat_indices(images[:, None], self.x.static_shape[:1], 0, self.image_fault)


@custom_operator(ROI_ALIGN_CODE)
class RoiAlign(RegionPool):
    """The mean of bilinear samples in each bin of each box, as in Mask R-CNN."""

    #: [region, (left, top, width, height)], in pixels.
    boxes: Tensor

    rows: int = 1
    columns: int = 1
    #: The samples along each axis of a bin. With 0, about one for each pixel.
    samples: int = 0
    #: Whether the result is the greatest weighted pixel instead, as ONNX defines it.
    takes_max: bool = False

    signatures = ((DType.FLOAT32, INDEX_TYPES, DType.FLOAT32, DType.FLOAT32),)
    coordinate_inputs = ("boxes",)

    def check(self) -> None:
        super().check()
        self.expect_for_each_region(self.boxes, 2, 4)
        expect_within(1, MAX_BINS, rows=self.rows, columns=self.columns)
        expect_within(0, MAX_EXTRA_SAMPLES, samples=self.samples)

    def infer(self) -> InferredShape:
        return [self.images.size, self.rows, self.columns, self.x.shape[3]]

    @property
    def box_fault(self) -> Fault:
        return Fault(
            f"box {{0}} of tensor {quoted(self.boxes)} is far larger than the image, or NaN",
            remedy="clip the boxes to the image",
        )

    def _taps(
        self, region: int, start: Array, length: Array, bins: int, dim: int
    ) -> list[list[tuple[Array, Array]]]:
        """Returns, for each sample along an axis, its two pixels and their weights in every bin."""
        size = length / np.float32(bins)
        if not self.samples and not size <= dim + MAX_EXTRA_SAMPLES:
            raise self.box_fault.error(region)
        count, taps = self.samples or int(np.ceil(np.maximum(size, 0))), []
        for sample in np.arange(count, dtype=np.float32):
            edges = start + np.arange(bins, dtype=np.float32) * size
            place = edges + (sample + np.float32(0.5)) * size / np.float32(count)
            inside = (place >= -1) & (place <= dim)
            place = np.where(inside, place, 0).clip(0, dim - 1)
            low, fraction = place.astype(np.int64), place - np.floor(place)
            high = np.minimum(low + 1, dim - 1)
            taps.append([(low, (1 - fraction) * inside), (high, fraction)])
        return taps

    def evaluate(self, x: Array, images: Array, boxes: Array) -> Array:
        result = np.zeros(self.output.static_shape, np.float32)
        for region, image in enumerate(self.checked_images(images)):
            left, top, width, height = boxes[region]
            down = self._taps(region, top, height, self.rows, x.shape[1])
            across = self._taps(region, left, width, self.columns, x.shape[2])
            if not (down and across):
                continue
            total = np.full(result.shape[1:], -np.inf if self.takes_max else 0, np.float32)
            for sample in product(down, across):
                for (rows, row_weights), (columns, column_weights) in product(*sample):
                    weights = np.outer(row_weights, column_weights)[..., None]
                    term = x[image, rows[:, None], columns] * weights
                    total = np.maximum(total, term) if self.takes_max else total + term
            count = np.float32(len(down) * len(across))
            result[region] = total if self.takes_max else total * (1 / count)
        return result


@custom_operator(ROI_MAX_CODE)
class RoiMax(RegionPool):
    """The maximum of each bin of each region, as in Fast R-CNN. A bin without pixels gives 0."""

    #: Both are [region, bin, (start, end)], and are clipped to the image.
    rows: Tensor
    columns: Tensor

    signatures = ((DType.FLOAT32, INDEX_TYPES, DType.INT32, DType.INT32, DType.FLOAT32),)
    exact_in_floats = True
    coordinate_inputs = ("images", "rows", "columns")

    def check(self) -> None:
        super().check()
        self.expect_for_each_region(self.rows, 3, 2)
        self.expect_for_each_region(self.columns, 3, 2)

    def infer(self) -> InferredShape:
        return [self.images.size, self.rows.shape[1], self.columns.shape[1], self.x.shape[3]]

    def evaluate(self, x: Array, images: Array, rows: Array, columns: Array) -> Array:
        result, images = np.zeros(self.output.static_shape, np.float32), self.checked_images(images)
        for region, row, column in np.ndindex(result.shape[:3]):
            (top, bottom), (left, right) = (
                rows[region, row].clip(0),
                columns[region, column].clip(0),
            )
            if (pixels := x[images[region], top:bottom, left:right]).size:
                result[region, row, column] = pixels.max(axis=(0, 1))
        return result
