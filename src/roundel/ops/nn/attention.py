"""Declares rotary position embedding (RoPE), and one decoding step of attention with a KV cache."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from math import sqrt

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ir.guards import must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    INDEX_TYPES,
    QUANTIZED_TYPES,
    expect,
    expect_equal,
    expect_quantized,
    expect_rank,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.fused_activation import requantize, without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.shapes import must_broadcast_to
from roundel.ops.core.traits import Forms
from roundel.ops.core.value import Value, concatenate, int32s
from roundel.ops.numerics.fixed_point import Multiplier, wrap32
from roundel.ops.recurrent.projection import Projection
from roundel.ops.recurrent.sequence import expect_distinct_states


class RopeMode(IntEnum):
    """Says which entries of a row RoPE rotates together."""

    #: Those half a row apart.
    GPT_NEOX = 0
    #: Neighbours.
    GPT_J = 1


def rotate_half(x: Array, pairing: RopeMode) -> Array:
    if pairing is RopeMode.GPT_NEOX:
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([-second, first], axis=-1)
    return np.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)


@operator("ROPE", options="RoPEOptions")
class Rope(Operator):
    """Rotates pairs along the last axis of x, by tables that broadcast over its other axes."""

    x: Tensor
    sines: Tensor
    cosines: Tensor
    mode: RopeMode = RopeMode.GPT_NEOX

    signatures = tuple((dtype,) for dtype in (DType.FLOAT32, *QUANTIZED_TYPES))
    quantized_forms = Forms.ONE

    def check(self) -> None:
        x = self.x
        expect_rank(x, 1, MAX_RANK)
        expect(
            require_static(x.shape[-1]) % 2 == 0, f"the rows of tensor {x} do not divide into pairs"
        )
        for table in (self.sines, self.cosines):
            expect_rank(table, 1, x.rank)
            expect_equal("the last dimension", x, x.shape[-1], table, table.shape[-1])
            lengths = zip(table.shape, x.shape[-table.rank :], strict=True)
            expect(
                all(must_broadcast_to(own, wanted) for own, wanted in lengths),
                f"tensor {table} does not broadcast to {x}",
            )
        if x.dtype is not DType.FLOAT32:
            expect_quantized(x, self.sines, self.cosines, self.output)
            self.multipliers()

    def multipliers(self) -> list[Multiplier]:
        """Returns the requantization multipliers of the sine term, the cosine term and their sum.

        The terms are summed with four extra bits, or fewer if that could overflow 32 bits.
        """
        tables = self.sines, self.cosines
        factors = [16 * self.x.scale * table.scale / self.output.scale for table in tables]
        largest_product = min(2 ** (16 * self.x.dtype.numpy.itemsize), 2**31)
        excess = sum(factors) * largest_product / 2**30
        if excess <= 1:
            return [*map(Multiplier.of, factors), Multiplier.shift(4)]
        return [*(Multiplier.of(f / excess) for f in factors), Multiplier.of(excess / 16)]

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array, sines: Array, cosines: Array) -> Array:
        x = without_zero_point(x, self.x)
        sine_term = rotate_half(x, self.mode) * without_zero_point(sines, self.sines)
        cosine_term = x * without_zero_point(cosines, self.cosines)
        if self.x.dtype is DType.FLOAT32:
            return np.asarray(cosine_term + sine_term, np.float32)
        of_sines, of_cosines, whole = self.multipliers()
        sums = of_sines.apply(wrap32(sine_term)) + of_cosines.apply(wrap32(cosine_term))
        return requantize(sums, whole, self.output)

    def decompose(self, x: Value, sines: Value, cosines: Value) -> list[Value]:
        """x * cos + (each entry's partner, negated for the first of a pair) * sin"""
        widths = [value.shape[-1] for value in (x, sines, cosines) if value.rank]
        width = next((dim for dim in widths if isinstance(dim, int)), None)
        if not width or width % 2:
            raise UnsupportedError("with a dynamic last dimension")
        entries = np.arange(width)
        if self.mode is RopeMode.GPT_NEOX:
            partners = np.roll(entries, width // 2)
            first_half, second_half = x.split(2, -1)
            swapped = concatenate([second_half, first_half], -1)
        else:
            partners = entries ^ 1
            swapped = x.apply("GATHER", int32s(partners), axis=-1)
        signs = np.sign(entries - partners).astype(np.float32)
        signed_sines = sines * signs if sines.array is None else sines.array * signs
        return [x * cosines + swapped * signed_sines]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.broadcasting(self, 3, self.x)


#: A step attends to the caches in whole blocks of this many rows, and leaves the rest to its mask.
CACHE_BLOCK = 32


@operator("ATTENTION", options="AttentionOptions")
class Attention(Operator):
    """Self-attention with rotary positions for one token, whose key and value join the caches."""

    x: Tensor
    query_weights: Tensor
    key_weights: Tensor
    value_weights: Tensor
    output_weights: Tensor
    cosines: Tensor
    sines: Tensor
    #: Added to the score of each position.
    mask: Tensor
    #: Each is [1, position, head, entry].
    keys: Tensor
    values: Tensor
    position: Tensor

    signatures = tuple(
        (DType.FLOAT32, *[weights] * 4, *[DType.FLOAT32] * 5, INDEX_TYPES, DType.FLOAT32)
        for weights in (DType.FLOAT32, DType.INT8)
    )
    state_inputs = ("keys", "values")
    promotes_state = True

    @property
    def q_proj(self) -> Projection:
        return Projection(self.x, (self.query_weights,))

    @property
    def kv_proj(self) -> Projection:
        """The key and value projection. In grouped-query attention it has fewer heads."""
        return Projection(self.x, (self.key_weights, self.value_weights))

    @property
    def o_proj(self) -> Projection:
        return Projection(self.x, (self.output_weights,))

    @property
    def positions(self) -> int:
        """The number of positions that both the KV cache and the mask have room for."""
        return min(require_static(self.keys.shape[1]), require_static(self.mask.size))

    @property
    def fault(self) -> Fault:
        """The error for a position outside the KV cache. It takes the position."""
        return Fault(
            f"tensor {quoted(self.position)} holds position {{0}}, "
            f"but the caches and the mask have room for {self.positions}",
            remedy=f"keep positions from 0 to below {self.positions}",
        )

    def check(self) -> None:
        x, keys = self.x, self.keys
        expect_rank(x, 1, MAX_RANK)
        expect_rank(keys, 4)
        expect_rank(self.mask, 1, MAX_RANK)
        expect_distinct_states([keys, self.values])
        batch, _, heads, width = map(require_static, keys.shape)
        expect_rank(self.values, 4)
        expect(
            all(map(must_equal, keys.shape, self.values.shape)),
            f"tensors {keys} and {self.values} differ in shape",
        )
        expect(batch == 1, f"tensor {keys} should hold one sequence")
        expect(width % 2 == 0, f"the heads of tensor {keys} do not divide into pairs")
        for tensor in (x, self.mask):
            expect(
                require_static(tensor.size) == tensor.shape[-1],
                f"tensor {tensor} should be one row",
            )
        expect(
            must_equal(self.position.size, 1),
            f"tensor {self.position} should have one element",
        )
        expect(
            heads * width > 0 and require_static(x.size) % (heads * width) == 0,
            f"the model's width in tensor {x} does not divide among the heads of tensor {keys}",
        )
        for table in (self.cosines, self.sines):
            expect_equal("the head size", keys, width, table, table.size)
        for product in (self.q_proj, self.kv_proj, self.o_proj):
            product.check()
            product.expect_depth(x, x.size)
        for product in (self.q_proj, self.o_proj):
            product.expect_one_per_unit(x)
        expect_equal("the heads' width", self.key_weights, self.kv_proj.units, keys, heads * width)

    def infer(self) -> InferredShape:
        return self.x.shape

    def macs(self) -> Dim:
        weights = self.q_proj.size + self.kv_proj.size + self.o_proj.size
        return weights + 2 * self.positions * self.x.size

    def evaluate(self, *arrays: Array) -> Array:
        return self.step(arrays, (self.q_proj, self.kv_proj, self.o_proj), _attend)

    def step(
        self,
        arrays: Sequence[Array],
        projections: Sequence[Projection],
        attend: Callable[..., Array],
    ) -> Array:
        """Updates the KV cache and attends to it. `attend` takes what `_attend` does."""
        q_proj, kv_proj, o_proj = projections
        x, *_, cosines, sines, mask, keys, values, place = arrays
        weights = dict(zip(self.node.operands, arrays, strict=True))
        position = place.item()
        if not 0 <= position < self.positions:
            raise self.fault.error(position)
        heads, width = keys.shape[2:]
        query = q_proj.apply(x.reshape(1, -1), weights).reshape(heads, -1, width)
        key, value = kv_proj.apply(x.reshape(1, -1), weights).reshape(2, heads, width)
        query, keys[0, position] = (
            row * cosines.reshape(-1) + rotate_half(row, RopeMode.GPT_NEOX) * sines.reshape(-1)
            for row in (query, key)
        )
        values[0, position] = value
        attended = min(ceil_div(position + 2, CACHE_BLOCK) * CACHE_BLOCK, self.positions)
        cached = (rows[: self.positions] for rows in (keys[0], values[0], mask.reshape(-1)))
        mixed = attend(query, *cached, attended)
        return o_proj.apply(mixed.reshape(1, -1), weights).astype(np.float32).reshape(x.shape)


def _attend(query: Array, keys: Array, values: Array, mask: Array, attended: int) -> Array:
    """Computes scaled dot-product attention to the first `attended` positions of the KV cache.

    Queries are [head, group, entry], and the caches are [position, head, entry].
    """
    scores = (
        np.einsum("hge,phe->hgp", query, keys[:attended]) / sqrt(query.shape[-1]) + mask[:attended]
    )
    probabilities = np.exp(scores - scores.max(axis=2, keepdims=True))
    probabilities /= probabilities.sum(axis=2, keepdims=True)
    return np.asarray(np.einsum("hgp,phe->hge", probabilities, values[:attended]))
