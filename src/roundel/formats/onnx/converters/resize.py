"""Converts Resize to LiteRT's operators where they agree, and otherwise to weighted gathers."""

from fractions import Fraction
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError
from roundel.formats.onnx.arrays import align_to_axis, arange_to, reduce_axes
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import symbolic_elements
from roundel.ir import DType
from roundel.ops.core.value import Value, stack, where

_REAL = DType.FLOAT32
#: Up to so many taps are gathered one by one, and added in one pass. More are reduced as an axis.
_MAX_SEPARATE_TAPS = 4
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


class AxisResize(NamedTuple):
    """The resizing of one axis. The scale is kept as a fraction, so that ties are exact."""

    axis: int
    #: The output dimension, an int32 scalar.
    outputs: Value
    numerator: Value
    denominator: Value
    #: The start and the end, as fractions of the dimension.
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
    resizings = [
        resizing
        for resizing in _axis_resizes(node, x, region if is_cropped else None, scales, sizes)
        if resizing.region or not _is_identity(x, resizing)
    ]
    if builtin := _as_builtin(node, x, resizings):
        return builtin
    is_nearest = node.choice("mode", "nearest", "linear", "cubic") == "nearest"
    result, outside = x if is_nearest else x.astype(_REAL), []
    for resizing in sorted(resizings, key=partial(_axis_priority, x)):
        last = node.builder.dim_value(x.shape[resizing.axis]) - 1
        coordinates = _source_coordinates(node, resizing, last.astype(_REAL))
        if is_nearest:
            nearest = _rounded(node, coordinates, resizing).astype(DType.INT32).clip(0, last)
            result = result.take(nearest, resizing.axis)
        else:
            result = _interpolate(node, result, resizing, coordinates, last)
        if is_cropped:
            outside.append(
                align_to_axis(
                    (coordinates < 0) | (coordinates > last.astype(_REAL)), resizing.axis, x.rank
                )
            )
    for is_outside in outside:
        result = where(is_outside, node["extrapolation_value"], result)
    return result if result.dtype is x.dtype else result.apply("ROUND").astype(x.dtype)


def _axis_priority(x: Value, resizing: AxisResize) -> int:
    """Orders the axes. The last is the slowest to gather, so it goes when the tensor is least."""
    if resizing.axis < x.rank - 1:
        return 0
    new, old = resizing.numerator.number, resizing.denominator.number
    return 1 if new is not None and old is not None and new < old else -1


def _transform(node: OnnxNode) -> str:
    return node.choice("coordinate_transformation_mode", *_TRANSFORMS)


