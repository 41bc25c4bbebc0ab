"""Compiles LLVM IR to machine code with llvmlite, and links it into this process with ORC JIT."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

from llvmlite import binding as llvm

from roundel.ir.locks import ForkSafeLock, compiling
from roundel.lang.targets.base import PORTABLE, Isa
from roundel.runtime.codegen.parallel import parallel_map
from roundel.runtime.host import require_jit_support

_ON_WINDOWS = sys.platform == "win32"
#: Whether LLVM checks each module's IR. Only a fault in Roundel can fail that, so tests set this.
VERIFIES_MODULES = False

# A child that was forked while another thread held LLVM's own lock could never take it.
_lock = ForkSafeLock(wait_seconds=inf)


# Registering a target is not safe while another thread is generating code, so it is done once.
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _process_triple() -> str:
    """Returns this process's triple, but with ELF on Windows: LLVM links it more reliably."""
    return str(llvm.get_process_triple()) + ("-elf" if _ON_WINDOWS else "")


def _machine(isa: Isa, *, cross: bool = False, optimize: bool = True) -> Any:
    triple = isa.triple if cross and isa.triple else _process_triple()
    # The CPU stays unnamed: a name would bring in instructions beyond the instruction set's.
    features = ",".join(f"+{name}" for name in (*isa.features, *isa.hint_features))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


def compile_object(source: str, isa: Isa, *, cross: bool = False) -> bytes:
    """Compiles LLVM IR to an object file, for this process or, if `cross`, for `isa.triple`.

    The source is vectorized already, so it needs few of LLVM's passes.
    """
    if not cross:
        require_jit_support()
    with compiling():
        return _compile(source, isa, cross=cross)


def compile_objects(
    sources: Sequence[Callable[[], str]],
    isa: Isa,
    meanwhile: Callable[[], object] | None = None,
    optimize: bool = True,
    *,
    cross: bool = False,
) -> list[bytes]:
    """Prints and compiles modules like `compile_object`, on as many threads as there are cores."""
    if not cross:
        require_jit_support()
    # A fork waits for this thread, and this thread for the others.
    with compiling():
        return parallel_map(
            lambda source: _compile(source(), isa, cross=cross, optimize=optimize),
            sources,
            meanwhile,
        )


def compile_assembly(source: str, isa: Isa, *, cross: bool = False) -> str:
    """Returns the code of `compile_object` as assembly text."""
    with compiling():
        return _compile(source, isa, cross=cross, as_text=True).decode()


def _compile(
    source: str, isa: Isa, *, cross: bool, as_text: bool = False, optimize: bool = True
) -> bytes:
    """Must delay forks until it returns, since LLVM's objects are freed then."""
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
        _machine(isa, cross=cross, optimize=optimize) as machine,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if VERIFIES_MODULES:
            module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        if optimize:
            passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        if as_text:
            return str(machine.emit_assembly(module)).encode()
        return _emit_object(machine, module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """Does what `machine.emit_object` does, but without llvmlite's global lock.

    This call is most of LLVM's time. LLVM allows it on several threads at once, provided that each
    has its own context and target machine.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


class Library:
    """Object files, linked and executable for as long as this lives."""

    def __init__(
        self, objects: Iterable[bytes], exports: Iterable[str], python_imports: Iterable[str] = ()
    ) -> None:
        linker = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            linker.add_object_img(code)
        for name in exports:
            linker.export_symbol(name)
        for name in python_imports:
            linker.import_symbol(name, _address(ctypes.pythonapi[name]))
        if _ON_WINDOWS:
            # Only its headers give the function the name that C does.
            linker.import_symbol("timespec_get", _address(ctypes.cdll.ucrtbase["_timespec64_get"]))
        with _lock.held():
            # One engine each, because a shared one never gives all of a library's memory back.
            engine = llvm.create_lljit_compiler(_machine(PORTABLE), use_jit_link=not _ON_WINDOWS)
            self._resources = linker.link(engine, "program")
        weakref.finalize(self, _unload, self._resources, engine).atexit = False

    def address(self, name: str) -> int:
        return int(self._resources[name])


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _unload(resources: Any, engine: Any) -> None:
    with _lock.held_at_once():
        resources.close()
        engine.close()
