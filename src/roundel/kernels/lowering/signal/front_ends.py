"""Lowers TensorFlow's audio front ends a frame at a time, so that their scratch is one frame's."""

import numpy as np

from roundel.ir import DType, Symbol
from roundel.ir.dims import minimum as smaller
from roundel.ir.dims import product
from roundel.kernels.arithmetic import transcendental
from roundel.kernels.arithmetic.formulas import add, maximum, minimum, multiply, sqrt, square
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.signal.audio import noise_reduction
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.signal import features
from roundel.kernels.signal.banded import BandedProduct
from roundel.kernels.signal.features import shifted_left, shifted_right
from roundel.kernels.signal.fft import real_transform
from roundel.kernels.view import View
from roundel.ops.signal.microfrontend import MAX_FEATURE, NOISE_BITS, WINDOW_BITS, Microfrontend
from roundel.ops.signal.spectrogram import MEL_FLOOR, AudioSpectrogram, Mfcc

_CHANNEL, _FRAME = Symbol("audio_channel"), Symbol("frame")


def _fft_buffers(dtype: DType, size: int, length: int) -> tuple[View, View, list[Kernel]]:
    """Returns the samples, the bins' planes, and the kernel that zeroes the samples past `size`."""
    samples = View.scratch(dtype, (length,))
    zeroing = [Copy.filling(samples.sliced(0, size, length - size), 0)] if size < length else []
    return samples, View.scratch(dtype, (2, length // 2 + 1)), [*zeroing]


def _energy(bins: View) -> Expression:
    return add(square(bins.at(0)), square(bins.at(1)))


@lowers(AudioSpectrogram)
def spectrogram(op: AudioSpectrogram, context: LoweringContext) -> list[Action]:
    size, (channels, frames, _) = op.window_size, op.output.shape
    x = context.view(op.x).at(_CHANNEL.dim, 1).sliced(0, _FRAME.dim * op.stride, size)
    output = context.view(op.output).at(_CHANNEL.dim).at(_FRAME.dim)
    samples, bins, zeroing = _fft_buffers(DType.FLOAT32, size, op.fft_length)
    frame, body = samples.sliced(0, 0, size), list[Kernel]()
    if channels != 1:
        body.append(Copy.of(x, frame))
        x = frame
    body += [
        *assign((frame, multiply(x, View.constant(op.window.astype(np.float32))))),
        *real_transform(samples, bins),
        *assign((output, _energy(bins) if op.magnitude_squared else sqrt(_energy(bins)))),
    ]
    return [*zeroing, Repeat(_CHANNEL, channels, [Repeat(_FRAME, frames, body)])]


@lowers(Mfcc)
def cepstrum(op: Mfcc, context: LoweringContext) -> list[Action]:
    frames, used = product(op.x.shape[:2]), op.used_bins
    x, output = (
        context.view(t).reshaped([frames, t.shape[2]]).at(_FRAME.dim) for t in (op.x, op.output)
    )
    magnitudes = View.scratch(DType.FLOAT32, (len(used),))
    bands = View.scratch(DType.FLOAT32, (op.filterbank_channel_count,))
    body = [
        *assign((magnitudes, sqrt(x.sliced(0, used.start, len(used))))),
        BandedProduct.of(op.filter_bank.astype(np.float32), magnitudes, bands),
        *assign((bands, transcendental.log(maximum(bands, MEL_FLOOR)))),
        BandedProduct.of(op.dct.astype(np.float32), bands, output),
    ]
    return [Repeat(_FRAME, frames, body)]


@lowers(Microfrontend)
def microfrontend(op: Microfrontend, context: LoweringContext) -> list[Action]:
    channels, left, frames = op.num_channels, op.left_context, op.frames
    output = rows = context.view(op.output)
    if is_stacked := op.context > 1 or op.frame_stride > 1:
        rows = View.scratch(output.dtype, (frames + op.context - 1, channels))
    samples, bins, zeroing = _fft_buffers(DType.INT16, op.size, op.fft_length)
    bands, noise = (View.scratch(DType.UINT32, (channels,)) for _ in range(2))
    x = context.view(op.x).sliced(0, _FRAME.dim * op.step, op.size)
    body = [
        *_mel_magnitudes(op, x, samples, bins, bands),
        *_features(op, bands, noise, rows.at(left + _FRAME.dim)),
    ]
    actions: list[Action] = [*zeroing, Copy.filling(noise, 0), Repeat(_FRAME, frames, body)]
    if is_stacked:
        actions.append(Repeat(_FRAME, smaller(frames, 1), _stacking(op, rows, output)))
    return actions


def _mel_magnitudes(
    op: Microfrontend, x: View, samples: View, bins: View, bands: View
) -> list[Kernel]:
    frame, used = samples.sliced(0, 0, op.size), op.used_bins
    magnitudes, shift = View.scratch(DType.INT32, (op.size,)), View.scratch(DType.INT32, ())
    energies = View.scratch(DType.UINT32, (len(used),))
    sums = View.scratch(DType.UINT64, bands.shape)
    windowed = shifted_right(multiply(x, View.constant(op.window)), WINDOW_BITS)
    peak = Epilogue(shift, features.headroom(RESULT))
    return [
        *assign((frame, windowed), (magnitudes, features.wrapped_magnitude(windowed))),
        Reduce.of(Reducer(ReduceOp.MAX), magnitudes, [0], peak),
        *assign((frame, shifted_left(frame, shift))),
        *real_transform(samples, bins),
        *assign((energies, _energy(bins.sliced(1, used.start, len(used))))),
        BandedProduct.of(op.filter_bank.astype(np.uint16), energies, sums),
        *assign((bands, features.square_root(sums, shift))),
    ]


def _features(op: Microfrontend, bands: View, noise: View, output: View) -> list[Kernel]:
    rest, estimate, _ = noise_reduction(
        bands, noise, op.noise_coefficients, op.least_remaining, op.smoothing_bits, NOISE_BITS
    )
    kernels = assign((bands, rest), (noise, estimate))
    if op.enable_pcan:
        kernels.append(features.Pcan(bands, noise, View.constant(op.gains), bands, op.ratio_shift))
    if op.enable_log:
        shifted = shifted_left if op.correction_bits >= 0 else shifted_right
        value = features.logarithm(shifted(bands, abs(op.correction_bits)), 1 << op.scale_shift)
    else:
        value = minimum(bands, MAX_FEATURE)
    scaled = features.divided(value, op.out_scale, output.dtype.is_float)
    return kernels + assign((output, scaled))


def _stacking(op: Microfrontend, rows: View, output: View) -> list[Kernel]:
    """Pads the frames, of which there must be some, and copies each output's run of them."""
    left, end = op.left_context, op.left_context + op.frames
    kernels: list[Kernel] = []
    for first, count, nearest in ((0, left, left), (end, op.right_context, end - 1)):
        padding = rows.sliced(0, first, count)
        if count and op.zero_padding:
            kernels.append(Copy.filling(padding, 0))
        elif count:
            kernels.append(Copy.of(rows.at(nearest), padding))
    runs = rows.restrided(output.shape, (op.frame_stride * op.num_channels, 1))
    return [*kernels, Copy.of(runs, output)]
