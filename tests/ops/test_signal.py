"""Checks FFTs and audio front ends against their peers and their definitions."""

from functools import partial

import numpy as np
import pytest

from roundel.errors import InputError, ModelError, UnsupportedError
from roundel.ir import Tensor
from roundel.runtime.session import Session
from tests.support.cases import signal
from tests.support.cases.signal import FFT_LENGTHS, I16, I32, STAGES, STREAMS, U32, U64
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.sketch import F32, Sketch


def assert_micro_agrees(model, inputs):
    ours, theirs = Session(model, engine="reference"), tflite_micro(model)
    for _ in range(3):
        assert_agree(ours.run(*inputs), theirs(inputs))


@pytest.mark.parametrize("stage", STAGES)
def test_front_end_equals_tflite_micro(stage):
    # Outside its range, tflite-micro leaves the energies as it finds them.
    stage = partial(stage, whole=True) if stage is signal.energy else stage
    for seed in range(6):
        sketch = Sketch(seed, I16)
        assert_micro_agrees(*sketch.case(*stage(sketch, 500)))


@pytest.mark.parametrize("dtype", [F32, I16, I32])
@pytest.mark.parametrize("inverse", [False, True])
def test_transforms_equal_tflite_micro(dtype, inverse):
    # tflite-micro crashes on a length of 2.
    for length in FFT_LENGTHS[1:]:
        sketch = Sketch(length, dtype)
        assert_micro_agrees(*sketch.case(signal.transform(sketch, length, [3], inverse=inverse)))


@pytest.mark.parametrize("stream", STREAMS)
def test_streams_equal_tflite_micro(stream):
    for seed in range(10):
        sketch = Sketch(seed, [I16, F32][seed % 2])
        model, (x,) = sketch.case(*stream(sketch, 5))
        theirs = tflite_micro(model)
        sessions = [
            Session(model, engine=name) for name in ["reference", "native"][: 1 + (seed < 3)]
        ]
        for _ in range(8):
            x = sketch.rng.permuted(x)
            expected = theirs([x])
            # It leaves frames unwritten if it says that they are not valid.
            first = 0 if expected[-1].all() or len(expected) == 1 else 1
            for session in sessions:
                assert_agree(session.run(x)[first:], expected[first:])


@pytest.mark.parametrize("lengths", [(1, 64), (2, 2), (4, 8), (16, 32)])
def test_rfft2d_equals_litert(lengths):
    sketch = Sketch()
    case = sketch.case(signal.transform_2d(sketch, [2, 5, 20], lengths))
    assert_agree(interpret(*case), litert_reference(*case))


def test_every_stage_and_radix_runs_natively():
    sketch = Sketch(dtype=I16)
    outputs = [output for stage in STAGES for output in stage(sketch, 37)]
    outputs += [signal.transform(sketch, 480), signal.transform(sketch, 60, inverse=True)]
    outputs.append(signal.transform_2d(sketch, [2, 3, 500], [4, 512]))
    assert_native_agrees(*sketch.case(*outputs), ["host"])


@pytest.mark.parametrize(("samples", "bits"), [([0, 0], 15), ([3, -4], 12), ([-32768, 1], 0)])
def test_auto_scale_fills_the_word(samples, bits):
    sketch = Sketch()
    x = sketch.given(np.array(samples, np.int16))
    outputs = [Tensor("scaled", I16, ()), Tensor("bits", I32, ())]
    case = sketch.case(*sketch.add_all("SignalFftAutoScale", [x], outputs))
    scaled, shift = assert_native_agrees(*case, ["host"])
    assert (scaled.tolist(), shift) == ([sample << bits for sample in samples], bits)


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_the_noise_estimate_lasts_until_a_reset(engine):
    sketch = Sketch()
    model, inputs = sketch.case(*signal.spectral_subtraction(sketch, 9))
    session = Session(model, engine=engine)
    first, second = (session.run(*inputs) for _ in range(2))
    assert (first[1] != second[1]).any()
    session.reset()
    assert_agree(session.run(*inputs), first)


@pytest.mark.parametrize("engine", ["reference", "native"])
@pytest.mark.parametrize("band", [(-1, 0, 1), (3, 0, 2), (0, -1, 1), (0, 5, 2)])
def test_a_band_out_of_bounds_is_reported(engine, band):
    sketch = Sketch()
    x, weights = sketch.given(np.ones(4, np.uint32)), np.ones(6, np.int16)
    bands = [sketch.given(np.array([0, number], np.int16)) for number in band]
    output = sketch.add("SignalFilterBank", x, weights, weights, *bands, dtype=U64, num_channels=1)
    model, inputs = sketch.case(output)
    with pytest.raises(InputError, match="band 1 reaches outside tensor 'input0'"):
        Session(model, engine=engine).run(*inputs)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("SignalRfft", {"fft_length": 9}, "`fft_length` is 9, which is odd"),
        ("SignalRfft", {"fft_length": 4}, "longer than `fft_length`"),
        ("SignalIrfft", {"fft_length": 8}, "should be `fft_length` \\+ 2 = 10 long"),
        ("SignalEnergy", {"end_index": 5, "dtype": U32}, "`end_index` is 5, but must be 0 to 4"),
    ],
)
def test_bad_options_are_named(op, options, message):
    sketch = Sketch()
    with pytest.raises(ModelError, match=message):
        sketch.add(op, sketch.given(np.zeros(8, np.int16)), **options)


def test_lengths_that_have_no_fast_transform_are_refused():
    sketch = Sketch(dtype=F32)
    with pytest.raises(ModelError, match="must be a power of two"):
        signal.transform_2d(sketch, [3, 3], [4, 6])
    with pytest.raises(UnsupportedError, match="prime factor above 5"):
        Session(sketch.model(signal.transform(sketch, 34)))
