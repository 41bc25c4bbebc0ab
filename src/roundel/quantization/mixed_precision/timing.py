"""Estimates how long a node takes in each precision, without compiling it.

The unit is one multiply-accumulate in float32. The figures are those of a CPU with a byte dot
product, whatever machine quantizes, so that the same data gives the same model everywhere.
"""

from typing import NamedTuple

from roundel.ir import DType
from roundel.quantization.mixed_precision.precisions import Precision


class _Rates(NamedTuple):
    mac: float
    #: Storing one result of a layer with weights, and one of any other operator.
    layer_output: float
    element: float


_RATES = {
    DType.INT8: _Rates(0.25, 10, 8),
    DType.UINT8: _Rates(0.25, 10, 8),
    DType.INT16: _Rates(0.7, 40, 30),
    DType.FLOAT32: _Rates(1, 6, 8),
}
#: Reading one byte of weights from memory.
_BYTE = 2.0
#: Converting one element to another type, and quantizing one by the range of its token.
CONVERSION, _PER_TOKEN = 12.0, 14.0
#: A whole image has to be read twice, for its range and then for its rounding.
_PER_IMAGE = 45.0
#: Beside integer layers, float arithmetic is strict, which rules out FMA and some fusions.
STRICT_SLOWDOWN = 1.5
#: Depthwise layers are bound by loads, so a narrow type saves them less.
_DEPTHWISE_MAC = {DType.INT8: 2.0, DType.UINT8: 2.0, DType.INT16: 6.0, DType.FLOAT32: 3.0}


class Work(NamedTuple):
    macs: float
    inputs: float
    outputs: float
    weights: float
    is_depthwise: bool = False
    #: Whether it reads windows of an image, and not single tokens or pixels.
    has_windows: bool = False


def estimated_time(work: Work, precision: Precision, *, is_hybrid: bool) -> float:
    """`is_hybrid` says that the precision's type is that of the weights alone."""
    weights = precision.weights or precision.dtype
    if weights is DType.INT16 and not is_hybrid:
        weights = DType.INT8
    time = _BYTE * work.weights * (0.5 if weights is DType.INT4 else weights.numpy.itemsize)
    rates = _RATES[DType.FLOAT32 if is_hybrid else precision.dtype]
    if not work.macs:
        return time + rates.element * work.outputs
    time += rates.layer_output * work.outputs
    if work.is_depthwise:
        return time + work.macs * _DEPTHWISE_MAC[DType.FLOAT32 if is_hybrid else precision.dtype]
    if is_hybrid:
        time += (_PER_IMAGE if work.has_windows else _PER_TOKEN) * work.inputs
        rates = _RATES.get(weights, _RATES[DType.INT8])
    return time + rates.mac * work.macs
