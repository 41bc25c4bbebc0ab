"""Fourier transforms, a row at a time, so that every pass finds its input in the cache."""

from roundel.ir import Symbol
from roundel.ir.dims import product
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.signal.butterflies import FftArithmetic
from roundel.kernels.signal.fft import (
    as_planes,
    complex_transform,
    inverse_real_transform,
    real_transform,
)
from roundel.kernels.view import View, require_static
from roundel.ops.core.checks import known_list
from roundel.ops.signal.fourier import Irfft, Rfft, Rfft2D

_IMAGE, _ROW = Symbol("image"), Symbol("row")


def _fitted(samples: View, length: int) -> tuple[View, list[Kernel]]:
    """Cut, or padded with zeros, to the length."""
    given = require_static(samples.shape[0])
    if given >= length:
        return samples.sliced(0, 0, length), []
    padded = View.scratch(samples.dtype, (length,))
    copies = [Copy.of(samples, padded.sliced(0, 0, given))] if given else []
    return padded, [*copies, Copy.filling(padded.sliced(0, given, length - given), 0)]


def _each(view: View, rank: int, counter: Symbol) -> View:
    """The last axes, at each position of all the others in turn."""
    return view.reshaped([product(view.shape[:-rank]), *view.shape[-rank:]]).at(counter.dim)


@lowers(Rfft)
def rfft(op: Rfft, context: LoweringContext) -> list[Action]:
    x, bins = (_each(context.view(tensor), 1, _ROW) for tensor in (op.x, op.output))
    samples, padding = _fitted(x, op.fft_length)
    body = [*padding, *real_transform(samples, as_planes(bins))]
    return [Repeat(_ROW, product(op.x.shape[:-1]), body)]


@lowers(Irfft)
def irfft(op: Irfft, context: LoweringContext) -> list[Action]:
    bins, samples = (_each(context.view(tensor), 1, _ROW) for tensor in (op.x, op.output))
    body = inverse_real_transform(as_planes(bins), samples)
    return [Repeat(_ROW, product(op.x.shape[:-1]), body)]


@lowers(Rfft2D)
def rfft_2d(op: Rfft2D, context: LoweringContext) -> list[Action]:
    height, width = known_list(op.fft_length)
    x = _each(context.view(op.x), 2, _IMAGE)
    output = _each(context.view(op.output), 2, _IMAGE).parts().transposed([2, 0, 1])
    planes = output if height == 1 else View.scratch(x.dtype, output.shape)
    rows = min(require_static(x.shape[0]), height)
    samples, each_row = _fitted(x.at(_ROW.dim), width)
    bins = planes.at(_ROW.dim, 1)
    if width == 1:
        each_row += [Copy.of(samples, bins.at(0)), Copy.filling(bins.at(1), 0)]
    else:
        each_row += real_transform(samples, bins)
    body: list[Action] = [Repeat(_ROW, rows, each_row)]
    if rows < height:
        body.append(Copy.filling(planes.sliced(1, rows, height - rows), 0))
    if height > 1:
        transformed, passes = complex_transform(FftArithmetic(x.dtype), planes)
        body += [*passes, Copy.of(transformed, output)]
    return [Repeat(_IMAGE, product(op.x.shape[:-2]), body)]
