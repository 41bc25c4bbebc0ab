"""Cases of the ONNX operators that transformers use: norms, embeddings and attention."""

from typing import Any

import numpy as np

from operators.catalog import Case, Draw, cases
from operators.onnx_graphs import MICROSOFT, Constant, node
from operators.onnx_layers import SIGNED_ZERO, UNSIGNED_ZERO, byte_weights, weights


@cases("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
@cases("SkipLayerNormalization SkipSimplifiedLayerNormalization")
@cases("LayerNormalization", "narrow")
def normalization(draw: Draw, op: str, variant: str = "") -> Case:
    width = draw.between(3, 24) if variant else draw.width()
    x, gamma = draw.normal(1, *draw.shape(1, 0.5 / width), width), weights(draw, width)
    if op.startswith("Skip"):
        return node(op, x, draw.normal(*x.shape), gamma, domain=MICROSOFT)
    return node(op, x, gamma, version=23 if op == "RMSNormalization" else 21)


@cases("EmbedLayerNormalization QEmbedLayerNormalization")
def embedding(draw: Draw, op: str) -> Case:
    tokens, width = draw.tokens(), draw.width()
    ids = draw.integers(0, 1000, 1, tokens, dtype=np.int32)
    make = byte_weights if op.startswith("Q") else weights
    tables = make(draw, 1000, width), make(draw, tokens, width), None
    operands: list[Any] = [ids, None, *tables, make(draw, width), make(draw, width)]
    if op.startswith("Q"):
        operands.append(None)
        for each in (0.01, SIGNED_ZERO):
            operands += [each, each, None, each, each]
    return node(op, *operands, outputs=2, domain=MICROSOFT)


def _heads(draw: Draw) -> tuple[int, int, int]:
    """Returns the numbers of heads, tokens and features in a head."""
    return draw.by_size(2, 8, 6), draw.tokens(), draw.by_size(16, 64, 40)


@cases("Attention", "full causal decoding")
def attention(draw: Draw, op: str, variant: str) -> Case:
    heads, tokens, width = _heads(draw)
    query = draw.normal(1, heads, 1 if variant == "decoding" else tokens, width)
    keys, values = (draw.normal(1, heads, tokens, width) for _ in range(2))
    return node(op, query, keys, values, is_causal=int(variant == "causal"), version=23)


@cases("Attention", "projecting")
@cases("GroupQueryAttention MultiHeadAttention QAttention")
def fused_attention(draw: Draw, op: str, variant: str = "") -> Case:
    heads, tokens, width = _heads(draw)
    hidden = heads * width
    x, bias = draw.normal(1, tokens, hidden), weights(draw, 3 * hidden)
    common: dict[str, Any] = {"num_heads": heads, "domain": MICROSOFT}
    if op == "Attention":
        return node(op, x, weights(draw, hidden, 3 * hidden), bias, **common)
    if op == "QAttention":
        x, matrix = draw.values("uint8", *x.shape), byte_weights(draw, hidden, 3 * hidden)
        return node(op, x, matrix, bias, 0.02, 0.002, None, UNSIGNED_ZERO, SIGNED_ZERO, **common)
    if op == "MultiHeadAttention":
        return node(op, x, draw.normal(*x.shape), draw.normal(*x.shape), **common)
    keys, values = (draw.normal(1, tokens, hidden // 2) for _ in range(2))
    lengths = np.array([tokens - 1], np.int32), Constant(np.array(tokens, np.int32))
    operands = x, keys, values, None, None, *lengths
    return node(op, *operands, outputs=3, kv_num_heads=heads // 2, **common)


@cases("RotaryEmbedding", "halves interleaved")
def rotation(draw: Draw, op: str, variant: str) -> Case:
    heads, tokens, width = _heads(draw)
    tables = (Constant(draw.normal(tokens, width // 2)) for _ in range(2))
    operands = draw.normal(1, heads, tokens, width), *tables, np.arange(tokens)[None]
    return node(op, *operands, interleaved=int(variant == "interleaved"), version=23)


@cases("MatMulNBits")
def low_bit_product(draw: Draw, op: str) -> Case:
    blocks, columns = draw.width() // 32 + 1, draw.width()
    packed = Constant(draw.integers(0, 256, columns, blocks, 16, dtype=np.uint8))
    operands = draw.normal(draw.tokens(), 32 * blocks), packed, weights(draw, columns, blocks)
    return node(op, *operands, K=32 * blocks, N=columns, bits=4, block_size=32, domain=MICROSOFT)


@cases("GatherBlockQuantized")
def low_bit_gather(draw: Draw, op: str) -> Case:
    blocks = draw.width() // 32 + 1
    packed = Constant(draw.integers(0, 256, 1000, 16 * blocks, dtype=np.uint8))
    operands = packed, draw.integers(0, 1000, draw.tokens()), weights(draw, 1000, blocks)
    return node(op, *operands, bits=4, block_size=32, domain=MICROSOFT)
