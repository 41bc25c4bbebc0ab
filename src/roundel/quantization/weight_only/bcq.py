"""Encodes the rows of a matrix as sums of scaled sign vectors, in ONE's layout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.ops.nn.bcq import WORD_BITS
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.bcq_levels import Codebook, fit_scales

#: Weights that are worked on at once, where that can be as few as stay in the cache.
_CACHED = 1 << 17


class Planes(NamedTuple):
    """One group of columns: a scale and a row of words for each plane of each row."""

    scales: Array
    words: Array


def group_borders(columns: int, group: int) -> list[int]:
    """The fewest groups of at most `group` columns, as equal as whole words allow."""
    words, count = -(-columns // WORD_BITS), -(-columns // group)
    return [min(-(-words * n // count) * WORD_BITS, columns) for n in range(count + 1)]


def clusters_of(bits: Array) -> Array:
    """[bits, rows] for each run of rows."""
    starts = np.flatnonzero(np.diff(bits, prepend=0))
    return np.stack([bits[starts], np.diff(starts, append=len(bits))], axis=1).astype(np.int32)


def encode_planes(
    weights: Array,
    bits: Array,
    borders: Sequence[int],
    gptq: BlockDiagonalGptq | None = None,
) -> list[Planes]:
    """`bits` has a count for each row."""
    order = np.argsort(-bits, kind="stable")
    weights, runs = weights[order], clusters_of(bits[order])
    ends = pairwise([0, *np.cumsum(runs[:, 1]).tolist()])
    alike = dict(zip(runs[:, 0].tolist(), (slice(*pair) for pair in ends), strict=True))
    groups = [slice(*pair) for pair in pairwise(borders)]
    costs = gptq.column_costs if gptq else None
    scales = [
        [
            _fitted(weights[rows, group], count, None if costs is None else costs[group])
            for count, rows in alike.items()
        ]
        for group in groups
    ]
    codes = _codes(weights, list(map(Codebook, scales)), groups, gptq)
    firsts = (np.cumsum(bits) - bits)[order]
    encoded = [_no_planes(int(bits.sum()), group.stop - group.start) for group in groups]
    for number, (count, rows) in enumerate(alike.items()):
        for planes, group, each in zip(encoded, groups, scales, strict=True):
            for plane in range(count):
                packed = np.packbits(codes[rows, group] & 1 << plane, axis=1, bitorder="little")
                planes.words.view(np.uint8)[firsts[rows] + plane, : packed.shape[1]] = packed
                planes.scales[firsts[rows] + plane] = each[number][:, plane]
    return encoded


def _no_planes(count: int, columns: int) -> Planes:
    return Planes(np.zeros(count, np.float32), np.zeros((count, -(-columns // WORD_BITS)), "<i4"))


def _parts(length: int, size_of_each: int) -> list[slice]:
    step = max(_CACHED // size_of_each, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _fitted(weights: Array, bits: int, costs: Array | None) -> Array:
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
