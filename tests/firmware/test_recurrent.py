"""Recurrent networks on devices: fused, in loops and unrolled."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.firmware.code import generate, target_named
from roundel.ir import DType, Quantization, Tensor
from tests.support.cases.recurrent import Layers
from tests.support.firmware import assert_exports_agree
from tests.support.models.recurrent import FEATURES, onnx_layer
from tests.support.sketch import F32, I8, Case, Sketch

I16 = DType.INT16
GRU_STEPS, GRU_UNITS = 20, 17


def lstm(shape, units, extras=(), kind=I8, seed=0, **options):
    layers = Layers(seed, kind)
    return layers.case(*layers.lstm(shape, units, extras, **options))


class SteepLayers(Layers):
    """Weights reach -128, which cannot be paired, and scales make some multipliers exceed one."""

    def weights(self, *shape, dtype=I8):
        values = self.random(dtype, shape)
        values.flat[:2] = -128
        return self.parameter(values, 2.0 ** self.rng.integers(-9, -4))


def steep_lstm():
    layers = SteepLayers(1, I8)
    return layers.case(*layers.lstm([1, 3, 8], 5))


def unrolled(steps, dtype=I8, depth=24, channels=24, rows=1):
    """Products of the same per-channel weights, each with its own scales and zero points."""
    s = Sketch(steps, dtype)
    x = s.operand([rows, depth])
    scales = s.rng.uniform(0.002, 0.01, channels)
    values = np.maximum(s.random(I8, [channels, depth]), -127)
    weights = Tensor.constant("weights", values, Quantization.of(scales, np.zeros(channels, int)))
    outputs = []
    for step in range(steps):
        bias = None
        if step % 4 == 1:
            stored = (s.rng.integers(-9000, 9000, channels) * step).astype(
                "i8" if dtype is I16 else "i4"
            )
            quantization = replace(weights.quantization, scales=np.float32(scales * x.scale))
            bias = Tensor.constant("bias", stored, quantization)
        quantization = s.quantization(0.2)
        outputs.append(s.add("FULLY_CONNECTED", x, weights, bias, quantization=quantization))
        x = outputs[-1] if depth == channels else x
    return s.case(*outputs)


@pytest.fixture(scope="module")
def gru_loop(tmp_path_factory):
    path = tmp_path_factory.mktemp("gru") / "gru.onnx"
    onnx_layer(path, "GRU", units=GRU_UNITS, steps=GRU_STEPS)
    samples = np.random.default_rng(0).normal(size=(1, GRU_STEPS, 1, FEATURES)).astype(np.float32)
    model = roundel.quantize(path, samples, to="int8")._ir
    return Case(model, [Sketch().random(I8, samples.shape[1:])])


def plan_of(case, target="cortex-m4", **options):
    return generate(case.model, target_named(target), **options).plan


@pytest.mark.parametrize(("target", "compiler"), [("cortex-m4", "gcc"), ("cortex-m55", "zig")])
def test_integer_cells_equal_the_reference(target, compiler, gru_loop):
    cases = [
        lstm([2, 3, 5], 7),
        lstm([3, 1, 132], 4, time_major=True, cell_clip=0.7),
        lstm([1, 2, 6], 5, ["coupled"]),
        lstm([1, 2, 70], 3, kind=I16),
        steep_lstm(),
        unrolled(2, depth=9, channels=7, rows=2),
        unrolled(6, depth=37, channels=12, rows=2),
        unrolled(2, I16, depth=16, channels=16),
        gru_loop,
    ]
    assert_exports_agree(
        cases if target == "cortex-m4" else [cases[n] for n in (1, 3, 5, -1)],
        target,
        compiler,
        "-O1",
    )


def test_shared_weights_equal_the_reference_without_assembly():
    assert_exports_agree(
        [unrolled(2), unrolled(2, I16, depth=9, channels=7)], "rv32imc", level="-O1"
    )


@pytest.mark.parametrize("kind", [I8, F32])
def test_a_fused_layer_has_scratch_for_one_step(kind):
    short, long = (plan_of(lstm([1, steps, 8], 16, kind=kind)).arena_bytes for steps in (4, 40))
    assert long - short == 36 * (8 + 16) * kind.numpy.itemsize


def test_a_loop_projects_one_step_at_a_time(gru_loop):
    all_gates = GRU_STEPS * 3 * GRU_UNITS * 2
    assert plan_of(gru_loop).arena_bytes < all_gates


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4"])
@pytest.mark.parametrize("dtype", [I8, I16])
def test_an_unrolled_step_adds_a_few_bytes_for_each_channel(target, dtype):
    few, many = (plan_of(unrolled(n, dtype, 64, 64), target).constant_bytes for n in (2, 5))
    assert many - few < 3 * 64 * 3


def test_a_blob_holds_shared_weights_once():
    assert plan_of(unrolled(3, I8, 64, 64), blob=True).constant_bytes < 2 * 64 * 64
