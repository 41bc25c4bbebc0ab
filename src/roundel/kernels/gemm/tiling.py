"""The cost model that picks a contraction's tile from its shape and the target."""

import itertools
from functools import cache
from math import gcd
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import size_hint
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.view import require_static
from roundel.lang.targets import Target

#: What a dynamic length is assumed to grow to. A tile must suit these and the example.
LIKELY_DIMS = {16, 128}
_MAX_BLOCKS = 10
_TILE_OVERHEAD_CYCLES = 12
_STORE_CYCLES = 2
#: Each shape of leftover tile is more code to compile, so it must gain this share to be worth it.
_VARIANT_PENALTY = 0.02
#: Addresses that are a multiple of this apart compete for one set of the fastest cache.
_CACHE_WAY_BYTES = 4096
#: A set has eight lines on many CPUs, and the weights need some.
_PIXELS_IN_A_SET = 7


class Tile(NamedTuple):
    rows: int
    columns: int
    channels: int

    def heights(self, whole: Dim) -> tuple[int, ...]:
        """Those that cover the rows, before single ones. A dynamic length often leaves many."""
        return (self.rows,) if isinstance(whole, int) else (self.rows, -(-self.rows // 3))


def _parts(length: int, size: int) -> list[tuple[int, int]]:
    """The (size, count) of the pieces that cover a length."""
    parts = [(size, length // size), (length % size, 1)]
    return [(part, count) for part, count in parts if part and count]


def max_tile_pixels(target: Target, pixel_bytes: Dim) -> int:
    """In a tile whose inputs lie so far apart. More would evict each other at every step."""
    if target.options.minimize_ram or not isinstance(pixel_bytes, int):
        return target.isa.registers
    sets = _CACHE_WAY_BYTES // gcd(pixel_bytes or 1, _CACHE_WAY_BYTES)
    return min(_PIXELS_IN_A_SET * sets, target.isa.registers)


@cache
def choose_tile(
    product: Microkernel,
    height: Dim,
    width: Dim,
    channels: Dim,
    steps: int,
    is_float: bool,
    pixels: int,
) -> Tile:
    lanes, columns_in_all = product.isa.lanes, require_static(width)

    def lengths(dim: Dim) -> set[int]:
        return {max(size_hint(dim), 1)} | (set() if isinstance(dim, int) else LIKELY_DIMS)

    @cache
    def tile_cycles(pixels: int, length: int) -> float:
        blocks = product.blocks(length)
        stores: float = len(blocks) if is_float else -(-len(blocks) // 4)
        if not is_float and length == channels:
            stores = len(blocks) / 4
        finishing = pixels * stores * _STORE_CYCLES + _TILE_OVERHEAD_CYCLES
        return steps * product.cycles(pixels, product.with_offset(blocks)) + finishing

    def cycles(tile: Tile, rows_in_all: int, channels_in_all: int) -> float:
        row_parts = []
        for rows in (*tile.heights(height), 1):
            count, rows_in_all = divmod(rows_in_all, rows)
            row_parts.append((rows, count))
        others = _parts(columns_in_all, tile.columns), _parts(channels_in_all, tile.channels)
        total = sum(
            a * b * c * tile_cycles(rows * columns, length)
            for (rows, a), (columns, b), (length, c) in itertools.product(row_parts, *others)
        )
        variants = (1 + (tile.rows > 1) / 2) * len(others[0]) * len(others[1])
        return total * (1 + _VARIANT_PENALTY * variants)

    def cost(tile: Tile) -> float:
        shapes = itertools.product(lengths(height), lengths(channels))
        return sum(cycles(tile, rows, length) / (rows * length) for rows, length in shapes)

    candidates = (
        Tile(rows, columns, blocks * lanes)
        for blocks in range(1, min(-(-max(lengths(channels)) // lanes), _MAX_BLOCKS) + 1)
        for columns in range(1, min(columns_in_all, pixels) + 1)
        for rows in range(1, min(max(lengths(height)), pixels // columns) + 1)
        if product.fits(rows * columns, blocks + product.has_weight_offset)
    )
    return min(candidates, key=cost)
