"""Computes attention's two products with byte dot products.

Queries, keys and values have one scale for each row. The exponentials are multiplied by their
values' scales and then quantized with a scale for each query and block of keys, so the many small
probabilities of a long row survive beside a large one elsewhere.
"""

from dataclasses import dataclass
from functools import partial

from roundel.kernels.attention.blocks import KEY_BLOCK, KeyBlock, QueryBlock, lane_numbers, round_up
from roundel.kernels.attention.int8_rows import Int8Rows, quantized, row_scale, row_vectors
from roundel.kernels.attention.microkernel import (
    DOT_DEPTH,
    Columns,
    multiply_tile,
    row_tiles,
    store_left,
)
from roundel.kernels.attention.online_softmax import (
    ROUGH_DEGREE,
    OnlineSoftmax,
    query_vectors,
    reduce_lanes,
)
from roundel.kernels.attention.products import (
    Exponentials,
    PackedKeys,
    Products,
    key_tiles,
    value_tiles,
)
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import F32, I32, U8, U32, Index, maximum, select
from roundel.lang.libm.float_bits import ROUNDER
from roundel.lang.targets import Isa
from roundel.ops.numerics.hybrid import KEY_PANEL, MIN_ROW_PEAK


@dataclass(frozen=True)
class Int8Products(Products):
    """Multiplies by int8 keys and values, and quantizes the queries and exponentials itself."""

    keys: Int8Rows
    values: Int8Rows
    #: The rest is scratch. [query]: its scale, and the sum of its codes.
    query_scales: View
    query_sums: View
    #: [key of the block]: the values' scales, and zero for the keys that pad the block.
    value_scales: View
    #: [query, key of the block]: the exponentials times the values' scales, quantized.
    weights: View
    #: [query, lane]: the greatest of each lane's weights. [query]: the weights' scale and inverse.
    weight_peaks: View
    weight_scales: View
    inverse_scales: View

    exp_degree = ROUGH_DEGREE

    def key_multiple(self, isa: Isa) -> int:
        return max(isa.lanes, DOT_DEPTH)

    def stage_queries(self, queries: QueryBlock) -> None:
        builder, lanes = queries.builder, queries.builder.isa.lanes
        with queries.each() as (number, position):
            vectors = row_vectors(builder, builder.pointer(self.queries, position), self.depth)
            builder.pointer(self.query_scales, [number]).store(row_scale(builder, vectors))
        with queries.each() as (number, position):
            inverse = 1.0 / builder.pointer(self.query_scales, [number]).load()
            total = builder.variable(builder.constant(I32.of(lanes), 0))
            vectors = row_vectors(builder, builder.pointer(self.queries, position), self.depth)
            for column, _, x in vectors():
                codes = quantized(x, inverse)
                total.value += codes
                store_left(builder, self.staged_queries, [number, column], codes)
            for column in range(round_up(self.depth, lanes), round_up(self.depth, DOT_DEPTH)):
                builder.pointer(self.staged_queries, [number, column]).store(0)
            builder.pointer(self.query_sums, [number]).store(ReduceOp.SUM.across_lanes(total.value))

    def multiply_keys(self, queries: QueryBlock, keys: KeyBlock, packed: PackedKeys) -> None:
        builder, head, lanes = queries.builder, queries.head, queries.builder.isa.lanes
        steps, stride = round_up(self.depth, DOT_DEPTH) // DOT_DEPTH, KEY_PANEL * DOT_DEPTH
        ahead = KEY_BLOCK * steps * DOT_DEPTH
        for starts in key_tiles(builder, keys):
            columns = [Columns(self.keys.key(builder, head, keys.start + s), lanes) for s in starts]
            key_scales = builder.pointer(self.keys.scales, [*head, 0, keys.start + starts[0]])
            for top, height in row_tiles(builder, queries.length):
                left, sums, scales, scores = (
                    builder.row_pointers(view, [top], height)
                    for view in (
                        self.staged_queries,
                        self.query_sums,
                        self.query_scales,
                        self.scores,
                    )
                )
                tile = multiply_tile(builder, left, columns, steps, stride, sums, ahead)
                for row, scale, vectors in zip(scores, scales, tile, strict=True):
                    place, query_scale = row + starts[0], scale.load()
                    for n, vector in enumerate(vectors):
                        scaled = vector.to(F32) * query_scale * (key_scales + n * lanes).load(lanes)
                        (place + n * lanes).store(scaled)
        # Past the block's end, a cache may hold anything.
        with builder.loop(0, keys.padded, lanes) as start:
            loaded = builder.pointer(self.values.scales, [*head, 0, keys.start + start]).load(lanes)
            is_key = lane_numbers(builder, start) < builder.index(keys.length).to(I32)
            builder.pointer(self.value_scales, [start]).store(select(is_key, loaded, 0.0))

    def store_exponentials(
        self, builder: KernelBuilder, query: Index, exponentials: Exponentials
    ) -> None:
        lanes = builder.isa.lanes
        peak = builder.variable(builder.constant(U32.of(lanes), 0))
        for start, vector in exponentials:
            weights = vector * builder.pointer(self.value_scales, [start]).load(lanes)
            builder.pointer(self.scores, [query, start]).store(weights)
            # As unsigned integers, they sort as the floats do, and NaN is above them all.
            peak.value = maximum(peak.value, weights.bitcast(U32))
        builder.pointer(self.weight_peaks, [query]).store(peak.value)

    def multiply_values(self, queries: QueryBlock, keys: KeyBlock, softmax: OnlineSoftmax) -> None:
        builder = queries.builder
        self._quantize_weights(builder, queries.length, keys)
        address = partial(self.values.value, builder, queries.head, keys.start)
        steps = (keys.length + (DOT_DEPTH - 1)) // DOT_DEPTH
        stride = builder.size(self.values.codes.strides[-2])
        for column, columns in value_tiles(builder, softmax.width, address):
            for top, height in row_tiles(builder, queries.length):
                left = builder.row_pointers(self.weights, [top], height)
                tile = multiply_tile(
                    builder, left, columns, steps, stride, prefetch=KEY_BLOCK * softmax.width
                )
                for n, sums in enumerate(tile):
                    scale = builder.pointer(self.weight_scales, [top + n]).load()
                    softmax.merge_outputs(
                        builder, top + n, column, [s.to(F32) * scale for s in sums]
                    )

    def _quantize_weights(self, builder: KernelBuilder, queries: Index, keys: KeyBlock) -> None:
        lanes, levels = builder.isa.lanes, float(U8.limits[1])
        for first, count in query_vectors(builder, self.weight_scales, queries):
            peaks = reduce_lanes(builder, self.weight_peaks, first, count, maximum).bitcast(F32)
            peaks = maximum(peaks, MIN_ROW_PEAK**2)
            builder.pointer(self.weight_scales, [first]).store(peaks * (1 / levels))
            builder.pointer(self.inverse_scales, [first]).store(levels / peaks)
        with builder.loop(0, queries) as query:
            inverse = builder.pointer(self.inverse_scales, [query]).load()
            for starts in key_tiles(builder, keys):
                for start in starts:
                    weights = builder.pointer(self.scores, [query, start]).load(lanes)
                    codes = weights.muladd(inverse, ROUNDER).bitcast(I32)
                    store_left(builder, self.weights, [query, start], codes)
