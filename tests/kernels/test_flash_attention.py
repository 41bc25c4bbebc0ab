"""Flash attention, in float and in int8, across the edges of its blocks and on every target."""

from dataclasses import replace

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.quantization.dynamic.attention import find_attentions, with_int8_attention
from roundel.runtime.session import Session
from tests.support.cases.language import encoder_attention
from tests.support.engines import HOST_TARGETS, assert_agree, interpret, litert_reference
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c, run_on_emulated_arm

#: Only the kernel rounds the probabilities, to 8 bits.
INT8_TOLERANCE = 0.015
QUERIES, KEYS = Symbol("queries").dim, Symbol("keys").dim


def in_int8(model):
    return replace(model, graphs=(with_int8_attention(model.main),))


def steps_of(model):
    program = compile_declared(link(model), TARGETS["avx2"])
    return [name for step in program.manifest.steps for name in step.operators]


def masked_attention(depth=22, *, zeroes_nans=False):
    """Three key heads of two query heads each, with dynamic lengths and an additive mask."""
    s = Sketch(dtype=F32)
    q, k, v = (s.input(F32, [3, n, m, depth]) for n, m in ((2, QUERIES), (1, KEYS), (1, KEYS)))
    scores = s.add("BATCH_MATMUL", q, k, adjoint_rhs=True)
    p = s.add("SOFTMAX", s.add("ADD", scores, s.input(F32, [QUERIES, KEYS])))
    if zeroes_nans:
        p = s.add("SELECT_V2", s.add("EQUAL", p, p, dtype=DType.BOOL), p, np.float32(0), dtype=F32)
    return s.model(s.add("BATCH_MATMUL", p, v))


def inputs_for(queries, keys, depth=22, window=1000):
    """The queries are the last of the keys, and see a window that ends at themselves."""
    rng = np.random.default_rng(queries + keys)
    shapes = [(3, 2, queries, depth), *[(3, 1, keys, depth)] * 2]
    age = np.arange(keys - queries, keys)[:, np.newaxis] - np.arange(keys)
    mask = np.where((age >= 0) & (age < window), rng.normal(size=age.shape), -np.inf)
    return [x.astype(np.float32) for x in (*(rng.normal(size=n) * 0.7 for n in shapes), mask)]


# The random cases of `tests.support.cases` take float attention to the other targets.
@pytest.mark.parametrize(("target", "int8"), [("host", False), *((t, True) for t in HOST_TARGETS)])
def test_it_matches_the_reference_across_blocks(target, int8):
    model = in_int8(masked_attention()) if int8 else masked_attention()
    session, reference = Session(model, target=target), Session(model, engine="reference")
    # The last has more queries than keys, so its first rows are masked whole.
    for sizes in (1, 1, 9), (2, 300, 1000), (29, 129, 1000), (77, 400, 140), (5, 3, 9):
        inputs = inputs_for(*sizes[:2], window=sizes[2])
        tolerance = INT8_TOLERANCE if int8 else 1e-5
        assert_agree(session.run(*inputs), reference.run(*inputs), str(sizes), tolerance)


@pytest.mark.parametrize("target", ["neon", "neon-dot", "portable"])
def test_int8_runs_on_arm_and_as_c_and_reads_only_what_it_wrote(target):
    model, inputs = in_int8(masked_attention()), inputs_for(27, 135)
    if target == "portable":
        result = run_as_c(model, inputs, target)
    else:
        result = run_on_emulated_arm(model, inputs, target, "llvm")
    assert_agree(result, interpret(model, inputs), tolerance=INT8_TOLERANCE)


def test_rows_that_are_masked_whole_are_zero_if_the_model_says_so():
    model, inputs = in_int8(masked_attention(zeroes_nans=True)), inputs_for(140, 137)
    assert steps_of(model) == ["FUSED_ATTENTION"]
    (result,) = Session(model).run(*inputs)
    assert not result[:, :, :3].any()
    assert_agree([result], interpret(model, inputs), tolerance=INT8_TOLERANCE)


