"""Compares Winograd, sparse, row-fused, split-K and bfloat16 convolutions with the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.kernels.gemm.microkernels.bfloat16 import array_to_bfloat16
from roundel.runtime.session import Session
from tests.support.cases.common import activations, channel_counts, paddings, seeds
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    next_target,
)
from tests.support.models.convolutions import (
    VECTOR_TARGET,
    dense_3x3,
    expanding,
    kernels_of,
    pruned,
)
from tests.support.models.networks import networks
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c

few = settings(max_examples=settings().max_examples // 2)


@pytest.fixture
def eager(monkeypatch, code_cache):
    """Each method is used wherever it applies, whether or not it pays."""
    monkeypatch.setattr("roundel.kernels.conv.winograd.MAX_RELATIVE_COST", np.inf)
    monkeypatch.setattr("roundel.kernels.conv.sparse.MAX_RELATIVE_COST", np.inf)
    monkeypatch.setattr("roundel.compiler.schedule.cache_fusion.LARGE_TENSOR", 1e-9)


def test_each_is_chosen_where_it_pays_and_not_elsewhere():
    assert "WinogradOutputTransform" in kernels_of(dense_3x3((12, 12)).model)
    assert "WinogradOutputTransform" not in kernels_of(dense_3x3((2, 2), 3, 4).model)
    assert "SparseConv" in kernels_of(pruned((16, 16)).model)
    assert "SparseConv" not in kernels_of(pruned((16, 16), density=0.8).model)
    assert kernels_of(expanding((120, 120)).model) == {"Banded"}
    assert "Banded" not in kernels_of(expanding((20, 20)).model)


sizes = st.tuples(st.integers(3, 30), st.integers(3, 30))


@few
@given(sizes, channel_counts, channel_counts, st.integers(1, 2), seeds, paddings, activations)
def test_winograd_equals_reference(eager, size, depth, channels, batch, seed, padding, activation):
    options = {"padding": padding, "fused_activation_function": activation}
    case = dense_3x3(size, depth, channels, batch, seed, **options)
    assert_native_agrees(*case, next_target("winograd"))


@few
@given(sizes, channel_counts, channel_counts, st.sampled_from([0, 0.05, 0.4]), st.integers(1, 2))
def test_sparse_layers_equal_reference(eager, size, depth, channels, density, batch):
    assert_native_agrees(*pruned(size, depth, channels, density, batch), next_target("sparse"))


@pytest.mark.parametrize("case", [dense_3x3((13, 10)), dense_3x3((40, 30)), pruned((16, 16))])
def test_nan_and_infinity_spread_no_further_than_in_the_reference(case):
    model, inputs = case
    session = Session(model)
    for special in (np.nan, np.inf, 0.0):
        spoiled = [inputs[0].copy(), *inputs[1:]]
        spoiled[0][0, 5, 6, 7] = special
        assert_agree(session.run(*spoiled), interpret(model, spoiled))


@pytest.mark.parametrize("dtype", [F32, I8])
@few
@given(data=st.data())
def test_networks_fused_by_rows_equal_reference(eager, dtype, data):
    case = data.draw(networks(dtype, batches=[1], convolutional=True))
    assert_native_agrees(*case, next_target(("banded", dtype)))


def test_they_stay_within_their_buffers(eager):
    for case in (expanding((11, 9)), dense_3x3((23, 29), 5, 5), pruned((3, 7), 5, 3)):
        assert kernels_of(case.model) & {"Banded", "SparseConv"}
        assert_agree(run_as_c(*case, VECTOR_TARGET), interpret(*case))


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("channels", [1, 2, 4, 7, 8])
def test_narrow_layers_equal_reference(dtype, channels):
    sketch = Sketch(channels, dtype)
    y = sketch.weighted("CONV_2D", sketch.operand([1, 3, 11, 40]), [channels, 2, 2, 40])
    case = sketch.case(sketch.binary("ADD", y, sketch.operand(y.shape)))
    assert_native_agrees(*case, next_target("narrow"))


def test_bfloat16_rounds_both_operands_and_adds_in_float32(monkeypatch, code_cache):
    def rounded(x):
        return (array_to_bfloat16(x).astype(np.uint32) << 16).view(np.float32)

    assert rounded(np.float32([1 + 2**-8, 1 + 3 * 2**-8, np.inf])).tolist() == [
        1,
        1 + 2**-6,
        np.inf,
    ]
    sketch = Sketch(dtype=F32)
    model, (x,) = sketch.case(sketch.weighted("FULLY_CONNECTED", sketch.operand([9, 70]), [37, 70]))
    weights, bias = (tensor.value for tensor in model.main.nodes[0].inputs[1:])
    exact, coarse = x @ weights.T + bias, rounded(x) @ rounded(weights).T + bias
    assert np.abs(exact - coarse).max() > 1e-3
    session = Session(model, bf16=True)
    assert_agree(session.run(x), [coarse if session._target.resolved.options.bfloat16 else exact])
    assert_agree(Session(model).run(x), [exact])
    # The same kernels on any CPU, by the instruction's portable definition.
    monkeypatch.setattr("roundel.runtime.host.with_bfloat", lambda t: t.with_options(bfloat16=True))
    monkeypatch.setenv("ROUNDEL_CACHE_DIR", str(code_cache / "other"))
    assert_agree(Session(model, bf16=True).run(x), [coarse])
