"""onnxruntime's attention operators give its results, with every kind of mask and cache."""

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import run_stages_as_declared
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.formats.onnx.contrib.comparing import (
    Fed,
    assert_matches,
    assert_refused,
    floats,
    integers,
    scales,
    weights,
)
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session

X, W, B = Fed(floats(2, 3, 8), "bs"), floats(8, 24) / 3, floats(24)
KEYS, VALUES = (Fed(floats(2, 4, 8), "bk") for _ in range(2))
PADDING = Fed(np.int32([[1, 1, 0], [0, 1, 1]]), "bs")
PAST = Fed(floats(2, 2, 2, 5, 4), ".b.p")
HEADS = [Fed(floats(2, 2, 5, 4), "b.p") for _ in range(2)]
COS, SIN = floats(16, 8), floats(16, 8)
QUANTIZED = Fed(integers(np.uint8, 2, 3, 8), "bs"), weights(np.int8, 8, 24), B, Fed(scales())


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Attention", [X, W, B], {"scale": 0.3}),
        ("Attention", [X, W, B, PADDING], {"mask_filter_value": -3.0}),
        ("Attention", [X, W, B, Fed(np.int32([3, 1]), "b")], {"native": True}),
        ("Attention", [Fed(X.array), W, B, Fed(np.int32([3, 2, 1, 0]))], {}),
        ("Attention", [X, W, B, Fed(np.int32(floats(2, 3, 3) > -1), "bss")], {}),
        ("Attention", [X, W, B, None, PAST], {"unidirectional": 1, "outputs": 2}),
        ("Attention", [X, W, B, None, None, Fed(floats(1, 2, 3, 3))], {}),
        ("Attention", [X, W, B], {"qkv_hidden_sizes": [6, 6, 12]}),
        ("QAttention", [*QUANTIZED, scales(24) / 4, PADDING, Fed(integers(np.uint8))], {}),
        (
            "QAttention",
            [*QUANTIZED, scales() / 4, None, np.uint8(120), np.int8(3), PAST],
            {"unidirectional": 1, "outputs": 2},
        ),
        ("MultiHeadAttention", [X, KEYS, VALUES, B], {}),
        ("MultiHeadAttention", [X, X, X, None, PADDING, Fed(floats(2, 1, 3, 3))], {}),
        ("MultiHeadAttention", [X, KEYS, VALUES, None, Fed(np.int32([4, 2]))], {}),
        ("MultiHeadAttention", [X, *HEADS, B], {}),
        (
            "MultiHeadAttention",
            [X, X, X, B, None, None, *HEADS],
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_attention(op, operands, attributes, tmp_path):
    assert_matches(tmp_path, f"ms.{op}", *operands, num_heads=2, **attributes)


@pytest.mark.parametrize(
    ("x", "places", "attributes"),
    [
        (floats(2, 3, 32), np.int64([[0, 1, 2], [7, 9, 4]]), {}),
        (floats(2, 2, 3, 16), np.int64([5]), {"interleaved": 1}),
        (floats(1, 3, 40), np.int64([[3, 1, 2]]), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(x, places, attributes, tmp_path):
    assert_matches(tmp_path, "ms.RotaryEmbedding", Fed(x, "b"), Fed(places), COS, SIN, **attributes)


def step(tokens, past, lengths, total, *, packed=False):
    """The inputs for four heads of 16 in two groups. `lengths` include the new tokens."""
    batch = len(lengths)
    parts = [Fed(floats(batch, tokens, n), "bs") for n in ((128,) if packed else (64, 32, 32))]
    caches = [Fed(floats(batch, 2, past, 16), "b.p") for _ in range(2)]
    sizes = Fed(np.int32(lengths) - 1, "b"), Fed(np.array(total, np.int32))
    return [*parts, *[None] * (3 - len(parts)), *caches, *sizes]


GROUPS = {"num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        (step(3, 0, [3, 3], 3), {"scale": 0.1}),
        (step(1, 4, [5, 3], 5, packed=True), {"softcap": 2.0}),
        (step(1, 9, [4, 6], 6), {"smooth_softmax": 1}),
        (step(3, 4, [7], 7), {"local_window_size": 2}),
        ([*step(3, 2, [5], 5), COS, SIN], {"do_rotary": 1, "rotary_interleaved": 1}),
        ([*step(1, 4, [5, 2], 5), COS, SIN, Fed(np.int64([[9], [3]]))], {"do_rotary": 1}),
        ([*step(1, 6, [5], 5), None, None, None, Fed(floats(1, 4, 1, 5)), floats(4)], {}),
    ],
)
def test_group_query_attention(operands, attributes, tmp_path):
    assert_matches(tmp_path, "ms.GroupQueryAttention", *operands, outputs=3, **GROUPS, **attributes)


def test_one_program_with_fused_attention_serves_prompts_and_steps(tmp_path):
    operands = [*step(3, 0, [3], 3), COS, SIN]
    options = {"outputs": 3, "do_rotary": 1, **GROUPS}
    model = assert_matches(tmp_path, "ms.GroupQueryAttention", *operands, **options)
    stages = run_stages_as_declared(link(model._ir), TARGETS["avx2"])
    assert any("FUSED_ATTENTION" in s.info.operators for s in stages.lowered.steps)
    session, judge = roundel.Session(model), onnxruntime_session(tmp_path / "node.onnx")
    for sizes in ((5, 0, [5, 5], 5), (1, 5, [6, 4], 6), (1, 12, [7], 7)):
        inputs = [operand.array for operand in step(*sizes)]
        assert_agree(session.run(*inputs), judge(*inputs))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "problem"),
    [
        ("Attention", [X, W, B], {}, "num_heads"),
        ("Attention", [X, W, B], {"num_heads": 0}, "num_heads"),
        ("Attention", [X, W, B], {"num_heads": 3}, "3 heads"),
        ("Attention", [X, W, floats(23)], {"num_heads": 2}, "bias"),
        ("Attention", [X, W, B], {"num_heads": 2, "qkv_hidden_sizes": [8, 8]}, "divide"),
        ("Attention", [X, W, B], {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("Attention", [X, W, B, None, HEADS[0]], {"num_heads": 2}, "past"),
        ("MultiHeadAttention", [X, Fed(floats(2, 4, 6)), VALUES], {"num_heads": 2}, "keys"),
        ("GroupQueryAttention", step(1, 2, [3], 3), {**GROUPS, "kv_num_heads": 3}, "groups"),
        ("GroupQueryAttention", step(1, 2, [3], 3), {**GROUPS, "do_rotary": 1}, "cos_cache"),
        ("RotaryEmbedding", [Fed(floats(1, 2, 3, 8)), np.int64([0]), COS, SIN], {}, "table"),
    ],
)
def test_inconsistent_nodes(op, operands, attributes, problem, tmp_path):
    assert_refused(tmp_path, f"ms.{op}", operands, problem, **attributes)
