"""Concatenates, transposes and horizontally reduces vectors, by two-input shuffles."""

from collections.abc import Callable, Sequence

from roundel.lang.types import lanes_for
from roundel.lang.values import Value, maximum


def pick_lanes(parts: Sequence[Value], picks: Sequence[int | None]) -> Value:
    """Shuffles any number of values of one type, whose lanes are numbered straight through."""
    if len(parts) <= 2 and (len(parts) == 1 or parts[0].lanes > 1):
        return parts[0].shuffle(picks, *parts[1:])
    half = len(parts) // 2
    split = half * parts[0].lanes
    low = [pick if pick is not None and pick < split else None for pick in picks]
    high = [pick - split if pick is not None and pick >= split else None for pick in picks]
    if all(pick is None for pick in high):
        return pick_lanes(parts[:half], low)
    if all(pick is None for pick in low):
        return pick_lanes(parts[half:], high)
    blend = [lane if pick is None else lane + len(picks) for lane, pick in enumerate(high)]
    return pick_lanes(parts[:half], low).shuffle(blend, pick_lanes(parts[half:], high))


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins values of one type, rounding the lanes up to a power of two with copies."""
    if len(parts) == 1:
        return parts[0]
    pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
    if parts[0].lanes == 1:
        return concatenate([a.splat(2).shuffle([0, 2], b.splat(2)) for a, b in pairs])
    return concatenate([a.shuffle(range(2 * a.lanes), b) for a, b in pairs])


def interleaved(a: Value, b: Value, half: int) -> Value:
    """Alternates the lanes in the low or high half of each 128 bits, as PUNPCK does."""
    group = 128 // a.type.bits
    starts = range(half * group // 2, a.lanes, group)
    lanes = [start + lane for start in starts for lane in range(group // 2)]
    return a.shuffle([lane + source for lane in lanes for source in (0, a.lanes)], b)


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Returns a vector whose lane n is the horizontal reduction of vector n.

    The vectors share their shuffles, which makes this cheaper than reducing each alone.
    """
    parts = [*vectors, *[vectors[-1]] * (lanes_for(len(vectors)) - len(vectors))]
    width = vectors[0].lanes
    while width > 1:
        width //= 2
        pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
        input_lanes = parts[0].lanes * min(len(parts), 2)
        low, high = ([n for n in range(input_lanes) if n // width % 2 == half] for half in (0, 1))
        parts = [combine(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    return concatenate(parts)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix of vectors, by the interleaving shuffles that hardware has."""
    rows, lanes = list(rows), len(rows)
    if lanes == 1:
        return rows
    quads = range(0, lanes, 4)
    # Transposes 4x4 blocks first, and then moves the blocks.
    for _ in range(2):
        low, high = (
            [quad + half + n // 2 + n % 2 * lanes for quad in quads for n in range(4)]
            for half in (0, 2)
        )
        rows = [
            rows[quad + n].shuffle(picks, rows[quad + n + 2])
            for quad in quads
            for n in range(2)
            for picks in (low, high)
        ]
    for _ in range(len(quads).bit_length() - 1):
        even, odd = ([n for n in range(2 * lanes) if n // 4 % 2 == half] for half in (0, 1))
        rows = [
            rows[first + n].shuffle(picks, rows[first + n + 4])
            for picks in (even, odd)
            for first in range(0, lanes, 8)
            for n in range(4)
        ]
    return rows


def any_positive(x: Value) -> Value:
    """Returns whether any lane of an integer vector is above zero, as a scalar condition."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = maximum(x.lanes_from(0, half), x.lanes_from(half, half))
    return x > 0
