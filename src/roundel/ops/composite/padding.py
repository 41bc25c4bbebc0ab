"""Pads, crops and slices values, on static or symbolic dimensions."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import always_at_most, maximum
from roundel.ir.guards import must_be_at_most
from roundel.ops.core.checks import expect, expect_one_element
from roundel.ops.core.value import Operand, Value, int32s
from roundel.ops.numerics.fixed_point import INT32_MAX

Pads = list[tuple[Dim, Dim]]


def strided_slice(x: Value, slices: Mapping[int, slice]) -> Value:
    """Returns x[slices], with the slices given by axis."""
    bounds = [slices.get(axis, slice(None)) for axis in range(x.rank)]
    if all(
        range(dim)[bound] == range(dim)
        if isinstance(dim, int)
        else not bound.start and bound.stop is None and bound.step in (None, 1)
        for dim, bound in zip(x.shape, bounds, strict=True)
    ):
        return x
    begin, end, steps = (
        int32s([max(-INT32_MAX, min(number or default, INT32_MAX)) for number in numbers])
        for numbers, default in (
            ([bound.start for bound in bounds], 0),
            ([bound.stop for bound in bounds], 0),
            ([bound.step for bound in bounds], 1),
        )
    )
    begin_mask = sum((bound.start is None) << axis for axis, bound in enumerate(bounds))
    end_mask = sum((bound.stop is None) << axis for axis, bound in enumerate(bounds))
    return x.apply("STRIDED_SLICE", begin, end, steps, begin_mask=begin_mask, end_mask=end_mask)


def pad(x: Value, pads: Sequence[tuple[int, int]], value: Operand = 0) -> Value:
    """Pads the last axes. A negative pad crops."""
    pads = [*[(0, 0)] * (x.rank - len(pads)), *pads]
    added, fill_value = np.maximum(int32s(pads), 0), x.coerce(value)
    if added.any() and fill_value.number == 0 and not fill_value.tensor.is_quantized:
        x = x.apply("PAD", added)
    elif added.any():
        x = x.apply("PADV2", added, fill_value.reshape([]))
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in pads]
    return strided_slice(x, dict(enumerate(crops)))


def pad_by(x: Value, pads: Pads, value: Value | float = 0) -> Value:
    """Pads the last axes like `pad`, by amounts that may be symbolic."""
    fixed = [(a, b) for a, b in pads if isinstance(a, int) and isinstance(b, int)]
    if len(fixed) == len(pads):
        return pad(x, fixed, value)
    pads = [*[(0, 0)] * (x.rank - len(pads)), *pads]
    added = [(maximum(before, 0), maximum(after, 0)) for before, after in pads]
    shape = [dim + before + after for dim, (before, after) in zip(x.shape, pads, strict=True)]
    if any(pair != (0, 0) for pair in added):
        paddings = x.builder.shape_value([n for pair in added for n in pair]).reshape([x.rank, 2])
        padded = [dim + sum(pair) for dim, pair in zip(x.shape, added, strict=True)]
        fill = [x.coerce(value)] if value else []
        x = x.apply("PADV2" if value else "PAD", paddings, *fill, shape=padded)
    if all(always_at_most(0, n) for pair in pads for n in pair):
        return x
    begin = x.builder.shape_value([maximum(-before, 0) for before, _ in pads])
    return x.apply("SLICE", begin, x.builder.shape_value(shape), shape=shape)


def interleave(x: Value, axis: int, count: int, value: Operand = 0) -> Value:
    """Follows each entry of an axis with `count` entries of `value`."""
    if not count:
        return x
    spaced = pad(x.expand_dims(axis + 1), [(0, count), *[(0, 0)] * (x.rank - axis - 1)], value)
    return spaced.reshape([*x.shape[:axis], x.shape[axis] * (count + 1), *x.shape[axis + 1 :]])


def pad_inside(
    x: Value, pads: Sequence[tuple[int, int]], interior: Sequence[int], value: Value
) -> Value:
    """Pads every axis like `pad`, and between its entries too, like `jax.lax.pad`."""
    expect_one_element(value.tensor)
    outer = []
    for axis, ((before, after), count) in enumerate(zip(pads, interior, strict=True)):
        is_bounded = count >= 0 and max(abs(before), abs(after), count) < INT32_MAX // 2
        expect(is_bounded, f"the padding of axis {axis} is out of range")
        count = 0 if x.shape[axis] in (0, 1) else count
        x = interleave(x, axis, count, value)
        outer.append((before, after - count))
        fits = must_be_at_most(0, x.shape[axis] + before + after - count)
        expect(fits, f"its padding crops more than axis {axis} has")
    return pad(x, outer, value)
