"""What transformers are made of: weights of few bits, attention and caches."""

import numpy as np
from hypothesis import strategies as st

from roundel.formats.onnx.blockwise import blockwise_constant
from roundel.ir import DType, Symbol, Tensor
from roundel.ir.ggml_blocks import GGML_FORMATS
from roundel.ops.numerics.bcq_grid import snapped_to_grid
from roundel.quantization.dynamic.attention import fake_quantized
from tests.support.cases.common import activations, channel_counts, family, seeds
from tests.support.sketch import F32, Sketch

BLOCK_TYPES = DType.GGML_Q4_0, DType.GGML_Q8_0
#: All that the kernels read.
GGML_TYPES = [dtype for dtype in GGML_FORMATS if dtype is not DType.GGML_Q8_1]
#: The places of a block's float16 numbers, counted in those, where they are not just the first.
_HALVES = {
    **dict.fromkeys((DType.GGML_Q4_1, DType.GGML_Q5_1, DType.GGML_Q4_K, DType.GGML_Q5_K), (0, 1)),
    DType.GGML_Q2_K: (-2, -1),
    DType.GGML_Q3_K: (-1,),
    DType.GGML_Q6_K: (-1,),
}
#: On and around the tiles of rows.
token_counts = st.sampled_from([1, 1, 2, 3, 5, 6, 7, 15, 20])


def tokens_by(sketch, tokens, *rest, dynamic, first=()):
    shape = [*first, Symbol("tokens").dim if dynamic else tokens, *rest]
    return sketch.given(sketch.random(F32, [*first, tokens, *rest]), None, shape)


def block_matrix(sketch, dtype, rows, blocks):
    """Every code occurs, and scales of both signs, a subnormal one among them."""
    stored = sketch.rng.integers(0, 256, (rows * blocks, dtype.bytes_for(32)), np.uint8)
    for place in _HALVES.get(dtype, (0,)):
        scales = stored.view(np.float16)[:, place]
        scales[:] = sketch.rng.normal(size=rows * blocks) / 100
        scales[-1] = 3e-5
    return Tensor(
        "blocks", dtype, (rows, GGML_FORMATS[dtype].block_size * blocks), data=stored.reshape(-1)
    )


@family(F32)
def blockwise_products(draw, dtype):
    sketch, rows, bits = (
        Sketch(draw(seeds), dtype),
        draw(channel_counts),
        draw(st.sampled_from([2, 4, 8])),
    )
    size, blocks = draw(st.sampled_from([32, 32, 64, 96, 16, 7])), draw(st.integers(1, 3))
    depth = size * blocks - draw(st.sampled_from([0, 0, 0, 3]))
    codes = sketch.rng.integers(-128, 128, (rows, depth), np.int8) >> (8 - bits)
    scales, zeros = sketch.rng.standard_normal((2, rows, blocks), np.float32)
    scales = (scales / 100).astype(draw(st.sampled_from([np.float16, np.float32])))
    zeros = draw(st.sampled_from([None, zeros]))
    weights = blockwise_constant("weights", codes, bits, size, scales, zeros)
    x = tokens_by(sketch, draw(token_counts), depth, dynamic=draw(st.booleans()))
    picked = sketch.add("GATHER", weights, sketch.given(np.int32([rows - 1, 0])), dtype=F32)
    if draw(st.booleans()):
        weights = sketch.add("DEQUANTIZE", weights, dtype=F32)
    bias = sketch.operand([rows], constant=True) if draw(st.booleans()) else None
    options = {"fused_activation_function": draw(activations)}
    return sketch.case(sketch.add("FULLY_CONNECTED", x, weights, bias, **options), picked)


@family(F32)
def block_products(draw, dtype):
    sketch, rows, blocks = Sketch(draw(seeds), dtype), draw(channel_counts), draw(st.integers(1, 6))
    weights = block_matrix(sketch, draw(st.sampled_from(GGML_TYPES)), rows, blocks)
    x = tokens_by(sketch, draw(token_counts), weights.shape[1], dynamic=draw(st.booleans()))
    bias = sketch.operand([rows], constant=True) if draw(st.booleans()) else None
    options = {"fused_activation_function": draw(activations)}
    y = sketch.add("FULLY_CONNECTED", x, weights, bias, **options)
    indices = sketch.given(sketch.rng.integers(0, rows, (2, 3), np.int32))
    return sketch.case(sketch.add("MUL", y, y), sketch.add("GATHER", weights, indices, dtype=F32))


