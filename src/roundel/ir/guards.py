"""Records the conditions on symbolic dimensions under which compiled code is valid.

This is the scheme of PyTorch's `ShapeEnv`. An operator's checks call `must_equal` and
`must_be_at_most`, which answer at once for numbers and record a *guard* for symbols. Generated code
tests each guard before anything relies on it.

A guard is either a requirement, whose breach is the user's error, or an *assumption* that the
compiler chose in order to get simpler code. Inputs that break an assumption get other code.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from math import gcd, prod
from typing import Literal, NamedTuple

from roundel.ir import dims
from roundel.ir.dims import (
    Dim,
    Symbol,
    always_at_most,
    evaluate,
    free_symbols,
    from_terms,
    in_dependency_order,
    substitute,
    terms_of,
)

#: The size limit of a tensor in GiB, where addresses have 64 bits.
MAX_TENSOR_GIB = 4


class Guard(NamedTuple):
    """The condition `left == right`, `left <= right`, or that a tensor is within the size limit."""

    relation: Literal["==", "<=", "fits"]
    #: The two sides. For "fits", the most elements allowed and then the factors of the size.
    operands: tuple[Dim, ...]
    #: The node that needs the condition.
    place: str = ""
    is_assumption: bool = False
    #: For "fits", the size that the most elements allowed come to.
    limit_gib: int = MAX_TENSOR_GIB

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        first, *others = (evaluate(operand, values) for operand in self.operands)
        if self.relation == "fits":
            return prod(max(size, 1) for size in others) <= first
        return first == others[0] if self.relation == "==" else first <= others[0]

    def __str__(self) -> str:
        first, *others = self.operands
        if self.relation == "fits":
            size = " * ".join(map(_bracketed, others))
            return f"{size} <= {first} to stay within {self.limit_gib} GiB"
        if self.relation == "<=" and isinstance(first, int):
            return f"{others[0]} >= {first}"
        return f"{first} {self.relation} {others[0]}"


def _bracketed(dim: Dim) -> str:
    return f"({dim})" if len(terms_of(dim)) > 1 else str(dim)


class Scope:
    """The guards of one graph, and the symbols that get their values in it."""

    def __init__(self) -> None:
        self.guards: dict[tuple[object, ...], Guard] = {}
        self.symbols: set[Symbol] = set()

    def add(self, guard: Guard) -> None:
        """Keeps only the strictest of the limits on one product of sizes."""
        is_limit = guard.relation == "fits"
        key = guard.relation, guard.operands[1:] if is_limit else guard.operands
        known = self.guards.setdefault(key, guard)
        is_stricter = is_limit and not always_at_most(known.operands[0], guard.operands[0])
        # A requirement settles the matter, whatever was assumed.
        if is_stricter or (known.is_assumption and not guard.is_assumption):
            self.guards[key] = guard


class ShapeEnv:
    """The guards of one compilation, and the replacements of symbols that their equations give.

    Equal sizes have to be equal expressions for kernels to fuse and broadcast. So inference runs,
    `solve` turns its equations into replacements, and inference runs again until none is new.
    """

    def __init__(self, input_symbols: Iterable[Symbol], limit_gib: int = MAX_TENSOR_GIB) -> None:
        #: The size limit of a tensor on the target.
        self.limit_gib = limit_gib
        self.replacements: dict[Symbol, Dim] = {}
        #: When each free symbol gets its value. The inputs' symbols all have 0.
        self._bind_times = dict.fromkeys(input_symbols, 0)
        #: The equations that replacements came from. Later runs see them as trivial.
        self._solved: dict[str, list[Guard]] = {}
        self._scopes: list[tuple[str, Scope]] = []
        self._finished: dict[str, Scope] = {}
        self.place = ""

    @contextmanager
    def active(self) -> Iterator[None]:
        tokens = _active.set(self), dims.replacements.set(self.replacements)
        try:
            yield
        finally:
            _active.reset(tokens[0])
            dims.replacements.reset(tokens[1])

    @contextmanager
    def scope(self, name: str) -> Iterator[Scope]:
        """Collects the guards of the graph with this name. The outermost graph has none."""
        scope = self._finished[name] = Scope()
        for guard in self._solved.get(name, ()):
            scope.add(guard)
        self._scopes.append((name, scope))
        try:
            yield scope
        finally:
            self._scopes.pop()

    def bind(self, symbol: Symbol) -> None:
        """Notes that the current graph gives a value to a symbol, after all those before it."""
        self._bind_times.setdefault(symbol, len(self._bind_times) + 1)
        self._scopes[-1][1].symbols.add(symbol)

    @property
    def has_sizes_from_data(self) -> bool:
        return any(self._bind_times.values())

    def record(self, guard: Guard) -> bool:
        """Returns whether the guard may be relied on.

        Passes run outside any scope. They keep a graph's meaning, so its guards already cover the
        requirements of the nodes that they make, but they may not add assumptions.
        """
        if self._scopes:
            self._scopes[-1][1].add(guard._replace(place=self.place))
            return True
        key = guard.relation, guard.operands
        return not guard.is_assumption or any(key in s.guards for s in self._finished.values())

    def solve(self) -> bool:
        """Turns the equations of the last run into replacements, and says whether any is new."""
        count = len(self.replacements)
        for name, scope in self._finished.items():
            for guard in scope.guards.values():
                if guard.relation == "==" and guard not in self._solved.get(name, ()):
                    self._solve(guard, name, scope)
        if len(self.replacements) == count:
            return False
        self._finished = {}
        return True

    def _solve(self, guard: Guard, name: str, scope: Scope) -> None:
        left, right = (substitute(side, self.replacements) for side in guard.operands)
        difference = _reduced(left - right)
        free = free_symbols([difference])
        if name and scope.symbols.isdisjoint(free):
            # A branch may not run, but inputs that agree inside it almost surely always agree.
            if len(free) != 2 or not all(map(dims.as_symbol, (left, right))):
                return
            if any(self._bind_times.get(symbol, 1) for symbol in free):
                return
            name, guard = "", guard._replace(is_assumption=True)
        if solution := self._isolate(difference):
            symbol, value = solution
            self.replacements[symbol] = value
            for other, expression in list(self.replacements.items()):
                self.replacements[other] = substitute(expression, {symbol: value})
            self._solved.setdefault(name, []).append(guard)

    def _isolate(self, difference: Dim) -> tuple[Symbol, Dim] | None:
        """Solves `difference == 0` for a symbol whose value is known no sooner than the rest."""

        def bind_time(dim: Dim) -> int:
            return max((self._bind_times.get(s, 0) for s in free_symbols([dim])), default=0)

        order = {symbol: number for number, symbol in enumerate(self._bind_times)}
        solutions = []
        for symbols, factor in terms_of(difference):
            if len(symbols) == abs(factor) == 1:
                (symbol,) = symbols
                value = symbol.dim - difference * factor
                is_circular = symbol in in_dependency_order([value])
                if not is_circular and bind_time(value) <= bind_time(symbol.dim):
                    solutions.append((symbol, value))

        def preference(solution: tuple[Symbol, Dim]) -> tuple[object, ...]:
            symbol, value = solution
            is_sum = all(factor > 0 for symbols, factor in terms_of(value) if symbols)
            depth = len(in_dependency_order([symbol.dim]))
            return is_sum, depth, order.get(symbol, 0), symbol

        return max(solutions, key=preference, default=None)


_active: ContextVar[ShapeEnv | None] = ContextVar("shape_env", default=None)


def active_env() -> ShapeEnv | None:
    """Returns the environment of the compilation in progress, if it has symbolic shapes."""
    return _active.get()


def can_assume() -> bool:
    """Whether new guards are being recorded, as they are only in the compiler's inference."""
    env = _active.get()
    return env is not None and bool(env._scopes)


