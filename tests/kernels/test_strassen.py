"""Checks that float products by Strassen's method keep rows and channels apart."""

import numpy as np
import pytest

from roundel.ir import Symbol, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, interpret
from tests.support.models.convolutions import kernels_of
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c

ROWS, DEPTH, CHANNELS = 27, 208, 64
pytestmark = pytest.mark.skipif("avx2" not in HOST_TARGETS, reason="this CPU has no AVX2")


@pytest.fixture
def eager(monkeypatch, code_cache):
    monkeypatch.setattr("roundel.kernels.gemm.strassen_plan.MAX_RELATIVE_COST", np.inf)


def dense(weights, rows=ROWS):
    sketch = Sketch(dtype=F32)
    x, weights = sketch.operand([rows, weights.shape[1]]), Tensor.constant("w", np.float32(weights))
    return sketch.model(sketch.add("FULLY_CONNECTED", x, weights, None))


def uses_strassen(model, target="avx2"):
    return "StrassenGemm" in kernels_of(model, target)


def test_its_errors_are_near_those_of_the_plain_sum_whatever_the_scales(eager, rng):
    def scales(*shape):
        return 10 ** rng.uniform(-6, 6, shape)

    units = scales(DEPTH)
    weights = np.float32(rng.normal(size=(CHANNELS, DEPTH)) * scales(CHANNELS, 1) / units)
    weights[5], weights[:, 7] = 0, 0
    x = np.float32(np.abs(rng.normal(size=(ROWS, DEPTH))) * scales(ROWS, 1) * units)
    x[:, 7], x[3] = 1e25, 0
    model = dense(weights)
    assert uses_strassen(model)
    (got,) = Session(model, target="avx2").run(x)
    x, weights = np.float64(x), np.float64(weights)
    assert (np.abs(got - x @ weights.T) <= 1e-6 * np.abs(x) @ np.abs(weights.T)).all()


def test_a_row_that_cannot_be_scaled_spoils_no_other(eager, rng):
    model = dense(rng.normal(size=(CHANNELS, DEPTH)) / 16)
    session = Session(model, target="avx2")
    x = np.float32(rng.normal(size=(ROWS, DEPTH)))
    x[[0, 3, 4, 7, ROWS - 1], [9, 200, 0, 50, 3]] = np.inf, -np.inf, np.nan, -3e38, np.nan
    x[10] *= 1e-30
    x[13] *= 1e12
    for got, expected in zip(*session.run(x), *interpret(model, [x]), strict=True):
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * size)


@pytest.mark.parametrize("by_channels", [False, True])
def test_strided_images_in_bands_and_on_threads(eager, monkeypatch, by_channels):
    plan = "roundel.kernels.gemm.strassen_plan"
    monkeypatch.setattr(f"{plan}._BAND_SIZE", 0)
    monkeypatch.setattr(f"{plan}.divides_by_panels", lambda *_: by_channels)
    sketch, options = Sketch(dtype=F32), {"fused_activation_function": Activation.RELU}
    x = sketch.operand([3, 9, 15, 48])
    y = sketch.weighted("CONV_2D", x, [96, 1, 1, 48], stride_h=2, **options)
    model, inputs = sketch.case(sketch.add("ADD", y, sketch.operand(y.shape)))
    assert uses_strassen(model)
    one, two = (Session(model, target="avx2", threads=n).run(*inputs) for n in (1, 2))
    assert_agree(one, interpret(model, inputs))
    np.testing.assert_array_equal(one, two)
    if not by_channels:
        assert_agree(run_as_c(model, inputs, "avx2"), one)


def test_it_is_chosen_only_for_large_even_layers_of_static_shape(rng):
    weights = rng.normal(size=(512, 512))
    assert uses_strassen(dense(weights, 120))
    assert not uses_strassen(dense(weights, 120), "avx512")
    assert not uses_strassen(dense(weights, 16))
    assert not uses_strassen(dense(np.triu(weights), 120))
    assert not uses_strassen(dense(weights, Symbol("length", hint=120).dim))
