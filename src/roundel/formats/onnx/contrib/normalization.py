"""Converts the normalizations that have a residual sum or the embedding lookups built in."""

from roundel.formats.onnx.arrays import fill, positions
from roundel.formats.onnx.contrib.registry import (
    contributes,
    expect_shape,
    plus_bias,
    standard,
    standard_node,
)
from roundel.formats.onnx.converters.normalization import layer_norm
from roundel.formats.onnx.registry import OnnxNode
from roundel.ir import DType
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value
from roundel.ops.nn.norm_formulas import inverse_std, mean_square

_NORM = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_EPSILON = {"epsilon": 1e-12}

# onnxruntime's optimizer writes it in opsets from before ONNX had it.
contributes("LayerNormalization", "X Scale B?", _NORM, outputs=3, domain="", widening={})(
    layer_norm
)


@contributes("SimplifiedLayerNormalization", "X scale", _NORM, outputs=2, domain="")
def rms_norm(node: OnnxNode, x: Value, scale: Value) -> list[Value]:
    axes = range(x.resolve_axis(node.get("axis", -1)), x.rank)
    inverse = inverse_std(mean_square(x, axes), node["epsilon"])
    return [x * inverse * scale, inverse]


def _normalize_rows(node: OnnxNode, x: Value, gamma: Value, beta: Value | None) -> list[Value]:
    expect_shape("gamma", gamma, x.shape[-1])
    expect_shape("beta", beta, x.shape[-1])
    norm = standard_node(node, "LayerNormalization", epsilon=node["epsilon"])
    return layer_norm(norm, x, gamma, beta)


def _residual_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    total = plus_bias(x, bias) + skip
    expect(total.rank == x.rank, f"tensor {skip.tensor} has more axes than {x.tensor}")
    return total


@contributes("SkipLayerNormalization", "input skip gamma beta? bias?", _EPSILON, outputs=4)
def skip_layer_norm(
    node: OnnxNode, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None
) -> list[Value]:
    total = _residual_sum(x, skip, bias)
    return [*_normalize_rows(node, total, gamma, beta), total]


@contributes("SkipSimplifiedLayerNormalization", "input skip gamma bias?", _EPSILON, outputs=4)
def skip_rms_norm(
    node: OnnxNode, x: Value, skip: Value, gamma: Value, bias: Value | None
) -> list[Value]:
    expect_shape("gamma", gamma, x.shape[-1])
    total = _residual_sum(x, skip, bias)
    normalized, inverse = rms_norm(node, total, gamma)
    return [normalized, fill(x.coerce(0), inverse.shape), inverse, total]


def _embedded(
    node: OnnxNode,
    ids: list[Value | None],
    tables: list[Value | None],
    parameters: list[tuple[Value, Value] | None],
) -> Value:
    """Sums the rows of words, positions and segments. A quantized table has `parameters`."""
    words = ids[0]
    assert words is not None and tables[0] is not None
    expect_rank(words.tensor, 2)
    expect((ids[2] is None) == (tables[2] is None), "it needs segment ids and their table, or none")
    expect_shape("segment ids", ids[2], *words.shape)
    ids = [words, ids[1] or positions(node.builder, words.shape[1]), ids[2]]
    terms = []
    for indices, table, quantization in zip(ids, tables, parameters, strict=True):
        if indices and table:
            expect_shape("table", table, table.shape[0], tables[0].shape[-1])
            rows = table.take(indices)
            if quantization:
                rows = standard(node, "DequantizeLinear", rows, *quantization)
            terms.append(rows.astype(DType.FLOAT32))
    return sum(terms[1:], terms[0])


def _mask_index(ids: Value, mask: Value | None) -> Value:
    """Returns the number of tokens that the mask keeps in each sequence, or zeros without one."""
    if mask is None:
        return fill(ids.builder.value(0, DType.INT32), ids.shape[:1])
    expect_shape("mask", mask, *ids.shape)
    return mask.equal(1).astype(DType.INT32).sum(1)


@contributes(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "position_ids?",
    {**_EPSILON, "mask_index_type": int},
    outputs=3,
    widening={},
)
def embed_layer_norm(node: OnnxNode, ids: Value, *others: Value) -> list[Value]:
    segments, *tables, gamma, beta, mask, position_ids = others
    total = _embedded(node, [ids, position_ids, segments], [*tables], [None] * 3)
    normalized, *_ = _normalize_rows(node, total, gamma, beta)
    return [normalized.astype(gamma.dtype), _mask_index(ids, mask), total.astype(gamma.dtype)]


@contributes(
    "QEmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "word_scale position_scale segment_scale? gamma_scale beta_scale "
    "word_zero_point position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
    _EPSILON,
    outputs=2,
)
def quantized_embed_layer_norm(node: OnnxNode, ids: Value, *others: Value) -> list[Value]:
    segments, *tables, gamma, beta, mask = others[:7]
    parameters = list(zip(others[7:12], others[12:], strict=True))
    total = _embedded(node, [ids, None, segments], [*tables], [*parameters[:3]])
    gamma = standard(node, "DequantizeLinear", gamma, *parameters[3])
    beta = standard(node, "DequantizeLinear", beta, *parameters[4])
    return [_normalize_rows(node, total, gamma, beta)[0], _mask_index(ids, mask)]
