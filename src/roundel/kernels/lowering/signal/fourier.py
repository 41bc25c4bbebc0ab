"""Lowers FFTs a row at a time, so that every pass finds its input in the cache."""

from roundel.ir import Symbol
from roundel.ir.dims import product
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.signal.bluestein import Bluestein
from roundel.kernels.signal.butterflies import FftArithmetic
from roundel.kernels.signal.fft import (
    as_planes,
    complex_transform,
    inverse_real_transform,
    real_transform,
)
from roundel.kernels.view import View, require_static
from roundel.ops.core.checks import known_list
from roundel.ops.signal.dft import Dft
from roundel.ops.signal.fourier import Irfft, Rfft, Rfft2D

_IMAGE, _ROW = Symbol("image"), Symbol("row")


def _crop_or_pad(samples: View, length: int) -> tuple[View, list[Kernel]]:
    """Returns the samples cropped or zero-padded to the length, and the kernels that pad."""
    available = require_static(samples.shape[0])
    if available >= length:
        return samples.sliced(0, 0, length), []
    padded = View.scratch(samples.dtype, (length,))
    copies = [Copy.of(samples, padded.sliced(0, 0, available))] if available else []
    return padded, [*copies, Copy.filling(padded.sliced(0, available, length - available), 0)]


def _at_counter(view: View, rank: int, counter: Symbol) -> View:
    """Returns the last `rank` axes at the position that a loop's counter gives the others."""
    return view.reshaped([product(view.shape[:-rank]), *view.shape[-rank:]]).at(counter.dim)


@lowers(Rfft)
def rfft(op: Rfft, context: LoweringContext) -> list[Action]:
    x, bins = (_at_counter(context.view(tensor), 1, _ROW) for tensor in (op.x, op.output))
    samples, padding = _crop_or_pad(x, op.fft_length)
    body = [*padding, *real_transform(samples, as_planes(bins))]
    return [Repeat(_ROW, product(op.x.shape[:-1]), body)]


@lowers(Irfft)
def irfft(op: Irfft, context: LoweringContext) -> list[Action]:
    bins, samples = (_at_counter(context.view(tensor), 1, _ROW) for tensor in (op.x, op.output))
    body = inverse_real_transform(as_planes(bins), samples)
    return [Repeat(_ROW, product(op.x.shape[:-1]), body)]


@lowers(Rfft2D)
def rfft_2d(op: Rfft2D, context: LoweringContext) -> list[Action]:
    height, width = known_list(op.fft_length)
    x = _at_counter(context.view(op.x), 2, _IMAGE)
    output = _at_counter(context.view(op.output), 2, _IMAGE).parts().transposed([2, 0, 1])
    planes = output if height == 1 else View.scratch(x.dtype, output.shape)
    rows = min(require_static(x.shape[0]), height)
    samples, each_row = _crop_or_pad(x.at(_ROW.dim), width)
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


@lowers(Dft)
def dft(op: Dft, context: LoweringContext) -> list[Action]:
    if context.target.options.strict:
        # The length chooses the algorithm, and with it the rounding.
        require_static(op.x.shape[-2])
    signals, x, output = op.x.shape[0], context.view(op.x), context.view(op.output)
    if not op.has_small_factors:
        return [Bluestein.of(x, output)]
    samples, bins = (view.at(_ROW.dim).adjoint() for view in (x, output))
    if op.is_real_fft:
        return [Repeat(_ROW, signals, real_transform(samples.at(0), bins))]
    parts, length = samples.shape
    planes = View.scratch(x.dtype, (2, length))
    spectrum, passes = complex_transform(FftArithmetic(x.dtype), planes.reshaped([2, length, 1]))
    body = [
        Copy.of(samples, planes.sliced(0, 0, parts)),
        *([Copy.filling(planes.at(1), 0)] if parts == 1 else []),
        *passes,
        Copy.of(spectrum.reshaped([2, length]).sliced(1, 0, bins.shape[1]), bins),
    ]
    return [Repeat(_ROW, signals, body)]
