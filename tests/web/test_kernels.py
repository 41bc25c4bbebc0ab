"""Code for WebAssembly, run in Node, gives the reference's results."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import roundel
from roundel.errors import UnsupportedError
from roundel.ir import Quantization, Symbol, Tensor
from roundel.kernels.arithmetic.double_requant import double_requant
from roundel.kernels.gemm import operands
from roundel.ops.core.fused_activation import Activation
from tests.support.cases import FAMILIES
from tests.support.engines import assert_agree
from tests.support.models.networks import networks
from tests.support.sketch import F32, I8, Sketch
from tests.support.web import assert_web_agrees

BATCH, HEIGHT, WIDTH = (Symbol(name).dim for name in ("batch", "height", "width"))


@given(case=st.one_of(list(FAMILIES.values())))
def test_operator_equals_reference(js, tmp_path, case):
    try:
        assert_web_agrees(js, tmp_path / "package", case.model, case.inputs, case.inputs)
    except UnsupportedError as error:
        # No package, for any platform, can hold such a model.
        assume("data decides a rank or an axis" not in str(error))
        raise


@pytest.mark.parametrize("dtype", [F32, I8])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_network_equals_reference(js, tmp_path, dtype, data):
    assert_web_agrees(js, tmp_path / "package", *data.draw(networks(dtype)))


@pytest.mark.parametrize("dtype", [F32, I8])
def test_convolutions_at_every_width(js, tmp_path, dtype):
    s = Sketch(dtype=dtype)
    x = s.weighted("CONV_2D", s.operand([BATCH, HEIGHT, WIDTH, 3]), [13, 3, 3, 3])
    model = s.model(s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 13]))
    sizes = [*((1, 1 + width % 4, width) for width in range(1, 10)), (0, 4, 4), (2, 41, 33)]
    assert_web_agrees(js, tmp_path / "p", model, *([s.random(dtype, [*size, 3])] for size in sizes))


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.RELU])
@pytest.mark.parametrize(("exponents", "is_proved"), [((-12, 3), True), ((-32, -22), False)])
def test_requantization_at_rounding_boundaries(
    js, tmp_path, monkeypatch, rng, op, activation, exponents, is_proved
):
    """One weight of 1 and a bias for each channel put sums on both sides of an output's step."""
    proofs = []
    monkeypatch.setattr(
        operands, "double_requant", lambda *a: proofs.append(double_requant(*a)) or proofs[-1]
    )
    channels = 203
    scales = (2.0 ** rng.uniform(*exponents, channels)).astype(np.float32)
    # The last channels saturate, and so are constant.
    steps = np.r_[rng.integers(-130, 130, channels - 7), -1, 0, 1, 2, -300, 300, -900] - 0.5
    bias = np.clip(steps / scales, -(2**30), 2**30).astype(np.int32)
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1)
    shape, axis = (channels, 1, 1, 1), 0
    if op != "CONV_2D":
        x, shape, axis = x.repeat(channels, 3), shape[::-1], 3
    s = Sketch()
    ones = Tensor.constant("ones", np.ones(shape, np.int8), Quantization.of(scales, 0, axis))
    options = {"quantization": Quantization.of(1, 3), "fused_activation_function": activation}
    y = s.add(op, s.given(x, Quantization.of(1)), ones, bias, **options)
    assert_web_agrees(js, tmp_path / "p", *s.case(y))
    assert [proof is not None for proof in proofs] == [is_proved]


@pytest.mark.parametrize("name", ["kws_int8", "kws_hybrid", "mnist_lstm_int8", "resnet8_float"])
def test_corpus_model_equals_session(js, tmp_path, corpus, name):
    path = Path(corpus, "models", f"{name}.tflite")
    inputs = [np.load(path.with_suffix(".npz"))["in0_0"]]
    package = roundel.compile(path, tmp_path / "p", platform="wasm32", target="simd128")
    assert_agree(js.run(package, [inputs])[0], roundel.Session(path).run(*inputs))
