"""Defines structured control flow around kernels. The compiler replaces the leaves with calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from roundel.ir import Dim, Symbol, Tensor
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32
from roundel.ops.core.faults import Fault

Leaf = TypeVar("Leaf", covariant=True)


@dataclass(frozen=True)
class Repeat(Generic[Leaf]):
    """Runs the body `count` times. Its views may have `counter.dim` in their offsets."""

    counter: Symbol
    count: Dim
    body: Sequence[Tree[Leaf]]


@dataclass(frozen=True)
class Branch(Generic[Leaf]):
    #: A `ReadFlag` kernel.
    condition: Leaf
    then: Sequence[Tree[Leaf]]
    otherwise: Sequence[Tree[Leaf]]


@dataclass(frozen=True)
class While(Generic[Leaf]):
    """Runs `test`, and then the body if the condition holds, until it does not."""

    test: Sequence[Tree[Leaf]]
    condition: Leaf
    body: Sequence[Tree[Leaf]]
    #: Roughly the operations in one iteration, which sets how often Ctrl-C is checked for.
    work: int


Tree: TypeAlias = Leaf | Repeat[Leaf] | Branch[Leaf] | While[Leaf]


def leaves(tree: Sequence[Tree[Leaf]]) -> Iterator[Leaf]:
    """Yields what is inside the loops and branches, in the order of the code."""
    inside: Sequence[Any]
    for item in tree:
        if isinstance(item, Repeat):
            inside = item.body
        elif isinstance(item, Branch):
            inside = [item.condition, *item.then, *item.otherwise]
        elif isinstance(item, While):
            inside = [*item.test, item.condition, *item.body]
        else:
            yield item
            continue
        yield from leaves(inside)


@dataclass(frozen=True)
class Failing:
    """Wraps a kernel that may call `KernelBuilder.fail`, with the error to report if it does."""

    kernel: Kernel
    fault: Fault


@dataclass(frozen=True)
class Part:
    """A call of a kernel on some of its rows. The bounds may use the counter of a `Repeat`."""

    kernel: Kernel
    start: Dim
    stop: Dim
    #: Maps a buffer that lives inside another to that buffer and a byte offset in it.
    aliases: Mapping[Tensor, tuple[Tensor, Dim]]


#: What a lowering returns: a kernel, or control flow around kernels.
Action: TypeAlias = Tree[Kernel | Failing]


@dataclass(frozen=True)
class ReadFlag(Kernel):
    """Returns a boolean in memory as its status, to be the condition of a branch or loop."""

    truth: View

    def emit(self, builder: KernelBuilder) -> None:
        builder.return_(builder.pointer(self.truth).load().not_equal(0).to(I32))