def _axis_resizes(
    node: OnnxNode, x: Value, region: Value | None, scales: Value | None, sizes: Value | None
) -> list[AxisResize]:
    axes = [x.resolve_axis(axis) for axis in node.get("axes") or range(x.rank)]
    given = sizes or scales
    if given is None or given.shape != (len(axes),):
        raise ModelError(f"it needs scales or sizes for {len(axes)} axes")
    input_dims = node.builder.shape_value([x.shape[axis] for axis in axes]).astype(_REAL)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    common = None
    if sizes and policy != "stretch":
        op = "REDUCE_MIN" if policy == "not_larger" else "REDUCE_MAX"
        common = reduce_axes(op, sizes.astype(_REAL) / input_dims, [0])
    resizings = []
    for entry, axis in enumerate(axes):
        old, asked = node.builder.dim_value(x.shape[axis]), common or given.take(entry)
        if sizes and not common:
            resizing = AxisResize(
                axis, asked.astype(DType.INT32), asked.astype(_REAL), old.astype(_REAL)
            )
        elif asked.number is not None and asked.number % 1 == 0:
            resizing = AxisResize(axis, old * int(asked.number), asked, asked.coerce(1))
        elif not common and old.number is None and (ratio := _short_fraction(asked.number)):
            # Integer arithmetic keeps the size an expression of the input's.
            count = node.builder.dim_value(x.shape[axis] * ratio.numerator // ratio.denominator)
            resizing = AxisResize(axis, count, asked, asked.coerce(1))
        else:
            count = (old.astype(_REAL) * asked + (0.5 if common else 0)).astype(DType.INT32)
            resizing = AxisResize(axis, count, asked, asked.coerce(1))
        if region:
            ends = region.astype(_REAL).reshape([2, len(axes)])
            start, end = (ends.take(side).take(entry) for side in (0, 1))
            resizing = resizing._replace(region=(start, end))
        resizings.append(resizing)
    return resizings


def _short_fraction(scale: float | None) -> Fraction | None:
    """Returns a scale, such as 0.5 or 1.25, whose products with sizes are exact in float32."""
    is_short = scale is not None and 0 < scale < 16 and scale * 16 % 1 == 0
    return Fraction(scale) if scale and is_short else None


def _is_identity(x: Value, resizing: AxisResize) -> bool:
    keeps_dim = symbolic_elements(resizing.outputs) == [x.shape[resizing.axis]]
    return keeps_dim and (resizing.denominator.number != 1 or resizing.numerator.number == 1)


def _as_builtin(node: OnnxNode, x: Value, resizings: list[AxisResize]) -> Value | None:
    mode, transform = node["mode"], _transform(node)
    way = node.get("nearest_mode", "floor") if mode == "nearest" else mode
    axes = {resizing.axis for resizing in resizings}
    if x.rank != 4 or x.dtype is not _REAL or not axes or node.get("antialias"):
        return None
    if (way, transform) not in _BUILTIN or not (axes <= {2, 3} or axes <= {1, 2}):
        return None
    for resizing in resizings:
        # LiteRT takes the ratio of the dimensions for the scale.
        scale, old, new = resizing.numerator.number, x.shape[resizing.axis], resizing.outputs.number
        is_whole = scale is not None and scale >= 1 and scale % 1 == 0
        is_exact = scale is not None and isinstance(old, int) and scale * old == new
        if resizing.denominator.number == 1 and not (is_whole or is_exact):
            return None
        if transform == "pytorch_half_pixel" and not is_whole and new in (None, 1):
            return None
        if mode == "nearest" and node.opset < 11 and not is_whole:
            return None
    channels, counts = 3 if 1 in axes else 1, {s.axis: s.outputs for s in resizings}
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


def _source_coordinates(node: OnnxNode, resizing: AxisResize, last: Value) -> Value:
    """Returns the coordinate in the input of each output."""
    transform, outputs = _transform(node), arange_to(resizing.outputs).astype(_REAL)
    count = resizing.outputs.astype(_REAL)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = resizing.region or (last.coerce(0), last.coerce(1))
        spaced = outputs * ((end - start) * last) / (count - 1) + start * last
        return where(count > 1, spaced, (start + end) * last * (0.5 if resizing.region else 0))
    centres = outputs if transform == "asymmetric" else outputs + 0.5
    if node["mode"] == "nearest":
        coordinates = centres * resizing.denominator / resizing.numerator
    else:
        # There are no ties to keep exact. This rounds as onnxruntime does, which long axes show.
        coordinates = centres / (resizing.numerator / resizing.denominator)
    if transform == "half_pixel_symmetric":
        width = (last + 1) * resizing.numerator / resizing.denominator
        return coordinates - 0.5 + (last + 1) / 2 * (1 - count / width)
    if transform == "pytorch_half_pixel":
        return where(count > 1, coordinates - 0.5, 0)
    return coordinates - 0.5 if transform == "half_pixel" else coordinates


def _rounded(node: OnnxNode, coordinates: Value, resizing: AxisResize) -> Value:
    if "nearest_mode" not in node.attributes:
        shrinks = resizing.numerator < resizing.denominator
        return where(shrinks, coordinates.apply("CEIL"), coordinates.apply("FLOOR"))
    mode = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return (coordinates + shift).apply(
        "CEIL" if mode in ("ceil", "round_prefer_floor") else "FLOOR"
    )


def _interpolate(
    node: OnnxNode, x: Value, resizing: AxisResize, coordinates: Value, last: Value
) -> Value:
    """Weighs the inputs near each coordinate. Antialiasing widens the filter when shrinking."""
    is_cubic, ratio = node["mode"] == "cubic", resizing.numerator / resizing.denominator
    narrowing = ratio.minimum(1) if node.get("antialias") else x.coerce(1)
    reach = ((2 if is_cubic else 1) / narrowing).apply("CEIL").astype(DType.INT32)
    coordinates = coordinates.expand_dims(1)
    taps = coordinates.apply("FLOOR").astype(DType.INT32) + (arange_to(reach * 2) - reach + 1)
    distances = abs(taps.astype(_REAL) - coordinates) * narrowing
    weights = (
        cubic_weights(distances, node["cubic_coeff_a"]) if is_cubic else (1 - distances).maximum(0)
    )
    inside = taps.clip(0, last)
    if node.get("exclude_outside"):
        weights = where(inside.equal(taps), weights, 0)
    weights = weights / reduce_axes("SUM", weights, [1], keepdims=True)
    axis, count = resizing.axis, inside.shape[1]
    if isinstance(count, int) and count <= _MAX_SEPARATE_TAPS:
        terms = (_weighted(x, axis, inside.take(n, 1), weights.take(n, 1)) for n in range(count))
        return reduce(add, terms)
    return reduce_axes("SUM", _weighted(x, axis, inside, weights), [axis + 1])


def _weighted(x: Value, axis: int, indices: Value, weights: Value) -> Value:
    """Gathers along an axis and weighs the entries. One without weight lets no infinity in."""
    taken = x.take(indices, axis)
    weights = align_to_axis(weights, axis, taken.rank)
    return where(weights.equal(0), 0, taken * weights)


def cubic_weights(distance: Value, a: float) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, where(distance < 2, far, 0))
