"""Computes sin and cos by Cody-Waite range reduction, or by Payne-Hanek for huge angles."""

from itertools import pairwise
from math import factorial, inf, nan, pi

from roundel.lang import F32, I32, I64, U32, U64, Value, select
from roundel.lang.libm.exponential import polynomial
from roundel.lang.libm.float_bits import times_sign_of
from roundel.lang.shuffles import any_positive
from roundel.lang.targets import Isa

#: 2 / pi, to 224 binary places.
_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB
#: For each exponent field, the angle that a mantissa's last bit is, in turns, to 96 binary places.
_TURNS = [(_TWO_OVER_PI << exponent >> (224 + 150 - 94)) % 2**96 for exponent in range(256)]
#: pi / 2, to 62 binary places.
_QUARTER_TURN = 2 ** (224 + 62) // _TWO_OVER_PI
#: pi / 2 in parts. All but the last have 12 bits, so their product with 12 more is exact.
_QUARTER_PARTS = [
    (_QUARTER_TURN % 2**high >> low) * 2.0 ** (low - 62)
    for high, low in pairwise((63, 51, 39, 27, 0))
]
#: An angle up to this has fewer than 2**12 quarter turns.
_MAX_CODY_WAITE = 6000.0


def _cody_waite(magnitude: Value) -> tuple[Value, Value]:
    """Returns the nearest number of quarter turns in a moderate angle, and the remaining angle."""
    quarters = magnitude.muladd(2 / pi, 0.5).to(I32)
    whole = quarters.to(F32)
    for part in _QUARTER_PARTS:
        magnitude = whole.muladd(-part, magnitude)
    return quarters, magnitude


def _payne_hanek(isa: Isa, magnitude: Value) -> tuple[Value, Value]:
    """Reduces any angle exactly: whole turns overflow out of an integer product."""
    bits = magnitude.bitcast(I32)
    mantissa = ((bits & (2**23 - 1)) | 2**23).bitcast(U32).to(U64)
    low, middle, high = (
        mantissa * isa.look_up(magnitude.builder.table(U32, words), bits >> 23).to(U64)
        for words in ([(turns >> shift) % 2**32 for turns in _TURNS] for shift in (0, 32, 64))
    )
    turn = (high << 32) + middle + (low >> 32)
    angle = (turn << 2).bitcast(I64).to(F32) * (pi / 2 * 2.0**-64)
    return ((turn + 2**61) >> 62).to(I32), angle


def _sine(isa: Isa, magnitude: Value, quarters_ahead: int) -> Value:
    """Returns the sine of a nonnegative angle plus so many quarter turns."""
    builder, moderate = magnitude.builder, magnitude <= _MAX_CODY_WAITE
    reduction = [builder.variable(part) for part in _cody_waite(select(moderate, magnitude, 0.0))]
    with builder.when(any_positive(1 - moderate.to(I32))):
        for variable, part in zip(reduction, _payne_hanek(isa, magnitude), strict=True):
            variable.value = select(moderate, variable.value, part)
    quarter, angle = reduction[0].value + quarters_ahead, reduction[1].value
    cosine, sine = (
        polynomial(angle * angle, [(-1) ** n / factorial(2 * n + odd) for n in range(5)])
        for odd in (0, 1)
    )
    result = select((quarter & 1).not_equal(0), cosine, sine * angle)
    return select(magnitude < inf, times_sign_of(result, (quarter << 30).bitcast(F32)), nan)


def sin(isa: Isa, x: Value) -> Value:
    return times_sign_of(_sine(isa, x.math("fabs"), 0), x)


def cos(isa: Isa, x: Value) -> Value:
    return _sine(isa, x.math("fabs"), 1)