def is_bound_in_run(dim: Dim) -> bool:
    """Whether the dimension depends on a symbol that gets its value only as the program runs."""
    env = _active.get()
    return env is not None and any(env._bind_times.get(symbol) for symbol in free_symbols([dim]))


def _reduced(difference: Dim) -> Dim:
    common = gcd(*(factor for _, factor in terms_of(difference))) or 1
    return from_terms((symbols, factor // common) for symbols, factor in terms_of(difference))


def _sides(difference: Dim) -> tuple[Dim, Dim]:
    """Splits a difference into what is subtracted and what is added, which reads best."""
    added = from_terms(term for term in terms_of(difference) if term[1] > 0)
    return added - difference, added


def _guard(relation: Literal["==", "<="], a: Dim, b: Dim, *, is_assumption: bool) -> bool:
    difference = b - a
    if isinstance(difference, int):
        return difference == 0 if relation == "==" else difference >= 0
    env = _active.get()
    if relation == "<=" and always_at_most(a, b):
        return True
    if always_at_most(b + 1, a) or (relation == "==" and always_at_most(a + 1, b)):
        return False
    if env is None:
        return not is_assumption
    sides = _sides(_reduced(difference))
    if relation == "==":
        sides = min(sides, sides[::-1], key=lambda pair: (isinstance(pair[0], int), str(pair[0])))
    return env.record(Guard(relation, sides, is_assumption=is_assumption))


def must_equal(a: Dim, b: Dim) -> bool:
    """Returns False if the two can never be equal. Otherwise the inputs must make them so."""
    return _guard("==", a, b, is_assumption=False)


def must_be_at_most(a: Dim, b: Dim) -> bool:
    """Returns False if a <= b can never hold. Otherwise the inputs must make it hold."""
    return _guard("<=", a, b, is_assumption=False)


def assume_equal(a: Dim, b: Dim) -> bool:
    """Returns whether the caller may rely on a == b, by proof or under a new assumption."""
    return _guard("==", a, b, is_assumption=True)


def assume_at_most(a: Dim, b: Dim) -> bool:
    """Returns whether the caller may rely on a <= b, by proof or under a new assumption.

    Only what holds for the hints is assumed, so code that is compiled with some inputs' sizes as
    its hints does take those inputs.
    """
    return evaluate(b - a, {}) >= 0 and _guard("<=", a, b, is_assumption=True)


def may_rely_on(a: Dim, b: Dim) -> bool:
    """Like `assume_at_most`, whatever the hints. After inference, asks if a guard says a <= b."""
    return _guard("<=", a, b, is_assumption=True)


def must_fit(shape: dims.Shape, most_elements: int) -> None:
    """Requires that the product of the sizes, each taken as 1 at least, is within a limit.

    `most_elements` fill `MAX_TENSOR_GIB`. A target with a lower limit allows fewer.
    """
    env = _active.get()
    if env is None:
        return
    symbolic = sorted((dim for dim in shape if not isinstance(dim, int)), key=terms_of)
    known = prod(max(dim, 1) for dim in shape if isinstance(dim, int))
    most = most_elements * env.limit_gib // MAX_TENSOR_GIB // known
    env.record(Guard("fits", (most, *symbolic), limit_gib=env.limit_gib))
