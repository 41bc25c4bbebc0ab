"""Converts the rotary position embedding (RoPE), which turns pairs of each head's channels."""

from roundel.formats.onnx.arrays import concat
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.ops.composite.padding import strided_slice
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value, int32s, stack


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotates the first channels of a tensor of rank 4. The tables have an entry for each pair."""
    half, depth = static_dim(cos.shape[3]), static_dim(x.shape[3])
    expect(0 < 2 * half <= depth, f"a table of {half} angles does not suit heads of {depth}")
    rest = strided_slice(x, {3: slice(2 * half, None)})
    if not interleaved:
        first, second = (strided_slice(x, {3: slice(n, n + half)}) for n in (0, half))
        return concat([first * cos - second * sin, second * cos + first * sin, rest], 3)

    def for_each_channel(even: Value, odd: Value) -> Value:
        return stack([even, odd], 4).reshape([*even.shape[:3], 2 * half])

    # Swapping within the pairs is one pass, where splitting and joining them would be three.
    pairs = strided_slice(x, {3: slice(2 * half)})
    swapped = pairs.reshape([*x.shape[:3], half, 2]).apply("REVERSE_V2", int32s([4]))
    cosines, sines = for_each_channel(cos, cos), for_each_channel(-sin, sin)
    return concat([pairs * cosines + swapped.reshape(pairs.shape) * sines, rest], 3)


@converts("RotaryEmbedding")
def rotary_embedding(
    node: OnnxNode, x: Value, cos: Value, sin: Value, places: Value | None = None
) -> Value:
    """The input is [batch, head, token, depth], or [batch, token, channel]."""
    expect_rank(x.tensor, 3, 4)
    heads = x
    if x.rank == 3:
        count, channels = node.get("num_heads") or 0, static_dim(x.shape[2])
        expect(count > 0 and not channels % count, f"{channels} channels are not {count} heads")
        heads = x.reshape([*x.shape[:2], count, channels // count])
    half = (node["rotary_embedding_dim"] or static_dim(heads.shape[3])) // 2

    def for_tokens(table: Value) -> Value:
        rows = table.take(places) if places else table
        expect_rank(rows.tensor, 3)
        expect(0 < half <= static_dim(rows.shape[2]), f"tensor {table.tensor} lacks {half} angles")
        return strided_slice(rows, {2: slice(half)}).expand_dims(1 if x.rank == 4 else 2)

    turned = rotate(heads, for_tokens(cos), for_tokens(sin), interleaved=bool(node["interleaved"]))
    return turned.reshape(x.shape)
