"""Prints symbolic dimensions and guards as C expressions."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from roundel.firmware.lengths import Length
from roundel.ir import Dim, Shape, Symbol
from roundel.ir.dims import (
    as_symbol,
    bounds,
    free_symbols,
    in_dependency_order,
    is_static,
    product,
    terms_of,
)
from roundel.ir.guards import Guard


class SizePrinter:
    """Prints the dimensions of one C function, whose parameters hold the `given` symbols.

    A symbol that is derived from those alone becomes a constant at the top of the function. One
    that depends on a loop or on data is spelled out at each use.
    """

    def __init__(self, given: Mapping[Symbol, str]) -> None:
        #: The variable that holds each symbol. Callers add their loops' counters.
        self.names = dict(given)
        self._given = set(given)
        self._constants: dict[str, str] = {}

    def __call__(self, dim: Dim) -> str:
        for symbol in in_dependency_order([dim]):
            if symbol not in self.names and free_symbols([symbol.dim]) <= self._given:
                name = f"size{len(self._constants)}"
                self._constants[name] = self._definition(symbol)
                self.names[symbol] = name
        terms = []
        for symbols, factor in terms_of(dim):
            factors = [self.names.get(s) or f"({self._definition(s)})" for s in symbols]
            if abs(factor) != 1 or not factors:
                factors.append(str(abs(factor)))
            terms.append(f"{'-' if factor < 0 else '+'} {' * '.join(factors)}")
        text = " ".join(terms)
        return text[2:] if text.startswith("+") else f"-{text[2:]}"

    def broken(self, guard: Guard) -> str:
        """Returns the condition under which the guard does not hold."""
        if guard.relation == "fits":
            most, *sizes = guard.operands
            return f"{' * '.join(f'(int64_t)({self(size)})' for size in sizes)} > {most}"
        left, right = map(self, guard.operands)
        return f"{left} {'!=' if guard.relation == '==' else '>'} {right}"

    def constants(self, body: Iterable[str]) -> Sequence[str]:
        """Returns the declarations that the lines of the body need. Compilers warn of others."""
        used = {word for line in body for word in re.findall(r"\w+", line)}
        lines = []
        for name, definition in reversed(self._constants.items()):
            if name in used:
                used.update(re.findall(r"\w+", definition))
                lines.append(f"  const ptrdiff_t {name} = {definition};")
        return lines[::-1]

    def _definition(self, symbol: Symbol) -> str:
        assert symbol.definition, f"nothing gives {symbol.name} a value"
        operation, left, right = symbol.definition
        a, b = self._operand(left), self._operand(right)
        if operation != "//":
            return f"{a} {'<' if operation == 'min' else '>'} {b} ? {a} : {b}"
        if bounds(right)[0] < 1:
            b = f"({b} > 1 ? {b} : 1)"
        # C's division rounds toward zero.
        return f"{a} / {b}" if bounds(left)[0] >= 0 else f"({a} < 0 ? {a} - {b} + 1 : {a}) / {b}"

    def _operand(self, dim: Dim) -> str:
        is_simple = dim >= 0 if isinstance(dim, int) else as_symbol(dim)
        return self(dim) if is_simple else f"({self(dim)})"


def size_functions(prefix: str, shape: Shape, lengths: Sequence[Length]) -> Iterator[str]:
    """Yields the header's functions for a dynamic tensor's elements, and for each dynamic axis."""
    if is_static(shape):
        return
    axes = {f"dim{axis}": dim for axis, dim in enumerate(shape) if not isinstance(dim, int)}
    parameters = ", ".join(f"int32_t {length.name}" for length in lengths)
    for suffix, dim in {**axes, "elements": product(shape)}.items():
        sizes = SizePrinter({length.symbol: length.name for length in lengths})
        result = f"  return (int32_t)({sizes(dim)});"
        yield f"static inline int32_t {prefix}_{suffix}({parameters}) {{"
        yield from (f"  (void){n.name};" for n in lengths if n.symbol not in free_symbols([dim]))
        yield from (*sizes.constants([result]), result, "}")
