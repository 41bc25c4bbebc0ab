"""Float16 arithmetic on request: in packages on emulated Arm CPUs, and where a CPU has none."""

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.ir import Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.lang.targets.arm import with_float16
from roundel.ops.core.linking import link
from roundel.ops.core.shapes import Padding
from roundel.runtime import host
from tests.support.engines import assert_agree, interpret
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_on_emulated_arm, side_by_side

FLOAT16_TOLERANCE = 5e-3
SAME = {"padding": Padding.SAME}


def inverted_residual(width):
    """Has channel tails, borders, a clamp alone and a longer epilogue, and a pool in float32."""
    s = Sketch(dtype=F32)
    x = s.given(s.random(F32, [1, 5, 7, 3]), shape=[1, 5, width, 3])
    narrow = s.weighted("CONV_2D", x, [10, 3, 3, 3], stride_h=2, stride_w=2, **SAME)
    wide = s.add("RELU6", s.weighted("CONV_2D", narrow, [21, 1, 1, 10], bias=False))
    wide = s.add("HARD_SWISH", s.weighted("DEPTHWISE_CONV_2D", wide, [1, 3, 3, 21], **SAME))
    y = s.add("ADD", s.weighted("CONV_2D", wide, [10, 1, 1, 21]), narrow)
    pooled = s.add("MEAN", y, np.int32([1, 2]))
    return s.case(y, s.weighted("FULLY_CONNECTED", pooled, [9, 10]))


def dense(weights, inputs):
    s = Sketch(dtype=F32)
    operands = s.given(np.float32(inputs)), Tensor.constant("weights", np.float32(weights)), None
    return s.case(s.add("FULLY_CONNECTED", *operands))


def test_long_sums_keep_their_precision_and_unsuitable_weights_stay_in_float32():
    rng = np.random.default_rng(0)
    # One float16 accumulator would stop growing at 2048, about half of this sum.
    long_sum = dense(rng.uniform(0.8, 1, (11, 5003)), rng.uniform(0.8, 1, (5, 5003)))
    extremes = (dense(rng.normal(0, size, (3, 8)), np.ones((1, 8))) for size in (1e6, 1e-7))
    case = side_by_side([*extremes, long_sum, inverted_residual(7)])
    outputs = run_on_emulated_arm(*case, "neon-i8mm", "llvm", fp16=True)
    expected = interpret(*case)
    assert_agree(outputs[:2], expected[:2])
    assert_agree(outputs[2:], expected[2:], tolerance=FLOAT16_TOLERANCE)
    np.testing.assert_array_equal(outputs[2], outputs[2].astype(np.float16))


def test_tensors_between_layers_are_stored_in_float16():
    s = Sketch(dtype=F32)
    hidden = s.weighted("FULLY_CONNECTED", s.operand([64, 8]), [256, 8])
    model = link(s.model(s.weighted("FULLY_CONNECTED", hidden, [8, 256])))
    target = TARGETS["neon-dot"]
    whole, half = (
        max(buffer.size for buffer in compile_declared(model, t).manifest.temporaries)
        for t in (target, with_float16(target))
    )
    assert (whole, half) == (4 * 64 * 256, 2 * 64 * 256)


def test_a_package_uses_float16_where_the_cpu_has_it(start, tmp_path):
    model, _ = inverted_residual(Symbol("width").dim)
    options = {"platform": "aarch64-linux", "target": "neon-dot,neon", "threads": 1, "fp16": True}
    package = roundel.compile(roundel.Model(model), tmp_path / "package", **options)
    for cpu, target in (("cortex-a76", "neon-dot"), ("cortex-a53", "neon")):
        with start(cpu) as api:
            api.open(package, 1)
            assert api.target == target
            for width in (1, 37):
                x = Sketch().random(F32, [1, 5, width, 3])
                outputs, expected = api.run(x), interpret(model, [x])
                assert_agree(outputs, expected, tolerance=FLOAT16_TOLERANCE)
                is_rounded = np.abs(outputs[0] - expected[0]).max() > 1e-5
                assert is_rounded == (target == "neon-dot")


@pytest.mark.parametrize("has_it", [False, True])
def test_a_session_asks_the_cpu(monkeypatch, has_it):
    features = {"dotprod", "fullfp16"} if has_it else {"dotprod"}
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "features", lambda: frozenset(features))
    for asked in (False, True):
        target = host.session_target(None, 1, bf16=False, fp16=asked)
        assert (target.isa.name, target.options.float16) == ("neon-dot", asked and has_it)
        assert not target.with_strict_floats(True).options.float16


def test_other_targets_stay_in_float32_and_say_so(cli, tmp_path):
    model, inputs = dense([[1 / 3, 1 / 7]], [[1, 1]])
    session = roundel.Session(roundel.Model(model), target="portable", fp16=True)
    assert not session.fp16
    assert_agree(session.run(*inputs), interpret(model, inputs), tolerance=1e-7)
    roundel.Model(model).save(tmp_path / "m.tflite")
    assert "--fp16 had no effect" in cli("run m.tflite --random 1 --fp16 --target portable").out
    refused = cli("compile m.tflite --fp16 --platform aarch64-linux --target neon").err
    assert "no float16 arithmetic in neon" in refused
    assert "gradients vanish" in cli("compile m.tflite --fp16 --train").err
