"""Converts the operators of object detectors: NonMaxSuppression, RoiAlign and MaxRoiPool."""

from math import inf

import numpy as np

from roundel.formats.onnx.arrays import scalar
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import DType
from roundel.ops.composite.windows import as_image, from_image
from roundel.ops.core.checks import expect_rank, expect_within
from roundel.ops.core.value import Value, concatenate, where
from roundel.ops.vision.batched_nms import NMS_CODE
from roundel.ops.vision.regions import MAX_BINS, ROI_ALIGN_CODE, ROI_MAX_CODE


@converts("NonMaxSuppression")
def suppression(node: OnnxNode, boxes: Value, scores: Value, *given: Value | None) -> Value:
    numbers = [scalar(number) if number and number.size != 0 else None for number in given]
    limit, overlap, floor = (*numbers, None, None, None)[:3]
    if node["center_point_box"]:
        centres, halves = boxes.narrow(2, 0, 2), boxes.narrow(2, 2, 2) * 0.5
        boxes = concatenate([centres - halves, centres + halves], 2)
    if floor is None:
        # Without a threshold, even a score of minus infinity counts.
        scores, floor = scores.maximum(float(np.finfo(np.float32).min)), scores.coerce(-inf)
    limit = limit or node.builder.value(0, DType.INT64)
    return boxes.apply(NMS_CODE, scores, limit, overlap or 0.0, floor, dtype=DType.INT64)


@converts("RoiAlign")
def roi_align(node: OnnxNode, x: Value, boxes: Value, images: Value) -> Value:
    expect_rank(x.tensor, 4)
    expect_rank(boxes.tensor, 2)
    mode = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    corners = boxes * node["spatial_scale"] - (0.5 if mode == "half_pixel" else 0)
    starts = corners.narrow(1, 0, 2)
    sizes = corners.narrow(1, 2, 2) - starts
    pooled = as_image(x).apply(
        ROI_ALIGN_CODE,
        images,
        concatenate([starts, sizes if mode == "half_pixel" else sizes.maximum(1)], 1),
        rows=node["output_height"],
        columns=node["output_width"],
        samples=max(node["sampling_ratio"], 0),
        takes_max=node.choice("mode", "avg", "max") == "max",
    )
    return from_image(pooled, 4)


def _bins(first: Value, last: Value, count: int) -> Value:
    """Returns [region, bin, (start, end)], for regions from one pixel to another."""
    expect_within(1, MAX_BINS, pooled_shape=count)
    numbers = np.arange(count, dtype=np.float32)[:, None]
    size = (last - first + 1).maximum(1) / count
    ends = concatenate([(size * numbers).apply("FLOOR"), (size * (numbers + 1)).apply("CEIL")], 2)
    return (ends + first).clip(0, 2**30).astype(DType.INT32)


@converts("MaxRoiPool")
def roi_pool(node: OnnxNode, x: Value, regions: Value) -> Value:
    expect_rank(x.tensor, 4)
    expect_rank(regions.tensor, 2)
    scaled = regions * node["spatial_scale"]
    whole = where(scaled < 0, (scaled - 0.5).apply("CEIL"), (scaled + 0.5).apply("FLOOR"))
    left, top, right, bottom = (whole.narrow(1, n, 1).expand_dims(2) for n in range(1, 5))
    rows, columns = node["pooled_shape"]
    spans = _bins(top, bottom, rows), _bins(left, right, columns)
    images = regions.take(0, 1).astype(DType.INT32)
    return from_image(as_image(x).apply(ROI_MAX_CODE, images, *spans), 4)
