"""The end of an 8-bit epilogue, which is cheaper on a whole vector of bytes than on int32."""

from collections.abc import Sequence

from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.lookup_tables import translate
from roundel.kernels.arithmetic.requantize import add_zero_point, float_multiply_floor
from roundel.kernels.expression import Apply, Expression, Formula, Table
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import I8, I16, U8, Type, Value, concatenate, maximum, minimum


class Narrowing:
    """Takes over a final look-up, or a clamp and a zero point. `expression` is what is left.

    It keeps the numbers that it loads, so its uses must be in one stretch of code.
    """

    def __init__(self, builder: KernelBuilder, output: View, expression: Expression) -> None:
        self.builder, self.output, self.expression = builder, output, expression
        self._loaded: dict[View, Value] = {}
        is_int8 = output.stored_unsigned or output.element == I8
        limits = (I8 if is_int8 else U8).limits
        self._table = self._taken(translate) if builder.isa.translates_bytes else ()
        if self._table:
            return
        self._bounds = self._taken(clamp) or limits
        zeroing = self._taken(add_zero_point)
        self._zero_point = zeroing[0] if zeroing else None
        self._fit_words = bool(zeroing and zeroing[1])
        # `float_multiply_floor` ends by subtracting the offset that `pack` adds back, so that the
        # two cancel and neither is executed.
        by_line = (
            isinstance(self.expression, Apply) and self.expression.formula is float_multiply_floor
        )
        unsigned = by_line or output.element == U8 or self._zero_point == -UNSIGNED_OFFSET
        self._byte, self._bias = (U8, UNSIGNED_OFFSET * is_int8) if unsigned else (I8, 0)

    def _taken(self, formula: Formula) -> tuple[Expression, ...]:
        """If the expression ends in the formula, takes it off and gives its other arguments."""
        whole = self.expression
        if not isinstance(whole, Apply) or whole.formula is not formula:
            return ()
        self.expression = whole.arguments[0]
        return whole.arguments[1:]

    def pack(self, vectors: Sequence[Value]) -> Value:
        """Up to four vectors as stored bytes, in the target's `narrow_order`."""
        isa, element = self.builder.isa, self.output.element
        whole = [vectors[n % len(vectors)].resized(isa.lanes) for n in range(4)]
        if self._table:
            (table,), codes = self._table, concatenate(whole).to(U8)
            assert isinstance(table, Table)
            return isa.translate_bytes(table.pointer(self.builder), codes).bitcast(element)
        byte, bias, word = self._byte, self._bias, None
        if self._zero_point is None:
            whole = [vector + bias for vector in whole]
        elif self._zero_point != -bias:
            word = self._number(self._zero_point, I16)
        packed = isa.narrow(whole, byte, word, fit_words=self._fit_words)
        for bound, limit, keep in zip(self._bounds, byte.limits, (maximum, minimum), strict=True):
            if isinstance(bound, View) or (isinstance(bound, int) and bound + bias != limit):
                packed = keep(packed, self._number(bound, byte))
        return (packed if byte == element else packed ^ UNSIGNED_OFFSET).bitcast(element)

    def _number(self, number: Expression, element: Type) -> Value:
        """In every lane, with the bias that the bytes have."""
        builder = self.builder
        lanes = builder.isa.lanes_of(element)
        if not isinstance(number, View):
            assert isinstance(number, int)
            return builder.constant(element.of(lanes), number + self._bias)
        if number not in self._loaded:
            loaded = builder.pointer(number).load() + self._bias
            self._loaded[number] = loaded.to(element).splat(lanes)
        return self._loaded[number]
