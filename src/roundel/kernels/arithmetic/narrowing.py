"""Narrows an epilogue's int32 results to bytes, with saturating packs.

A final table lookup, clamp or zero point moves behind the packing, where one instruction covers
four times as many values.
"""

from collections.abc import Sequence

from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.lookup_tables import translate
from roundel.kernels.arithmetic.requantize import add_zero_point, float_multiply_floor
from roundel.kernels.expression import Apply, Expression, Formula, Table
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import I8, I16, U8, Type, Value, concatenate, maximum, minimum


class Narrowing:
    """Takes over an epilogue's final lookup, or its clamp and zero point. `expression` is the rest.

    It caches the parameters that it loads, so all its uses must be in one basic block.
    """

    def __init__(self, builder: KernelBuilder, output: View, expression: Expression) -> None:
        self.builder, self.output, self.expression = builder, output, expression
        self._loaded: dict[View, Value] = {}
        is_int8 = output.stored_unsigned or output.element == I8
        limits = (I8 if is_int8 else U8).limits
        self._table = self._peel(translate) if builder.isa.translates_bytes else ()
        if self._table:
            return
        self._bounds = self._peel(clamp) or limits
        zero_point_arguments = self._peel(add_zero_point)
        self._zero_point = zero_point_arguments[0] if zero_point_arguments else None
        self._fits_int16 = bool(zero_point_arguments and zero_point_arguments[1])
        # `float_multiply_floor` ends by subtracting the offset that `pack` adds back, so that the
        # two cancel and neither is executed.
        by_float = (
            isinstance(self.expression, Apply) and self.expression.formula is float_multiply_floor
        )
        unsigned = by_float or output.element == U8 or self._zero_point == -UNSIGNED_OFFSET
        self._byte, self._byte_offset = (
            (U8, UNSIGNED_OFFSET if is_int8 else 0) if unsigned else (I8, 0)
        )

    def _peel(self, formula: Formula) -> tuple[Expression, ...]:
        """Removes `formula` from the root of the expression, and returns its other arguments."""
        whole = self.expression
        if not isinstance(whole, Apply) or whole.formula is not formula:
            return ()
        self.expression = whole.arguments[0]
        return whole.arguments[1:]

    def pack(self, vectors: Sequence[Value]) -> Value:
        """Packs up to four int32 vectors into stored bytes, in the target's `narrow_order`."""
        isa, element = self.builder.isa, self.output.element
        whole = [vectors[n % len(vectors)].resized(isa.lanes) for n in range(4)]
        if self._table:
            (table,), codes = self._table, concatenate(whole).to(U8)
            assert isinstance(table, Table)
            return isa.translate_bytes(table.pointer(self.builder), codes).bitcast(element)
        byte, byte_offset, word = self._byte, self._byte_offset, None
        if self._zero_point is None:
            whole = [vector + byte_offset for vector in whole]
        elif self._zero_point != -byte_offset:
            word = self._splat(self._zero_point, I16)
        packed = isa.narrow(whole, byte, word, fits_int16=self._fits_int16)
        for bound, limit, limiter in zip(
            self._bounds, byte.limits, (maximum, minimum), strict=True
        ):
            if isinstance(bound, View) or (isinstance(bound, int) and bound + byte_offset != limit):
                packed = limiter(packed, self._splat(bound, byte))
        return (packed if byte == element else packed ^ UNSIGNED_OFFSET).bitcast(element)

    def _splat(self, number: Expression, element: Type) -> Value:
        """Broadcasts a parameter to every lane, with the offset that the bytes have."""
        builder = self.builder
        lanes = builder.isa.lanes_of(element)
        if not isinstance(number, View):
            assert isinstance(number, int)
            return builder.constant(element.of(lanes), number + self._byte_offset)
        if number not in self._loaded:
            loaded = builder.pointer(number).load() + self._byte_offset
            self._loaded[number] = loaded.to(element).splat(lanes)
        return self._loaded[number]
