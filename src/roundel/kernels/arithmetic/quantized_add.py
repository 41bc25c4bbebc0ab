"""Reduces a quantized ADD to one fixed-point expression, verified on every pair of inputs."""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.requantize import bounded, parameters
from roundel.kernels.expression import Expression, Formula
from roundel.lang import I8, I16, U8, Value
from roundel.lang.shuffles import interleaved
from roundel.lang.targets import Isa
from roundel.ops.numerics.fixed_point import wrap32


@Formula
def _weighted_sum(_: Isa, a: Value, b: Value, *numbers: Value) -> Value:
    a_weight, b_weight, offset, bits = numbers
    return (a * a_weight + b * b_weight + offset) >> bits


@Formula
def dot_weighted_sum(isa: Isa, a: Value, b: Value, *numbers: Value) -> Value:
    """The same sum. Its last four numbers let `Narrowing` use `weighted_sums_of_bytes` instead."""
    return _weighted_sum.compute(isa, a, b, *numbers[:4])


def weighted_sums_of_bytes(isa: Isa, a: Value, b: Value, numbers: Sequence[Value]) -> list[Value]:
    """Computes the sum from packed int8, by two dot products. Returns it as four int32 vectors.

    Each lane holds the bytes (0, a, 0, b). As int16 they meet the upper 16 bits of the weights, and
    as bytes the lower 8.
    """
    upper, lower, offset, bits = numbers
    zeros, sums = a.builder.constant(a.type, 0), []
    for half in (0, 1):
        pairs = interleaved(a, b, half)
        for quarter in (0, 1):
            lanes = interleaved(zeros, pairs, quarter)
            total = isa.pair_dot(offset, lanes.bitcast(I16), upper.bitcast(I16))
            sums.append(isa.dot(total, lower.bitcast(U8), lanes.bitcast(I8)) >> bits)
    return sums


#: The weights of `weighted_sums_of_bytes` are below this in magnitude.
_DOT_WEIGHT_LIMIT = 2**23
_BYTES = np.arange(-128, 128)
_SEARCH_RADIUS = 4


def fixed_point_add(
    a: Expression,
    b: Expression,
    expected: Array,
    slopes: tuple[float, float],
    intercept: float,
    bounds: tuple[float, float],
    *,
    by_dot: bool = False,
) -> Expression | None:
    """Finds (a*A + b*B + C) >> bits that equals `expected` on all 65,536 byte pairs, or None.

    `by_dot` asks for the form that suits a dot product of unsigned by signed bytes.
    """
    low, high = map(int, bounds)
    # The search is in int8's terms. For uint8, what that leaves out goes into C at the end.
    middle = 128 if expected.dtype == np.uint8 else 0
    intercept += middle * sum(slopes)
    bound = 128 * (abs(slopes[0]) + abs(slopes[1])) + abs(intercept) + 1
    bits = 31 - int(bound).bit_length()
    if by_dot and max(map(abs, slopes)) * 2**bits + _SEARCH_RADIUS + 1 >= _DOT_WEIGHT_LIMIT:
        bits -= 1
    if bits < 8:
        return None
    weights = [round(slope * 2**bits) for slope in slopes]
    pairs = np.stack(np.meshgrid(_BYTES, _BYTES, indexing="ij")).reshape(2, -1)
    levels = expected.reshape(-1).astype(np.int64)
    # Each pair bounds C from below and from above. Only the tightest can matter to nearby weights.
    floors = (levels << bits) - weights @ pairs
    ceilings = floors + (1 << bits) - 1
    floors = np.where(levels > low, floors, -(2**40))
    ceilings = np.where(levels < high, ceilings, 2**40)
    margin = 512 * _SEARCH_RADIUS
    near = (floors >= floors.max() - margin) | (ceilings <= ceilings.min() + margin)
    span = np.arange(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1)
    adjustments = np.stack(np.meshgrid(span, span)).reshape(2, -1).T
    changes = adjustments @ pairs[:, near]
    least, greatest = (floors[near] - changes).max(axis=1), (ceilings[near] - changes).min(axis=1)
    best = np.argmax(greatest - least)
    found = weights + adjustments[best]
    offset = np.clip(round((intercept + 0.5) * 2**bits), least[best], greatest[best])
    total = found @ pairs + offset
    if np.abs(total).max() >= 2**31 or (np.clip(total >> bits, low, high) != levels).any():
        return None
    numbers = [*found, wrap32(offset - middle * found.sum()), bits]
    if not by_dot:
        return bounded(_weighted_sum(a, b, *parameters(np.int32, *numbers)), bounds)
    halves = (part.astype("<u2").view("<i4") for part in (found >> 8, (found & 0xFF) << 8))
    return bounded(
        dot_weighted_sum(a, b, *parameters(np.int32, *numbers, *halves, offset, bits)), bounds
    )
