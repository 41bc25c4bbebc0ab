"""Dispatches among alternative implementations by instruction set and priority.

Lowerings, elementwise expressions and microkernels are all chosen this way. An implementation
registers itself from its own file, so the code that asks for one never names it.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from roundel.lang.targets import Isa

IsaFilter: TypeAlias = Callable[[Isa], bool]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def any_isa(_: Isa) -> bool:
    return True


def with_feature(name: str) -> IsaFilter:
    """Returns a filter for the instruction sets that list an extension in `Isa.features`."""
    return lambda isa: name in isa.features


class _Entry(NamedTuple):
    priority: int
    supports: IsaFilter
    item: Any


class Candidates(Generic[_Item]):
    """Alternatives for one job, the highest priority first. Ties go by order of registration."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def register(self, *, priority: int, isa: IsaFilter = any_isa) -> Callable[[_Item], _Item]:
        def add(item: _Item) -> _Item:
            self._entries.append(_Entry(priority, isa, item))
            self._entries.sort(key=lambda entry: -entry.priority)
            return item

        return add

    def for_isa(self, isa: Isa) -> list[_Item]:
        return [entry.item for entry in self._entries if entry.supports(isa)]

    def choose(
        self: "Candidates[Callable[..., _Result | None]]", isa: Isa, *arguments: object
    ) -> _Result:
        """Calls each candidate with the arguments until one does not decline by returning None."""
        for candidate in self.for_isa(isa):
            if (result := candidate(isa, *arguments)) is not None:
                return result
        raise AssertionError(f"every candidate declined on {isa.name}")
