"""Lowers softmax and log-softmax: floats subtract the maximum, and integers use lookup tables."""

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import product, size_hint
from roundel.kernels.arithmetic.float_fallback import round_to_output
from roundel.kernels.arithmetic.formulas import add, clamp, subtract
from roundel.kernels.arithmetic.transcendental import exp, log1p
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Formula
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.map import Map
from roundel.kernels.reductions import quantized_softmax as quantized
from roundel.kernels.reductions.banded_softmax import (
    BandedByteLogSoftmax,
    BandedByteSoftmax,
    suits_bands,
)
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.narrow_rows import is_narrow
from roundel.kernels.reductions.narrow_softmax import (
    NarrowByteSoftmax,
    NarrowFloatSoftmax,
)
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.reductions.softmax import FloatLogSoftmax, FloatSoftmax
from roundel.kernels.view import View
from roundel.lang import Value
from roundel.lang.targets import Isa
from roundel.lang.values import select
from roundel.ops.nn.softmax import LogSoftmax, Softmax, SoftmaxBase

#: Shorter rows are faster in passes over the whole tensor, which take several rows at a time.
_LONG_ROW = 64
#: Up to this length, as many rows as a vector has lanes stay in the cache between passes.
_CACHED_ROW = 1024


def _matrices(op: SoftmaxBase, context: LoweringContext) -> tuple[View, View]:
    shape = product(op.x.shape[:-1]), op.x.shape[-1]
    return context.view(op.x).reshaped(shape), context.view(op.output).reshaped(shape)


def _table(entries: Array) -> View:
    return View.constant(entries.astype(np.int32))


def _epilogue(op: Softmax | LogSoftmax, output: View) -> Epilogue:
    """Converts a kernel's result, which is quantized if `has_tflite_scale` and else a float."""
    if op.has_tflite_scale:
        return Epilogue(output, clamp(add(RESULT, op.output.zero_point), *op.output.dtype.limits))
    return Epilogue.of(output, round_to_output(RESULT, op.output))


@lowers(Softmax, layouts=Layouts.UNSIGNED)
def softmax(op: Softmax, context: LoweringContext) -> list[Kernel]:
    x, output = _matrices(op, context)
    if op.x.dtype is DType.FLOAT32:
        if is_narrow(x, context.target):
            return [NarrowFloatSoftmax(x, Epilogue(output), op.beta)]
        return [FloatSoftmax(x, output, op.beta)]
    epilogue = _epilogue(op, output)
    if op.has_tflite_scale and op.x.dtype is DType.INT16:
        (mantissa,), (exponent,) = op.int16_multiplier()
        tables = View.constant(op.int16_tables().astype(np.int16))
        return [quantized.Int16Softmax(x, epilogue, tables, int(mantissa), int(exponent))]
    tables = _table(op.exponentials())
    if not op.has_tflite_scale:
        return [quantized.RealSoftmax(x, epilogue, tables)]
    if is_narrow(x, context.target):
        return [NarrowByteSoftmax(x, epilogue, tables)]
    if suits_bands(x, context.target):
        return [BandedByteSoftmax.of(context.target.isa, x, epilogue, op.exponentials())]
    return [quantized.ByteSoftmax(x, epilogue, tables, View.scratch(DType.INT32, (1, x.shape[1])))]


@Formula
def _one_at_zero(_: Isa, gap: Value) -> Value:
    return select(gap.equals(0.0), gap + 1.0, 0.0)


@Formula
def _except_at_zero(_: Isa, gap: Value, weight: Value) -> Value:
    return select(gap.equals(0.0), gap, weight)


@lowers(LogSoftmax, layouts=Layouts.UNSIGNED)
def log_softmax(op: LogSoftmax, context: LoweringContext) -> list[Kernel]:
    (x, output), target = _matrices(op, context), context.target
    if op.x.dtype is not DType.FLOAT32:
        epilogue = _epilogue(op, output)
        if op.has_tflite_scale and suits_bands(x, target, target.isa.lanes):
            tables = op.exponentials(), op.exponents()
            return [BandedByteLogSoftmax.of(target.isa, x, epilogue, *tables)]
        common = x, epilogue, _table(op.exponentials())
        if op.has_tflite_scale:
            exponents = _table(op.exponents())
            if not target.has_fast_vectors:
                return [quantized.ByteLogSoftmax(*common, exponents)]
            sums = View.scratch(DType.INT64, (target.isa.lanes // 2,))
            rows = View.scratch(DType.INT32, (*sums.shape, x.shape[1]))
            return [quantized.VectorizedByteLogSoftmax(*common, exponents, rows, sums)]
        return [quantized.RealLogSoftmax(*common, op.x.scale)]
    if target.has_fast_vectors and not target.options.strict and size_hint(x.shape[1]) >= _LONG_ROW:
        together = target.isa.lanes if size_hint(x.shape[1]) <= _CACHED_ROW else 1
        return [FloatLogSoftmax(x, output, View.scratch(DType.FLOAT32, (2, together)))]
    # The greatest weighs exactly 1. Added to it, small weights would be rounded away.
    greatest, ties, logarithm = (View.scratch(DType.FLOAT32, (x.shape[0], 1)) for _ in range(3))
    gap = subtract(RESULT, greatest)
    excess = add(RESULT, subtract(ties, 1.0))
    return [
        Reduce.of(Reducer(ReduceOp.MAX), x, [1], Epilogue(greatest)),
        Reduce.of(Reducer(ReduceOp.SUM, _one_at_zero(gap)), x, [1], Epilogue(ties)),
        Reduce.of(
            Reducer(ReduceOp.SUM, _except_at_zero(gap, exp(gap))),
            x,
            [1],
            Epilogue(logarithm, log1p(excess)),
        ),
        Map.of(Epilogue.of(output, subtract(subtract(x, greatest), logarithm))),
    ]
