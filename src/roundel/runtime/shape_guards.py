"""Explains which guard some input shapes break. The generated code only says that one does."""

from collections.abc import Mapping, Sequence
from itertools import islice

from roundel.compiler.program import Manifest, Port
from roundel.ir import Symbol
from roundel.ir.dims import as_symbol, free_symbols
from roundel.ir.guards import Guard

Shapes = tuple[tuple[int, ...], ...]
_SEARCHED_SIZES = 256


def symbol_values(manifest: Manifest, shapes: Shapes) -> dict[Symbol, int] | None:
    """Returns the values that these input shapes give the symbols, unless they contradict them."""
    values: dict[Symbol, int] = {}
    for port, shape in zip(manifest.inputs, shapes, strict=True):
        if len(port.shape) != len(shape):
            return None
        for dim, size in zip(port.shape, shape, strict=True):
            symbol = as_symbol(dim)
            if (values.setdefault(symbol, size) if symbol else dim) != size:
                return None
    return values


def accepts(manifest: Manifest, shapes: Shapes) -> bool:
    values = symbol_values(manifest, shapes)
    return values is not None and all(guard.holds(values) for guard in manifest.guards)


def explain_refusal(manifest: Manifest, shapes: Shapes, inputs: Sequence[Port]) -> str:
    """Describes the first guard that the shapes break, or returns "" if there is none."""
    values = symbol_values(manifest, shapes)
    if values is None:
        return _explain_contradiction(manifest, shapes, inputs)
    broken = [guard for guard in manifest.guards if not guard.holds(values)]
    # The solved equations come first, although later guards are written in their terms.
    required = [guard for guard in broken if not guard.is_assumption]
    return explain(manifest, (required or broken)[0], values, inputs) if broken else ""


def names_an_input(manifest: Manifest, guard: Guard) -> bool:
    """Whether the guard is about the size of an input, and not about data alone."""
    sizes = (dim for port in manifest.inputs for dim in port.shape)
    return not free_symbols(guard.operands).isdisjoint(free_symbols(sizes))


def suggest_sizes(manifest: Manifest, shapes: Shapes) -> str:
    """Names the nearest sizes that would do, where one axis alone breaks the guards."""
    values = symbol_values(manifest, shapes)
    if values is None:
        return ""
    broken = [guard for guard in manifest.guards if not guard.holds(values)]
    symbols = free_symbols(dim for guard in broken for dim in guard.operands)
    if len(symbols) != 1:
        return ""
    (symbol,) = symbols
    size, guards = values[symbol], (*broken, *manifest.guards)

    def is_valid(other: int) -> bool:
        return all(guard.holds({**values, symbol: other}) for guard in guards)

    below = range(size - 1, max(size - _SEARCHED_SIZES, 0), -1)
    above = range(size + 1, size + _SEARCHED_SIZES)
    nearest = [found for side in (below, above) for found in islice(filter(is_valid, side), 1)]
    return f"try a size of {' or '.join(map(str, nearest))}" if nearest else ""


def explain(
    manifest: Manifest, guard: Guard, values: Mapping[Symbol, int], inputs: Sequence[Port]
) -> str:
    """Names the inputs and axes that a guard is about, their sizes and the rule."""
    unnamed, facts = free_symbols(guard.operands), []
    for port, named in zip(manifest.inputs, inputs, strict=True):
        for axis, symbol in enumerate(map(as_symbol, port.shape)):
            if symbol in unnamed:
                unnamed.remove(symbol)
                fact = f"axis {axis} of input {named.name!r} ({symbol.name}) is {values[symbol]}"
                facts.append(fact)
    facts += [f"the data makes {symbol.name} {values[symbol]}" for symbol in sorted(unnamed)]
    return f"{' and '.join(facts)}, but {guard.place or 'the model'} needs {guard}"


def _explain_contradiction(manifest: Manifest, shapes: Shapes, inputs: Sequence[Port]) -> str:
    first_seen: dict[Symbol, tuple[str, int]] = {}
    for port, named, shape in zip(manifest.inputs, inputs, shapes, strict=True):
        for axis, (symbol, size) in enumerate(zip(map(as_symbol, port.shape), shape, strict=False)):
            if symbol:
                place = f"axis {axis} of input {named.name!r}"
                other, expected = first_seen.setdefault(symbol, (place, size))
                if size != expected:
                    return f"{place} is {size}, but must equal {other}, which is {expected}"
    return ""
