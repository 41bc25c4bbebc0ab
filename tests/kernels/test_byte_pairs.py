"""Checks that the GEMM on VPMADDUBSW never saturates, whatever the weights and the inputs."""

import numpy as np
import pytest

from roundel.ir import Quantization, Tensor
from roundel.kernels.gemm.byte_pair_weights import corrections_for
from roundel.ops.core.shapes import Padding
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.models.convolutions import kernels_of
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c

TARGETS = [name for name in ("avx2", "avx512") if name in HOST_TARGETS]
on_x86 = pytest.mark.skipif(not TARGETS, reason="this CPU has no AVX2")


@pytest.fixture
def eager(monkeypatch, code_cache):
    monkeypatch.setattr("roundel.kernels.gemm.byte_pair_plan.MAX_RELATIVE_COST", np.inf)


def trained(rng, shape, spread):
    return (spread * rng.standard_normal(shape)).clip(-128, 127).astype(np.int8)


def layer(shape, weights_shape, spread, dtype=I8, **options):
    sketch = Sketch(dtype=dtype)
    values = trained(sketch.rng, weights_shape, spread)
    weights = Tensor.constant("weights", values, Quantization.of(0.01, 0))
    x, bias = sketch.operand(shape), np.arange(len(values), dtype="f" if dtype is F32 else "i")
    if dtype is I8:
        options["quantization"] = Quantization.of(x.scale * spread * values[0].size ** 0.5 / 50, 3)
    op = "CONV_2D" if len(shape) == 4 else "FULLY_CONNECTED"
    y = sketch.add(op, x, weights, bias, **options)
    return sketch.case(sketch.binary("ADD", y, y))


@pytest.mark.parametrize("summed", [1, 2])
@pytest.mark.parametrize("spread", [30, 64, 1000])
def test_the_parts_add_up_and_none_can_saturate(summed, spread):
    weights = trained(np.random.default_rng(0), [300, 512], spread)
    corrections = corrections_for(weights.view(np.int32), summed)
    dense = corrections.removed_from(weights.view(np.int32)).view(np.int8).astype(int)
    sparse = corrections.words.view(np.int8).astype(int).reshape(-1, 4)
    for part, steps in ((dense, summed), (sparse, 1)):
        lanes = part.reshape(-1, steps, 2, 2)
        assert max(np.maximum(sign * lanes, 0).sum(axis=(1, 3)).max() for sign in (1, -1)) <= 128
    np.add.at(dense.reshape(300, -1, 4), (corrections.channels, corrections.steps), sparse)
    np.testing.assert_array_equal(dense, weights)


@on_x86
@pytest.mark.parametrize(
    ("shape", "weights", "spread", "dtype", "options"),
    [
        ([2, 9, 7, 5], [37, 3, 3, 5], 200, I8, {"stride_h": 2, "padding": Padding.SAME}),
        ([1, 8, 9, 38], [3, 2, 2, 38], 25, I8, {"dilation_w_factor": 2}),
        ([41, 72], [70, 72], 25, F32, {"asymmetric_quantize_inputs": True}),
    ],
)
def test_it_equals_the_reference(eager, shape, weights, spread, dtype, options):
    model, (x,) = layer(shape, weights, spread, dtype, **options)
    assert "BytePairGemm" in kernels_of(model, TARGETS[0])
    # The greatest inputs are those that would saturate.
    x[::2] = np.where(x[::2] > np.quantile(x, 0.2), x.max(), x[::2])
    assert_native_agrees(model, [x], TARGETS)


@on_x86
def test_it_stays_within_its_buffers(eager):
    case = layer([1, 3, 6, 7], [5, 1, 2, 7], 60)
    assert_agree(run_as_c(*case, TARGETS[0]), interpret(*case))


def test_it_is_chosen_where_it_pays():
    assert "BytePairGemm" in kernels_of(layer([64, 256], [64, 256], 35).model, "avx2")
    for rows, spread, target in [(2, 35, "avx2"), (64, 1000, "avx2"), (64, 35, "avx2-vnni")]:
        assert "BytePairGemm" not in kernels_of(layer([rows, 256], [64, 256], spread).model, target)