def test_no_key_is_skipped_where_a_padding_mask_comes_before_the_causal_one():
    s = Sketch(dtype=F32)
    q, k, v = (s.input(F32, [length, 4]) for length in (QUERIES, KEYS, KEYS))
    scores = s.add("BATCH_MATMUL", q, k, adjoint_rhs=True)
    for shape in [KEYS], [QUERIES, KEYS]:
        scores = s.add("ADD", scores, s.input(F32, shape))
    model = s.model(s.add("BATCH_MATMUL", s.add("SOFTMAX", scores), v))
    # The first two queries see only padding, so their weight goes to later keys.
    padding = np.float32([-np.inf, -np.inf, 0, 0, 0])
    causal = np.where(np.tri(5), np.float32(0), np.finfo(np.float32).min)
    inputs = [*(s.random(F32, [5, 4]) for _ in range(3)), padding, causal]
    session = Session(model, target="portable")
    assert_agree(session.run(*inputs), interpret(model, inputs))


def test_int8_keeps_a_long_tail_of_small_probabilities_and_ignores_the_keys_mean():
    q, k, v, mask = inputs_for(40, 1500)
    mask[:] = 0
    # The first key takes half the weight, and each other a three-thousandth.
    mask[:, 0] = np.log(1500)
    inputs = [q / 4, k + 50, v + 1, mask]
    (result,) = Session(in_int8(masked_attention())).run(*inputs)
    (exact,) = interpret(masked_attention(), inputs)
    assert np.linalg.norm(result - exact) < 0.04 * np.linalg.norm(exact)


@pytest.mark.parametrize("int8", [False, True])
def test_threads_that_share_out_the_keys_change_no_bit(int8):
    model = in_int8(masked_attention()) if int8 else masked_attention()
    target = TARGETS["avx2"]
    target = replace(target, options=replace(target.options, threads=2))
    assert any("MergeKeyBlocks" in name for name in compile_declared(link(model), target).kernels)
    one, two = Session(model, threads=1), Session(model, threads=2)
    for sizes in (1, 700, 1000), (4, 700, 300), (3, 5, 9), (60, 200, 1000), (1, 0, 9):
        inputs = inputs_for(*sizes[:2], window=sizes[2])
        np.testing.assert_array_equal(two.run(*inputs), one.run(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_encoder_becomes_one_int8_step_that_litert_runs_too(dynamic):
    s = Sketch(dtype=F32)
    model, inputs = s.case(encoder_attention(s, 2, 50, 3, 16, dynamic=dynamic))
    (found,) = find_attentions(model.main)
    assert with_int8_attention(model.main, []).nodes == model.main.nodes
    quantized = replace(model, graphs=(with_int8_attention(model.main, [found.name]),))
    assert not find_attentions(quantized.main)
    assert steps_of(quantized) == ["FUSED_ATTENTION"]
    expected = interpret(quantized, inputs)
    assert_agree(litert_reference(quantized, inputs, "AUTO"), expected, tolerance=0.005)
    assert_agree(Session(quantized).run(*inputs), expected, tolerance=INT8_TOLERANCE)
    assert_agree(expected, interpret(model, inputs), tolerance=0.05)


@pytest.mark.parametrize("int8", [False, True])
def test_the_parts_of_a_joint_projection_are_read_where_they_are(int8):
    s = Sketch(dtype=F32)
    joint = s.add("TRANSPOSE", s.operand([40, 3, 2, 8]), np.int32([1, 2, 0, 3]))
    parts = [Tensor(name, F32, ()) for name in "qkv"]
    q, k, v = s.add_all("SPLIT", [np.array(0, np.int32), joint], parts, num_splits=3)
    scores = s.add("BATCH_MATMUL", q, k, adjoint_rhs=True)
    model, inputs = s.case(s.add("BATCH_MATMUL", s.add("SOFTMAX", scores, beta=0.1), v))
    model, tolerance = (in_int8(model), INT8_TOLERANCE) if int8 else (model, 1e-5)
    assert steps_of(model) == ["FUSED_ATTENTION"]
    assert_agree(Session(model).run(*inputs), interpret(model, inputs), tolerance=tolerance)
