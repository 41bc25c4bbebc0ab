"""Compiles LLVM IR to machine code with llvmlite, and links it into this process with ORC JIT."""

import ctypes
import sys
import weakref
from collections.abc import Iterable
from math import inf
from typing import Any

from llvmlite import binding as llvm

from roundel.ir.locks import ForkSafeLock
from roundel.lang.targets.base import PORTABLE, Isa
from roundel.runtime.host import require_jit_support

_ON_WINDOWS = sys.platform == "win32"

# A child that was forked while another thread held LLVM's own lock could never take it.
_lock = ForkSafeLock(wait_seconds=inf)


def _process_triple() -> str:
    """Returns this process's triple, but with ELF on Windows: LLVM links it more reliably."""
    return str(llvm.get_process_triple()) + ("-elf" if _ON_WINDOWS else "")


def _machine(isa: Isa, *, cross: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = isa.triple if cross and isa.triple else _process_triple()
    # The CPU stays unnamed: a name would bring in instructions beyond the instruction set's.
    features = ",".join(f"+{name}" for name in (*isa.features, *isa.hint_features))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
    )


def compile_object(source: str, isa: Isa, *, cross: bool = False) -> bytes:
    """Compiles LLVM IR to an object file, for this process or, if `cross`, for `isa.triple`.

    The source is vectorized already, so it needs few of LLVM's passes.
    """
    if not cross:
        require_jit_support()
    with _lock.held():
        return _compile(source, isa, cross=cross)


def compile_assembly(source: str, isa: Isa, *, cross: bool = False) -> str:
    """Returns the code of `compile_object` as assembly text."""
    with _lock.held():
        return _compile(source, isa, cross=cross, as_text=True).decode()


def _compile(source: str, isa: Isa, *, cross: bool, as_text: bool = False) -> bytes:
    """Needs the lock until it returns, since LLVM's objects are freed then."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(isa, cross=cross)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        if as_text:
            return str(machine.emit_assembly(module)).encode()
        return bytes(machine.emit_object(module))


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
