"""Converts between types. A 16-bit float is held as bits in an int32, complex64 in a uint64."""

from functools import cache

from roundel.ir import DType
from roundel.kernels.arithmetic.formulas import add_rounding_half
from roundel.kernels.expression import Formula
from roundel.kernels.view import element_of
from roundel.lang import F32, F64, I32, I64, U32, U64, Type, Value, maximum, minimum, select
from roundel.lang.libm.hypot import hypot
from roundel.lang.targets import Isa

#: The difference between float32's and float16's exponent bias, shifted into float32's field.
_REBIAS = (127 - 15) << 23
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00


def _to_half(x: Value) -> Value:
    """Rounds float32 to the bits of a float16, with ties to even."""
    absolute = x.math("fabs")
    bits = absolute.bitcast(I32)
    normal = minimum((bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13, _HALF_INFINITY)
    # The last place of 0.5 is worth as much as that of a subnormal float16.
    subnormal = (absolute + 0.5).bitcast(I32) & 0x7FF
    half = select(x.not_equal(x), _HALF_NAN, select(absolute < 2.0**-14, subnormal, normal))
    return half | ((x.bitcast(I32) >> 16) & 0x8000)


def to_bfloat16(x: Value) -> Value:
    """Rounds float32 to the bits of a bfloat16, with ties to even."""
    bits = x.bitcast(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(x.not_equal(x), ((bits >> 16) & 0x8000) | 0x7FC0, rounded) & 0xFFFF


def _register_type(element: Type) -> Type:
    return I32 if element.bits < 32 else element


def _saturated(x: Value, element: Type) -> Value:
    least, greatest = element.limits
    if element.bits < 32 and x.lanes > 1:
        # Floats hold these limits exactly, so a clamp will do.
        raised = maximum(x.builder.constant(x.type, least), x)
        # NaN has become the least value, which for an unsigned type is zero already.
        raised = select(x.equals(x), raised, 0.0) if least else raised
        return minimum(raised, float(greatest)).to(I32)
    under, over = x < float(least), x >= float(greatest + 1)
    inside = select(under | over | x.not_equal(x), 0.0, x).to(_register_type(element))
    return select(over, greatest, select(under, least, inside))


def _parts(z: Value) -> tuple[Value, Value]:
    return z.to(U32).bitcast(F32), (z >> 32).to(U32).bitcast(F32)


@Formula
def real_part(_: Isa, z: Value) -> Value:
    return _parts(z)[0]


@Formula
def imaginary_part(_: Isa, z: Value) -> Value:
    return _parts(z)[1]


@Formula
def magnitude(_: Isa, z: Value) -> Value:
    return hypot(*_parts(z))


@Formula
def quantize_to_int32(_: Isa, x: Value, scale: Value, zero_point: Value) -> Value:
    rounded = _saturated(minimum(maximum(add_rounding_half(x / scale), -(2.0**33)), 2.0**33), I64)
    least, greatest = I32.limits
    return minimum(maximum(rounded + zero_point.to(I64), least), greatest).to(I32)


@cache
def wrapping(dtype: DType) -> Formula:
    """Returns the formula that truncates an integer to the bits of `dtype`."""
    element = element_of(dtype)
    return Formula(lambda _, x: x.to(element).to(_register_type(element)))


@cache
def cast(source: DType, wanted: DType) -> Formula:
    def converted(isa: Isa, x: Value) -> Value:
        if source is DType.COMPLEX64:
            x, imaginary = _parts(x)
            if wanted is DType.BOOL:
                return (x.not_equal(0.0) | imaginary.not_equal(0.0)).to(I32)
        elif source is DType.FLOAT16:
            x = isa.widen_half(x)
        elif source is DType.BFLOAT16:
            x = (x << 16).bitcast(F32)
        if DType.BOOL in (source, wanted):
            x = x.not_equal(0).to(I32)
        if wanted is DType.FLOAT32:
            return x.to(F32)
        if wanted is DType.FLOAT64:
            return x.to(F64)
        if wanted is DType.BFLOAT16:
            return to_bfloat16(x)
        if wanted is DType.FLOAT16:
            return _to_half(x.to(F32))
        if wanted is DType.COMPLEX64:
            return x.to(F32).bitcast(U32).to(U64)
        if x.type.is_float:
            return _saturated(x, element_of(wanted))
        return wrapping(wanted).compute(isa, x)

    return Formula(converted)


@cache
def bitcast(wanted: DType) -> Formula:
    """Returns the formula that reads the bits of an equally wide type as `wanted`."""
    element = element_of(wanted)
    if element.bits < 32:
        return wrapping(wanted)
    return Formula(lambda _, x: x.bitcast(element))
