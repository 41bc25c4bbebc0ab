"""Defines the compiler's output, a `Program`, and the `Manifest` that says how to call it.

Once a program is machine code, only its manifest and its constants are needed to run it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from roundel.ir import Dim, DType, Polynomial, Shape, Symbol, Tensor
from roundel.ir.dims import format_shape, product

if TYPE_CHECKING:
    from roundel.kernels.control import Tree
    from roundel.kernels.kernel import Kernel
    from roundel.lang import Function

ALIGNMENT = 64
#: How many numbers a failing kernel may report.
FAULT_SLOTS = 3
POOL_SLOTS = 2
#: The status of a run that was told to stop.
INTERRUPTED = -1


class Port(NamedTuple):
    """An input or output. `scale` is None unless it is quantized."""

    name: str
    dtype: DType
    shape: Shape
    scale: float | None = None
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Port:
        scale = tensor.scale if tensor.is_quantized and tensor.scale else None
        is_float = tensor.dtype.startswith("float")
        return cls(
            tensor.name, tensor.dtype, tensor.shape, None if is_float else scale, tensor.zero_point
        )

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{format_shape(self.shape)}"


class Temporary(NamedTuple):
    """A buffer in the arena, with its live range on the clock of `Liveness`."""

    size: Dim
    first: int
    last: int


class StateBuffer(NamedTuple):
    """A variable's buffer, which lasts between runs and which a session's programs share."""

    key: str
    size: int
    #: The byte that fills it at first, unless its first value is at `offset` among the constants.
    fill: int
    offset: int | None


class StepInfo(NamedTuple):
    """Describes a step for profiles, errors and cost models."""

    label: str
    #: The position in the file of the node that the step is named for.
    node: int | None
    operators: tuple[str, ...]
    output: Port
    macs: Dim
    #: The type that is multiplied, which sets the peak rate.
    multiplied: DType
    #: The elements that a pool or a reduction reads, which its output says nothing of.
    reduced_elements: Dim = 0

    @classmethod
    def joined(cls, steps: Sequence[StepInfo]) -> StepInfo:
        """Describes several steps that have been fused into one."""
        first, last = steps[0], steps[-1]
        label = first.label if first is last else f"{first.label} to {last.label}"
        operators = tuple(name for step in steps for name in step.operators)
        macs: Dim = sum(step.macs for step in steps)
        reduced_elements: Dim = sum(step.reduced_elements for step in steps)
        return cls(
            label, first.node, operators, last.output, macs, first.multiplied, reduced_elements
        )

    @property
    def work(self) -> Dim:
        """A rough count of operations."""
        return self.macs + 2 * self.reduced_elements + 16 * product(self.output.shape)


class Manifest(NamedTuple):
    """Says how to call a program.

    The program's one argument is a table of 64-bit slots. In order, they hold the addresses of the
    inputs, outputs, constants, variables and temporaries; the value of each symbol; the work that
    loops have done since they last polled for an interrupt; and the details of a fault. With
    threads, two addresses of the thread pool follow, and then the measured time of each parallel
    call.

    The program returns 0, INTERRUPTED, or one more than the number of a fault.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: The offset and size of each constant in the program's block of them.
    constants: tuple[tuple[int, int], ...]
    variables: tuple[StateBuffer, ...]
    temporaries: tuple[Temporary, ...]
    symbols: tuple[Symbol, ...]
    steps: tuple[StepInfo, ...]
    #: For each fault, the node's label and then the fields of an `ops.faults.Fault`.
    faults: tuple[tuple[str, str, str], ...]
    #: Whether it has a WHILE, and so may run for any time.
    loops: bool
    #: How many calls may run on several threads.
    parallel_calls: int = 0

    @property
    def first_symbol_slot(self) -> int:
        buffers = self.inputs, self.outputs, self.constants, self.variables, self.temporaries
        return sum(map(len, buffers))

    @property
    def work_slot(self) -> int:
        return self.first_symbol_slot + len(self.symbols)

    @property
    def first_fault_slot(self) -> int:
        return self.work_slot + 1

    @property
    def first_pool_slot(self) -> int:
        return self.first_fault_slot + FAULT_SLOTS

    @property
    def table_slots(self) -> int:
        if not self.parallel_calls:
            return self.first_pool_slot
        return self.first_pool_slot + POOL_SLOTS + self.parallel_calls


class ParallelCall(NamedTuple):
    """How threads divide the rows of a call."""

    #: Its index among the parallel calls.
    number: int
    grain: int
    threads: int
    #: A call that takes less time than this stays on one thread.
    min_nanoseconds: int
    #: For each buffer, how far apart the threads' copies of it are, or 0 if they share one.
    strides: tuple[Dim, ...]


class Call(NamedTuple):
    """One call of a generated kernel."""

    function: str
    #: Each buffer argument, with an offset in bytes.
    buffers: tuple[tuple[Tensor, Dim], ...]
    #: The end of the range of rows to compute, which begins at `start`.
    rows: Dim
    #: None stands for the address of the fault slots.
    extra_arguments: tuple[Symbol | None, ...]
    #: Its number among the manifest's faults, if it can fail.
    fault: int | None
    start: Dim = 0
    parallel: ParallelCall | None = None


@dataclass(frozen=True)
class Program:
    """A tree of kernel calls, loops and branches, with the kernels and the packed constants."""

    manifest: Manifest
    constants: memoryview
    kernels: dict[str, Function]
    #: The calls of each step.
    calls: Sequence[Sequence[Tree[Call]]]
    #: The slot of the table that holds each buffer's address.
    slots: dict[Tensor, int]
    #: The kernel that each of `kernels` was generated from, by the name of the function.
    kernel_keys: dict[str, Kernel]


_DECODERS: dict[str, Callable[..., object]] = {
    **{
        kind.__name__: kind
        for kind in (DType, Manifest, Port, StepInfo, Symbol, Temporary, StateBuffer)
    },
    "Polynomial": lambda *terms: Polynomial(terms),
    "tuple": lambda *items: items,
}


def to_json(item: object) -> str:
    """Encodes the records of this module, alone or in tuples."""

    def encode(part: object) -> object:
        if isinstance(part, DType):
            return {"DType": [part.value]}
        if isinstance(part, tuple | Polynomial):
            items = part.terms if isinstance(part, Polynomial) else part
            return {type(part).__name__: [encode(element) for element in items]}
        return part

    return json.dumps(encode(item), separators=(",", ":"))


def from_json(text: bytes) -> Any:
    def decode(tagged: dict[str, list[Any]]) -> object:
        ((kind, items),) = tagged.items()
        return _DECODERS[kind](*items)

    return json.loads(text, object_hook=decode)
