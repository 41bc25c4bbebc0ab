"""Loads a program as machine code in this process, and gives each running call its memory."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NoReturn

import numpy as np

from roundel.compiler.memory.allocation import address_of, aligned_bytes, recycled_bytes
from roundel.compiler.program import Block, Manifest, TableLayout
from roundel.errors import RoundelError
from roundel.ir import Array, Symbol
from roundel.ir.guards import Guard
from roundel.ir.locks import compiling, importing
from roundel.ir.state import State
from roundel.runtime.cpython_builtin import BUILTIN, PYTHON_IMPORTS, Builtin, BuiltinState, Handlers
from roundel.runtime.host import MOST_THREADS
from roundel.runtime.library import Library, load_library

#: Takes a guard that broke in the middle of a run, the symbols' values and the run's inputs.
OnBrokenGuard = Callable[[Guard, dict[Symbol, int], Sequence[Array]], list[Array]]


class LoadedProgram:
    """A program's machine code and constants, from the compiler or from a package."""

    def __init__(
        self, layout: TableLayout, library: Library, constants: memoryview, max_threads: int
    ) -> None:
        """The constants are aligned, and are used where they are."""
        self.layout, self.library, self._max_threads = layout, library, max_threads
        self._constants = np.frombuffer(constants, np.uint8)

    def fail(self, table: Array, number: int) -> NoReturn:
        """Raises the error of the fault with this number."""
        raise NotImplementedError

    def new_table(self, state: State, spare_slots: int = 0) -> Array:
        """Returns a table with the addresses of the constants, the variables and the threads."""
        manifest, constants = self.layout, self._constants.ctypes.data
        addresses = [constants + offset for offset, _ in manifest.constants]
        for key, size, fill, start in manifest.variables:
            initial = fill if start is None else self._constants[start : start + size].copy()
            addresses.append(state.buffer(key, size, initial).ctypes.data)
        table = np.zeros(manifest.table_slots + spare_slots, np.int64)
        first = len(manifest.inputs) + len(manifest.outputs)
        table[first : first + len(addresses)] = addresses
        if manifest.parallel_calls:
            with importing():
                from roundel.runtime.thread_pool import pool_addresses

            pool = *pool_addresses(), self._max_threads
            table[manifest.first_pool_slot :][: len(pool)] = pool
        return table


class Executable(LoadedProgram):
    def __init__(self, manifest: Manifest, code: Sequence[bytes], constants: memoryview) -> None:
        library = load_library(code, [BUILTIN], PYTHON_IMPORTS)
        super().__init__(manifest, library, constants, MOST_THREADS)
        self.manifest = manifest

    def fail(self, table: Array, number: int) -> NoReturn:
        raise _kernel_error(self.manifest, table, number)


class _Memory:
    """The arena and the other blocks of one table. Each grows to the most that a run has needed."""

    def __init__(self, manifest: TableLayout, table: Array) -> None:
        # Each run with a large output comes here twice, and NumPy is slow at single elements.
        slots = table.data[manifest.host_slot + 1 :]
        self._addresses, self._capacities, self._needed = (
            slots[field : len(Block) * manifest.block_count : len(Block)]
            for field in (Block.ADDRESS, Block.CAPACITY, Block.NEEDED)
        )
        self._blocks: dict[int, Array] = {}
        #: The size of each block that became an output, and has yet to be replaced.
        self._given_away: dict[int, int] = {}
        table[manifest.host_slot] = id(self)

    def __call__(self) -> None:
        for number, size in enumerate(self._needed):
            if size > self._capacities[number]:
                self._replace(number, size)

    def _replace(self, number: int, size: int) -> None:
        if self._release(number) is not None:
            # A block that has grown will likely grow again, and untouched pages cost nothing.
            size += size // 2
        last_size = self._given_away.pop(number, 0)
        block = recycled_bytes(last_size) if last_size >= size else aligned_bytes(size)
        self._blocks[number] = block
        self._addresses[number], self._capacities[number] = address_of(block), block.size

    def _release(self, number: int) -> Array | None:
        self._addresses[number] = self._capacities[number] = self._needed[number] = 0
        return self._blocks.pop(number, None)

    def take(self, address: int, size: int) -> Array:
        """Returns the first bytes of an output's block, which the program then no longer has."""
        number = self._addresses.tolist().index(address)
        block = self._blocks[number]
        if block.size > 2 * size:
            return block[:size].copy()
        # Only the next run asks for another block. If the caller has dropped this one by then, it
        # gets the same memory, which is still cached.
        self._given_away[number] = block.size
        self._release(number)
        return block[:size]


