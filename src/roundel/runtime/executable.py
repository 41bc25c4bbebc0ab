"""Loads a program's machine code into this process, and binds it to an arena for each shape."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.compiler.memory.greedy import plan_arena
from roundel.compiler.program import Manifest, Port
from roundel.errors import InputError, RoundelError
from roundel.ir import Array, Symbol
from roundel.ir.dims import evaluate, from_terms, terms_of
from roundel.ir.locks import importing
from roundel.ir.state import State
from roundel.runtime.cpython_builtin import BUILTIN, PYTHON_IMPORTS, make_builtin
from roundel.runtime.jit import Library

Shapes = tuple[tuple[int, ...], ...]
Runner = Callable[..., list[Array]]

#: Reacquiring the GIL can take longer than a smaller program does.
_RELEASE_GIL_FROM_WORK = 20_000_000


def symbol_values(manifest: Manifest, shapes: Shapes) -> dict[Symbol, int] | None:
    """Returns the values of the symbols for these input shapes, or None if they do not match."""
    values: dict[Symbol, int] = {}
    for port, shape in zip(manifest.inputs, shapes, strict=True):
        if len(port.shape) != len(shape):
            return None
        for dim, size in zip(port.shape, shape, strict=True):
            if not isinstance(dim, int):
                values.setdefault(dim.terms[0][0][0], size)
            if evaluate(dim, values) != size:
                return None
    return values


def _changed_meanwhile(*_: object) -> list[Array]:
    raise InputError("an input was reshaped by another thread as the run began")


class Executable:
    def __init__(self, manifest: Manifest, code: Sequence[bytes], constants: memoryview) -> None:
        """Links the code. The constants must be aligned, since they are used in place."""
        self.manifest = manifest
        self._library = Library(code, [BUILTIN], PYTHON_IMPORTS)
        self._constants = np.frombuffer(constants, np.uint8)
        self._work = from_terms(term for step in manifest.steps for term in terms_of(step.work))

    def table(
        self, values: Mapping[Symbol, int], state: State, spare_slots: int = 0
    ) -> tuple[Array, Array]:
        """Plans and allocates an arena, and returns the program's table of slots and the arena."""
        manifest = self.manifest
        offsets, size = plan_arena(
            manifest.temporaries, values, parallel=manifest.parallel_calls > 0
        )
        arena = aligned_bytes(size)
        constants, temporaries = self._constants.ctypes.data, arena.ctypes.data
        slots = [0] * (len(manifest.inputs) + len(manifest.outputs))
        slots += [constants + offset for offset, _ in manifest.constants]
        for key, size, fill, start in manifest.variables:
            initial = fill if start is None else self._constants[start : start + size].copy()
            slots.append(state.buffer(key, size, initial).ctypes.data)
        slots += [temporaries + offset for offset in offsets]
        slots += [values[symbol] for symbol in manifest.symbols]
        if manifest.parallel_calls:
            with importing():
                from roundel.runtime.thread_pool import pool_addresses

            slots += [*[0] * (manifest.first_pool_slot - len(slots)), *pool_addresses()]
        slots += [0] * (manifest.table_slots + spare_slots - len(slots))
        return np.array(slots, np.int64), arena

    def runner(
        self,
        values: Mapping[Symbol, int],
        state: State,
        fallback: Runner = _changed_meanwhile,
        memory: tuple[Array, Array] | None = None,
    ) -> Runner:
        """Returns a function that runs one set of shapes, with an arena of its own.

        It passes to `fallback` any call with other arguments, or that comes while it is running.
        """
        manifest = self.manifest
        table, arena = memory or self.table(values, state)

        def array_types(ports: Sequence[Port]) -> list[tuple[tuple[int, ...], np.dtype]]:
            return [(tuple(evaluate(d, values) for d in p.shape), p.dtype.numpy) for p in ports]

        work = evaluate(self._work, values)
        return make_builtin(
            self._library.address(BUILTIN),
            table,
            array_types(manifest.inputs),
            array_types(manifest.outputs),
            releases_gil=manifest.loops or work >= _RELEASE_GIL_FROM_WORK,
            fallback=fallback,
            fault_for=partial(_fault, manifest, table),
            keep_alive=(self, arena, state),
        )


def _fault(manifest: Manifest, table: Array, status: int) -> RoundelError:
    # The operators are slow to import, and a cached program needs them only now.
    with importing():
        from roundel.ops.core.faults import Fault

    label, *fields = manifest.faults[status - 1]
    error = Fault(*fields).error(
        *table[manifest.first_fault_slot : manifest.first_pool_slot].tolist()
    )
    error.places.append(label)
    return error
