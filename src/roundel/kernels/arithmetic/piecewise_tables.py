"""Evaluates a function of int16 from a small table, with the bits of its 65,536 reference results.

TFLite defines some functions by linear interpolation between 513 knots, which are then the table.
Any other is fitted by a cubic on each segment of its inputs. The cubic's constant term is stored
for each run of inputs over which one value rounds every result correctly, and a binary search finds
the run. Smooth functions need few runs, and a step or a kink only adds some.
"""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.expression import Expression, Formula, Table
from roundel.lang import I32, Value
from roundel.lang.targets import Isa
from roundel.ops.numerics.fixed_point import wrap32

#: Segments have 2**bits inputs, for each of these that is tried.
_SEGMENT_BITS = 10, 9, 8, 7
#: The fraction bits of a result before it is truncated.
_FRACTION = 16
#: The most bits that the terms above the linear one have beyond those.
_MAX_EXTRA = 10
_SEGMENT_BYTES, _RUN_BYTES = 16, 6
#: The search is fixed at compile time, so tables of similar sizes are padded to share their code.
_RUNS_GRANULE = 64
_KNOT_BITS = 7


def _entry(isa: Isa, table: Table, index: Value) -> Value:
    return isa.look_up(table.pointer(index.builder), index).to(I32)


@Formula
def _between_knots(isa: Isa, x: Value, knots: Table) -> Value:
    index = (x >> _KNOT_BITS) + (2**15 >> _KNOT_BITS)
    low, high = (_entry(isa, knots, index + side) for side in (0, 1))
    rise = (high - low) * (x & ((1 << _KNOT_BITS) - 1))
    return low + ((rise + (1 << (_KNOT_BITS - 1))) >> _KNOT_BITS)


def _by_knots(x: Expression, results: Array) -> Expression | None:
    """Returns linear interpolation if it gives these results."""
    knots, fractions = results[:: 1 << _KNOT_BITS], np.arange(1 << _KNOT_BITS)
    # No input lies on the last knot, so it is found from the segment before it.
    for last in results[-1] + round((results[-1] - knots[-1]) / fractions[-1]) + np.arange(-2, 3):
        table = np.append(knots, np.clip(last, -(2**15), 2**15 - 1))
        rises = (np.outer(np.diff(table), fractions) + (1 << (_KNOT_BITS - 1))) >> _KNOT_BITS
        if ((knots[:, np.newaxis] + rises).ravel() == results).all():
            return _between_knots(x, Table.of(table.astype(np.int16)))
    return None


@Formula
def _piecewise(
    isa: Isa, x: Value, segments: Table, starts: Table, constants: Table, *numbers: int
) -> Value:
    bits, extra, probes = numbers
    row = ((x + 2**15) >> bits) * 4
    run, linear, square, cube = (_entry(isa, segments, row + column) for column in range(4))
    for step in (1 << bit for bit in reversed(range(probes))):
        # A step of binary search, with no branch: the mask is all ones if x has reached that run.
        run += ~((x - _entry(isa, starts, run + step)) >> 31) & step
    t = (x & ((1 << bits) - 1)) - (1 << (bits - 1))
    curve = ((((cube * t) >> bits) + square) * t >> bits) * t >> extra
    return (_entry(isa, constants, run) + linear * t + curve) >> _FRACTION


class _Fit(NamedTuple):
    bits: int
    #: The extra fraction bits of the curve.
    extra: int
    #: For each segment: its first run, and the coefficients of t, t² and t³.
    segments: Array
    #: For each run: its first input, and its constant term.
    starts: list[int]
    constants: list[int]

    @property
    def size_in_bytes(self) -> int:
        return len(self.segments) * _SEGMENT_BYTES + len(self.starts) * _RUN_BYTES


def _runs(least: Array) -> list[tuple[int, int]]:
    """Covers inputs by the fewest runs (greedily), given the least constant that each allows."""
    runs, start = [], 0
    while start < len(least):
        highest, lowest = (f.accumulate(least[start:]) for f in (np.maximum, np.minimum))
        length = int(np.count_nonzero(highest - lowest < 1 << _FRACTION))
        runs.append((start, int(highest[length - 1])))
        start += length
    return runs


def _fit(results: Array, bits: int, most_bytes: int) -> _Fit | None:
    """Fits by least squares, or returns None if the tables would not be smaller than a limit."""
    rows, t = results.reshape(-1, 1 << bits), np.arange(1 << bits) - (1 << (bits - 1))
    _, *terms = np.polynomial.polynomial.polyfit(t, rows.T, 3)
    # The curve gets all the bits with which most segments do not overflow.
    _, bend = np.frexp(np.quantile(np.abs(terms[1]) + np.abs(terms[2]) * t[-1], 0.95) + 2.0**-30)
    extra = int(np.clip(31 - _FRACTION - 2 * bits - bend, 0, _MAX_EXTRA))
    units = _FRACTION, _FRACTION + extra + bits, _FRACTION + extra + 2 * bits
    coefficients = wrap32(np.round(np.ldexp(np.transpose(terms), units)).astype(np.int64))
    linear, square, cube = coefficients.T[..., np.newaxis]
    # This wraps as the generated code does, so a poor fit costs runs but is never wrong.
    curve = wrap32((wrap32(((wrap32(cube * t) >> bits) + square) * t) >> bits) * t) >> extra
    needs = (rows << _FRACTION) - linear * t - curve
    fit = _Fit(bits, extra, np.pad(coefficients, [(0, 0), (1, 0)]), [], [])
    for number, (row, least) in enumerate(zip(rows, needs, strict=True)):
        runs = _runs(least)
        # A staircase is better left flat.
        if np.count_nonzero(np.diff(row)) < len(runs):
            runs, fit.segments[number] = _runs(row << _FRACTION), 0
        fit.segments[number, 0] = len(fit.starts)
        fit.starts.extend((number << bits) + start - 2**15 for start, _ in runs)
        fit.constants.extend(constant for _, constant in runs)
        if fit.size_in_bytes >= most_bytes:
            return None
    return fit


def by_small_table(results: Array, x: Expression) -> Expression | None:
    """Returns the function with these results from -32,768 up, unless it is too irregular."""
    most_bytes, results = results.nbytes // 2, results.astype(np.int64)
    if interpolated := _by_knots(x, results):
        return interpolated
    best = None
    for bits in _SEGMENT_BITS:
        best = _fit(results, bits, best.size_in_bytes if best else most_bytes) or best
    if best is None:
        return None
    count = len(best.starts)
    probes = int(np.diff(best.segments[:, 0], append=count).max() - 1).bit_length()
    # The search may reach past the last run, and finds copies of it there.
    spare = max(int(best.segments[-1, 0]) + (1 << probes) - count, 0)
    spare += -(count + spare) % _RUNS_GRANULE
    starts, constants = (np.pad(part, (0, spare), "edge") for part in (best.starts, best.constants))
    tables: tuple[Array, ...] = (
        best.segments.ravel().astype(np.int32),
        starts.astype(np.int16),
        constants.astype(np.int32),
    )
    return _piecewise(x, *map(Table.of, tables), best.bits, best.extra, probes)
