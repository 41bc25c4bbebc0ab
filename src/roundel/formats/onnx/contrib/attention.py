"""Converts Attention, QAttention and MultiHeadAttention to products around a softmax.

The compiler fuses that pattern into its attention kernel. Heads are [batch, head, token, depth].
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import concat, positions, reshape_exactly
from roundel.formats.onnx.contrib.dynamic import scaled_matmul
from roundel.formats.onnx.contrib.registry import (
    contributes,
    expect_shape,
    plus,
    refuse_inputs,
    required,
)
from roundel.formats.onnx.converters.matrices import dense
from roundel.formats.onnx.registry import OnnxNode
from roundel.formats.onnx.values import static_dim
from roundel.ir import Dim, DType
from roundel.ops.composite.padding import strided_slice
from roundel.ops.core.checks import expect, expect_positive, expect_rank
from roundel.ops.core.value import Value, stack, where

#: What is added to the score of a key that a query may not see.
HIDDEN = float(np.finfo(np.float32).min)
_ATTRIBUTES = {
    "num_heads": required(int),
    "mask_filter_value": -10000.0,
    "scale": 0.0,
    "unidirectional": 0,
}
_PROJECTING = {**_ATTRIBUTES, "do_rotary": 0, "past_present_share_buffer": 0}


def split_heads(x: Value, heads: int) -> Value:
    """Takes [batch, token, channel] to [batch, token, head, depth]."""
    expect_rank(x.tensor, 3)
    expect_positive(num_heads=heads)
    depth, rest = divmod(static_dim(x.shape[2]), heads)
    expect(depth and not rest, f"tensor {x.tensor} does not divide into {heads} heads")
    return x.reshape([*x.shape[:2], heads, depth])


def scaled_scores(node: OnnxNode, queries: Value, keys: Value) -> Value:
    scale = float(node["scale"] or static_dim(queries.shape[3]) ** -0.5)
    return queries.matmul(keys, transpose_b=True) * scale


def merge_heads(x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return x.moveaxis(1, 2).reshape([batch, tokens, heads * depth])


def _kept_keys(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    """Returns which keys are no padding, from ones and zeros or from each sequence's bounds."""
    mask = mask.astype(DType.INT32)
    if mask.rank in (2, 3):
        expect_shape("mask", mask, batch, *[queries] * (mask.rank - 2), keys)
        return (mask.expand_dims(1) if mask.rank == 2 else mask).expand_dims(1) > 0
    if mask.rank != 1:
        raise UnsupportedError(f"with a mask of rank {mask.rank}")
    position = positions(mask.builder, keys)
    if mask.size != 2 * batch:
        return position < reshape_exactly(mask, [batch, 1, 1, 1])
    bounds = mask.reshape([2, batch]).unstack(0)
    ends, starts = (reshape_exactly(bound, [batch, 1, 1, 1]) for bound in bounds)
    return (position < ends) & ~(position < starts)


def _attend(
    node: OnnxNode, heads: list[Value], past: Dim, mask: Value | None, bias: Value | None
) -> Value:
    """The first `past` keys come before the first query."""
    queries, keys, values = heads
    (batch, count, tokens, depth), total = queries.shape, keys.shape[2]
    expect_shape("keys", keys, batch, count, total, depth)
    expect_shape("values", values, batch, count, total, values.shape[3])
    penalty = None
    if mask:
        kept = _kept_keys(mask, batch, tokens, total)
        penalty = where(kept, 0.0, float(node["mask_filter_value"]))
    if node["unidirectional"]:
        last = positions(node.builder, tokens) + node.builder.dim_value(past)
        is_later = positions(node.builder, total) > last.expand_dims(1)
        penalty = where(is_later, HIDDEN, penalty or 0.0)
    if bias:
        expect_rank(bias.tensor, 4)
    scores = plus(plus(scaled_scores(node, queries, keys), bias), penalty)
    return merge_heads(scores.apply("SOFTMAX").matmul(values))


