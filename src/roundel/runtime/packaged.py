"""Runs a compiled package in this process, from the same records that the C library reads."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NoReturn

import numpy as np

from roundel.compiler.program import FAULT_SLOTS, Port, StateBuffer
from roundel.errors import InputError, OptionError, UnsupportedError
from roundel.formats.package.compiled import (
    CompiledFile,
    EntryPoint,
    InstructionSet,
    StoredPort,
    StoredProgram,
)
from roundel.ir import Array, DType, Symbol
from roundel.ir.dims import format_shape
from roundel.ir.locks import importing
from roundel.ir.state import State
from roundel.options import unknown_signature
from roundel.runtime import host
from roundel.runtime.code_cache import cache as code_cache
from roundel.runtime.cpython_builtin import BUILTIN, Builtin
from roundel.runtime.executable import LoadedProgram, Runner
from roundel.runtime.image import LoadedImage
from roundel.runtime.lazy_graph import Interface

_CONVERSION = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_int64,
    ctypes.c_void_p,
    ctypes.c_int32,
)


class PackageEngine:
    """A package's code for this CPU and for a number of threads."""

    def __init__(self, file: CompiledFile, target: str | None, threads: int) -> None:
        self._file = file
        if codes := file.custom_operators:
            raise UnsupportedError(
                f"{file.name} calls custom operators that only an application in C can define: "
                f"{', '.join(map(repr, codes))}",
                remedy="open the model itself, after roundel.register_operator",
            )
        self.instruction_set = _choose_instruction_set(file, target)
        counts = sorted({link.threads for link in self.instruction_set.programs})
        self.threads = min(host.usable_threads(threads), counts[-1])
        self._tuned_for = next(count for count in counts if count >= self.threads)
        with suppress(OSError):
            file.mapping.madvise(mmap.MADV_HUGEPAGE)

    def open(
        self, signature: str | None, state: State, *, float_io: bool
    ) -> tuple[Interface, Callable[[Sequence[Array]], list[Array]], Runner | None]:
        """Returns the interface, a function to run, and the runner that may be called directly."""
        entry = self._entry_point(signature)
        programs = [
            self._file.program(link)
            for link in self.instruction_set.programs
            if (link.graph, link.threads) == (entry.graph, self._tuned_for)
        ]
        runners: list[Runner] = []
        # Each program passes the shapes that it refuses on to the next.
        run: Builtin = partial(_refuse, runners, programs[-1])
        for program in reversed(programs):
            runners.append(Runner(_Packaged(self._file, entry, program, self.threads), state, run))
            run = runners[-1].run
        inputs, outputs = (
            tuple(_port(port, float_io) for port in side) for side in (entry.inputs, entry.outputs)
        )
        interface = Interface(
            inputs,
            outputs,
            tuple(port.alias for port in entry.inputs),
            tuple(other.key for other in self._file.index.entry_points[1:]),
            any(program.variables for program in programs),
        )
        if not float_io:
            return interface, lambda arrays: run(*arrays), runners[-1]
        convert = partial(_converted, LoadedImage(self._support(), _UNUSED_IMPORTS))

        def run_on_floats(arrays: Sequence[Array]) -> list[Array]:
            results = run(*map(convert, entry.inputs, arrays))
            return list(map(convert, entry.outputs, results))

        return interface, run_on_floats, None

    def _support(self) -> bytes:
        return bytes(self._file.read(self.instruction_set.support))

    def _entry_point(self, signature: str | None) -> EntryPoint:
        main, *signatures = self._file.index.entry_points
        for entry in signatures:
            if entry.key == signature:
                return entry
        if signature is not None:
            raise unknown_signature(signature, (entry.key for entry in signatures))
        return main


#: Python has its own thread pool, so the one beside the conversions never runs.
_UNUSED_IMPORTS = dict.fromkeys(("roundel_start_worker", "roundel_wait", "roundel_wake"), 0)


