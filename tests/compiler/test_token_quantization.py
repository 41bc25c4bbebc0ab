"""Hybrid layers share one kernel that normalizes, rotates and quantizes each token."""

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Quantization, Symbol, Tensor
from roundel.kernels.arithmetic import fitted_activations
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.ops.core.value import int32s
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.firmware import assert_exports_agree
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import ARM_CPUS, run_as_c, run_on_emulated_arm

BEST = HOST_TARGETS[:1]


def hadamard(size):
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = hadamard(size // 2)
    return np.block([[half, half], [half, -half]])


def rotated(s, x, size, matrix=None, *, smoothed=True):
    matrix = hadamard(size) / np.float32(size**0.5) if matrix is None else matrix
    scaled = s.add("MUL", x, s.random(F32, x.shape[-1:])) if smoothed else x
    blocks = s.add("FULLY_CONNECTED", s.add("RESHAPE", scaled, int32s([-1, size])), matrix, None)
    return s.add("RESHAPE", blocks, int32s([d if isinstance(d, int) else -1 for d in x.shape]))


def layer(s, x, channels=20, *, asymmetric=True):
    options = {"keep_num_dims": True, "asymmetric_quantize_inputs": asymmetric}
    return s.weighted("FULLY_CONNECTED", x, [channels, x.shape[-1]], weights_type=I8, **options)


def layer_norm(s, x):
    centred = s.add("SUB", x, s.add("MEAN", x, int32s([x.rank - 1]), keep_dims=True))
    normal = s.add("RMS_NORM", centred, s.random(F32, x.shape[-1:]), epsilon=1e-5)
    return s.add("ADD", normal, s.random(F32, x.shape[-1:]))


def block(size=16, width=48, tokens=11):
    """Three layers read a rotated norm, which is also the residual of a gated feed-forward."""
    s = Sketch(dtype=F32)
    normal = layer_norm(s, s.operand([1, tokens, width]))
    shared = rotated(s, normal, size)
    gate, up, other = (layer(s, shared, 2 * size) for _ in range(3))
    hidden = rotated(s, s.add("MUL", s.add("GELU", gate), up), size)
    return s.case(s.add("ADD", layer(s, hidden, width), normal), other)


def steps_of(model):
    steps = compile_declared(link(model), TARGETS["avx2"]).manifest.steps
    return [name for step in steps for name in step.operators]


def assert_tokens_agree(got, expected, what=""):
    """An input may round to the next step, which changes its own token a little and no other."""
    assert_agree(got, expected, what, tolerance=0.01)
    for ours, theirs in zip(got, expected, strict=True):
        is_off = np.abs(ours - theirs).max(axis=-1) > 1e-4 * np.abs(theirs).max()
        assert is_off.sum() <= is_off.size // 10, what


def assert_runs_right(model, inputs, targets=BEST):
    for target in targets:
        got = Session(model, target=target).run(*inputs)
        assert_tokens_agree(got, interpret(model, inputs), target)


def test_a_block_is_two_quantizing_kernels_and_its_products():
    product = "HYBRID_FULLY_CONNECTED"
    expected = ["QUANTIZE_TOKENS", *[product] * 3, "QUANTIZE_TOKENS", product, "ADD"]
    assert steps_of(block().model) == expected


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_a_block_on_each_target(target):
    assert_runs_right(*block(64, 192), [target])


def test_a_block_in_c():
    case = block()
    assert_exports_agree([case], "portable")
    assert_tokens_agree(run_as_c(*case, BEST[0]), interpret(*case))


@pytest.mark.parametrize("target", ARM_CPUS)
def test_a_block_on_emulated_arm(target):
    case = block(64, 64)
    assert_tokens_agree(run_on_emulated_arm(*case, target, "llvm"), interpret(*case))


def test_any_number_of_tokens_on_any_number_of_threads():
    model, _ = block(32, 96, Symbol("tokens", 40).dim)
    assert steps_of(model).count("QUANTIZE_TOKENS") == 2
    one, several = Session(model, threads=1), Session(model, threads=3)
    for tokens in (1, 13, 700):
        x = np.random.default_rng(tokens).normal(size=(1, tokens, 96)).astype(np.float32)
        assert_tokens_agree(one.run(x), interpret(model, [x]))
        for _ in range(3):
            assert_agree(several.run(x), one.run(x), tolerance=0)


@pytest.mark.parametrize("size", [4, 512])
def test_blocks_narrower_than_a_vector_and_wider_than_the_registers(size):
    s = Sketch(dtype=F32)
    case = s.case(layer(s, rotated(s, s.operand([10, 3 * size]), size), asymmetric=False))
    assert "FULLY_CONNECTED" not in steps_of(case.model)
    assert_runs_right(*case)


@pytest.mark.parametrize("smoothed", [False, True])
def test_a_rotation_that_the_optimizer_gave_a_scale_or_a_bias(smoothed):
    s = Sketch(dtype=F32)
    case = s.case(layer(s, rotated(s, layer_norm(s, s.operand([10, 16])), 16, smoothed=smoothed)))
    assert steps_of(case.model) == ["QUANTIZE_TOKENS", "HYBRID_FULLY_CONNECTED"]
    assert_runs_right(*case)


def test_other_matrices_and_rotations_that_others_read_stay_products():
    s = Sketch(dtype=F32)
    x, almost = s.operand([10, 32]), hadamard(16)
    almost[9, 5] *= -1
    needed = rotated(s, x, 16)
    case = s.case(layer(s, rotated(s, x, 16, almost)), layer(s, needed), needed)
    assert steps_of(case.model)[:4] == ["MUL", "FULLY_CONNECTED"] * 2
    assert_runs_right(*case)


def test_a_norm_that_is_read_early_and_quantized_in_two_ways():
    s = Sketch(dtype=F32)
    normal = layer_norm(s, s.operand([2, 5, 32]))
    early = s.add("SOFTMAX", normal, beta=1.0)
    late = s.add("MUL", normal, early)
    layers = [layer(s, normal), layer(s, normal, asymmetric=False), layer(s, late)]
    assert_runs_right(*s.case(*layers, layer(s, rotated(s, normal, 32)), normal))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_ties_zeros_infinities_and_nans_round_as_in_the_reference(asymmetric):
    s = Sketch(dtype=F32)
    x = np.tile(np.linspace(-127, 127.5, 510, dtype=np.float32), (9, 1))
    x[0, -1], x[1, 0], x[1, -1], x[2], x[3] = 127, -127.5, 127.5, 0, -np.abs(x[3])
    x[4:8, 70] = np.inf, -np.inf, np.nan, -np.nan
    x[8, -1] = 128
    identity = Tensor.constant("weights", np.eye(510, dtype=np.int8)[::7], Quantization.of(1.0))
    y = s.add("FULLY_CONNECTED", s.given(x), identity, None, asymmetric_quantize_inputs=asymmetric)
    with np.errstate(all="ignore"):
        assert_native_agrees(*s.case(y))


@pytest.mark.parametrize("approximate", [False, True])
def test_coarse_gelu_is_near_the_exact_one(approximate, monkeypatch):
    monkeypatch.setattr(fitted_activations, "gelu", fitted_activations.coarse_gelu)
    s = Sketch(dtype=F32)
    x = np.float32([np.inf, np.nan, 1e-20, 1e30, -1e30, *np.linspace(-20, 20, 4000)])
    model, _ = s.case(s.add("GELU", s.given(x), approximate=approximate))
    (exact,) = interpret(model, [x])
    for target in HOST_TARGETS:
        (got,) = Session(model, target=target).run(x)
        np.testing.assert_array_equal(got[:2], exact[:2])
        errors = np.abs((got[2:] - exact[2:]) / x[2:])
        assert 5e-7 < errors.max() < 1e-5, target


def random_network(seed):
    """Norms, maps, reshapes and rotations, any of whose results may be read more than once."""
    s = Sketch(seed, dtype=F32)
    pick = s.rng.integers
    width, tokens = 16 * int(pick(1, 4)), Symbol("tokens", 20).dim if seed % 2 else 20
    tensors = [s.operand([1, tokens, width])]

    def recent():
        return tensors[-1 if pick(3) else pick(len(tensors))]

    def through_rows(x):
        rows = s.add("TANH", s.add("RESHAPE", x, int32s([-1, width])))
        return s.add("RESHAPE", rows, int32s([1, -1, width]))

    steps = [
        lambda x: layer_norm(s, x),
        lambda x: s.add("RMS_NORM", x, s.operand([width]), epsilon=1e-3),
        lambda x: rotated(s, x, 16, smoothed=pick(2)),
        lambda x: s.add("GELU", x, approximate=bool(pick(2))),
        lambda x: s.add("MUL", x, s.add("LOGISTIC", recent())),
        lambda x: s.add("ADD", x, s.add("ABS", s.operand([[width], [], [1, tokens, 1]][pick(3)]))),
        through_rows,
    ]
    for _ in range(6):
        tensors.append(steps[pick(len(steps))](recent()))
    layers = [layer(s, recent(), asymmetric=bool(pick(4))) for _ in range(pick(1, 4))]
    return s.case(*layers, *([recent()] if pick(3) == 0 else []))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    assert_runs_right(*random_network(seed), [HOST_TARGETS[seed % len(HOST_TARGETS)]])


def test_strict_layers_share_their_quantization_and_keep_every_bit():
    s = Sketch(dtype=F32)
    x = s.add("GELU", rotated(s, layer_norm(s, s.operand([1, 11, 48])), 16))
    first, second = layer(s, x), layer(s, x)
    case = s.case(s.add("QUANTIZE", first, dtype=I8, quantization=Quantization.of(0.05)), second)
    assert link(case.model).strict
    steps = steps_of(case.model)
    assert steps.count("QUANTIZE_TOKENS") == 1
    assert "GELU" not in steps
    assert_agree(Session(case.model).run(*case.inputs), interpret(*case), tolerance=0)


def test_a_quantized_embedding_table_does_not_make_floats_strict():
    s = Sketch(dtype=F32)
    rows = s.add("GATHER", s.operand([9, 16], I8, constant=True), s.given(int32s([3, 1, 8])))
    y = layer(s, rotated(s, s.add("DEQUANTIZE", rows, dtype=F32), 16))
    case = s.case(y, s.add("GREATER", y, np.float32(0), dtype=DType.BOOL))
    assert "QUANTIZE_TOKENS" in steps_of(case.model)
    assert_native_agrees(*case, BEST)
