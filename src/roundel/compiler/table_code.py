"""Emits the code that evaluates dimensions and guards, from the symbols in a program's table.

The table and this arithmetic have 64 bits on every target. Kernels take indices, which may have
only 32, so a size becomes an index only after the guards have bounded it.
"""

from roundel.compiler.program import HOST_FAILED, Block, Manifest
from roundel.ir import Dim, Symbol
from roundel.ir.dims import bounds, in_dependency_order
from roundel.ir.guards import Guard
from roundel.kernels.kernel import compute_dim
from roundel.lang import F64, I32, I64, INDEX, U8, Builder, Index, Pointer, Value, maximum, minimum

#: The host supplies this function, which takes the context in the table's `host_slot`. It gives
#: every block at least the capacity that it needs, or else returns other than 0.
RESERVE = "roundel_reserve"


class TableCode:
    """Reads and writes the table within one function, whose first parameter this declares."""

    def __init__(self, builder: Builder, manifest: Manifest) -> None:
        self.builder, self.manifest = builder, manifest
        self.table = Pointer(builder.parameter("table", I64.pointer))
        #: The counters of the loops around the code that is being emitted.
        self.counters: dict[Symbol, Value] = {}

    def store(self, slot: int, value: Index) -> None:
        (self.table + slot).store(self.int64(value))

    def int64(self, number: Index) -> Value:
        return number.to(I64) if isinstance(number, Value) else self.builder.constant(I64, number)

    def size(self, dim: Dim) -> Index:
        """Returns a dimension as a Python number if it is static, and otherwise as an int64."""
        return compute_dim(dim, self.value_of)

    def index(self, dim: Dim) -> Value:
        size = self.size(dim)
        return size.to(INDEX) if isinstance(size, Value) else self.builder.index(size)

    def value_of(self, symbol: Symbol) -> Value:
        """Returns a symbol's value. One derived from data is recomputed, since loops rebind it."""
        known: dict[Symbol, Value] = {}

        def look_up(symbol: Symbol) -> Value:
            return known[symbol] if symbol in known else self._stored(symbol)

        if symbol.definition and symbol not in self.manifest.symbol_slots:
            for needed in in_dependency_order([symbol.dim]):
                if needed.definition and needed not in self.manifest.symbol_slots:
                    operands = (compute_dim(dim, look_up) for dim in needed.definition[1:])
                    known[needed] = self.derive(needed, *operands)
        return look_up(symbol)

    def _stored(self, symbol: Symbol) -> Value:
        if symbol in self.counters:
            return self.counters[symbol].to(I64)
        return (self.table + self.manifest.symbol_slots[symbol]).load()

    def derive(self, symbol: Symbol, left: Index, right: Index) -> Value:
        """Applies a derived symbol's operation to the values of its operands."""
        assert symbol.definition
        operation, dividend, _ = symbol.definition
        first = self.int64(left)
        if operation != "//":
            return (minimum if operation == "min" else maximum)(first, right)
        divisor = right if isinstance(right, int) else maximum(right, 1)
        quotient = first // divisor
        # The instruction rounds toward zero.
        return quotient if bounds(dividend)[0] >= 0 else quotient - (first % divisor < 0).to(I64)

    def breaks(self, guard: Guard) -> Value:
        first, *others = (self.int64(self.size(dim)) for dim in guard.operands)
        if guard.relation == "==":
            return first.not_equal(others[0])
        if guard.relation == "<=":
            return first > others[0]
        # A product in floating point cannot wrap around.
        total = self.builder.constant(F64, 1.0)
        for size in others:
            total *= maximum(size, 1).to(F64)
        return total > first.to(F64)

    def reserve(self, block: int, size: Index) -> Value:
        """Returns the address of a block that holds `size` bytes. The host grows a smaller one."""
        builder, slots = self.builder, self.table + self.manifest.block_slot(block)
        needed = self.int64(size)
        with builder.when(needed > (slots + Block.CAPACITY).load()):
            # An index must reach every byte of the block.
            with builder.when(needed.to(INDEX).to(I64).not_equal(needed)):
                builder.return_(HOST_FAILED)
            (slots + Block.NEEDED).store(needed)
            context = (self.table + self.manifest.host_slot).to(U8.pointer).load()
            with builder.when(builder.call(RESERVE, I32, context).not_equal(0)):
                builder.return_(HOST_FAILED)
        return (slots + Block.ADDRESS).load()

    def store_output_shapes(self, *, data_dependent: bool) -> None:
        slot = self.manifest.first_output_dim_slot
        for port in self.manifest.outputs:
            if self.manifest.depends_on_data(port.shape) == data_dependent:
                for axis, dim in enumerate(port.shape):
                    self.store(slot + axis, self.size(dim))
            slot += len(port.shape)
