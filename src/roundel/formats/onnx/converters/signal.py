"""Converts Fourier transforms and the mel filter bank.

A short transform is a product with the DFT matrix. Any other is Roundel's own operator, whose
kernels are FFTs.
"""

from math import gcd

import numpy as np

from roundel.formats.onnx.arrays import arange_to, positions, scalar
from roundel.formats.onnx.converters.shaping import known_dims
from roundel.formats.onnx.document import dtype_of
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.ops.composite.padding import pad_by
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.value import Value, int32s, stack, where
from roundel.ops.signal.dft import DFT_CODE, by_dft_matrix

#: Up to this length the matrix is small, and a product with it is as fast as an FFT.
_LONGEST_BY_MATRIX = 64


def _count(x: Value) -> Value:
    return scalar(x).astype(DType.INT32)


def _transform(x: Value, *, onesided: bool) -> Value:
    """Transforms [..., length, 1 or 2] to [..., bins, 2]."""
    length, parts = x.shape[-2:]
    expect(parts in (1, 2), f"the last axis of tensor {x.tensor} must be 1 (real) or 2 (complex)")
    signals = x.reshape([product(x.shape[:-2]), length, parts])
    if isinstance(length, int) and 0 < length <= _LONGEST_BY_MATRIX:
        spectra = by_dft_matrix(signals, onesided=onesided)
    else:
        spectra = signals.apply(DFT_CODE, onesided=onesided)
    return spectra.reshape([*x.shape[:-2], *spectra.shape[1:]])


def _fitted(x: Value, length: Value) -> Value:
    """Crops the signals [..., samples, parts] to a length, or pads them with zeros."""
    (known,) = known_dims(length)
    if known is not None:
        return pad_by(x, [(0, known - x.shape[-2]), (0, 0)])
    missing = (length - x.builder.dim_value(x.shape[-2])).maximum(0)
    paddings = np.zeros((x.rank, 2), np.int32)
    paddings[-2, 1] = 1
    shape = [*x.shape[:-2], None, x.shape[-1]]
    padded = x.apply("PAD", missing * paddings, shape=shape)
    sizes = stack([*[length.coerce(-1)] * (x.rank - 2), length, length.coerce(-1)], 0)
    return padded.apply("SLICE", int32s([0] * x.rank), sizes, shape=shape)


def _dft_of_rows(node: OnnxNode, x: Value, length: Value | None) -> Value:
    """Transforms the last axis but one."""
    builder, onesided = node.builder, bool(node["onesided"])
    if not node["inverse"]:
        return _transform(_fitted(x, length) if length else x, onesided=onesided)
    if length is None:
        given = builder.dim_value(x.shape[-2])
        length = (given - 1) * 2 if onesided else given
    x = _fitted(x, length)
    if onesided:
        # Each bin stands for its mirror image too, but for the first and the middle one.
        twice = positions(builder, x.shape[-2]).expand_dims(1) * 2
        is_own_mirror = twice.equal(0) | twice.equal(length)
        x = x * where(is_own_mirror, 1.0, where(twice < length, 2.0, 0.0))
    # The inverse is the conjugate of the conjugate's transform.
    conjugate = np.array([1, -1], np.float32)
    result = _transform(x * conjugate if x.shape[-1] == 2 else x, onesided=False)
    result = result.narrow(-1, 0, 1) if onesided else result * conjugate
    return result / length.astype(DType.FLOAT32)


