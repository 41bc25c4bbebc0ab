"""The function that runs a whole program, in the kernel language like everything it calls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from roundel.compiler.program import INTERRUPTED, POOL_SLOTS, Call, ParallelCall, Program
from roundel.ir import Symbol
from roundel.kernels.control import Branch, Repeat, Tree, While
from roundel.kernels.kernel import compute_dim
from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Index, Pointer, Value

ENTRY = "roundel_run"
#: Whoever links a program with a WHILE supplies this. It returns other than 0 to end the run.
POLL = "roundel_interrupted"
#: LLVM's time grows faster than a function's length, so long programs are cut into parts.
_CALLS_PER_PART = 64
#: Some tens of milliseconds.
_WORK_BETWEEN_POLLS = 200_000_000

Hook: TypeAlias = Callable[[Builder, Pointer, int], None]


class _BeforeStep(NamedTuple):
    hook: Hook
    number: int


_Item: TypeAlias = Tree[Call | _BeforeStep]


def program_functions(program: Program, before_step: Hook | None = None) -> list[Function]:
    """The kernels and their callers, ending with ENTRY.

    `before_step` may record code that runs before each step, and once more after the last.
    """
    items: list[_Item] = []
    for number, calls in enumerate([*program.calls, ()]):
        items += [_BeforeStep(before_step, number), *calls] if before_step else calls
    parts: list[Function] = []
    entry = _Part(program, parts, Builder(ENTRY, exported=True)).filled(items)
    return [*program.kernels.values(), *parts, entry]


class _Part:
    def __init__(self, program: Program, parts: list[Function], builder: Builder) -> None:
        self.program = program
        self.parts = parts
        self.f = builder
        self.table = Pointer(builder.parameter("table", I64.pointer))
        self.counters: dict[Symbol, Value] = {}

    def filled(self, items: Sequence[_Item]) -> Function:
        self.sequence(items)
        self.f.return_(0)
        return self.f.function

    def sequence(self, items: Sequence[_Item]) -> None:
        if len(items) <= _CALLS_PER_PART or self.counters:
            for item in items:
                self.record(item)
            return
        for first in range(0, len(items), _CALLS_PER_PART):
            part = _Part(self.program, self.parts, Builder("part"))
            function = part.filled(items[first : first + _CALLS_PER_PART])
            function.name = f"part_{len(self.parts)}"
            self.parts.append(function)
            status = self.f.call(function.name, I32, self.table.value)
            with self.f.when(status.not_equal(0)):
                self.f.return_(status)

    def record(self, item: _Item) -> None:
        f = self.f
        if isinstance(item, _BeforeStep):
            item.hook(f, self.table, item.number)
        elif isinstance(item, Repeat):
            with f.loop(0, compute_dim(item.count, self.value_of)) as turn:
                self.counters[item.counter] = f.index(turn)
                self.sequence(item.body)
                del self.counters[item.counter]
        elif isinstance(item, Branch):
            with f.when(self.call(item.condition).not_equal(0)):
                self.sequence(item.then)
            with f.otherwise():
                self.sequence(item.otherwise)
        elif isinstance(item, While):
            self.loop(item)
        elif item.sharing:
            self.share(item, item.sharing)
        else:
            status = self.call(item)
            if item.fault is not None:
                with f.when(status.not_equal(0)):
                    f.return_(item.fault + 1)

    def loop(self, loop: While[Call | _BeforeStep]) -> None:
        def holds() -> Value:
            self.sequence(loop.test)
            return self.call(loop.condition).not_equal(0)

        f, worked = self.f, self.table + self.program.manifest.work_slot
        with f.while_(holds):
            self.sequence(loop.body)
            total = worked.load() + min(loop.work, _WORK_BETWEEN_POLLS)
            worked.store(total)
            with f.when(total >= _WORK_BETWEEN_POLLS):
                worked.store(0)
                with f.when(f.call(POLL, I32).not_equal(0)):
                    f.return_(INTERRUPTED)

    def share(self, call: Call, sharing: ParallelCall) -> None:
        """Hands the pool a function that makes the call for some rows."""
        job = _Part(self.program, self.parts, Builder(f"job_{sharing.number}"))
        start, stop, thread = (job.f.parameter(name, INDEX) for name in ("start", "stop", "thread"))
        own = [0 if s == 0 else thread * compute_dim(s, job.value_of) for s in sharing.strides]
        job.f.return_(job.invoke(call, [start, stop], own))
        self.parts.append(job.f.function)
        f, words = self.f, self.table + self.program.manifest.first_pool_slot
        function, pool = ((words + n).to(U8.pointer).load() for n in range(POOL_SLOTS))
        context, address = words + POOL_SLOTS + sharing.number, f.address_of(job.f.function.name)
        numbers = map(
            f.index,
            (
                compute_dim(call.rows, self.value_of),
                sharing.grain,
                sharing.threads,
                sharing.shortest,
            ),
        )
        f.call_through(function, I32, pool, context.value, address, self.table.value, *numbers)

    def value_of(self, symbol: Symbol) -> Value:
        if symbol in self.counters:
            return self.counters[symbol]
        manifest = self.program.manifest
        word = self.table + manifest.first_symbol_slot + manifest.symbols.index(symbol)
        return word.load().to(INDEX)

    def call(self, call: Call | _BeforeStep) -> Value:
        assert isinstance(call, Call)
        rows = [self.f.index(compute_dim(row, self.value_of)) for row in (call.start, call.rows)]
        return self.invoke(call, rows, [0] * len(call.buffers))

    def invoke(self, call: Call, rows: Sequence[Value], moves: Sequence[Index]) -> Value:
        f, program = self.f, self.program
        buffers = []
        parameters = program.kernels[call.function].parameters
        for (tensor, offset), move, parameter in zip(call.buffers, moves, parameters, strict=False):
            assert parameter.type.pointee is not None
            address = Pointer((self.table + program.slots[tensor]).to(U8.pointer).load())
            address += compute_dim(offset, self.value_of) + move
            buffers.append(address.to(parameter.type.pointee).value)
        fault = self.table + program.manifest.first_fault_slot
        extras = [
            self.value_of(symbol) if symbol else fault.value for symbol in call.extra_arguments
        ]
        return f.call(call.function, I32, *buffers, *rows, *extras)
