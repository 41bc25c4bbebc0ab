"""Resize: LiteRT's operators where they mean the same, and otherwise weighted gathers."""

from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError
from roundel.formats.onnx.arrays import along, count_to, reduced
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim, symbolic_elements
from roundel.ir import DType
from roundel.ops.core.builder import Value, stack, where

_REAL = DType.FLOAT32
_TRANSFORMS = (
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
)
#: For each way of resizing that LiteRT has: `align_corners` and `half_pixel_centers`.
_BUILTIN = {
    ("linear", "asymmetric"): (False, False),
    ("linear", "half_pixel"): (False, True),
    ("linear", "pytorch_half_pixel"): (False, True),
    ("linear", "align_corners"): (True, False),
    ("floor", "asymmetric"): (False, False),
    ("floor", "tf_half_pixel_for_nn"): (False, True),
    ("round_prefer_ceil", "half_pixel"): (False, True),
    ("round_prefer_ceil", "align_corners"): (True, False),
}


class Stretch(NamedTuple):
    """Along one axis. The scale is kept as a fraction, so that ties come out exactly."""

    axis: int
    #: An int32 scalar.
    outputs: Value
    numerator: Value
    denominator: Value
    #: The start and the end, as parts of the length.
    region: tuple[Value, Value] | None = None


