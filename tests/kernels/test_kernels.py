"""Compares every kernel with the reference, on every target that the host can run."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding
from tests.support.cases import FAMILIES
from tests.support.cases.common import channel_counts
from tests.support.cases.linear import convolutions, dense_layers
from tests.support.engines import assert_native_agrees, interpret, next_target
from tests.support.models.networks import networks
from tests.support.sketch import F32, I8, Sketch


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_operator_equals_reference(family, data):
    assert_native_agrees(*data.draw(FAMILIES[family]), next_target(family))


@pytest.mark.parametrize("dtype", [F32, I8])
@settings(max_examples=settings().max_examples)
@given(data=st.data())
def test_network_equals_reference(dtype, data):
    assert_native_agrees(*data.draw(networks(dtype)), next_target(dtype))


@pytest.mark.parametrize("family", [convolutions, dense_layers])
def test_random_layers_are_mostly_unsaturated(family):
    variety = []

    @given(family(I8))
    def note(case):
        variety.append(len(np.unique(interpret(*case)[0])))

    note()
    assert np.mean(np.array(variety) > 8) > 0.3, "saturated outputs would prove nothing"


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.endswith("float32")])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_nan_and_infinity_pass_as_in_the_reference(family, data):
    model, inputs = data.draw(FAMILIES[family])
    assume(inputs and inputs[0].dtype == np.float32 and inputs[0].size)
    spoiled = inputs[0].copy()
    for special in data.draw(
        st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), min_size=1, max_size=3)
    ):
        spoiled.flat[data.draw(st.integers(0, spoiled.size - 1))] = special
    assert_native_agrees(model, [spoiled, *inputs[1:]], targets=["host"])


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.RELU])
@pytest.mark.parametrize("exponent", [-40, -31, -30, -23, -22, -15, -8, -1, 0, 1, 7, 29])
def test_requantization_at_every_rounding_boundary(exponent, activation, rng):
    """One weight of 1 and a bias for each channel put sums on both sides of each output step."""
    mantissas = np.array([0.5, 1 - 2.0**-24, 0.75, *rng.uniform(0.5, 1, 5)])
    scales = np.repeat(mantissas * 2.0**exponent, 17).astype(np.float32)
    steps = (
        np.tile([-128, -100, -33, -7, -3, -2, -1, 0, 1, 2, 3, 7, 33, 64, 100, 126, 127], 8) - 0.5
    )
    bias = np.clip(steps / scales, -(2**31), 2**31 - 1).astype(np.int32)
    sketch = Sketch()
    output = sketch.add(
        "FULLY_CONNECTED",
        sketch.given(np.arange(-128, 128, dtype=np.int8)[:, None], Quantization.of(1)),
        Tensor.constant("ones", np.ones((len(bias), 1), np.int8), Quantization.of(scales)),
        bias,
        quantization=Quantization.of(1, 3),
        fused_activation_function=activation,
    )
    assert_native_agrees(*sketch.case(output), {"host", *next_target("boundaries")})


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(("value", "weight"), [(127, 127), (127, -128), (-128, -128)])
def test_extreme_bytes_do_not_saturate_inside_the_dot(op, value, weight):
    sketch = Sketch()
    x = sketch.given(np.full((1, 4, 4, 16), value, np.int8), Quantization.of(1, -value // 2))
    shape = (16 if op == "CONV_2D" else 1, 3, 3, 16)
    weights = Tensor.constant("weights", np.full(shape, weight, np.int8), Quantization.of(1))
    output = sketch.add(op, x, weights, quantization=Quantization.of(3000 * shape[0]))
    (expected,) = assert_native_agrees(*sketch.case(output))
    assert np.abs(expected).max() < 127


@settings(max_examples=settings().max_examples // 2)
@given(channels=channel_counts, zero_point=st.integers(-128, 127))
def test_dense_weights_with_a_zero_point(channels, zero_point):
    sketch = Sketch()
    weights = Tensor.constant(
        "w", sketch.random(I8, [channels, 9]), Quantization.of(0.01, zero_point)
    )
    output = sketch.add(
        "FULLY_CONNECTED", sketch.operand([3, 9]), weights, quantization=Quantization.of(0.4)
    )
    assert_native_agrees(*sketch.case(output), next_target("zero point"))


@pytest.mark.parametrize("dtype", [F32, I8])
def test_large_layers_span_several_bands_and_panels(dtype):
    sketch = Sketch(dtype=dtype)
    x = sketch.weighted("CONV_2D", sketch.operand([2, 131, 61, 5]), [70, 3, 3, 5], stride_h=2)
    x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 70], stride_w=2)
    assert_native_agrees(*sketch.case(sketch.weighted("CONV_2D", x, [300, 1, 2, 70])))


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("taps", [(1, 40), (1, 41), (2, 900), (900, 1)])
def test_long_depthwise_filters_stay_small_in_code(dtype, taps, compiles):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([1, taps[0] + 1, taps[1] + 2, 5])
    output = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, *taps, 5], padding=Padding.VALID)
    assert_native_agrees(*sketch.case(output))
    assert max(source.count("\n") for source in compiles) < 5000


def test_a_long_float_mean_does_not_drift():
    sketch = Sketch(dtype=F32)
    x = sketch.given(np.full((2, 1_500_001), 0.1, np.float32))
    tall = sketch.add("TRANSPOSE", x, np.array([1, 0], np.int32))
    means = [sketch.add("MEAN", t, np.array([axis], np.int32)) for t, axis in ((x, 1), (tall, 0))]
    assert_native_agrees(*sketch.case(*means))


@pytest.mark.parametrize("classes", [511, 512, 1001, 4096, 5000])
def test_softmax_of_many_equal_classes(classes):
    sketch = Sketch()
    x = sketch.given(np.full((1, classes), 5, np.int8), Quantization.of(0.1))
    output = sketch.add("SOFTMAX", x, quantization=Quantization.of(1 / 256, -128))
    (shares,) = assert_native_agrees(*sketch.case(output))
    assert np.abs(shares + 128.0 - 256 / classes).max() <= 0.5


@pytest.mark.parametrize("dtype", [F32, I8])
def test_empty_tensors(dtype):
    sketch = Sketch(dtype=dtype)
    empty = sketch.operand([3, 0, 2])
    truths = sketch.operand([2, 0], DType.BOOL)
    product = sketch.add("BATCH_MATMUL", empty, sketch.operand([0, 5]), adjoint_lhs=True)
    outputs = [
        sketch.add("MEAN", empty, np.array([1], np.int32)),
        sketch.add("PAD", empty, np.array([[0, 0], [1, 1], [0, 0]], np.int32)),
        sketch.add("REDUCE_ANY", truths, np.array([1], np.int32)),
        sketch.add("RELU", empty),
        product,
    ]
    mean, padded, anything, _, sums = assert_native_agrees(*sketch.case(*outputs))
    for zeros in (mean, padded, sums):
        assert zeros.size
        assert (zeros == empty.zero_point).all()
    assert anything.tolist() == [False, False]
