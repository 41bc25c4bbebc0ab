"""Checks the epilogue's work on packed bytes: lookup tables and residual additions."""

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Quantization
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.sketch import I8, Sketch
from tests.support.standalone import run_as_c, run_on_emulated_arm

VECTOR_TARGETS = HOST_TARGETS[:-1]


def silu(sketch, x):
    least = x.dtype.limits[0]
    gate = sketch.add("LOGISTIC", x, quantization=Quantization.of(1 / 256, least))
    return sketch.add("MUL", x, gate, quantization=Quantization.of(x.scale / 2, least + 30))


def steps_of(model):
    program = compile_declared(link(model), TARGETS["avx512-vbmi"])
    return [step.operators for step in program.manifest.steps]


def residual_block(dtype, channels, taps):
    sketch = Sketch(24, dtype)
    x = sketch.operand([1, 3, 5, channels], scale=0.002)
    y = silu(sketch, sketch.weighted("DEPTHWISE_CONV_2D", x, [1, taps, taps, channels]))
    z = silu(sketch, sketch.weighted("CONV_2D", y, [channels, 1, 1, channels]))
    residual = sketch.operand(z.shape, scale=z.scale)
    return sketch.case(y, sketch.binary("ADD", residual, z))


@pytest.mark.parametrize(
    ("dtype", "channels", "taps"), [(I8, 24, 3), (DType.UINT8, 8, 3), (I8, 67, 5)]
)
def test_tables_and_residuals_fuse_after_layers(dtype, channels, taps):
    case = residual_block(dtype, channels, taps)
    assert steps_of(case.model) == [
        ("DEPTHWISE_CONV_2D", "FUSED_TABLE"),
        ("CONV_2D", "FUSED_TABLE", "ADD"),
    ]
    expected = assert_native_agrees(*case, VECTOR_TARGETS[:2])
    assert all(len(np.unique(output)) > 10 for output in expected)


def test_they_are_right_on_arm_and_as_c():
    case = residual_block(I8, 24, 5)
    expected = interpret(*case)
    assert_agree(run_on_emulated_arm(*case, "neon-dot", "llvm"), expected)
    assert_agree(run_as_c(*case, HOST_TARGETS[0]), expected)


@pytest.mark.parametrize(("dtype", "gain"), [(I8, 0.6), (I8, 1.3), (DType.UINT8, 7.0)])
def test_addition_of_every_pair_of_bytes(dtype, gain):
    sketch, least = Sketch(dtype=dtype), dtype.limits[0]
    pairs = np.mgrid[least : least + 256, least : least + 256].astype(dtype.numpy)
    a = sketch.given(pairs[0], Quantization.of(0.013 * gain, least + 127))
    b = sketch.given(pairs[1], Quantization.of(0.0041, least + 131))
    y = sketch.add("ADD", a, b, quantization=Quantization.of(0.013, least + 125))
    assert_native_agrees(*sketch.case(y), VECTOR_TARGETS[:1])
