"""Narrows an epilogue's int32 results to bytes, with saturating packs.

Work moves behind the packing where it can, since one instruction there covers four times as many
values: a clamp, a zero point, a table lookup, and the operands of a residual ADD.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.lookup_tables import translate
from roundel.kernels.arithmetic.quantized_add import dot_weighted_sum, weighted_sums_of_bytes
from roundel.kernels.arithmetic.requantize import add_zero_point, float_multiply_floor
from roundel.kernels.arithmetic.single_fma import from_low_bits
from roundel.kernels.expression import Apply, Expression, Formula, Table
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import I8, I16, I32, U8, Type, Value, concatenate, maximum, minimum

#: These end by subtracting the offset that packing to unsigned bytes adds, so neither is executed.
_UNSIGNED_FORMS = float_multiply_floor, from_low_bits


class VectorGroup(NamedTuple):
    """Up to four vectors of outputs, which are packed together."""

    length: int
    #: Computes an expression for each of the vectors.
    evaluate: Callable[[Expression], list[Value]]
    #: Loads a view's stored bytes in the target's `narrow_order`, or declines with None.
    load_packed: Callable[[View], Value | None] = lambda _: None


def _peel(expression: Expression, formula: Formula) -> tuple[Expression, tuple[Expression, ...]]:
    """If `formula` is at the root, returns its first argument and its others."""
    if not isinstance(expression, Apply) or expression.formula is not formula:
        return expression, ()
    return expression.arguments[0], expression.arguments[1:]


def _low_halves(a: Value, b: Value) -> Value:
    """Truncates the 32-bit lanes of two vectors to int16, in the order of a saturating pack."""
    starts = (start + side for start in range(0, a.lanes, 4) for side in (0, a.lanes))
    picks = [2 * (start + lane) for start in starts for lane in range(4)]
    return a.bitcast(I16).shuffle(picks, b.bitcast(I16))


class Narrowing:
    """Computes an expression as the packed bytes of `output`.

    It caches the parameters that it loads, so all its uses must be in one basic block.
    """

    def __init__(self, builder: KernelBuilder, output: View, expression: Expression) -> None:
        self.builder, self.output, self.expression = builder, output, expression
        self._loaded: dict[tuple[View, Type, int], Value] = {}

    def pack(self, group: VectorGroup) -> Value:
        """Returns the bytes to store, in the target's `narrow_order`."""
        output = self.output
        is_signed = output.stored_unsigned or output.element == I8
        packed = self._bytes(self.expression, group, output.stored_offset, is_signed=is_signed)
        return packed.bitcast(output.element)

    def _bytes(self, x: Expression, group: VectorGroup, flip: int, *, is_signed: bool) -> Value:
        """Returns the bit patterns of an 8-bit tensor's values, XORed with `flip`."""
        isa = self.builder.isa
        codes, lookup = _peel(x, translate)
        if lookup and (isa.translates_bytes or isa.translates_packed_bytes):
            table, has_signed_codes = lookup
            assert isinstance(table, Table)
            if table.length == 2**8:
                indices = self._operand(codes, group, 0, is_signed=bool(has_signed_codes))
                entries = isa.translate_bytes(table.pointer(self.builder), indices)
                return entries.bitcast(U8) ^ flip
        return self._saturated(x, group, flip, is_signed=is_signed)

    def _operand(self, x: Expression, group: VectorGroup, flip: int, *, is_signed: bool) -> Value:
        """Like `_bytes`, for an intermediate tensor or one in memory."""
        if isinstance(x, View) and (stored := group.load_packed(x)) is not None:
            return stored.bitcast(U8) ^ (x.stored_offset ^ flip)
        if self.builder.isa.translates_bytes and not _peel(x, clamp)[1]:
            # Where lanes keep their order, truncating takes fewer instructions than saturating.
            return concatenate(self._whole(group.evaluate(x))).to(U8) ^ flip
        return self._bytes(x, group, flip, is_signed=is_signed)

    def _saturated(self, x: Expression, group: VectorGroup, flip: int, *, is_signed: bool) -> Value:
        """Packs int32 vectors, and then applies a final zero point and clamp."""
        x, bounds = _peel(x, clamp)
        x, zero_point_arguments = _peel(x, add_zero_point)
        zero_point, fits_int16 = zero_point_arguments or (None, False)
        by_float = isinstance(x, Apply) and x.formula in _UNSIGNED_FORMS
        byte = U8 if by_float or not is_signed or zero_point == -UNSIGNED_OFFSET else I8
        offset = UNSIGNED_OFFSET if is_signed and byte == U8 else 0
        isa, (total, low_bits_arguments) = self.builder.isa, _peel(x, from_low_bits)
        if zero_point is None and low_bits_arguments == (offset, True):
            whole = self._whole(group.evaluate(total))
            packed = isa.narrow_to_bytes(_low_halves(*whole[:2]), _low_halves(*whole[2:]), byte)
        else:
            whole, word = self._whole(self._vectors(x, group, is_signed=is_signed)), None
            if zero_point is None:
                whole = [vector + offset for vector in whole]
            elif zero_point != -offset:
                word = self._splat(zero_point, I16, offset)
            packed = isa.narrow(whole, byte, word, fits_int16=bool(fits_int16))
        for bound, limit, limiter in zip(bounds, byte.limits, (maximum, minimum), strict=False):
            if isinstance(bound, View) or (isinstance(bound, int) and bound + offset != limit):
                packed = limiter(packed, self._splat(bound, byte, offset))
        return packed.bitcast(U8) ^ (offset ^ flip)

    def _vectors(self, x: Expression, group: VectorGroup, *, is_signed: bool) -> list[Value]:
        """Computes an expression as int32 vectors."""
        a, others = _peel(x, dot_weighted_sum)
        if not others:
            return group.evaluate(x)
        b, *numbers = others
        flip = 0 if is_signed else UNSIGNED_OFFSET
        left, right = (self._operand(y, group, flip, is_signed=is_signed) for y in (a, b))
        splats = [self._splat(number, I32, 0) for number in numbers[-4:]]
        sums = weighted_sums_of_bytes(self.builder.isa, left, right, splats)
        return sums[: group.length]

    def _whole(self, vectors: Sequence[Value]) -> list[Value]:
        """Returns the four full vectors that a pack takes, repeating some if there are fewer."""
        return [vectors[n % len(vectors)].resized(self.builder.isa.lanes) for n in range(4)]

    def _splat(self, number: Expression, element: Type, offset: int) -> Value:
        """Broadcasts a parameter, plus an offset, to every lane."""
        builder = self.builder
        lanes = builder.isa.lanes_of(element)
        if not isinstance(number, View):
            assert isinstance(number, int)
            return builder.constant(element.of(lanes), number + offset)
        if (key := (number, element, offset)) not in self._loaded:
            loaded = builder.pointer(number).load() + offset
            self._loaded[key] = loaded.to(element).splat(lanes)
        return self._loaded[key]
