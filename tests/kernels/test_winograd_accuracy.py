"""Checks Winograd convolutions on data whose magnitudes differ widely within a tile."""

import numpy as np
import pytest

from roundel.ir import Tensor
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, interpret
from tests.support.models.convolutions import VECTOR_TARGET, kernels_of
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c

SHAPE = (1, 22, 19, 32)
VECTOR_TARGETS = [target for target in HOST_TARGETS if target != "portable"]


def convolution(weights, bias=None, after=(), shape=SHAPE):
    sketch = Sketch(dtype=F32)
    bias = np.zeros(len(weights)) if bias is None else bias
    constants = (Tensor.constant("constant", np.float32(each)) for each in (weights, bias))
    y = sketch.add("CONV_2D", sketch.operand(shape), *constants)
    for op, *operands in after:
        y = sketch.add(op, y, *operands)
    return sketch.model(y)


def uses_winograd(model):
    return "DirectTiles" in kernels_of(model)


def trained(rng, channels=35):
    return rng.normal(size=(channels, 3, 3, SHAPE[3])) / 17


def noise(rng, shape=SHAPE):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_outliers_and_zeros_stay_within_their_windows(target, rng):
    bias = noise(rng, 35)
    model = convolution(trained(rng), bias)
    assert uses_winograd(model)
    session = Session(model, target=target)
    for outlier in (30, 300, -9999, 1e20, -3e38):
        for channels in (3, slice(None)):
            x = noise(rng)
            x[0, *rng.integers(0, SHAPE[1:3]), channels] = outlier
            with np.errstate(over="ignore"):
                (expected,), (got,) = interpret(model, [x]), session.run(x)
            # The tolerance holds for each pixel on its own.
            largest = np.abs(expected).max(axis=3)
            ordinary = largest < 1e30
            errors = np.abs(got[ordinary] - expected[ordinary]).max(axis=1)
            assert (errors <= 1e-4 * largest[ordinary]).all()
    x = noise(rng) * (rng.random((*SHAPE[:3], 1)) < 0.1)
    is_empty = (interpret(model, [x])[0] == bias).all(axis=3)
    assert 50 < is_empty.sum() < 300
    assert (session.run(x)[0][is_empty] == bias).all()


@pytest.mark.parametrize("shape", [(2, 9, 10, 32), SHAPE])
def test_recomputed_tiles_in_c_and_on_threads(shape, rng):
    model, x = convolution(trained(rng), after=[("TANH",)], shape=shape), noise(rng, shape)
    x[:, 0, 0] = x[:, -1, -1] = x[-1, 5, 5] = 0
    x[:, 0, 0, 0] = x[:, -1, -1, 0] = x[-1, 5, 5, 0] = 1e9
    assert uses_winograd(model)
    assert_agree(run_as_c(model, [x], VECTOR_TARGET), interpret(model, [x]))
    assert_agree(Session(model, threads=2).run(x), interpret(model, [x]))


CLIP = [("MAXIMUM", np.float32([-1])), ("MINIMUM", np.float32([1]))]


@pytest.mark.parametrize("after", [[("TANH",)], [("RELU_0_TO_1",)], CLIP])
def test_large_sums_before_a_bounded_activation(after, rng):
    model = convolution(trained(rng), after=after)
    session = Session(model)
    for scale in (1, 8, 16, 40):
        x = noise(rng) * scale
        assert_agree(session.run(x), interpret(model, [x]))


def test_an_outlier_that_only_one_filter_reads(rng):
    weights, x = trained(rng), noise(rng)
    weights[1:, :, :, 0], x[0, 9, 9, 0] = 0, -9999
    model = convolution(weights, after=[("TANH",)])
    assert uses_winograd(model)
    assert_agree(Session(model).run(x), interpret(model, [x]), tolerance=2e-5)


@pytest.mark.parametrize("cancelled_by", ["filters", "bias"])
def test_a_common_offset_that_cancels(cancelled_by, rng):
    weights, offset = trained(rng), 100
    if cancelled_by == "filters":
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
    inside = [("SLICE", np.int32([0, 1, 1, 0]), np.int32([1, 20, 17, 35]))]
    model = convolution(weights, -offset * weights.sum(axis=(1, 2, 3)), inside)
    x = noise(rng) + offset
    assert uses_winograd(model)
    assert_agree(Session(model).run(x), interpret(model, [x]))


def test_integer_valued_layers_are_exact(rng):
    x = np.float32(rng.random(SHAPE) < 0.9)
    for weights in (np.ones((32, 3, 3, 32)), rng.integers(-99, 99, (32, 3, 3, 32)) / 16):
        model = convolution(weights)
        np.testing.assert_array_equal(Session(model).run(x), interpret(model, [x]))


def test_one_designed_filter_keeps_a_layer_direct(rng):
    sobel = np.outer([1, 2, 1], [-1, 0, 1])[..., np.newaxis] * rng.random(32)
    of_one_channel = np.full((3, 3, 1), 1 / 9) * (np.arange(32) == 20)
    for designed in (np.ones((3, 3, 32)), sobel, of_one_channel):
        assert not uses_winograd(convolution(np.concatenate([trained(rng), [designed]])))
    assert uses_winograd(convolution(np.concatenate([trained(rng), np.zeros((1, 3, 3, 32))])))
