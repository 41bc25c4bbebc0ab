"""Converts the rotary position embedding (RoPE), which turns pairs of each head's channels."""

from roundel.formats.onnx.arrays import concat
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value, int32s, stack


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotates the first channels of a tensor of rank 4. The tables have an entry for each pair."""
    half, depth = cos.shape[3], x.shape[3]
    fits = must_be_at_most(1, half) and must_be_at_most(2 * half, depth)
    expect(fits, f"a table of {half} angles does not suit heads of {depth}")
    rest = [] if depth == 2 * half else [x.narrow(3, 2 * half, depth - 2 * half)]
    if not interleaved:
        first, second = x.narrow(3, 0, half), x.narrow(3, half, half)
        return concat([first * cos - second * sin, second * cos + first * sin, *rest], 3)

    def for_each_channel(even: Value, odd: Value) -> Value:
        return stack([even, odd], 4).reshape([*even.shape[:3], 2 * half])

    # Swapping within the pairs is one pass, where splitting and joining them would be three.
    pairs = x.narrow(3, 0, 2 * half)
    swapped = pairs.reshape([*x.shape[:3], half, 2]).apply("REVERSE_V2", int32s([4]))
    cosines, sines = for_each_channel(cos, cos), for_each_channel(-sin, sin)
    return concat([pairs * cosines + swapped.reshape(pairs.shape) * sines, *rest], 3)


@converts("RotaryEmbedding")
def rotary_embedding(
    node: OnnxNode, x: Value, cos: Value, sin: Value, places: Value | None = None
) -> Value:
    """The input is [batch, head, token, depth], or [batch, token, channel]."""
    expect_rank(x.tensor, 3, 4)
    if x.rank == 4:
        *leading, depth = x.shape
    else:
        count, channels = node.get("num_heads") or 0, x.shape[2]
        divides = count > 0 and must_equal(channels % count, 0)
        expect(divides, f"{channels} channels are not {count} heads")
        leading, depth = [*x.shape[:2], count], channels // count
    half = (node["rotary_embedding_dim"] or depth) // 2
    if not isinstance(half, int):
        # The whole head is rotated, so the table's width gives its size.
        half = cos.shape[-1]
        depth = 2 * half
    heads = x.reshape([*leading, depth])

    def for_tokens(table: Value) -> Value:
        rows = table.take(places) if places else table
        expect_rank(rows.tensor, 3)
        fits = must_be_at_most(1, half) and must_be_at_most(half, rows.shape[2])
        expect(fits, f"tensor {table.tensor} lacks {half} angles")
        return rows.narrow(2, 0, half).expand_dims(1 if x.rank == 4 else 2)

    turned = rotate(heads, for_tokens(cos), for_tokens(sin), interleaved=bool(node["interleaved"]))
    return turned.reshape(x.shape)
