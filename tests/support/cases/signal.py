"""Fourier transforms and the operators of an audio front end."""

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Tensor
from tests.support.cases.common import family, seeds
from tests.support.sketch import F32, Sketch

I16, I32, U32, U64 = DType.INT16, DType.INT32, DType.UINT32, DType.UINT64
#: The schema's numbers, which tflite-micro reads from the option `T`.
TYPE_NUMBERS = {F32: 0, I32: 2, I16: 7}
#: Every radix comes first and later, before and after the vectors change direction.
FFT_LENGTHS = [2, 4, 6, 8, 10, 12, 18, 24, 32, 50, 60, 64, 90, 128, 400, 480, 512]


def of_every_size(sketch, dtype, shape):
    """Integers with as many short ones as long."""
    values = sketch.random(dtype, shape)
    return values >> sketch.rng.integers(0, 8 * values.itemsize, shape).astype(values.dtype)


def transform(sketch, length, leading=(), *, inverse=False):
    width = length + 2 if inverse else int(sketch.rng.integers(length // 2, length, endpoint=True))
    x = sketch.given(sketch.random(sketch.dtype, [*leading, width]))
    name = "SignalIrfft" if inverse else "SignalRfft"
    return sketch.add(name, x, T=TYPE_NUMBERS[sketch.dtype], fft_length=length)


def transform_2d(sketch, shape, lengths):
    x = sketch.operand(shape, F32)
    return sketch.add("RFFT2D", x, np.array(lengths, np.int32), dtype=DType.COMPLEX64)


@family(F32, I16, I32, DType.COMPLEX64, mixed=True)
def fourier_transforms(draw, dtype):
    sketch = Sketch(draw(seeds), dtype)
    leading = draw(st.lists(st.integers(1, 3), max_size=2))
    if dtype is DType.COMPLEX64:
        shape = [*leading, draw(st.integers(1, 9)), draw(st.integers(1, 40))]
        lengths = [1 << draw(st.integers(0, most)) for most in (4, 6)]
        return sketch.case(transform_2d(sketch, shape, lengths))
    length = draw(st.sampled_from(FFT_LENGTHS[:12]))
    return sketch.case(transform(sketch, length, leading, inverse=draw(st.booleans())))


def window(sketch, length):
    x, weights = (of_every_size(sketch, I16, shape) for shape in ([2, length], [length]))
    return [
        sketch.add("SignalWindow", sketch.given(x), weights, shift=int(sketch.rng.integers(16)))
    ]


def auto_scale(sketch, length):
    x = np.maximum(sketch.random(I16, [length]), -32767) // np.int16(1 << sketch.rng.integers(15))
    outputs = [Tensor("scaled", I16, ()), Tensor("bits", I32, ())]
    return sketch.add_all("SignalFftAutoScale", [sketch.given(x)], outputs)


def energy(sketch, length, *, whole=False):
    start, end = (0, length) if whole else sorted(sketch.rng.integers(0, length + 1, 2).tolist())
    x = sketch.given(sketch.random(I16, [2 * length]))
    return [sketch.add("SignalEnergy", x, dtype=U32, start_index=start, end_index=end)]


def filter_bank(sketch, length):
    x = sketch.given(sketch.random(U32, [30]))
    weights = [sketch.random(I16, [40]) for _ in range(2)]
    bands = [sketch.rng.integers(0, most, length + 1, np.int16) for most in (22, 32, 10)]
    return [sketch.add("SignalFilterBank", x, *weights, *bands, dtype=U64, num_channels=length)]


def square_root(sketch, length):
    edges = [0, 2, 3, 6, 7, 2**32 - 1, 2**32, 2**64 - 1, (2**31 + 1) * 2**31]
    x = np.concatenate([of_every_size(sketch, U64, [length]), np.array(edges, np.uint64)])
    bits = sketch.given(np.array(sketch.rng.choice([0, 0, 3, 15]), np.int32))
    return [sketch.add("SignalFilterBankSquareRoot", sketch.given(x), bits, dtype=U32)]


def spectral_subtraction(sketch, length):
    names = ["smoothing", "one_minus_smoothing"]
    names += [*(f"alternate_{name}" for name in names), "min_signal_remaining"]
    return sketch.add_all(
        "SignalFilterBankSpectralSubtraction",
        [sketch.given(of_every_size(sketch, U32, [length]))],
        [Tensor("rest", U32, ()), Tensor("noise", U32, ())],
        **{name: int(sketch.rng.integers(1 << 14)) for name in names},
        num_channels=length,
        smoothing_bits=int(sketch.rng.integers(12)),
        clamping=bool(sketch.rng.integers(2)),
        spectral_subtraction_bits=14,
    )


def pcan(sketch, length):
    x, noise = (sketch.given(of_every_size(sketch, U32, [length])) for _ in range(2))
    gains = of_every_size(sketch, I16, [125])
    return [sketch.add("SignalPCAN", x, noise, gains, snr_shift=int(sketch.rng.integers(12)))]


def logarithm(sketch, length):
    x = sketch.given(of_every_size(sketch, U32, [length]))
    options = {
        "output_scale": int(sketch.rng.choice([64, 1600, 70000])),
        "input_correction_bits": int(sketch.rng.integers(4)),
    }
    return [sketch.add("SignalFilterBankLog", x, dtype=I16, **options)]


STAGES = [
    window,
    auto_scale,
    energy,
    filter_bank,
    square_root,
    spectral_subtraction,
    pcan,
    logarithm,
]


def cepstrum(sketch, samples, channels=1, *, squared=True):
    """Returns a spectrogram, and its cepstral coefficients."""
    size, stride = sketch.rng.integers([16, 5], [70, 80]).tolist()
    options = {
        "lower_frequency_limit": float(sketch.rng.choice([0, 20, 300.7])),
        "upper_frequency_limit": float(sketch.rng.choice([3000.5, 4000])),
        "filterbank_channel_count": int(sketch.rng.integers(5, 12)),
        "dct_coefficient_count": int(sketch.rng.integers(1, 6)),
    }
    x = sketch.operand([samples, channels], F32)
    bins = sketch.add(
        "AudioSpectrogram", x, window_size=size, stride=stride, magnitude_squared=squared
    )
    return [bins, sketch.add("Mfcc", bins, np.array(8000, np.int32), **options)]


def microfrontend_options(rng):
    """Small frames, with every other option varied."""
    return {
        "sample_rate": 8000,
        "window_size": int(rng.choice([3, 8, 11])),
        "window_step": int(rng.integers(1, 4)),
        "num_channels": int(rng.integers(1, 20)),
        "lower_band_limit": float(rng.uniform(0, 300)),
        "upper_band_limit": float(rng.uniform(2000, 3700)),
        "smoothing_bits": int(rng.integers(2, 14)),
        "even_smoothing": float(rng.random()),
        "odd_smoothing": float(rng.random() / 8),
        "min_signal_remaining": float(rng.random() / 4),
        "enable_pcan": bool(rng.integers(2)),
        "pcan_strength": float(rng.random()),
        "pcan_offset": float(rng.uniform(1, 100)),
        "gain_bits": int(rng.integers(16, 24)),
        "enable_log": bool(rng.integers(3)),
        "scale_shift": int(rng.integers(14)),
        "left_context": int(rng.integers(3)),
        "right_context": int(rng.integers(3)),
        "frame_stride": int(rng.integers(1, 4)),
        "zero_padding": bool(rng.integers(2)),
        "out_scale": int(rng.choice([1, 7])),
    }


def swelling_noise(rng, samples):
    """Audio that rises from silence to clipping."""
    loudness = 2 ** (np.arange(samples) * 18 // max(samples, 1))
    return np.clip(rng.integers(-256, 256, samples) * loudness >> 10, -32768, 32767).astype("i2")


def microfrontend(sketch, samples, dtype):
    x = sketch.given(swelling_noise(sketch.rng, samples))
    return [sketch.add("AudioMicrofrontend", x, dtype=dtype, **microfrontend_options(sketch.rng))]


def _framed(sketch, name, shape, **options):
    outputs = [Tensor("frames", I16, ()), Tensor("valid", DType.BOOL, ())]
    return sketch.add_all(name, [sketch.given(sketch.random(I16, shape))], outputs, **options)


def delay(sketch, step):
    x = sketch.given(sketch.random(I16, [2, step]))
    return [sketch.add("SignalDelay", x, delay_length=int(sketch.rng.integers(3 * step)))]


def framer(sketch, step):
    frames, more = sketch.rng.integers([1, 0], [3, 3 * step]).tolist()
    options = {"frame_size": step + more, "frame_step": step, "prefill": sketch.rng.random() < 0.3}
    return _framed(sketch, "SignalFramer", [2, frames * step], **options)


def stacker(sketch, channels):
    left, right = sketch.rng.integers(0, 3, 2).tolist()
    options = {"stacker_left_context": left, "stacker_right_context": right}
    options["stacker_step"] = int(sketch.rng.integers(left + right + 1)) + 1
    return _framed(sketch, "SignalStacker", [channels], num_channels=channels, **options)


def overlap_add(sketch, step):
    x = sketch.given(sketch.random(sketch.dtype, [2, 3, step + int(sketch.rng.integers(3 * step))]))
    return [sketch.add("SignalOverlapAdd", x, T=TYPE_NUMBERS[sketch.dtype], frame_step=step)]


STREAMS = [delay, framer, stacker, overlap_add]


def whole_front_end(sketch, length):
    if sketch.dtype is F32:
        return cepstrum(sketch, 8 * length, 1 + length % 3, squared=length != 17)
    return microfrontend(sketch, 8 * length, [F32, I32, DType.UINT16][length % 3])


@family(I16, F32, mixed=True)
def audio_front_ends(draw, dtype):
    sketch, stage = (
        Sketch(draw(seeds), dtype),
        draw(st.sampled_from([*STAGES, *STREAMS, whole_front_end])),
    )
    return sketch.case(*stage(sketch, draw(st.sampled_from([1, 3, 8, 17, 40]))))
