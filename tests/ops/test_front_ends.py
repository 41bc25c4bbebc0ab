"""Checks AudioSpectrogram, Mfcc and AudioMicrofrontend against LiteRT and TensorFlow."""

import zlib

import numpy as np
import pytest

from roundel.errors import InputError, ModelError
from roundel.ir import DType, Quantization, Symbol
from roundel.runtime.session import Session
from tests.support.cases.signal import cepstrum, microfrontend_options, swelling_noise
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.sketch import F32, I8, Sketch

SAMPLES = Symbol("samples").dim


def test_spectrograms_and_cepstra_equal_litert():
    for seed in range(12):
        s = Sketch(seed, F32)
        case = s.case(*cepstrum(s, 300, 1 + seed % 3, squared=seed % 2 == 0))
        assert_agree(interpret(*case), litert_reference(*case))


def test_the_microfrontend_equals_tensorflow():
    """The checksum is that of TensorFlow 2.22's outputs for the same inputs and options."""
    outputs = []
    for seed in range(24):
        s = Sketch(seed)
        x, dtype = s.given(swelling_noise(s.rng, 600)), F32 if seed % 2 else DType.UINT16
        y = s.add("AudioMicrofrontend", x, dtype=dtype, **microfrontend_options(s.rng))
        outputs += interpret(*s.case(y))
    assert zlib.crc32(b"".join(output.tobytes() for output in outputs)) == 0x3F0F681A


def test_any_length_gives_the_same_bits_before_a_quantized_layer():
    s = Sketch(dtype=F32)
    audio = s.input(DType.INT16, [SAMPLES])
    options = microfrontend_options(s.rng) | {"left_context": 1, "right_context": 2}
    features = s.add("AudioMicrofrontend", audio, dtype=F32, **options)
    bins, coefficients = cepstrum(s, SAMPLES)
    quantized = s.add("QUANTIZE", coefficients, dtype=I8, quantization=Quantization.of(0.1))
    model = s.model(features, bins, coefficients, quantized)
    native, reference = (Session(model, engine=engine) for engine in ("native", "reference"))
    for samples in (1, 90, 401):
        inputs = swelling_noise(s.rng, samples), s.random(F32, [samples, 1])
        for got, expected in zip(native.run(*inputs), reference.run(*inputs), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upper_band_limit": 9000.0}, "below half the sample rate of 16000"),
        ({"window_step": 30}, "400 samples and are 480 apart"),
        ({"enable_pcan": True, "gain_bits": 9}, "`gain_bits` is 9, but must be 15 to 31"),
        ({"odd_smoothing": float("nan")}, "`odd_smoothing` must be from 0 to 1"),
    ],
)
def test_bad_options_of_the_microfrontend_are_named(options, message):
    s = Sketch()
    with pytest.raises(ModelError, match=message):
        s.add("AudioMicrofrontend", s.input(DType.INT16, [800]), dtype=F32, **options)


def test_a_sample_rate_may_come_at_run_time():
    s = Sketch(dtype=F32)
    x, rate = s.given(np.abs(s.random(F32, [1, 2, 65]))), s.given(np.array(16000, np.int32))
    model, (bins, _) = s.case(s.add("Mfcc", x, rate, shape=[1, 2, 13]))
    session = Session(model)
    for hertz in (16000, 8000):
        inputs = [bins, np.array(hertz, np.int32)]
        assert_agree(session.run(*inputs), interpret(model, inputs))
    with pytest.raises(InputError, match="sample rate of 4000 cannot have frequencies of 4000"):
        session.run(bins, np.array(4000, np.int32))