@converts("DFT")
def dft(node: OnnxNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    expect(x.rank > 1, f"tensor {x.tensor} needs an axis of samples and one of parts")
    length = length and _count(length)
    if axis is None or axis.number is not None:
        fixed = x.resolve_axis(int(axis.number or 0) if axis else node.get("axis", -2))
        expect(fixed < x.rank - 1, "its axis is that of the real and imaginary parts")
        return _dft_of_rows(node, x.moveaxis(fixed, -2), length).moveaxis(-2, fixed)
    # With an axis that comes at run time, the others are merged into one before it and one after.
    axes, chosen = x.coerce(int32s(range(x.rank - 1))), _count(axis) % x.rank
    dims = node.builder.shape_value(x.shape[:-1])
    outer, inner = (
        where(side, dims, 1).reduce("REDUCE_PROD", 0) for side in (axes < chosen, axes > chosen)
    )
    merged = stack([outer, dims.take(chosen), inner, node.builder.dim_value(x.shape[-1])], 0)
    rows = x.apply("RESHAPE", merged, shape=[None, None, None, x.shape[-1]]).moveaxis(1, 2)
    result = _dft_of_rows(node, rows, length).moveaxis(2, 1)
    bins, parts = (node.builder.dim_value(result.shape[n]) for n in (1, 3))
    shape = stack([*where(axes.equal(chosen), bins, dims).unstack(0), parts], 0)
    return result.apply("RESHAPE", shape, shape=[*[None] * (x.rank - 1), result.shape[3]])


def _frames(signal: Value, step: Value, length: Value) -> Value:
    """Gathers [batch, samples, parts] into overlapping [batch, frames, length, parts]."""
    builder, (batch, samples, parts) = signal.builder, signal.shape
    hop, (size,) = step.number, known_dims(length)
    if hop is None or not isinstance(size, int):
        count = (builder.dim_value(samples) - length).apply("FLOOR_DIV", step) + 1
        offsets = arange_to(length) if size is None else positions(builder, size)
        return signal.take((arange_to(count) * step).expand_dims(1) + offsets, 1)
    hop = int(hop)
    expect(min(hop, size) > 0, "its frames' step and length must be positive")
    expect(not isinstance(samples, int) or samples >= size, "its signal is shorter than a frame")
    # Whole runs of samples are gathered, which is faster than one at a time.
    run = gcd(hop, size)
    frames: Dim = (samples - size) // hop + 1
    used = (frames - 1) * (hop // run) + size // run
    runs = signal.narrow(1, 0, used * run).reshape([batch, used, run * parts])
    starts = positions(builder, frames).expand_dims(1) * (hop // run)
    return runs.take(starts + int32s(range(size // run)), 1).reshape([batch, frames, size, parts])


@converts("STFT")
def stft(
    node: OnnxNode,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
) -> Value:
    # PyTorch leaves out the last axis of a real signal.
    signal = signal.expand_dims(2) if signal.rank == 2 else signal
    expect_rank(signal.tensor, 3)
    if window:
        expect_rank(window.tensor, 1)
        is_at_odds = (
            length and isinstance(window.size, int) and length.number not in (None, window.size)
        )
        expect(not is_at_odds, f"its window {window.tensor} is not as long as a frame")
    if window or not length:
        length = node.builder.dim_value(window.size if window else signal.shape[1])
    frames = _frames(signal, _count(step), _count(length))
    if window:
        frames = frames * window.expand_dims(1)
    return _transform(frames, onesided=bool(node["onesided"]))


def _band_edges(bands: Value, length: Value, rate: Value, low: Value, high: Value) -> Value:
    """Returns the DFT bins at `bands` + 2 frequencies that are evenly spaced in mels."""
    numbers = [x.number for x in (bands, length, rate, low, high)]
    if None not in numbers:
        # Double precision decides the bins at the borders as other engines do.
        count, size, hertz, lowest, highest = np.array(numbers, np.float64)
        shares = arange_to(bands + 2).array
        expect(shares is not None, "it has too many bands")
        ratios = ((700 + highest) / (700 + lowest)) ** (shares / (count + 2))
        bins = (size + 1) * ((700 + lowest) * ratios - 700) // hertz
        return bands.coerce(bins.astype(np.float32))
    real = DType.FLOAT32
    steps = arange_to(bands + 2).astype(real) / (bands + 2).astype(real)
    frequencies = (low + 700) * ((high + 700) / (low + 700)).apply("POW", steps) - 700
    return ((length + 1).astype(real) * frequencies / rate.astype(real)).apply("FLOOR")


@converts("MelWeightMatrix", widening={})
def mel_weights(
    node: OnnxNode, bands: Value, length: Value, rate: Value, low: Value, high: Value
) -> Value:
    """Each column is a triangle over the DFT bins, from one band edge to the next but one."""
    real, bands, length = DType.FLOAT32, _count(bands), _count(length)
    limits = (scalar(x).astype(real) for x in (low, high))
    edges = _band_edges(bands, length, _count(rate), *limits)
    columns = arange_to(bands)
    lower, center, upper = (edges.take(columns + n) for n in range(3))
    bins = arange_to(length.apply("FLOOR_DIV", 2) + 1).astype(real).expand_dims(1)
    rising = (center - bins) / (center - lower).maximum(1)
    falling = (bins - center) / (upper - center).maximum(1)
    return (1 - rising.maximum(falling)).maximum(0).astype(dtype_of(node["output_datatype"]))
