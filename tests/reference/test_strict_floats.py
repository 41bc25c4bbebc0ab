"""Float layers inside a quantized model give the same bits on every engine, target and board."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel
from roundel.formats.onnx.blockwise import blockwise_constant
from roundel.ir import DType, Quantization, Symbol
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.cases import FAMILIES
from tests.support.engines import HOST_TARGETS, assert_agree, interpret, next_target
from tests.support.firmware import assert_exports_agree
from tests.support.models.float_operators import float_case
from tests.support.models.networks import networks
from tests.support.models.onnx_models import operators, write_onnx
from tests.support.sketch import F32, I8, Case, Sketch
from tests.support.standalone import run_on_emulated_arm

#: The widest vectors and none.
ENDS = [HOST_TARGETS[0], "portable"]


def requantized(s, compute):
    """An int8 input, through float operators, to an int8 output."""
    real = s.add("DEQUANTIZE", s.operand([2, 40], I8), dtype=F32)
    return s.add("QUANTIZE", compute(real), dtype=I8, quantization=Quantization.of(0.01))


def made_strict(case):
    """The case beside a branch that makes the whole graph strict. Its floats stay outputs."""
    s = Sketch()
    branch, more = s.case(requantized(s, lambda x: s.add("EXP", x)))
    (main, *others), extra = case.model.graphs, branch.main
    parts = ("inputs", "outputs", "nodes")
    joined = replace(main, **{part: getattr(main, part) + getattr(extra, part) for part in parts})
    return Case(replace(case.model, graphs=(joined, *others)), [*case.inputs, *more])


def assert_same_bits(got, expected, what=""):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, what, strict=True)


def assert_reproducible(case, targets, threads=1):
    model, inputs = made_strict(case)
    interpreter = Session(model, engine="reference")
    first, second = interpreter.run(*inputs), interpreter.run(*inputs)
    assert_agree(first[:-1], Session(case.model, engine="reference").run(*case.inputs), "float64")
    for target in targets:
        session = Session(model, target=target, threads=threads)
        assert_same_bits(session.run(*inputs), first, target)
        assert_same_bits(session.run(*inputs), second, f"{target}, second run")


#: Those with a type in their name hold no floats unless it is float32.
FLOAT_FAMILIES = [name for name in FAMILIES if "-" not in name or name.endswith("-float32")]
# Products of int8 blocks have no strict form. Quantizing unpacks them, as a test below shows.
FLOAT_FAMILIES.remove("block_products-float32")
FLOAT_FAMILIES.remove("blockwise_products-float32")


@pytest.mark.parametrize("family", FLOAT_FAMILIES)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_each_strict_operator_gives_the_same_bits(family, data):
    assert_reproducible(data.draw(FAMILIES[family]), next_target(("strict", family)))


@settings(max_examples=settings().max_examples // 2)
@given(networks(F32), st.sampled_from([1, 2]))
def test_rewrites_and_fusions_keep_the_bits(case, threads):
    assert_reproducible(case, next_target("strict networks"), threads)


@pytest.mark.parametrize("length", [15, 16, 17, 100, 16 * 1024, 40_001])
def test_long_sums_keep_their_order_on_any_axis(length):
    s = Sketch(dtype=F32)
    row, column = s.operand([2, length]), s.operand([length, 3])
    outputs = [s.add("SUM", row, np.int32([1])), s.add("SOFTMAX", row)]
    outputs += [s.add("MEAN", column, np.int32(axes)) for axes in ([0], [0, 1])]
    assert_reproducible(s.case(*outputs, s.add("CUMSUM", column, np.int32([0]))), ENDS)


def test_dequantized_blockwise_weights_keep_the_order():
    s = Sketch(dtype=F32)
    scales, zeros = s.rng.standard_normal((2, 5, 3), np.float32)
    weights = blockwise_constant("w", s.rng.integers(-8, 8, (5, 40), np.int8), 4, 16, scales, zeros)
    real = s.add("DEQUANTIZE", weights, dtype=F32)
    layer = s.add("FULLY_CONNECTED", s.operand([3, 40]), real, s.operand([5], constant=True))
    assert_reproducible(s.case(layer), ENDS)


def test_a_length_that_comes_at_run_time_keeps_the_order():
    s = Sketch(dtype=F32)
    x = s.operand([3, Symbol("tokens", 53).dim])
    assert_reproducible(s.case(s.add("MEAN", x, np.int32([1])), s.add("SOFTMAX", x)), ENDS)


def special_values(tiny=(1e-45, 3e-39, 1e-20), huge=(88.5, 104, 3e38)):
    """Each function of every kind of float: zeros of both signs, subnormals, infinities and NaN."""
    sizes = np.float32([0, *tiny, 0.3, 1, 2, 3, 7, *huge, np.inf, np.nan])
    values, s = np.concatenate([sizes, -sizes]), Sketch(dtype=F32)
    x, y = map(s.given, np.meshgrid(values, values))
    # Targets disagree on the sign of the zeros that this gives.
    zeros = s.add("MAXIMUM", x, y)
    unary = "EXP LOG SIN COS Erf ELU GELU LOGISTIC TANH HARD_SWISH SQRT RSQRT"
    outputs = [s.add(op, zeros) for op in unary.split()]
    outputs += [s.add(op, x, zeros) for op in ("MUL", "DIV", "POW", "ATAN2", "FLOOR_DIV")]
    return made_strict(s.case(*outputs, s.add("POW", zeros, x), s.add("RELU", x)))


def layers():
    names = """SOFTMAX LOG_SOFTMAX RMS_NORM INSTANCE_NORM L2_NORMALIZATION MEAN CONV_2D BATCH_MATMUL
        DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV AVERAGE_POOL_2D RESIZE_BILINEAR
        UNIDIRECTIONAL_SEQUENCE_LSTM"""
    return made_strict(float_case(names.split(), seed=0))


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_special_values_give_the_same_bits(target):
    model, inputs = special_values()
    assert_same_bits(Session(model, target=target).run(*inputs), interpret(model, inputs))


@pytest.mark.parametrize("make", [special_values, layers])
def test_arm_gives_the_same_bits(make):
    case = make()
    assert_same_bits(run_on_emulated_arm(*case, "neon-dot", "llvm"), interpret(*case))


@pytest.mark.parametrize("target", ["host", "cortex-m4", "cortex-m55", "rv32imc"])
def test_exported_c_gives_the_same_bits(target):
    # Helium reads subnormal numbers as zero, and zig's soft float misrounds subnormal quotients.
    has_subnormals = target in ("host", "cortex-m4")
    special = special_values() if has_subnormals else special_values(tiny=[], huge=[])
    results = assert_exports_agree([special, layers()], target)
    assert [result.float_error for result in results] == [0, 0]


def test_only_graphs_whose_integers_depend_on_floats_are_strict():
    def is_strict(build):
        s = Sketch(dtype=F32)
        return link(s.model(build(s))).strict

    def quantized(s, x):
        return s.add("QUANTIZE", x, dtype=I8, quantization=Quantization.of(0.1))

    def dequantized(s):
        return s.add("DEQUANTIZE", s.operand([4], I8), dtype=F32)

    def winner(s, x):
        return s.add("ARG_MAX", s.add("EXP", x), np.int32([0]), dtype=DType.INT64)

    assert is_strict(lambda s: requantized(s, lambda x: s.add("EXP", x)))
    assert is_strict(lambda s: winner(s, dequantized(s)))
    assert not is_strict(lambda s: winner(s, s.operand([4])))
    assert not is_strict(lambda s: s.add("EXP", dequantized(s)))
    assert not is_strict(lambda s: quantized(s, s.add("RESHAPE", s.operand([4]), np.int32([2, 2]))))


BLOCK = """g (float[1, 24, 32] x) => (float[1, 24, 32] y) {
    n = LayerNormalization(x, gamma, beta)
    q = MatMul(n, wq)  k = MatMul(n, wk)  kt = Transpose<perm = [0, 2, 1]>(k)
    scores = MatMul(q, kt)  masked = Add(scores, mask)  shares = Softmax(masked)
    mixed = MatMul(shares, n)  sum = Add(x, mixed)
    r = RMSNormalization(sum, gamma)  wave = Sin(r)  y = MatMul(wave, wq)
}"""
RECURRENT = """g (float[12, 1, 32] x) => (float[12, 1, 1, 16] y) {
    y = GRU<hidden_size = 16>(x, w, r)
}"""


@pytest.mark.parametrize("text", [BLOCK, RECURRENT], ids=["transformer", "recurrent"])
def test_a_model_quantized_to_int8_gives_the_same_bits_saved_or_not(text, tmp_path, rng):
    shapes = {"gamma": 32, "beta": 32, "wq": (32, 32), "wk": (32, 32)}
    shapes |= {"w": (1, 48, 32), "r": (1, 48, 16)}
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    mask = np.triu(np.full((24, 24), -1e9, np.float32), 1)
    model = roundel.load(write_onnx(tmp_path / "model.onnx", text, 23, mask=mask, **weights))
    samples = rng.normal(size=(16, *model.inputs[0].shape)).astype(np.float32)
    # ONE's methods calibrate no loop, so the GRU stays float.
    method = "percentile" if text == RECURRENT else "histogram"
    quantized = roundel.quantize(model, samples, to="int8", method=method)
    quantized.save(tmp_path / "model.tflite")
    assert quantized.outputs[0].dtype == "int8"
    assert link(quantized._ir).strict, "with no float layers this would prove nothing"
    inputs = rng.integers(-128, 128, (60, *samples.shape[1:]), np.int8)
    expected = roundel.Session(quantized, engine="reference").run_many(inputs)
    for source, target in zip((quantized, tmp_path / "model.tflite"), ENDS, strict=True):
        assert_same_bits(roundel.Session(source, target=target).run_many(inputs), expected, target)


def test_quantizing_to_int8_unpacks_ggml_blocks(rng):
    s = Sketch(dtype=F32)
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", s.operand([1, 64]), [32, 64])))
    samples = rng.normal(size=(8, 1, 64)).astype(np.float32)
    quantized = roundel.quantize(roundel.quantize(model, to="q4_0"), samples, to="int8")
    assert {tensor.dtype for tensor in quantized._ir.main.tensors} == {I8, DType.INT32}


def test_the_default_passes_keep_a_strict_models_bits():
    s = Sketch(dtype=F32)

    def scaled_layer(x):
        return s.add("MUL", s.weighted("FULLY_CONNECTED", x, [40, 40]), np.float32([0.3]))

    model = roundel.Model(s.model(requantized(s, scaled_layer)))
    assert "MUL" in operators(roundel.optimize(model))
    s = Sketch(dtype=F32)
    in_floats = roundel.Model(s.model(scaled_layer(s.operand([2, 40]))))
    assert "MUL" not in operators(roundel.optimize(in_floats))
