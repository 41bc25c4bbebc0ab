"""Checks float products by Winograd's inner product, and those that are split along K."""

from dataclasses import replace

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.ir import Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.models.convolutions import kernels_of
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c

PAIRED = "with-adders"
DEPTH, CHANNELS = 203, 150


@pytest.fixture(autouse=True)
def _separate_adders(monkeypatch):
    """Any CPU can run the kernel, though only some gain by it."""
    best = TARGETS[HOST_TARGETS[0]]
    isa = replace(best.isa, name=PAIRED, has_separate_adders=True)
    monkeypatch.setitem(TARGETS, PAIRED, replace(best, isa=isa))


def dense(weights, rows=23):
    sketch = Sketch(dtype=F32)
    x, weights = sketch.operand([rows, weights.shape[1]]), Tensor.constant("w", np.float32(weights))
    return sketch.model(sketch.add("FULLY_CONNECTED", x, weights, None))


def is_paired(model):
    return "InnerProductGemm" in kernels_of(model, PAIRED)


def test_its_errors_are_those_of_the_plain_sum_whatever_the_scales(rng):
    def scales(*shape):
        return 10 ** rng.uniform(-6, 6, shape)

    units = scales(DEPTH)
    weights = np.float32(rng.normal(size=(CHANNELS, DEPTH)) * scales(CHANNELS, 1) / units)
    weights[5], weights[:, 7] = 0, 0
    x = np.float32(np.abs(rng.normal(size=(23, DEPTH))) * scales(23, 1) * units)
    x[:, 7], x[3] = 1e25, 0
    model = dense(weights)
    assert is_paired(model)
    (got,) = Session(model, target=PAIRED).run(x)
    x, weights = np.float64(x), np.float64(weights)
    assert (np.abs(got - x @ weights.T) <= 5e-7 * np.abs(x) @ np.abs(weights.T)).all()


def test_rows_that_cannot_be_scaled_get_the_plain_sum(rng):
    model = dense(rng.normal(size=(CHANNELS, DEPTH)) / 16)
    session = Session(model, target=PAIRED)
    for odd in (np.inf, -np.inf, np.nan, -3e38, None):
        x = rng.standard_normal((23, DEPTH), np.float32)
        x[9] *= 1 if odd else 1e-30
        x[9, 40] = odd or 0
        with np.errstate(all="ignore"):
            assert_agree(list(session.run(x)[0]), list(interpret(model, [x])[0]), str(odd))


def test_uneven_weights_and_small_layers_keep_the_plain_kernel(rng):
    weights = rng.normal(size=(CHANNELS, DEPTH))
    one_selects = np.vstack([weights, np.eye(1, DEPTH)])
    for uneven in (np.triu(weights), one_selects, weights * [np.inf, *np.ones(DEPTH - 1)]):
        assert not is_paired(dense(uneven))
    assert not is_paired(dense(weights, rows=2))
    assert not is_paired(dense(weights[:16]))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_convolutions_agree(is_symbolic):
    sketch = Sketch(dtype=F32)
    size = [Symbol(name, 9).dim for name in "hw"] if is_symbolic else [13, 9]
    x = sketch.operand([2, *size, 21])
    x = sketch.weighted("CONV_2D", x, [100, 3, 3, 21], stride_h=2, dilation_w_factor=2)
    y = sketch.weighted("CONV_2D", x, [200, 1, 1, 100], fused_activation_function=Activation.RELU)
    y = sketch.add("ADD", sketch.weighted("CONV_2D", y, [100, 1, 1, 200]), x)
    model, inputs = sketch.case(y)
    assert "ConvGemm" not in kernels_of(model, PAIRED)
    expected = assert_native_agrees(model, inputs, [PAIRED])
    if is_symbolic:
        assert_agree(Session(model, target=PAIRED, threads=2).run(*inputs), expected)
    else:
        assert_agree(run_as_c(model, inputs, PAIRED), expected)


def test_a_deep_product_is_summed_in_blocks_before_its_epilogue():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([1, Symbol("rows", 33).dim, 1601])
    options = {"fused_activation_function": Activation.RELU, "keep_num_dims": True}
    y = sketch.weighted("FULLY_CONNECTED", x, [257, 1601], **options)
    model, inputs = sketch.case(sketch.add("ADD", y, sketch.operand(y.shape)))
    assert len(compile_declared(link(model), TARGETS["avx2"]).kernels) == 3
    assert_native_agrees(model, inputs, [PAIRED, HOST_TARGETS[-2]])


def test_tiles_that_winograd_recomputes_agree():
    sketch = Sketch(dtype=F32)
    model, (x,) = sketch.case(
        sketch.weighted("CONV_2D", sketch.operand([1, 20, 20, 64]), [64, 3, 3, 64])
    )
    x[0, 7, 9] *= 1e5
    (got,), (expected,) = Session(model, target=PAIRED).run(x), interpret(model, [x])
    assert_agree(list(got.reshape(-1, 64)), list(expected.reshape(-1, 64)))
