"""Compiles a program to object files. Nothing imports this when the code cache has them."""

from functools import cache

from roundel.compiler.entry import ENTRY, POLL, program_functions
from roundel.compiler.prepare import PREPARE, prepare_function
from roundel.compiler.program import Program
from roundel.compiler.table_code import RESERVE
from roundel.lang import Builder, Pointer
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS, Target
from roundel.runtime import jit
from roundel.runtime.clock import CLOCK_WORDS, read_clock
from roundel.runtime.cpython_builtin import builtin_function, python_call, signal_check
from roundel.runtime.jit import compile_object


@cache
def _python_binding() -> bytes:
    functions = [signal_check(POLL), python_call(RESERVE), builtin_function(PREPARE, ENTRY)]
    return jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)


def object_code(program: Program, target: Target, *, timed: bool = False) -> list[bytes]:
    """Returns the object files of the program and of its Python binding.

    If `timed`, the clock is read around each step, into slots that follow the table.
    """

    def before_step(builder: Builder, table: Pointer, step: int) -> None:
        for reading in (step, step + 1) if step == len(program.calls) else (step,):
            read_clock(builder, table + program.manifest.table_slots + CLOCK_WORDS * reading)

    functions = program_functions(program, before_step if timed else None)
    functions.append(prepare_function(program))
    return [compile_object(print_llvm(functions, target.isa), target.isa), _python_binding()]
