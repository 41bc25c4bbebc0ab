"""Generates the functions that give a package's quantized inputs and outputs a float32 interface.

Each is `roundel_quantize_TYPE` or `roundel_dequantize_TYPE`. It takes the addresses of the source
and of the destination, a 64-bit count, the address of a float32 scale, and a 32-bit zero point.
"""

from roundel.ir import DType
from roundel.kernels.arithmetic.formulas import dequantize, quantize
from roundel.lang import F32, I8, I16, I32, I64, INDEX, U8, Builder, Function, Pointer
from roundel.lang.targets.base import Isa
from roundel.lang.values import maximum, minimum

_ELEMENTS = {DType.INT8: I8, DType.UINT8: U8, DType.INT16: I16}


def conversion_functions(isa: Isa) -> list[Function]:
    return [_conversion(isa, dtype, to_float) for dtype in _ELEMENTS for to_float in (False, True)]


def _conversion(isa: Isa, dtype: DType, to_float: bool) -> Function:
    f = Builder(f"roundel_{'dequantize' if to_float else 'quantize'}_{dtype}", exported=True)
    f.strict = True
    stored, (low, high) = _ELEMENTS[dtype], dtype.limits
    source = Pointer(f.parameter("source", (stored if to_float else F32).pointer))
    destination = Pointer(f.parameter("destination", (F32 if to_float else stored).pointer))
    count = f.parameter("count", I64).to(INDEX)
    scale = Pointer(f.parameter("scale", F32.pointer)).load()
    zero_point = f.parameter("zero_point", I32)
    whole = count // isa.lanes * isa.lanes
    for start, stop, lanes in ((f.index(0), whole, isa.lanes), (whole, count, 1)):
        with f.loop(start, stop, lanes) as i:
            x = (source + i).load(lanes)
            if to_float:
                result = dequantize.compute(isa, x.to(I32), scale, zero_point)
            else:
                rounded = quantize.compute(isa, x, scale, zero_point)
                result = minimum(maximum(rounded, low), high).to(stored)
            (destination + i).store(result)
    f.return_(0)
    return f.function
