"""Checks that Winograd convolutions of bytes give the reference's bits."""

import numpy as np
import pytest

from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.shapes import Padding
from tests.support.engines import assert_agree, assert_native_agrees, interpret, next_target
from tests.support.models.convolutions import VECTOR_TARGET, kernels_of
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c

KERNELS = {"WinogradIntegerOutputs", "Banded"}


@pytest.fixture(params=[2, 4])
def side(request, monkeypatch, code_cache):
    monkeypatch.setattr("roundel.kernels.conv.winograd.MAX_RELATIVE_COST", np.inf)
    monkeypatch.setattr("roundel.kernels.conv.winograd.TILE_SIDES", [request.param])
    return request.param


def layer(shape, channels, dtype=I8, **options):
    sketch = Sketch(shape[1], dtype)
    x = sketch.add("RELU", sketch.operand(shape))
    y = sketch.weighted("CONV_2D", x, [channels, 3, 3, shape[3]], **options)
    return sketch.case(sketch.binary("ADD", y, sketch.operand(y.shape)))


@pytest.mark.parametrize(
    ("shape", "channels", "dtype", "options"),
    [
        ([1, 27, 30, 5], 9, I8, {"padding": Padding.SAME}),
        ([2, 7, 5, 35], 16, DType.UINT8, {"padding": Padding.VALID}),
        ([1, 6, 9, 16], 3, F32, {"padding": Padding.SAME, "weights_type": I8}),
    ],
)
def test_it_equals_the_reference(side, shape, channels, dtype, options):
    case = layer(shape, channels, dtype, **options)
    assert kernels_of(case.model) & KERNELS
    assert_native_agrees(*case, next_target("integer winograd"))


def test_it_stays_within_its_buffers(side):
    case = layer([1, 7, 6, 5], 3)
    assert_agree(run_as_c(*case, VECTOR_TARGET), interpret(*case))


@pytest.mark.parametrize("depth", [114, 240])
def test_the_largest_sums_are_exact_or_declined(side, depth):
    sketch = Sketch(dtype=DType.UINT8)
    x = sketch.given(np.full([1, 6, 6, depth], 255, np.uint8), Quantization.of(1.0, 0))
    values = np.zeros([2, 3, 3, depth], np.uint8) + np.uint8([0, 255]).reshape(2, 1, 1, 1)
    weights = Tensor.constant("weights", values, Quantization.of(1.0, 128))
    bias, output = np.zeros(2, np.int32), Quantization.of(depth * 2400.0, 128)
    case = sketch.case(sketch.add("CONV_2D", x, weights, bias, quantization=output))
    assert bool(kernels_of(case.model) & KERNELS) == (side == 2 or depth == 114)
    assert_native_agrees(*case, [VECTOR_TARGET])


def test_it_is_chosen_where_it_pays():
    model = layer([1, 14, 14, 32], 32).model
    chosen = {name for name in ("avx2", "neon", "neon-dot") if kernels_of(model, name) & KERNELS}
    assert chosen == {"avx2", "neon"}
    assert not kernels_of(layer([1, 14, 14, 1], 8).model, "avx2") & KERNELS
