"""Defines the compiler's output, a `Program`, and the `Manifest` that says how to call it.

Once a program is machine code, only its manifest and its constants are needed to run it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from roundel.ir import Dim, DType, Shape, Symbol, Tensor
from roundel.ir.dims import format_shape, free_symbols, product
from roundel.ir.guards import Guard
from roundel.ir.state import RANDOM_KEY

if TYPE_CHECKING:
    from roundel.compiler.shape_actions import ShapeAction
    from roundel.kernels.control import Tree
    from roundel.kernels.kernel import Kernel
    from roundel.lang import Function

ALIGNMENT = 64
#: How many numbers a failing kernel may report.
FAULT_SLOTS = 3
#: The thread pool's parallel-for function, its context, and the most threads to use.
POOL_SLOTS = 3
#: The status of a run that the host ended: it was told to stop, or had no memory to give.
HOST_FAILED = -1
#: The status with which `prepare` refuses input shapes that break a guard.
SHAPES_REFUSED = -2


class Block(IntEnum):
    """The slots that describe a block of memory. Block 0 is the arena."""

    ADDRESS = 0
    CAPACITY = 1
    #: The capacity that the program is asking the host for.
    NEEDED = 2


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


class TableLayout(Protocol):
    """The part of a `Manifest` that a host needs to call a program, and that a package stores."""

    @property
    def inputs(self) -> tuple[Port, ...]: ...
    @property
    def outputs(self) -> tuple[Port, ...]: ...
    @property
    def data_sized_outputs(self) -> tuple[bool, ...]: ...
    @property
    def constants(self) -> tuple[tuple[int, int], ...]: ...
    @property
    def variables(self) -> tuple[StateBuffer, ...]: ...
    @property
    def table_slots(self) -> int: ...
    @property
    def first_input_dim_slot(self) -> int: ...
    @property
    def total_work_slot(self) -> int: ...
    @property
    def host_slot(self) -> int: ...
    @property
    def block_count(self) -> int: ...
    @property
    def first_pool_slot(self) -> int: ...
    @property
    def parallel_calls(self) -> int: ...


@dataclass(frozen=True)
class Manifest:
    """Says how to call a program.

    A program has two functions, whose one argument is a table of 64-bit slots that starts as zeros.
    `roundel_prepare` must run first, and again whenever the inputs' shapes change. `roundel_run`
    returns 0, HOST_FAILED, or one more than the number of a fault; the `run_guards` are numbered
    after the `faults`. The slots hold, in order:

    - the addresses of the inputs, outputs, constants and variables, which the host writes. The
      program itself writes the address of an output whose shape depends on data;
    - the addresses of the temporaries, and the value of each symbol;
    - the work that loops have done since they last polled for an interrupt;
    - the details of a fault or, if shapes are refused, one more than the broken guard's number;
    - the inputs' dimensions, which the host writes, and then the outputs';
    - a rough count of a run's operations;
    - the host's context for `roundel_reserve`, and then each `Block`;
    - with threads, two addresses of the thread pool, the most threads to use, and the measured
      time of each parallel call.
    """

    #: Each dimension of an input is a number or a single symbol.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: The offset and size of each constant in the program's block of them.
    constants: tuple[tuple[int, int], ...]
    variables: tuple[StateBuffer, ...]
    temporaries: tuple[Temporary, ...]
    symbols: tuple[Symbol, ...]
    steps: tuple[StepInfo, ...]
    #: For each fault, the node's label and then the fields of an `ops.core.faults.Fault`.
    faults: tuple[tuple[str, str, str], ...]
    #: Whether it has a WHILE, and so may run for any time.
    loops: bool
    #: How many calls may run on several threads.
    parallel_calls: int = 0
    #: The guards that `roundel_prepare` checks.
    guards: tuple[Guard, ...] = ()
    #: Those that are checked in the run, since they are in a subgraph or depend on data.
    run_guards: tuple[Guard, ...] = ()
    block_count: int = 1

    @cached_property
    def input_symbols(self) -> set[Symbol]:
        return free_symbols(dim for port in self.inputs for dim in port.shape)

    def depends_on_data(self, dims: Iterable[Dim]) -> bool:
        return not free_symbols(dims) <= self.input_symbols

    @property
    def data_sized_outputs(self) -> tuple[bool, ...]:
        return tuple(self.depends_on_data(port.shape) for port in self.outputs)

    @property
    def can_restart(self) -> bool:
        """Whether a run may be abandoned and begun again, which only skips some random numbers."""
        return all(variable.key.startswith(RANDOM_KEY) for variable in self.variables)

    @property
    def first_temporary_slot(self) -> int:
        return sum(map(len, (self.inputs, self.outputs, self.constants, self.variables)))

    @property
    def first_symbol_slot(self) -> int:
        return self.first_temporary_slot + len(self.temporaries)

    @cached_property
    def symbol_slots(self) -> dict[Symbol, int]:
        """A derived symbol comes after those in its definition."""
        return {symbol: slot for slot, symbol in enumerate(self.symbols, self.first_symbol_slot)}

    @property
    def work_slot(self) -> int:
        return self.first_symbol_slot + len(self.symbols)

    @property
    def first_fault_slot(self) -> int:
        return self.work_slot + 1

    @property
    def first_input_dim_slot(self) -> int:
        return self.first_fault_slot + FAULT_SLOTS

    @property
    def first_output_dim_slot(self) -> int:
        return self.first_input_dim_slot + sum(len(port.shape) for port in self.inputs)

    @cached_property
    def total_work_slot(self) -> int:
        return self.first_output_dim_slot + sum(len(port.shape) for port in self.outputs)

    @property
    def host_slot(self) -> int:
        return self.total_work_slot + 1

    def block_slot(self, block: int) -> int:
        return self.host_slot + 1 + len(Block) * block

    @property
    def first_pool_slot(self) -> int:
        return self.block_slot(self.block_count)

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
    #: A call with no scratch, which a thread makes on the same rows straight after this one.
    follower: Call | None = None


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
    #: Packs the weights and the other constants into one block.
    write_constants: Callable[[], memoryview]
    kernels: dict[str, Function]
    #: The calls of each step.
    calls: Sequence[Sequence[Tree[Call | ShapeAction]]]
    #: The slot of the table that holds each buffer's address.
    slots: dict[Tensor, int]
    #: The kernel that each of `kernels` was generated from, by the name of the function.
    kernel_keys: dict[str, Kernel]
    #: For the slot of each buffer whose size depends on data, the block of memory that it is in.
    blocks: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def constants(self) -> memoryview:
        """The block of constants. It is written on first use, perhaps while LLVM works."""
        return self.write_constants()
