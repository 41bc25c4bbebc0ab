"""Cases of ONNX's pooling, resizing, warping and detection operators, all channels first."""

import itertools
from math import gcd
from typing import Any

import numpy as np

from operators.catalog import Case, Draw, cases
from operators.onnx_graphs import MICROSOFT, Constant, node


def _image(draw: Draw, variant: str = "", share: float = 1) -> np.ndarray:
    channels = draw.choice(1, 3) if variant.endswith("few_channels") else None
    return draw.normal(*draw.image(channels, {"1d": 1, "3d": 3}.get(variant, 2), share))


@cases("AveragePool MaxPool", "2d few_channels wide 1d 3d")
@cases("LpPool", "2d")
@cases("MaxPool", "indices uint8")
def pool(draw: Draw, op: str, variant: str) -> Case:
    x = _image(draw, variant, 0.2 if variant == "wide" else 0.5)
    side, stride = draw.choice((2, 2), (3, 2), (3, 1), (4, 4))
    if variant == "wide":
        side, stride = draw.choice(5, 7, 9, 13), 1
    axes = x.ndim - 2
    window: dict[str, Any] = {"kernel_shape": [side] * axes, "strides": [stride] * axes}
    if side % 2:
        window["pads"] = [side // 2] * 2 * axes
    if op == "AveragePool":
        window["count_include_pad"] = draw.between(0, 1)
    if variant == "uint8":
        x = draw.values(variant, *x.shape)
    return node(op, x, outputs=2 if variant == "indices" else 1, **window)


@cases("GlobalAveragePool GlobalMaxPool", "2d few_channels small_planes")
@cases("GlobalLpPool", "2d")
def global_pool(draw: Draw, op: str, variant: str) -> Case:
    if variant == "small_planes":
        return node(op, draw.normal(1, *draw.shape(1, 0.005), 7, 7))
    return node(op, _image(draw, variant))


@cases("QLinearAveragePool QLinearGlobalAveragePool")
def quantized_pool(draw: Draw, op: str) -> Case:
    x, zero = draw.values("uint8", *draw.image()), Constant(np.array(3, np.uint8))
    window: dict[str, Any] = {} if "Global" in op else {"kernel_shape": [3, 3], "strides": [2, 2]}
    return node(op, x, 0.05, zero, 0.04, zero, domain=MICROSOFT, tolerance=1, **window)


@cases("MaxUnpool")
def unpool(draw: Draw, op: str) -> Case:
    x = _image(draw, share=0.25)
    places = np.arange(4 * x.size).reshape(*x.shape[:2], 2 * x.shape[2], -1)[..., ::2, ::2]
    return node(op, x, places.copy(), kernel_shape=[2, 2], strides=[2, 2])


@cases("Resize", "nearest_up linear_up nearest_few_channels linear_few_channels cubic_few_channels")
@cases("Resize", "linear_down antialias_few_channels uint8_few_channels 1d 3d")
def resize(draw: Draw, op: str, variant: str) -> Case:
    factor = draw.choice(2, 2, 4, 1.7) if variant.endswith("up") else draw.choice(2, 1.3, 0.6, 0.3)
    mode = variant.partition("_")[0]
    if variant == "linear_down" or mode == "antialias":
        factor = draw.choice(0.5, 0.31)
    x = _image(draw, variant, 0.5 / max(factor, 1) ** 2)
    if mode == "uint8":
        x = draw.values(mode, *x.shape)
    sizes = [*x.shape[:2], *(max(int(side * factor), 2) for side in x.shape[2:])]
    attributes: dict[str, Any] = {"mode": mode if mode in ("nearest", "cubic") else "linear"}
    if mode == "nearest":
        # onnxruntime's rounding errors decide ties, and coprime sizes have none.
        for axis in range(2, x.ndim) if factor % 1 else ():
            sizes[axis] = next(
                n for n in itertools.count(sizes[axis]) if gcd(n, x.shape[axis]) == 1
            )
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif mode == "antialias":
        attributes["antialias"] = 1
    else:
        attributes["coordinate_transformation_mode"] = draw.choice("half_pixel", "align_corners")
    return node(op, x, None, None, sizes, tolerance=1 if mode == "uint8" else 1e-3, **attributes)


@cases("Upsample")
def upsample(draw: Draw, op: str) -> Case:
    return node(op, _image(draw, share=0.25), [1.0, 1.0, 2.0, 2.0], version=9)


@cases("GridSample", "linear linear_few_channels nearest_few_channels cubic_few_channels 3d")
def warp(draw: Draw, op: str, variant: str) -> Case:
    x = _image(draw, variant, 0.2)
    lines = [np.linspace(-1, 1, side, dtype=np.float32) for side in x.shape[2:]]
    grid = np.stack(np.meshgrid(*lines, indexing="ij")[::-1], -1)[None]
    mode = "linear" if variant == "3d" else variant.partition("_")[0]
    return node(op, x, grid + 0.02 * draw.normal(*grid.shape), mode=mode)


@cases("AffineGrid")
def affine_grid(draw: Draw, op: str) -> Case:
    return node(op, draw.normal(1, 2, 3), list(draw.image(3)))


@cases("RoiAlign MaxRoiPool")
def regions(draw: Draw, op: str) -> Case:
    x, count = _image(draw, share=0.5), draw.by_size(3, 100, 37)
    boxes = draw.boxes(count, min(x.shape[2:]))
    if op == "MaxRoiPool":
        return node(op, x, np.pad(boxes, [(0, 0), (1, 0)]), pooled_shape=[7, 7])
    bins: dict[str, Any] = {"output_height": 7, "output_width": 7}
    return node(op, x, boxes, np.zeros(count, np.int64), sampling_ratio=draw.choice(0, 2), **bins)


@cases("NonMaxSuppression")
def suppression(draw: Draw, op: str) -> Case:
    classes = draw.choice(1, 20, 80)
    count = min(draw.shape(1, 1 / classes)[0], 10_000)
    scores = draw.uniform(0, 1, 1, classes, count) ** 8
    return node(op, draw.boxes(count, 640)[None], scores, [100], [0.5], [draw.choice(0.5, 0.9)])


@cases("Col2Im", "image signal")
def overlap_add(draw: Draw, op: str, variant: str) -> Case:
    if variant == "signal":
        frames, hop = draw.shape(2, 0.25)
        x, length = draw.normal(1, 4 * hop, frames), (frames + 3) * hop
        return node(op, x, [1, length], [1, 4 * hop], strides=[1, hop])
    _, channels, height, width = draw.image(share=1 / 9)
    x = draw.normal(1, 9 * channels, height * width)
    return node(op, x, [height, width], [3, 3], pads=[1] * 4)


@cases("BatchNormalization GroupNormalization InstanceNormalization")
@cases("BatchNormalization InstanceNormalization", "few_channels 1d")
def normalization(draw: Draw, op: str, variant: str = "") -> Case:
    x = _image(draw, variant)
    channels = x.shape[1]
    count = 4 if op == "BatchNormalization" else 2
    vectors = [Constant(draw.uniform(0.5, 2, channels)) for _ in range(count)]
    if op == "GroupNormalization":
        return node(op, x, *vectors, num_groups=int(np.gcd(channels, 8)))
    return node(op, x, *vectors)


@cases("LRN")
def local_response(draw: Draw, op: str) -> Case:
    return node(op, _image(draw, share=0.3), size=draw.choice(3, 5), alpha=0.1)


@cases("MeanVarianceNormalization")
def standardize(draw: Draw, op: str) -> Case:
    return node(op, _image(draw))
