"""Encodes a matrix by binary-coding quantization (BCQ), in ONE's layout.

Each row is a sum of scaled sign vectors, or bit planes. Each group of columns has its own scales.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.ops.nn.bcq import WORD_BITS
from roundel.ops.numerics.bcq_grid import snapped_to_grid
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.bcq_levels import Codebook, fit_scales

#: How many weights are worked on at once, so that they stay in the CPU's cache.
_CACHE_BLOCK_WEIGHTS = 1 << 17


class Planes(NamedTuple):
    """One group of columns: a scale and a row of words for each plane of each row."""

    scales: Array
    words: Array


def group_borders(columns: int, group: int) -> list[int]:
    """Splits columns into the fewest groups of at most `group`, as equal as whole words allow."""
    words, count = ceil_div(columns, WORD_BITS), ceil_div(columns, group)
    return [min(ceil_div(words * n, count) * WORD_BITS, columns) for n in range(count + 1)]


def clusters_of(bits: Array) -> Array:
    """Run-length encodes the rows' bit counts as ONE's clusters, which are [bits, rows] pairs."""
    starts = np.flatnonzero(np.diff(bits, prepend=0))
    return np.stack([bits[starts], np.diff(starts, append=len(bits))], axis=1).astype(np.int32)


def encode_planes(
    weights: Array,
    bits: Array,
    borders: Sequence[int],
    gptq: BlockDiagonalGptq | None = None,
    *,
    is_int8: bool = False,
) -> list[Planes]:
    """Returns the planes of each group of columns. `bits` has a plane count for each row.

    With `is_int8`, the levels are put on an int8 grid before the codes are chosen.
    """
    order = np.argsort(-bits, kind="stable")
    weights, runs = weights[order], clusters_of(bits[order])
    ends = pairwise([0, *np.cumsum(runs[:, 1]).tolist()])
    rows_by_bits = dict(zip(runs[:, 0].tolist(), (slice(*pair) for pair in ends), strict=True))
    groups = [slice(*pair) for pair in pairwise(borders)]
    costs = gptq.column_costs if gptq else None
    scales = [
        [
            _fit_scales_in_parts(
                weights[rows, group], count, None if costs is None else costs[group]
            )
            for count, rows in rows_by_bits.items()
        ]
        for group in groups
    ]
    if is_int8:
        scales = [list(map(snapped_to_grid, group_scales)) for group_scales in scales]
    codes = _codes(weights, list(map(Codebook, scales)), groups, gptq)
    first_planes = (np.cumsum(bits) - bits)[order]
    encoded = [_zero_planes(int(bits.sum()), group.stop - group.start) for group in groups]
    for number, (count, rows) in enumerate(rows_by_bits.items()):
        for planes, group, group_scales in zip(encoded, groups, scales, strict=True):
            for plane in range(count):
                packed = np.packbits(codes[rows, group] & 1 << plane, axis=1, bitorder="little")
                planes.words.view(np.uint8)[first_planes[rows] + plane, : packed.shape[1]] = packed
                planes.scales[first_planes[rows] + plane] = group_scales[number][:, plane]
    return encoded


def _zero_planes(count: int, columns: int) -> Planes:
    return Planes(
        np.zeros(count, np.float32), np.zeros((count, ceil_div(columns, WORD_BITS)), "<i4")
    )


def _parts(length: int, size_of_each: int) -> list[slice]:
    step = max(_CACHE_BLOCK_WEIGHTS // size_of_each, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _fit_scales_in_parts(weights: Array, bits: int, costs: Array | None) -> Array:
    return np.concatenate(
        [fit_scales(weights[rows], bits, costs) for rows in _parts(*weights.shape)]
    )


def _codes(
    weights: Array, books: list[Codebook], groups: list[slice], gptq: BlockDiagonalGptq | None
) -> Array:
    columns = np.ascontiguousarray(weights.T)
    pairs = list(zip(books, groups, strict=True))
    if gptq:
        book_of = [book for book, group in pairs for _ in range(group.start, group.stop)]
        columns = gptq.compensate(columns, lambda column, values: book_of[column].nearest(values))
    codes = [
        book.codes(columns[group][part])
        for book, group in pairs
        for part in _parts(*columns[group].shape)
    ]
    return np.ascontiguousarray(np.concatenate(codes).T)