def _choose_instruction_set(file: CompiledFile, target: str | None) -> InstructionSet:
    here = host.platform_name()
    if file.index.platform != here:
        raise UnsupportedError(
            f"{file.name} is compiled for {file.index.platform}, and this is {here}",
            remedy="open the model itself, or compile it without --platform",
        )
    sets, wanted = file.index.instruction_sets, host.target_name(target)
    for one in sets:
        if wanted in ("host", one.name) and host.features().issuperset(one.features):
            return one
    which = "this CPU" if wanted == "host" else f"{wanted!r} on this CPU"
    raise OptionError(
        f"{file.name} has no code for {which}, but only for {', '.join(s.name for s in sets)}",
        remedy="compile it without --target",
    )


def _port(port: StoredPort, float_io: bool = False) -> Port:
    shape = tuple(size if size >= 0 else Symbol(name).dim for size, name in port.axes)
    if float_io and _converts(port):
        return Port(port.name, DType.FLOAT32, shape)
    return Port(port.name, DType(port.dtype), shape, port.scale or None, port.zero_point)


def _converts(port: StoredPort) -> bool:
    return bool(port.scale) and port.dtype in (DType.INT8, DType.UINT8, DType.INT16)


def _converted(support: LoadedImage, port: StoredPort, array: Array) -> Array:
    """Quantizes floats for a port, or dequantizes its integers."""
    if not _converts(port):
        return array
    is_float = array.dtype == np.float32
    result = np.empty(array.shape, port.dtype if is_float else np.float32)
    name = f"roundel_{'quantize' if is_float else 'dequantize'}_{port.dtype}"
    scale = ctypes.byref(ctypes.c_float(port.scale))
    arguments = array.ctypes.data, result.ctypes.data, array.size, scale, port.zero_point
    _CONVERSION(support.address(name))(*arguments)
    return result


def _refuse(runners: Sequence[Runner], last: StoredProgram, *arrays: Array) -> list[Array]:
    given = ", ".join(format_shape(array.shape) for array in arrays)
    reason = last.refusals[int(runners[0].table[last.first_fault_slot]) % len(last.refusals)]
    raise InputError(f"the model cannot take inputs of shape {given}: {reason}")


class _Layout:
    """A stored program, as a `TableLayout`."""

    def __init__(self, entry: EntryPoint, program: StoredProgram) -> None:
        self.inputs = tuple(map(_port, entry.inputs))
        self.outputs = tuple(map(_port, entry.outputs))
        self.data_sized_outputs = tuple(map(bool, program.data_sized_outputs))
        self.constants = tuple((blob.offset, blob.size) for blob in program.constants)
        self.variables = tuple(
            StateBuffer(key, size, fill, initial.offset if initial.size else None)
            for key, size, fill, initial in program.variables
        )
        self.table_slots, self.host_slot = program.table_slots, program.host_slot
        self.first_input_dim_slot = program.first_input_dim_slot
        self.total_work_slot, self.block_count = program.total_work_slot, program.block_count
        self.first_pool_slot = program.first_pool_slot
        self.parallel_calls = int(program.first_pool_slot > 0)


class _Packaged(LoadedProgram):
    def __init__(
        self, file: CompiledFile, entry: EntryPoint, program: StoredProgram, threads: int
    ) -> None:
        builtin, callbacks = _python_binding()
        self._program = program
        self._code = LoadedImage(bytes(file.read(program.code)), callbacks.exports)
        library = LoadedImage(builtin, self._code.exports)
        super().__init__(_Layout(entry, program), library, file.content, threads)

    def fail(self, table: Array, number: int) -> NoReturn:
        numbers = table[self._program.first_fault_slot :][:FAULT_SLOTS].tolist()
        raise InputError(self._program.faults[number].format(*numbers))


@cache
def _python_binding() -> tuple[bytes, LoadedImage]:
    """Returns the image of the builtin, and the loaded functions by which programs call Python."""
    key = host.machine_code_key(BUILTIN, "for packages")
    if not (images := list(map(bytes, code_cache.load(key, code_cache.MEMO) or ()))):
        with importing():
            from roundel.runtime.codegen.build import binding_images

        code_cache.store(key, images := binding_images(), code_cache.MEMO)
    return images[0], LoadedImage(images[1])