@converts("Resize", "Upsample")
def resize(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    operands = [value if value and value.size != 0 else None for value in given]
    if node.op == "Upsample" or node.opset < 11:
        operands = [
            None,
            operands[0] if operands else x.coerce(np.array(node["scales"], np.float32)),
        ]
    region, scales, sizes = (*operands, None, None, None)[:3]
    is_cropped = _transform(node) == "tf_crop_and_resize"
    stretches = [
        stretch
        for stretch in _stretches(node, x, region if is_cropped else None, scales, sizes)
        if stretch.region or not _is_idle(x, stretch)
    ]
    if builtin := _as_builtin(node, x, stretches):
        return builtin
    is_nearest = node.choice("mode", "nearest", "linear", "cubic") == "nearest"
    result, outside = x if is_nearest else x.astype(_REAL), []
    for stretch in stretches:
        last = node.builder.dim_value(x.shape[stretch.axis]) - 1
        places = _places(node, stretch, last.astype(_REAL))
        if is_nearest:
            nearest = _rounded(node, places, stretch).astype(DType.INT32).clip(0, last)
            result = result.take(nearest, stretch.axis)
        else:
            result = _blended(node, result, stretch, places, last)
        if is_cropped:
            outside.append(
                along((places < 0) | (places > last.astype(_REAL)), stretch.axis, x.rank)
            )
    for is_outside in outside:
        result = where(is_outside, node["extrapolation_value"], result)
    return result if result.dtype is x.dtype else result.apply("ROUND").astype(x.dtype)


def _transform(node: OnnxNode) -> str:
    return node.choice("coordinate_transformation_mode", *_TRANSFORMS)


def _stretches(
    node: OnnxNode, x: Value, region: Value | None, scales: Value | None, sizes: Value | None
) -> list[Stretch]:
    axes = [x.resolve_axis(axis) for axis in node.get("axes") or range(x.rank)]
    given = sizes or scales
    if given is None or given.shape != (len(axes),):
        raise ModelError(f"it needs scales or sizes for {len(axes)} axes")
    olds = node.builder.shape_value([x.shape[axis] for axis in axes]).astype(_REAL)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    common = None
    if sizes and policy != "stretch":
        op = "REDUCE_MIN" if policy == "not_larger" else "REDUCE_MAX"
        common = reduced(op, sizes.astype(_REAL) / olds, [0])
    stretches = []
    for entry, axis in enumerate(axes):
        old, asked = node.builder.dim_value(x.shape[axis]), common or given.take(entry)
        if sizes and not common:
            stretch = Stretch(
                axis, asked.astype(DType.INT32), asked.astype(_REAL), old.astype(_REAL)
            )
        elif asked.number is not None and asked.number % 1 == 0:
            stretch = Stretch(axis, old * int(asked.number), asked, asked.coerce(1))
        else:
            count = (old.astype(_REAL) * asked + (0.5 if common else 0)).astype(DType.INT32)
            stretch = Stretch(axis, count, asked, asked.coerce(1))
        if region:
            ends = region.astype(_REAL).reshape([2, len(axes)])
            start, end = (ends.take(side).take(entry) for side in (0, 1))
            stretch = stretch._replace(region=(start, end))
        stretches.append(stretch)
    return stretches


def _is_idle(x: Value, stretch: Stretch) -> bool:
    keeps_length = symbolic_elements(stretch.outputs) == [x.shape[stretch.axis]]
    return keeps_length and (stretch.denominator.number != 1 or stretch.numerator.number == 1)


def _as_builtin(node: OnnxNode, x: Value, stretches: list[Stretch]) -> Value | None:
    mode, transform = node["mode"], _transform(node)
    way = node.get("nearest_mode", "floor") if mode == "nearest" else mode
    axes = {stretch.axis for stretch in stretches}
    if x.rank != 4 or x.dtype is not _REAL or not axes or node.get("antialias"):
        return None
    if (way, transform) not in _BUILTIN or not (axes <= {2, 3} or axes <= {1, 2}):
        return None
    for stretch in stretches:
        # LiteRT takes the ratio of the lengths for the scale.
        scale, old, new = stretch.numerator.number, x.shape[stretch.axis], stretch.outputs.number
        is_whole = scale is not None and scale >= 1 and scale % 1 == 0
        is_exact = scale is not None and new is not None and scale * static_dim(old) == new
        if stretch.denominator.number == 1 and not (is_whole or is_exact):
            return None
        if transform == "pytorch_half_pixel" and not is_whole and new in (None, 1):
            return None
        if mode == "nearest" and node.opset < 11 and not is_whole:
            return None
    channels, counts = 3 if 1 in axes else 1, {s.axis: s.outputs for s in stretches}
    plane = [axis for axis in (1, 2, 3) if axis != channels]
    size = stack([counts.get(a) or node.builder.dim_value(x.shape[a]) for a in plane], 0)
    corners, centres = _BUILTIN[way, transform]
    image = x.moveaxis(channels, -1).apply(
        "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR",
        size,
        shape=[x.shape[0], *symbolic_elements(size), x.shape[channels]],
        align_corners=corners,
        half_pixel_centers=centres,
    )
    return image.moveaxis(-1, channels)


def _places(node: OnnxNode, stretch: Stretch, last: Value) -> Value:
    """Where each output lies in the input."""
    transform, outputs = _transform(node), count_to(stretch.outputs).astype(_REAL)
    count = stretch.outputs.astype(_REAL)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = stretch.region or (last.coerce(0), last.coerce(1))
        spaced = outputs * ((end - start) * last) / (count - 1) + start * last
        return where(count > 1, spaced, (start + end) * last * (0.5 if stretch.region else 0))
    centres = outputs if transform == "asymmetric" else outputs + 0.5
    places = centres * stretch.denominator / stretch.numerator
    if transform == "half_pixel_symmetric":
        width = (last + 1) * stretch.numerator / stretch.denominator
        return places - 0.5 + (last + 1) / 2 * (1 - count / width)
    if transform == "pytorch_half_pixel":
        return where(count > 1, places - 0.5, 0)
    return places - 0.5 if transform == "half_pixel" else places


def _rounded(node: OnnxNode, places: Value, stretch: Stretch) -> Value:
    if "nearest_mode" not in node.attributes:
        shrinks = stretch.numerator < stretch.denominator
        return where(shrinks, places.apply("CEIL"), places.apply("FLOOR"))
    mode = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return (places + shift).apply("CEIL" if mode in ("ceil", "round_prefer_floor") else "FLOOR")


def _blended(node: OnnxNode, x: Value, stretch: Stretch, places: Value, last: Value) -> Value:
    """Weighs the inputs around each place. Antialiasing widens the filter as the axis shrinks."""
    is_cubic, ratio = node["mode"] == "cubic", stretch.numerator / stretch.denominator
    narrowing = ratio.minimum(1) if node.get("antialias") else x.coerce(1)
    reach = ((2 if is_cubic else 1) / narrowing).apply("CEIL").astype(DType.INT32)
    places = places.expand_dims(1)
    taps = places.apply("FLOOR").astype(DType.INT32) + (count_to(reach * 2) - reach + 1)
    distances = abs(taps.astype(_REAL) - places) * narrowing
    weights = _cubic(distances, node["cubic_coeff_a"]) if is_cubic else (1 - distances).maximum(0)
    inside = taps.clip(0, last)
    if node.get("exclude_outside"):
        weights = where(inside.equal(taps), weights, 0)
    weights = along(weights / reduced("SUM", weights, [1], keep=True), stretch.axis, x.rank + 1)
    # A tap without weight must not let an infinity in.
    terms = where(weights.equal(0), 0, x.take(inside, stretch.axis) * weights)
    return reduced("SUM", terms, [stretch.axis + 1])


def _cubic(distance: Value, a: float) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, where(distance < 2, far, 0))
