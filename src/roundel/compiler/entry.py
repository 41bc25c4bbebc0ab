"""Generates a program's entry function, which calls its kernels in order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from roundel.compiler.program import INTERRUPTED, POOL_SLOTS, Call, ParallelCall, Program
from roundel.ir import Symbol
from roundel.kernels.control import Branch, Repeat, Tree, While
from roundel.kernels.kernel import compute_dim
from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Index, Pointer, Value

ENTRY = "roundel_run"
#: Whoever links a program with a WHILE supplies this. A nonzero result ends the run.
POLL = "roundel_interrupted"
#: LLVM's time grows faster than a function's length, so long programs are cut into parts.
_CALLS_PER_PART = 64
#: This takes some tens of milliseconds.
_WORK_BETWEEN_POLLS = 200_000_000

Hook: TypeAlias = Callable[[Builder, Pointer, int], None]


class _BeforeStep(NamedTuple):
    hook: Hook
    number: int


_Item: TypeAlias = Tree[Call | _BeforeStep]


def program_functions(program: Program, before_step: Hook | None = None) -> list[Function]:
    """Returns the kernels and the functions that call them, ending with ENTRY.

    `before_step` may record code that runs before each step, and once more after the last.
    """
    items: list[_Item] = []
    for number, calls in enumerate([*program.calls, ()]):
        items += [_BeforeStep(before_step, number), *calls] if before_step else calls
    parts: list[Function] = []
    entry = _CallerEmitter(program, parts, Builder(ENTRY, exported=True)).emit_function(items)
    return [*program.kernels.values(), *parts, entry]


class _CallerEmitter:
    """Emits one function of calls: the entry, a part of a long one, or a job for threads."""

    def __init__(self, program: Program, parts: list[Function], builder: Builder) -> None:
        self.program = program
        self.parts = parts
        self.builder = builder
        self.table = Pointer(builder.parameter("table", I64.pointer))
        self.counters: dict[Symbol, Value] = {}

    def emit_function(self, items: Sequence[_Item]) -> Function:
        self.emit_sequence(items)
        self.builder.return_(0)
        return self.builder.function

    def emit_sequence(self, items: Sequence[_Item]) -> None:
        if len(items) <= _CALLS_PER_PART or self.counters:
            for item in items:
                self.emit_item(item)
            return
        for first in range(0, len(items), _CALLS_PER_PART):
            part = _CallerEmitter(self.program, self.parts, Builder("part"))
            function = part.emit_function(items[first : first + _CALLS_PER_PART])
            function.name = f"part_{len(self.parts)}"
            self.parts.append(function)
            status = self.builder.call(function.name, I32, self.table.value)
            with self.builder.when(status.not_equal(0)):
                self.builder.return_(status)

    def emit_item(self, item: _Item) -> None:
        builder = self.builder
        if isinstance(item, _BeforeStep):
            item.hook(builder, self.table, item.number)
        elif isinstance(item, Repeat):
            with builder.loop(0, compute_dim(item.count, self.value_of)) as iteration:
                self.counters[item.counter] = builder.index(iteration)
                self.emit_sequence(item.body)
                del self.counters[item.counter]
        elif isinstance(item, Branch):
            with builder.when(self.call(item.condition).not_equal(0)):
                self.emit_sequence(item.then)
            with builder.otherwise():
                self.emit_sequence(item.otherwise)
        elif isinstance(item, While):
            self.loop(item)
        elif item.parallel:
            self.emit_parallel(item, item.parallel)
        else:
            status = self.call(item)
            if item.fault is not None:
                with builder.when(status.not_equal(0)):
                    builder.return_(item.fault + 1)

    def loop(self, loop: While[Call | _BeforeStep]) -> None:
        """Emits a WHILE, which counts its work and polls for an interrupt every so often."""

        def condition() -> Value:
            self.emit_sequence(loop.test)
            return self.call(loop.condition).not_equal(0)

        builder, work_done = self.builder, self.table + self.program.manifest.work_slot
        with builder.while_(condition):
            self.emit_sequence(loop.body)
            total = work_done.load() + min(loop.work, _WORK_BETWEEN_POLLS)
            work_done.store(total)
            with builder.when(total >= _WORK_BETWEEN_POLLS):
                work_done.store(0)
                with builder.when(builder.call(POLL, I32).not_equal(0)):
                    builder.return_(INTERRUPTED)

    def emit_parallel(self, call: Call, parallel: ParallelCall) -> None:
        """Emits a parallel-for: the thread pool gets a function that computes some of the rows."""
        job = _CallerEmitter(self.program, self.parts, Builder(f"job_{parallel.number}"))
        start, stop, thread = (
            job.builder.parameter(name, INDEX) for name in ("start", "stop", "thread")
        )
        scratch_offsets = [
            0 if s == 0 else thread * compute_dim(s, job.value_of) for s in parallel.strides
        ]
        job.builder.return_(job.invoke(call, [start, stop], scratch_offsets))
        self.parts.append(job.builder.function)
        builder, pool_slots = self.builder, self.table + self.program.manifest.first_pool_slot
        function, pool = ((pool_slots + n).to(U8.pointer).load() for n in range(POOL_SLOTS))
        call_time = pool_slots + POOL_SLOTS + parallel.number
        address = builder.address_of(job.builder.function.name)
        numbers = map(
            builder.index,
            (
                compute_dim(call.rows, self.value_of),
                parallel.grain,
                parallel.threads,
                parallel.min_nanoseconds,
            ),
        )
        builder.call_through(
            function, I32, pool, call_time.value, address, self.table.value, *numbers
        )

    def value_of(self, symbol: Symbol) -> Value:
        if symbol in self.counters:
            return self.counters[symbol]
        manifest = self.program.manifest
        slot = self.table + manifest.first_symbol_slot + manifest.symbols.index(symbol)
        return slot.load().to(INDEX)

    def call(self, call: Call | _BeforeStep) -> Value:
        assert isinstance(call, Call)
        rows = [
            self.builder.index(compute_dim(row, self.value_of)) for row in (call.start, call.rows)
        ]
        return self.invoke(call, rows, [0] * len(call.buffers))

    def invoke(self, call: Call, rows: Sequence[Value], extra_offsets: Sequence[Index]) -> Value:
        builder, program = self.builder, self.program
        buffers = []
        parameters = program.kernels[call.function].parameters
        for (tensor, offset), extra, parameter in zip(
            call.buffers, extra_offsets, parameters, strict=False
        ):
            assert parameter.type.pointee is not None
            address = Pointer((self.table + program.slots[tensor]).to(U8.pointer).load())
            address += compute_dim(offset, self.value_of) + extra
            buffers.append(address.to(parameter.type.pointee).value)
        fault = self.table + program.manifest.first_fault_slot
        extras = [
            self.value_of(symbol) if symbol else fault.value for symbol in call.extra_arguments
        ]
        return builder.call(call.function, I32, *buffers, *rows, *extras)
