"""Loops and branches around kernels. The compiler keeps this tree, with calls for its leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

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
    #: A `ReadFlag`.
    condition: Leaf
    then: Sequence[Tree[Leaf]]
    otherwise: Sequence[Tree[Leaf]]


@dataclass(frozen=True)
class While(Generic[Leaf]):
    """Runs `test`, and then the body if the condition holds, until it does not."""

    test: Sequence[Tree[Leaf]]
    condition: Leaf
    body: Sequence[Tree[Leaf]]
    #: Roughly the operations in a turn, which sets how often Ctrl-C is looked for.
    work: int


Tree: TypeAlias = Leaf | Repeat[Leaf] | Branch[Leaf] | While[Leaf]


@dataclass(frozen=True)
class Failing:
    """A kernel that may call `KernelBuilder.fail`, with what that means."""

    kernel: Kernel
    fault: Fault


@dataclass(frozen=True)
class Part:
    """A kernel for some of its rows. The numbers may have the counter of a `Repeat` in them."""

    kernel: Kernel
    start: Dim
    stop: Dim
    #: For a buffer that the kernel is to find within another, that one and the offset in bytes.
    homes: Mapping[Tensor, tuple[Tensor, Dim]]


#: What a rule may ask for.
Action: TypeAlias = Tree[Kernel | Failing]


@dataclass(frozen=True)
class ReadFlag(Kernel):
    """Returns whether a boolean is true."""

    truth: View

    def emit(self, builder: KernelBuilder) -> None:
        builder.return_(builder.pointer(self.truth).load().not_equal(0).to(I32))