def _take_output(
    layout: TableLayout, table: Array, state: BuiltinState, memory: _Memory, *_: Array
) -> Array:
    number, shape = state.large_output(table)
    dtype = layout.outputs[number - len(layout.inputs)].dtype.numpy
    return np.ndarray(shape, dtype, memory.take(table.item(number), prod(shape) * dtype.itemsize))


class Runner:
    """One table with its memory, which serve one call at a time.

    A call that finds them busy goes on to another runner, so there are as many as have ever been
    needed at once.
    """

    def __init__(
        self,
        executable: LoadedProgram,
        state: State,
        on_refusal: Builtin,
        on_broken_guard: OnBrokenGuard | None = None,
        spare_slots: int = 0,
    ) -> None:
        manifest = executable.layout
        self.table = table = executable.new_table(state, spare_slots)
        self._address = executable.library.address(BUILTIN)
        self._state = BuiltinState(manifest, table)
        memory = _Memory(manifest, table)
        self._keeping = executable, state, table, memory
        self._take_output = partial(_take_output, manifest, table, self._state, memory)
        self._on_fault = partial(_handle_fault, executable, table, self._state, on_broken_guard)
        spare = _Spare(partial(Runner, executable, state, on_refusal, on_broken_guard))
        #: Takes contiguous arrays of the right types, and gives `on_refusal` those of other shapes.
        self.run = self._builtin(on_refusal, spare)

    def entry_point(self, fallback: Builtin) -> Builtin:
        """Returns a builtin for users, which gives `fallback` every call that it cannot take."""
        return self._builtin(fallback, fallback)

    def _builtin(self, mismatch: Builtin, busy: Builtin) -> Builtin:
        handlers = Handlers(mismatch, busy, self._on_fault, self._take_output)
        return self._state.make_builtin(self._address, handlers, self._keeping)


class _Spare:
    """A runner that is made when it is first called."""

    def __init__(self, create: Callable[[], Runner]) -> None:
        self._create = create
        self._run: Builtin | None = None

    def __call__(self, *arrays: Array) -> list[Array]:
        if self._run is None:
            with compiling():
                self._run = self._run or self._create().run
        return self._run(*arrays)


def _handle_fault(
    program: LoadedProgram,
    table: Array,
    state: BuiltinState,
    on_broken_guard: OnBrokenGuard | None,
    *arrays: Array,
) -> list[Array]:
    number, manifest = state.status - 1, program.layout
    if on_broken_guard and isinstance(manifest, Manifest) and number >= len(manifest.faults):
        values = {symbol: int(table[slot]) for symbol, slot in manifest.symbol_slots.items()}
        return on_broken_guard(manifest.run_guards[number - len(manifest.faults)], values, arrays)
    program.fail(table, number)


def _kernel_error(manifest: Manifest, table: Array, number: int) -> RoundelError:
    # The operators are slow to import, and a cached program needs them only now.
    with importing():
        from roundel.ops.core.faults import Fault

    label, *fields = manifest.faults[number]
    numbers = table[manifest.first_fault_slot : manifest.first_input_dim_slot].tolist()
    error = Fault(*fields).error(*numbers)
    error.places.append(label)
    return error
