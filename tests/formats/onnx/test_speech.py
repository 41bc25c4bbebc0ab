"""Fourier transforms, mel filters and what else the models of speech need."""

import numpy as np
import pytest

import roundel
from roundel import reference
from roundel.ir import Symbol
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree
from tests.support.firmware import assert_exports_agree
from tests.support.models.onnx_models import (
    assert_imports,
    onnxruntime_session,
    write_onnx,
)
from tests.support.sketch import F32, I8, Sketch


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pairs(z):
    return np.stack([z.real, z.imag], axis=-1).astype(np.float32)


def assert_gives(path, *runs):
    for session in roundel.Session(path), roundel.Session(path, engine="reference"):
        for x, expected in runs:
            assert_agree(session.run(x), [expected], session.engine)


@pytest.mark.parametrize("length", [1, 7, 75, 120, 131])
def test_fixed_lengths(tmp_path, length):
    text = f"""g (float[n, {length}, 1] x, float[n, 90, 2] z) => (float a, float b, float c) {{
        a = DFT<onesided=1>(x)  b = DFT<inverse=1>(z, size)
        c = DFT<inverse=1, onesided=1>(a, size) }}"""
    session = roundel.Session(write_onnx(tmp_path / "m.onnx", text, size=length))
    x, z = floats(3, length, 1), floats(3, 90, 2)
    inverse = np.fft.ifft(z[..., 0] + 1j * z[..., 1], length)
    assert_agree(session.run(x, z), [pairs(np.fft.rfft(x[..., 0])), pairs(inverse), x])


def test_a_dynamic_length_on_an_inner_axis(tmp_path):
    text = "g (float[2, n, 3, 1] x) => (float y) { y = DFT<axis=1>(x) }"
    path = write_onnx(tmp_path / "m.onnx", text, opset=17)
    signals = [floats(2, length, 3, 1) for length in (1, 2, 17, 64, 4099)]
    assert_gives(path, *((x, pairs(np.fft.fft(x[..., 0], axis=1))) for x in signals))
    with pytest.raises(roundel.RoundelError, match="RoundelDft"):
        roundel.load(path).save(tmp_path / "m.tflite")


@pytest.mark.parametrize(("step", "length"), [(5, 20), (48, 128), (7, 3)])
def test_stft_of_any_duration(tmp_path, step, length):
    text = """g (float[b, n, 1] x) => (float y) {
        window = HannWindow(length)  y = STFT(x, step, window, length) }"""
    path = write_onnx(tmp_path / "m.onnx", text, step=step, length=length)
    assert_imports(path, [floats(1, length, 1)], [floats(2, 3 * length + 11, 1)])


@pytest.mark.parametrize(("bands", "length", "rate"), [(80, 400, 16000), (128, 2048, 44100)])
def test_mel_filters(tmp_path, bands, length, rate):
    text = "g () => (float y) { y = MelWeightMatrix(bands, length, rate, low, high) }"
    limits = {"low": np.float32(20), "high": np.float32(7600)}
    path = write_onnx(tmp_path / "m.onnx", text, bands=bands, length=length, rate=rate, **limits)
    assert_agree(roundel.Session(path, engine="reference").run(), onnxruntime_session(path)())


def quantized_dft(shape):
    s = Sketch(dtype=F32)
    spectrum = s.add("RoundelDft", s.operand(shape), onesided=shape[-1] == 1)
    steps = s.add("QUANTIZE", spectrum, dtype=I8, quantization=s.quantization(0.2, I8))
    return s.case(spectrum, steps)


def test_strict_transforms_have_the_same_bits_everywhere():
    cases = [quantized_dft(shape) for shape in ([2, 24, 1], [1, 15, 2], [2, 37, 2])]
    assert_exports_agree(cases, "portable")
    for model, inputs in [*cases, quantized_dft([1, Symbol("n", 50).dim, 1])]:
        got, graph = roundel.Session(roundel.Model(model)).run(*inputs), link(model)
        assert graph.strict
        np.testing.assert_array_equal(got[0], reference.run(graph, inputs)[0])


@pytest.mark.parametrize("dims", ["1, 3, 5, 6", "n, 3, h, w"])
def test_batch_norm_folds_through_the_crop_of_a_transposed_convolution(tmp_path, dims):
    text = f"""g (float[{dims}] x) => (float y) {{
        t = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)
        y = BatchNormalization(t, b, b, b, v) }}"""
    weights = {"w": floats(3, 4, 3, 3), "b": floats(4), "v": abs(floats(4))}
    path, x = write_onnx(tmp_path / "m.onnx", text, **weights), floats(1, 3, 5, 6)
    model = roundel.optimize(path)
    floating = [n.op for n in model._ir.main.nodes if n.outputs[0].dtype is F32]
    assert not {"MUL", "ADD"} & set(floating)
    assert_agree(roundel.Session(model).run(x), onnxruntime_session(path)(x))


def test_pads_that_follow_a_length_need_no_sizes_from_data(tmp_path):
    """PyTorch writes `pad` so, and relative attention pads by a length less its window."""
    text = """g (float[n] x) => (float y) {
        n = Shape(x)  extra = Sub(n, five)  flat = Concat<axis=0>(zeros, extra, extra)
        pairs = Reshape(flat, square)  sides = Transpose(pairs)  pads = Reshape(sides, all)
        y = Pad(table, pads) }"""
    constants = {"five": [5], "zeros": [0, 0], "square": [2, 2], "all": [-1]}
    path = write_onnx(tmp_path / "m.onnx", text, table=floats(2, 9), **constants)
    model = assert_imports(path, [floats(3)], [floats(5)], [floats(12)])
    assert str(model._ir.main.outputs[0].shape) == "(2, n*2-1)"
