"""Converts GroupQueryAttention with its KV cache, and the rotary embedding that it may apply."""

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import arange_to, concat, fill, positions, scalar
from roundel.formats.onnx.contrib.attention import HIDDEN, merge_heads, scaled_scores, split_heads
from roundel.formats.onnx.contrib.registry import (
    contributes,
    expect_shape,
    plus,
    refuse_inputs,
    required,
)
from roundel.formats.onnx.converters.rotary import rotate
from roundel.formats.onnx.registry import OnnxNode
from roundel.formats.onnx.values import static_dim, symbolic_elements
from roundel.ir import Dim, DType
from roundel.ir.dims import maximum
from roundel.ops.composite.padding import strided_slice
from roundel.ops.core.checks import expect, expect_one_element, expect_positive, expect_rank
from roundel.ops.core.value import Value, concatenate, where


def _rotate(x: Value, places: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotates the first channels of x [batch, token, head, depth] by `places` [batch, token]."""
    expect_rank(cos.tensor, 2)
    expect_shape("table of sines", sin, *cos.shape)
    cos, sin = (table.take(places).expand_dims(2) for table in (cos, sin))
    return rotate(x, cos, sin, interleaved=interleaved)


@contributes(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    {
        **dict.fromkeys(("interleaved", "is_packed_batching", "num_heads"), 0),
        "rotary_embedding_dim": 0,
        "scale": 1.0,
    },
)
def rotary_embedding(node: OnnxNode, x: Value, places: Value, cos: Value, sin: Value) -> Value:
    expect_rank(x.tensor, 3, 4)
    expect_rank(cos.tensor, 2)
    if rotated := node["rotary_embedding_dim"]:
        expect(0 < rotated <= 2 * static_dim(cos.shape[1]), f"tensor {cos.tensor} is too narrow")
        cos, sin = (strided_slice(table, {1: slice(rotated // 2)}) for table in (cos, sin))
    if x.rank == 4:
        heads = x.moveaxis(1, 2)
    else:
        count = node["num_heads"] or static_dim(x.shape[2]) // (2 * static_dim(cos.shape[1]))
        heads = split_heads(x, count)
    if places.rank < 2:
        expect_one_element(places.tensor)
        first = scalar(places).astype(DType.INT32)
        places = (positions(node.builder, heads.shape[1]) + first).expand_dims(0)
    heads = _rotate(heads, places, cos, sin, interleaved=bool(node["interleaved"]))
    return heads.moveaxis(2, 1) if x.rank == 4 else heads.reshape(x.shape)


def _heads(node: OnnxNode, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    """Returns the queries, keys and values as [batch, token, head, depth]."""
    heads, groups = node["num_heads"], node["kv_num_heads"]
    expect_positive(num_heads=heads, kv_num_heads=groups)
    expect(not heads % groups, f"{heads} heads are not {groups} equal groups")
    if key and value:
        parts = [split_heads(query, heads), split_heads(key, groups), split_heads(value, groups)]
        for part in parts[1:]:
            expect_shape("keys or values", part, *query.shape[:2], groups, parts[0].shape[3])
        return parts
    expect(not (key or value), "it needs both keys and values, or neither")
    packed = split_heads(query, heads + 2 * groups)
    bounds = slice(heads), slice(heads, heads + groups), slice(heads + groups, None)
    return [strided_slice(packed, {2: part}) for part in bounds]


def _cache_positions(total: Value, past: Dim) -> Value:
    """Numbers the rows of the new cache. One that the caller sized in advance does not grow."""
    expect_one_element(total.tensor)
    (length,) = symbolic_elements(total)
    if length is not None:
        return positions(total.builder, maximum(length, past))
    return arange_to(scalar(total).astype(DType.INT32).maximum(total.builder.dim_value(past)))


def _updated_cache(past: Value | None, new: Value, starts: Value, places: Value) -> Value:
    """Returns each sequence's first `starts` past rows, then its new rows, and then zeros."""
    batch, groups, tokens, depth = new.shape
    if past:
        expect_rank(past.tensor, 4)
        expect_shape("past state", past, batch, groups, past.shape[2], depth)
    zeros = fill(new.coerce(0), [batch, groups, 1, depth])
    rows = concat([*filter(None, [past]), new, zeros], 2)
    old, count = map(new.builder.dim_value, (past.shape[2] if past else 0, tokens))
    sources = where(places < starts, places, old + (places - starts).minimum(count))
    return rows.apply("GATHER", sources, axis=2, batch_dims=1)


def _repeated(x: Value, heads: Dim) -> Value:
    batch, groups, tokens, depth = x.shape
    if groups == heads:
        return x
    spread = x.expand_dims(2).broadcast_to([batch, groups, heads // groups, tokens, depth])
    return spread.reshape([batch, heads, tokens, depth])


def _softmax(scores: Value, sinks: Value | None) -> Value:
    """A sink is one more score for each head, whose probability goes to no value."""
    if sinks is None:
        return scores.apply("SOFTMAX")
    column = sinks.reshape([-1, 1, 1]).broadcast_to([*scores.shape[:3], 1])
    return strided_slice(concatenate([column, scores], 3).apply("SOFTMAX"), {3: slice(1, None)})


@contributes(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? k_norm_weight? "
    "query_seqlens?",
    {
        **dict.fromkeys(("num_heads", "kv_num_heads"), required(int)),
        **dict.fromkeys(("scale", "softcap"), 0.0),
        **dict.fromkeys(("do_rotary", "rotary_interleaved", "smooth_softmax", "qk_output"), 0),
        **dict.fromkeys(("kv_cache_bit_width", "sliding_window_cache"), 0),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
        **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), float),
        "causal": 1,
        "local_window_size": -1,
    },
    outputs=4,
)
def grouped_attention(node: OnnxNode, query: Value, *others: Value | None) -> list[Value]:
    key, value, past_key, past_value, last, total, cos, sin, position_ids, bias, sinks = others[:11]
    unsupported = "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"
    refuse_inputs(**dict(zip(unsupported, others[11:], strict=True)))
    if node["sliding_window_cache"] or node.output_count > 3:
        raise UnsupportedError("with a sliding cache or the output `output_qk`")
    assert last is not None and total is not None
    expect((past_key is None) == (past_value is None), "it needs both past states, or neither")
    queries, keys, values = _heads(node, query, key, value)
    batch, tokens, heads, _ = queries.shape
    expect_shape("seqlens_k", last.ravel(), batch)
    last = last.astype(DType.INT32).reshape([batch, 1])
    # A first prompt may be padded on the right, and then starts at 0 all the same.
    starts = (last + 1 - node.builder.dim_value(tokens)).maximum(0)
    own = starts + positions(node.builder, tokens)
    if node["do_rotary"]:
        expect(cos and sin, "do_rotary needs `cos_cache` and `sin_cache`")
        assert cos is not None and sin is not None
        queries, keys = (
            _rotate(x, position_ids or own, cos, sin, interleaved=bool(node["rotary_interleaved"]))
            for x in (queries, keys)
        )
    places = _cache_positions(total, past_key.shape[2] if past_key else 0)
    keys = _updated_cache(past_key, keys.moveaxis(1, 2), starts, places)
    values = _updated_cache(past_value, values.moveaxis(1, 2), starts, places)

    newest = (own.minimum(last) if node["causal"] else last).expand_dims(1).expand_dims(3)
    is_hidden = places > newest
    if (window := node["local_window_size"]) >= 0:
        is_hidden |= places < newest + (1 - window)
    scores = scaled_scores(node, queries.moveaxis(1, 2), _repeated(keys, heads))
    if cap := float(node["softcap"]):
        scores = (scores / cap).apply("TANH") * cap
    if bias and bias.shape[-1] != places.size:
        bias = bias.take(places.minimum(node.builder.dim_value(bias.shape[-1] - 1)), 3)
    expect_shape("head_sink", sinks, heads)
    sinks = sinks or (scores.coerce(0.0) if node["smooth_softmax"] == 1 else None)
    probabilities = _softmax(plus(scores, bias) + where(is_hidden, HIDDEN, 0.0), sinks)
    return [merge_heads(probabilities.matmul(_repeated(values, heads))), keys, values]