def _after_past(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    expect_rank(past.tensor, 4)
    expect_shape("past state", past, *new.shape[:2], past.shape[2], new.shape[3])
    return concat([past, new], 2)


def _columns(x: Value, columns: slice) -> Value:
    return strided_slice(x, {x.rank - 1: columns})


def _self_attention(
    node: OnnxNode,
    weights: Value,
    project: Callable[[slice], Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
) -> list[Value]:
    """`project` multiplies the input by some columns of the weights, and adds their bias."""
    for name in ("do_rotary", "past_present_share_buffer"):
        if node[name]:
            raise UnsupportedError(f"with {name}=1")
    expect_rank(weights.tensor, 2)
    total = static_dim(weights.shape[1])
    sizes = node.get("qkv_hidden_sizes") or [total // 3] * 3
    expect(
        len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == total,
        f"tensor {weights.tensor} does not divide into queries, keys and values",
    )
    ends = list(accumulate(sizes))
    queries, keys, values = (
        split_heads(project(slice(end - size, end)), node["num_heads"]).moveaxis(1, 2)
        for size, end in zip(sizes, ends, strict=True)
    )
    if past:
        expect(past.rank == 5 and past.shape[0] == 2, f"tensor {past.tensor} is no past state")
        keys, values = map(_after_past, past.unstack(0), (keys, values))
    output = _attend(node, [queries, keys, values], past.shape[3] if past else 0, mask, bias)
    return [output, stack([keys, values], 0)] if node.output_count > 1 else [output]


@contributes(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
    {**_PROJECTING, "qkv_hidden_sizes": list[int], "rotary_embedding_dim": int},
    outputs=2,
)
def attention(
    node: OnnxNode, x: Value, weights: Value, bias: Value | None, *others: Value | None
) -> list[Value]:
    def project(columns: slice) -> Value:
        matrix = _columns(weights, columns).transpose([1, 0])
        return dense(x, matrix, bias and _columns(bias, columns))

    expect_shape("bias", bias, weights.shape[-1])
    return _self_attention(node, weights, project, *others[:3])


@contributes(
    "QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? "
    "past?",
    _PROJECTING,
    outputs=2,
)
def quantized_attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value,
    scale: Value,
    weight_scales: Value,
    *others: Value | None,
) -> list[Value]:
    mask, zero, weight_zeros, past = others

    def project(columns: slice) -> Value:
        def part(parameter: Value) -> Value:
            if parameter.size == 1:
                return parameter
            expect_shape("parameter", parameter, weights.shape[1])
            return _columns(parameter, columns)

        zeros = weight_zeros and part(weight_zeros)
        matrix = _columns(weights, columns)
        return scaled_matmul(node, x, matrix, scale, part(weight_scales), zero, zeros, part(bias))

    return _self_attention(node, weights, project, mask, past, None)


def _separate_heads(
    heads: int, query: Value, key: Value | None, value: Value | None
) -> list[Value]:
    """Returns the queries, keys and values as [batch, token, head, depth], however they come."""
    if key is None:
        expect_shape("packed input", query, *query.shape[:2], heads, 3, query.shape[-1])
        return query.unstack(3)
    if value is None:
        expect_shape("packed keys and values", key, *key.shape[:2], heads, 2, key.shape[-1])
        return [split_heads(query, heads), *key.unstack(3)]
    if key.rank == value.rank == 4:
        return [split_heads(query, heads), key.moveaxis(1, 2), value.moveaxis(1, 2)]
    return [split_heads(x, heads) for x in (query, key, value)]


@contributes(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length? cache_indirection?",
    _ATTRIBUTES,
    outputs=4,
)
def multi_head_attention(
    node: OnnxNode, query: Value, key: Value | None, value: Value | None, *others: Value | None
) -> list[Value]:
    bias, mask, score_bias, past_key, past_value, past_length, beams = others
    refuse_inputs(past_sequence_length=past_length, cache_indirection=beams)
    if node.output_count > 3:
        raise UnsupportedError("with the output `qk`")
    expect((past_key is None) == (past_value is None), "it needs both past states, or neither")
    parts = _separate_heads(node["num_heads"], query, key, value)
    if bias:
        sizes = [static_dim(part.shape[2] * part.shape[3]) for part in parts]
        expect_shape("bias", bias, sum(sizes))
        # Keys and values that come as heads are cached ones, which have their bias already.
        for n in range(1 if key and key.rank == 4 else 3):
            offsets = bias.narrow(0, sum(sizes[:n]), sizes[n])
            parts[n] += offsets.reshape(parts[n].shape[2:])
    queries, keys, values = (part.moveaxis(1, 2) for part in parts)
    keys, values = _after_past(past_key, keys), _after_past(past_value, values)
    past = past_key.shape[2] if past_key else 0
    return [_attend(node, [queries, keys, values], past, mask, score_bias), keys, values]
