"""Declares rewrites. A pass is only a name: it selects every rewrite that lists that name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from roundel.ir import Model, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor

#: The pass that decomposes the operators that only Circle has.
FOR_LITERT = "decompose_for_litert"


class Effect(IntEnum):
    """The most that a rewrite may change, from nothing up to the model's interface."""

    SAME = 0
    ROUNDING = 1
    RESULTS = 2
    INTERFACE = 3


class Use(IntEnum):
    """When a rewrite runs without being named."""

    NEVER = 0
    #: In the default pipeline. It keeps the interface, and moves no integer rounding.
    DEFAULT = 1
    #: In the default pipeline and whenever a Session compiles, since it also saves time.
    ALWAYS = 2


#: What takes the place of the root's output, of each of its outputs, or of any tensors.
Replacement = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor]
#: What a sweep yields: one set of replacements after another.
Changes = Iterator[Mapping[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Rewrite:
    #: It is reported under the first of these that was asked for.
    names: tuple[str, ...]
    function: Callable[..., Any]
    effect: Effect = Effect.SAME
    use: Use = Use.NEVER
    #: Whether a Session applies it in any case: it saves time, but does not belong in a file.
    in_session: bool = False
    #: Like `in_session`, but not for firmware, since it may cost RAM or flash.
    for_speed: bool = False
    #: The passes, separated by spaces, that the default pipeline leaves out if this is asked for.
    undoes: str = ""

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").splitlines()[0]


@dataclass(frozen=True, eq=False)
class Rule(Rewrite):
    """A local rewrite. Its function takes a root operator and the editor, and replaces outputs."""

    roots: tuple[type[Operator], ...] = ()
    #: Whether it is right even where shapes, or the values of `shape_inputs`, are not known.
    any_shape: bool = False


@dataclass(frozen=True, eq=False)
class Sweep(Rewrite):
    """A whole-graph rewrite. Its function takes the editor once no rule applies.

    It yields changes, and calls `Editor.begin` before each. The driver commits each change, if it
    can, before the function goes on.
    """

    #: Whether it runs just once, before the rules, so that others are free to undo it.
    comes_first: bool = False


class Preparation(Rewrite):
    """A whole-model rewrite that runs before all others, and may change the interface."""


REWRITES: list[Rewrite] = []
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _registering(
    kind: type[Rewrite], names: str, **traits: Any
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        REWRITES.append(kind(tuple(names.split()), function, **traits))
        return function

    return register


def rule(
    names: str, *roots: type[Operator], **traits: Any
) -> Callable[[Callable[[Any, Editor], Replacement]], Callable[[Any, Editor], Replacement]]:
    """Registers a Rule under pass names that are separated by spaces.

    The first line of the function's docstring states the identity, and goes into docs/passes.md.
    """
    return _registering(Rule, names, roots=roots, **traits)


_SweepFunction = Callable[[Editor], Changes]


def sweep(names: str, **traits: Any) -> Callable[[_SweepFunction], _SweepFunction]:
    return _registering(Sweep, names, **traits)


def preparation(
    names: str, **traits: Any
) -> Callable[[Callable[[Model], Model]], Callable[[Model], Model]]:
    return _registering(Preparation, names, **traits)