def grouped_codes(sketch, x, widths, clusters, bias=None, codes=None):
    """x is [token, column]. `codes` has each group's scales and words, and is random by default."""
    if codes is None:
        planes = int(clusters.prod(axis=1).sum())
        codes = [
            (
                sketch.operand([planes], constant=True),
                sketch.operand([planes, -(-width // 32)], DType.INT32, constant=True),
            )
            for width in widths
        ]
    turned = sketch.add("TRANSPOSE", x, np.int32([1, 0]))
    pieces = [Tensor(f"piece{n}", F32, ()) for n in range(len(widths))]
    operands = [turned, np.int32(widths), np.array(0, np.int32)]
    pieces = sketch.add_all("SPLIT_V", operands, pieces, num_splits=len(widths))
    parts = [
        sketch.add(
            "BCQ_FULLY_CONNECTED",
            piece,
            *code,
            bias if piece is pieces[0] else None,
            clusters,
            weights_hidden_size=width,
        )
        for piece, width, code in zip(pieces, widths, codes, strict=True)
    ]
    return sketch.add("TRANSPOSE", sketch.add("ADD_N", *parts), np.int32([1, 0]))


@family(F32, mixed=True)
def grouped_binary_codes(draw, dtype):
    sketch = Sketch(draw(seeds), dtype)
    cluster = st.tuples(st.integers(1, 5), st.sampled_from([0, 1, 3, 16, 21, 50]))
    clusters = np.int32([(3, 2), *draw(st.lists(cluster, max_size=4))])
    widths = draw(st.lists(st.sampled_from([32, 32, 64, 96, 7]), min_size=1, max_size=3))
    widths.append(draw(channel_counts))
    x = tokens_by(sketch, draw(token_counts), sum(widths), dynamic=draw(st.booleans()))
    bias = sketch.operand([int(clusters[:, 1].sum())], constant=draw(st.booleans()))
    return sketch.case(sketch.add("RELU", grouped_codes(sketch, x, widths, clusters, bias)))


def int8_binary_codes(sketch, tokens, widths, clusters, *, dynamic=False, on_grid=True):
    """Returns a layer with a bias, as the quantizer writes large ones, and lookups in its codes."""
    x = tokens_by(sketch, tokens, sum(widths), dynamic=dynamic)
    rounded = fake_quantized(sketch.value(x).reshape((-1, 32)), -1).reshape((-1, sum(widths)))
    rows, table = int(clusters[:, 1].sum()), Tensor.constant("clusters", clusters)
    picks = sketch.given(np.int32([rows - 1, 0, rows // 2, rows // 3]))
    codes, lookups = [], []
    for width in widths:
        runs = [sketch.rng.random((count, bits), np.float32) for bits, count in clusters]
        scales = np.concatenate([(snapped_to_grid(r) if on_grid else r).ravel() for r in runs])
        binary = sketch.operand([len(scales), width // 32], DType.INT32, constant=True)
        codes.append((Tensor.constant("scales", scales), binary))
        options = {"input_hidden_size": width, "dtype": F32}
        lookups.append(sketch.add("BCQ_GATHER", *codes[-1], picks, table, **options))
    bias = sketch.operand([rows], constant=True)
    return grouped_codes(sketch, rounded.tensor, widths, table, bias, codes), *lookups


@family(F32, mixed=True)
def binary_codes_in_int8(draw, dtype):
    sketch = Sketch(draw(seeds), dtype)
    cluster = st.tuples(st.integers(1, 8), st.sampled_from([1, 3, 16, 21, 50, 530]))
    clusters = np.int32(draw(st.lists(cluster, min_size=1, max_size=4)))
    widths = draw(st.lists(st.sampled_from([32, 64, 96]), min_size=1, max_size=3))
    tokens, dynamic = draw(token_counts), draw(st.booleans())
    return sketch.case(*int8_binary_codes(sketch, tokens, widths, clusters, dynamic=dynamic))


def by_head(sketch, x, heads):
    split = sketch.add("RESHAPE", x, np.int32([x.shape[0], -1, heads, x.shape[2] // heads]))
    return sketch.add("TRANSPOSE", split, np.int32([0, 2, 1, 3]))


def encoder_attention(sketch, batch, tokens, heads, width, *, dynamic=False, mask="padding"):
    """As exporters spell it. Returns its output, with the heads side by side again."""
    q, k, v = (
        by_head(
            sketch, tokens_by(sketch, tokens, heads * width, dynamic=dynamic, first=[batch]), heads
        )
        for _ in range(3)
    )
    scores = sketch.add("BATCH_MATMUL", q, sketch.add("TRANSPOSE", k, np.int32([0, 1, 3, 2])))
    if mask == "padding":
        hidden = tokens_by(sketch, tokens, dynamic=dynamic, first=[batch])
        sketch.values[-1][:, 1::3] = np.finfo(np.float32).min
        spread = sketch.add("RESHAPE", hidden, np.int32([batch, 1, 1, -1]))
        scores = sketch.add("ADD", spread, sketch.add("DIV", scores, np.float32([3])))
    elif mask == "capped":
        scores = sketch.add("MUL", sketch.add("TANH", scores), np.float32([5]))
    mixed = sketch.add("BATCH_MATMUL", sketch.add("SOFTMAX", scores, beta=0.7), v)
    joined = sketch.add("TRANSPOSE", mixed, np.int32([0, 2, 1, 3]))
    return sketch.add("RESHAPE", joined, np.int32([batch, -1, heads * width]))


@family(F32, mixed=True)
def spelled_attention(draw, dtype):
    sketch = Sketch(draw(seeds), dtype)
    sizes = draw(st.integers(1, 2)), draw(token_counts | channel_counts), draw(st.integers(1, 3))
    mask = draw(st.sampled_from(["padding", "padding", "capped", None]))
    width, dynamic = draw(channel_counts), draw(st.booleans())
    return sketch.case(encoder_attention(sketch, *sizes, width, dynamic=dynamic, mask=mask))


def updated_cache(sketch, name, shape, update, start):
    (handle,) = sketch.add_all(
        "VAR_HANDLE", [], [Tensor(name, DType.RESOURCE, ())], shared_name=name
    )
    (before,) = sketch.add_all("READ_VARIABLE", [handle], [Tensor(f"{name}/old", F32, shape)])
    (after,) = sketch.add_all(
        "DYNAMIC_UPDATE_SLICE", [before, update, start], [Tensor(f"{name}/new", F32, shape)]
    )
    sketch.add_all("ASSIGN_VARIABLE", [handle, after], [])
    return after


def cached_attention(sketch, heads, group, tokens, width, room, first, window=None):
    """Grouped queries that attend causally to a cache, which their own keys and values join."""
    start, shape = sketch.given(np.int32([0, 0, first, 0])), (heads, 1, room, width)
    queries = sketch.operand([heads, group, tokens, width])
    keys, values = (
        updated_cache(sketch, name, shape, sketch.operand([heads, 1, tokens, width]), start)
        for name in ("keys", "values")
    )
    positions = sketch.given(np.arange(first, first + tokens, dtype=np.int32)[:, np.newaxis])
    seen = sketch.add("LESS_EQUAL", np.arange(room, dtype=np.int32), positions, dtype=DType.BOOL)
    scores = sketch.add("BATCH_MATMUL", queries, keys, adjoint_rhs=True)
    masked = sketch.add("SELECT_V2", seen, scores, np.float32([-np.inf]), dtype=F32)
    if window:
        oldest = sketch.add("SUB", positions, np.int32([window - 1]))
        recent = sketch.add("LESS_EQUAL", oldest, np.arange(room, dtype=np.int32), dtype=DType.BOOL)
        masked = sketch.add("SELECT_V2", recent, masked, np.float32([-np.inf]), dtype=F32)
    return sketch.add("BATCH_MATMUL", sketch.add("SOFTMAX", masked, beta=0.3), values)


@family(F32, mixed=True)
def attention_to_a_cache(draw, dtype):
    sketch, tokens, first = (
        Sketch(draw(seeds), dtype),
        draw(token_counts),
        draw(st.integers(0, 300)),
    )
    heads, group, room = draw(st.integers(1, 2)), draw(st.integers(1, 4)), first + tokens
    room += draw(st.sampled_from([0, 1, 40]))
    width, window = draw(channel_counts), draw(st.sampled_from([None, None, 1, 20]))
    return sketch.case(cached_attention(sketch, heads, group, tokens, width, room, first, window))
