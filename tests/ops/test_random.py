"""The random operators: LiteRT's numbers for a seed, and the same bits in every engine."""

import pickle

import numpy as np
import pytest

import roundel
from roundel.ir import DType
from roundel.ops.core.value import int32s
from tests.support.engines import HOST_TARGETS, assert_agree
from tests.support.firmware import assert_exports_agree
from tests.support.models.onnx_models import write_onnx
from tests.support.sketch import F32, Sketch
from tests.support.tools import package


def draws(**seeds):
    s = Sketch(dtype=F32)
    logits = s.operand([3, 7])
    s.values[0][1, [0, 4]] = -np.inf, np.nan
    return s.case(
        s.add("RANDOM_UNIFORM", int32s([5, 27]), dtype=F32, **seeds),
        s.add("RANDOM_STANDARD_NORMAL", int32s([133]), dtype=F32, **seeds),
        s.add("MULTINOMIAL", logits, int32s(21), dtype=DType.INT64, **seeds),
    )


def assert_same_bits(got, expected):
    assert [x.tobytes() for x in got] == [x.tobytes() for x in expected]


def test_a_seed_gives_the_numbers_of_litert(tmp_path):
    model, inputs = draws(seed=-(2**40) - 3, seed2=2**35 + 9)
    roundel.Model(model).save(path := tmp_path / "m.tflite")
    peer = package("ai_edge_litert.interpreter").Interpreter(str(path))
    peer.allocate_tensors()
    session = roundel.Session(path, engine="reference")
    for _ in range(3):
        peer.set_tensor(peer.get_input_details()[0]["index"], inputs[0])
        peer.invoke()
        expected = [peer.get_tensor(port["index"]) for port in peer.get_output_details()]
        assert_agree(session.run(*inputs), expected, tolerance=1e-6)


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_every_target_gives_the_same_bits(target):
    model, inputs = draws()
    expected = roundel.Session(roundel.Model(model), engine="reference", seed=2**63 + 5)
    session = roundel.Session(roundel.Model(model), target=target, seed=2**63 + 5)
    for _ in range(2):
        assert_same_bits(session.run(*inputs), expected.run(*inputs))


def test_exported_c_gives_the_same_bits():
    assert_exports_agree([draws(), draws(seed=7, seed2=1)], "portable")


def test_draws_are_neither_folded_nor_merged(tmp_path):
    text = """g (float[4] x) => (float[4] a, float[4] b) {
        m = RandomNormal<shape=[4]>()  n = RandomNormal<shape=[4]>()
        a = Add(m, x)  b = Add(n, x) }"""
    model, x = roundel.optimize(write_onnx(tmp_path / "m.onnx", text)), np.zeros(4, np.float32)
    session, other = roundel.Session(model), roundel.Session(model, seed=1)
    first = session.run(x)
    assert np.unique([*first, *session.run(x), *other.run(x)]).size == 24
    copy = pickle.loads(pickle.dumps(other))
    assert_same_bits(copy.run(x), other.run(x))
    for each in session, copy, other:
        each.reset()
    assert_same_bits(session.run(x), first)
    assert_same_bits(copy.run(x), other.run(x))
    with pytest.raises(roundel.OptionError, match="seed is -1"):
        roundel.Session(model, seed=-1)


def test_onnx_distributions_at_any_size(tmp_path):
    text = """g (float[n] p, float[1, 3] logits) => (float[n] a, float[n] b, bool[n] c, int32 d) {
        a = RandomNormalLike<mean=3.0, scale=2.0, seed=0.0>(p)
        b = RandomUniformLike<low=-1.0, high=5.0>(p)
        c = Bernoulli<dtype=9>(p)
        d = Multinomial<sample_size=20000>(logits) }"""
    path, shares = write_onnx(tmp_path / "m.onnx", text), np.array([[0.1, 0.3, 0.6]], np.float32)
    session, judge = roundel.Session(path), roundel.Session(path, engine="reference")
    for size in 0, 3, 20_001:
        inputs = np.full(size, 0.2, np.float32), np.log(shares)
        a, b, c, d = outputs = session.run(*inputs)
        assert_agree(outputs, judge.run(*inputs))
    figures = [a.mean(), a.std(), b.min(), b.max(), b.mean()]
    np.testing.assert_allclose(figures, [3, 2, -1, 5, 2], atol=0.05)
    np.testing.assert_allclose(
        [c.mean(), *np.bincount(d[0]) / d.size], [0.2, *shares[0]], atol=0.01
    )


def test_training_refuses_to_freeze_the_noise(tmp_path):
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        mean = MatMul(x, w)  noise = RandomNormalLike(mean)  y = Add(mean, noise) }"""
    ones = np.ones((4, 4), np.float32)
    with pytest.raises(roundel.UnsupportedError, match="draws random numbers"):
        roundel.train(write_onnx(tmp_path / "m.onnx", text, w=ones), ones, ones, loss="mse")
