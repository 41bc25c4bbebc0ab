"""Lowers the operators of an audio front end, other than its Fourier transforms."""

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.arithmetic.formulas import add, clamp, maximum, minimum, multiply, subtract
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.control import Action, Failing
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, expresses, lowers
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.signal import features
from roundel.kernels.signal.features import shifted_left, shifted_right, weighted_sum
from roundel.kernels.view import View
from roundel.ops.signal import filter_bank, frames


@expresses(frames.SignalWindow)
def window(op: frames.SignalWindow, x: Expression, weights: Expression) -> Expression:
    return clamp(shifted_right(multiply(x, weights), op.shift), *DType.INT16.limits)


@lowers(frames.FftAutoScale)
def auto_scale(op: frames.FftAutoScale, context: LoweringContext) -> list[Kernel]:
    x = context.view(op.x).reshaped([op.x.size])
    scaled, bits = map(context.view, op.outputs)
    if 0 in x.shape:
        return [Copy.filling(bits, 15)]
    magnitudes = View.scratch(DType.INT32, x.shape)
    return [
        *assign((magnitudes, maximum(x, multiply(x, -1)))),
        Reduce.of(
            Reducer(ReduceOp.MAX), magnitudes, [0], Epilogue(bits, features.headroom(RESULT))
        ),
        *assign((scaled.reshaped(x.shape), shifted_left(x, bits))),
    ]


@lowers(frames.Energy)
def energy(op: frames.Energy, context: LoweringContext) -> list[Kernel]:
    axis, span = op.x.rank - 1, (op.start_index, op.end_index - op.start_index)
    output = context.view(op.output)
    pairs = context.view(op.x).reshaped([*output.shape, 2]).sliced(axis, *span)
    real, imaginary = (pairs.at(part, axis + 1) for part in (0, 1))
    squares = add(multiply(real, real), multiply(imaginary, imaginary))
    return [Copy.filling(output, 0), *assign((output.sliced(axis, *span), squares))]


@lowers(filter_bank.FilterBank)
def accumulate_bands(op: filter_bank.FilterBank, context: LoweringContext) -> list[Action]:
    x, weights, unweights, *bands = map(context.view, op.node.operands)
    kernel = features.FilterBank(x, weights, unweights, tuple(bands), context.view(op.output))
    return [Failing(kernel, op.fault)]


@expresses(filter_bank.FilterBankSquareRoot)
def square_root(_: filter_bank.FilterBankSquareRoot, x: Expression, bits: Expression) -> Expression:
    return features.square_root(x, bits)


def noise_reduction(
    x: View, noise: View, coefficients: Array, least: int, smoothing_bits: int, bits: int
) -> tuple[Expression, Expression, Expression]:
    """Returns the signal that remains, the new noise estimate, and the part of that taken away."""
    factors, signal = View.constant(coefficients), shifted_left(x, smoothing_bits)
    estimate = weighted_sum(bits, signal, factors.at(0), noise, factors.at(1))
    removed = minimum(estimate, signal)
    floor = weighted_sum(bits, x, *parameters(np.uint32, least))
    rest = maximum(shifted_right(subtract(signal, removed), smoothing_bits), floor)
    return rest, estimate, removed


@lowers(filter_bank.SpectralSubtraction)
def subtract_noise(op: filter_bank.SpectralSubtraction, context: LoweringContext) -> list[Action]:
    assert op.noise is not None
    x, (noise, setup) = context.view(op.x), context.state(op.noise)
    bits = op.smoothing_bits, op.spectral_subtraction_bits
    rest, estimate, removed = noise_reduction(
        x, noise, op.coefficients, op.min_signal_remaining, *bits
    )
    new_noise = removed if op.clamping else estimate
    output, noise_output = map(context.view, op.outputs)
    return [*setup, *assign((output, rest), (noise_output, new_noise), (noise, new_noise))]


@lowers(filter_bank.Pcan)
def normalize_gain(op: filter_bank.Pcan, context: LoweringContext) -> list[Kernel]:
    x, noise, output = (context.view(t).reshaped([op.x.size]) for t in (op.x, op.noise, op.output))
    return [features.Pcan(x, noise, context.view(op.gains), output, op.snr_shift)]


@expresses(filter_bank.FilterBankLog)
def logarithm(op: filter_bank.FilterBankLog, x: Expression) -> Expression:
    scaled = features.logarithm(shifted_left(x, op.input_correction_bits), op.output_scale)
    return minimum(scaled, DType.INT16.limits[1])
