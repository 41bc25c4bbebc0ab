"""Generates a program's entry function, which calls its kernels in order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from roundel.compiler.program import HOST_FAILED, POOL_SLOTS, Call, ParallelCall, Program
from roundel.compiler.shape_actions import Bind, Check, Load, Reserve, ShapeAction
from roundel.compiler.table_code import TableCode
from roundel.ir import Dim, Tensor
from roundel.ir.dims import terms_of
from roundel.kernels.control import Branch, Repeat, Tree, While
from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Index, Pointer, Value, minimum

ENTRY = "roundel_run"
#: Whoever links a program with a WHILE supplies this. A nonzero result ends the run.
POLL = "roundel_interrupted"
#: LLVM's time grows faster than a function's length, so long programs are cut into parts.
_CALLS_PER_PART = 64
#: So much work takes some tens of milliseconds, which bounds the delay of an interrupt.
_WORK_BETWEEN_POLLS = 200_000_000
#: A dimension with this many terms is worth computing from the previous such sum.
_LONG_SUM_TERMS = 8

Hook: TypeAlias = Callable[[Builder, Pointer, int], None]


class _BeforeStep(NamedTuple):
    hook: Hook
    number: int


_Leaf: TypeAlias = Call | ShapeAction | _BeforeStep
_Item: TypeAlias = Tree[_Leaf]


def program_functions(program: Program, before_step: Hook | None = None) -> list[Function]:
    """Returns the kernels and the functions that call them, ending with ENTRY.

    `before_step` may record code that runs before each step, and once more after the last.
    """
    items: list[_Item] = []
    for number, calls in enumerate([*program.calls, ()]):
        items += [_BeforeStep(before_step, number), *calls] if before_step else calls
    parts: list[Function] = []
    entry = _CallerEmitter(program, parts, Builder(ENTRY, exported=True))
    entry.emit_sequence(items)
    entry.store_output_shapes(data_dependent=True)
    entry.builder.return_(0)
    return [*program.kernels.values(), *parts, entry.builder.function]


class _CallerEmitter(TableCode):
    """Emits one function of calls: the entry, a part of a long one, or a job for threads."""

    def __init__(self, program: Program, parts: list[Function], builder: Builder) -> None:
        super().__init__(builder, program.manifest)
        self.program = program
        self.parts = parts
        #: The last long sum in this run of straight code, and its value.
        self._last_sum: tuple[Dim, Index] = (0, 0)

    def size(self, dim: Dim) -> Index:
        """Computes a long sum from the last one if it can, as the offsets of a concatenation.

        Otherwise the code would grow with the square of the number of pieces.
        """
        if len(terms_of(dim)) < _LONG_SUM_TERMS:
            return super().size(dim)
        last, value = self._last_sum
        is_near = len(terms_of(dim - last)) < len(terms_of(dim))
        value = value + super().size(dim - last) if is_near else super().size(dim)
        self._last_sum = dim, value
        return value

    def emit_function(self, items: Sequence[_Item]) -> Function:
        self.emit_sequence(items)
        self.builder.return_(0)
        return self.builder.function

    def emit_sequence(self, items: Sequence[_Item]) -> None:
        self._last_sum = 0, 0
        if len(items) <= _CALLS_PER_PART or self.counters:
            for item in items:
                self.emit_item(item)
                if not isinstance(item, Call | Check | Reserve):
                    self._last_sum = 0, 0
            self._last_sum = 0, 0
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
            count = item.count if isinstance(item.count, int) else self.index(item.count)
            with builder.loop(0, count) as iteration:
                self.counters[item.counter] = builder.index(iteration)
                self.emit_sequence(item.body)
                del self.counters[item.counter]
        elif isinstance(item, Branch):
            with builder.when(self.call(item.condition).not_equal(0)):
                self.emit_sequence(item.then)
            with builder.otherwise():
                self.emit_sequence(item.otherwise)
        elif isinstance(item, While):
            self.emit_while(item)
        elif isinstance(item, ShapeAction):
            self.emit_shape_action(item)
        elif item.parallel:
            self.emit_parallel(item, item.parallel)
        else:
            status = self.call(item)
            if item.fault is not None:
                with builder.when(status.not_equal(0)):
                    builder.return_(item.fault + 1)

    def emit_shape_action(self, action: ShapeAction) -> None:
        manifest = self.manifest
        if isinstance(action, Check):
            with self.builder.when(self.breaks(action.guard)):
                number = len(manifest.faults) + manifest.run_guards.index(action.guard)
                self.builder.return_(number + 1)
        elif isinstance(action, Bind):
            values = [(symbol, self.size(dim)) for symbol, dim in action.values]
            for symbol, value in values:
                self.store(manifest.symbol_slots[symbol], value)
        elif isinstance(action, Load):
            source = action.source
            element = self.address_of(source.buffer, source.offset * source.element.bytes)
            value = element.to(source.element).load()
            self.store(manifest.symbol_slots[action.symbol], value)
        else:
            assert isinstance(action, Reserve) and isinstance(action.buffer.buffer, Tensor)
            slot = self.program.slots[action.buffer.buffer]
            address = self.reserve(self.program.blocks[slot], self.size(action.size))
            (self.table + slot).store(address)

    def address_of(self, buffer: Tensor | int, offset: Dim) -> Pointer:
        assert isinstance(buffer, Tensor)
        start = (self.table + self.program.slots[buffer]).to(U8.pointer).load()
        return Pointer(start) + self.size(offset)

    def emit_while(self, loop: While[_Leaf]) -> None:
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
                    builder.return_(HOST_FAILED)

    def emit_parallel(self, call: Call, parallel: ParallelCall) -> None:
        """Emits a parallel-for: the thread pool gets a function that computes some of the rows."""
        job = _CallerEmitter(self.program, self.parts, Builder(f"job_{parallel.number}"))
        start, stop, thread = (
            job.builder.parameter(name, I64) for name in ("start", "stop", "thread")
        )
        scratch_offsets = [0 if s == 0 else thread * job.size(s) for s in parallel.strides]
        rows = [start.to(INDEX), stop.to(INDEX)]
        job.invoke(call, rows, scratch_offsets)
        if follower := parallel.follower:
            job.invoke(follower, rows, [0] * len(follower.buffers))
        job.builder.return_(0)
        self.parts.append(job.builder.function)
        builder, pool_slots = self.builder, self.table + self.program.manifest.first_pool_slot
        function, pool = ((pool_slots + n).to(U8.pointer).load() for n in (0, 1))
        threads = minimum((pool_slots + 2).load(), parallel.threads)
        call_time = pool_slots + POOL_SLOTS + parallel.number
        address = builder.address_of(job.builder.function.name)
        settings = self.size(call.rows), parallel.grain, threads, parallel.min_nanoseconds
        arguments = pool, call_time.value, address, self.table.value, *map(self.int64, settings)
        builder.call_through(function, I32, *arguments)

    def call(self, call: _Leaf) -> Value:
        assert isinstance(call, Call)
        rows = [self.index(row) for row in (call.start, call.rows)]
        return self.invoke(call, rows, [0] * len(call.buffers))

    def invoke(self, call: Call, rows: Sequence[Value], extra_offsets: Sequence[Index]) -> Value:
        builder, program = self.builder, self.program
        buffers = []
        parameters = program.kernels[call.function].parameters
        for (tensor, offset), extra, parameter in zip(
            call.buffers, extra_offsets, parameters, strict=False
        ):
            assert parameter.type.pointee is not None
            address = self.address_of(tensor, offset) + extra
            buffers.append(address.to(parameter.type.pointee).value)
        fault = self.table + program.manifest.first_fault_slot
        extras = [
            self.value_of(symbol).to(INDEX) if symbol else fault.value
            for symbol in call.extra_arguments
        ]
        return builder.call(call.function, I32, *buffers, *rows, *extras)
