"""Cross-compiles a package's programs and its support code, and links each into one piece."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from roundel.compiler.entry import ENTRY
from roundel.compiler.prepare import PREPARE
from roundel.compiler.program import Program
from roundel.deploy.platforms import Platform
from roundel.lang import I64, Builder, Function, Pointer
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets.base import Isa
from roundel.runtime.clock import CLOCK_WORDS, read_clock
from roundel.runtime.codegen.build import program_modules
from roundel.runtime.codegen.conversion_code import conversion_functions
from roundel.runtime.codegen.jit import compile_objects
from roundel.runtime.codegen.thread_pool_code import pool_functions


def program_code(program: Program, isa: Isa, platform: Platform) -> bytes:
    """Returns a program's code, whose table has one more slot: the address of a trace, or 0."""

    def before_step(builder: Builder, table: Pointer, step: int) -> None:
        trace = (table + program.manifest.table_slots).to(I64.pointer).load()
        with builder.when(trace.not_equal(0)):
            read_clock(builder, Pointer(trace) + CLOCK_WORDS * step)

    return _linked(program_modules(program, before_step), [PREPARE, ENTRY], isa, platform)


def support_code(isa: Isa, platform: Platform) -> bytes:
    """Returns the code of the conversions to and from float32, and of the thread pool."""
    functions = conversion_functions(isa)
    if platform.has_threads:
        functions += pool_functions(platform.architecture, can_yield=True, in_python=False)
    exports = [function.name for function in functions if function.exported]
    return _linked([functions], exports, isa, platform)


def _linked(
    modules: Sequence[Sequence[Function]], exports: Sequence[str], isa: Isa, platform: Platform
) -> bytes:
    isa = replace(isa, triple=platform.triple)
    sources = [partial(print_llvm, module, isa) for module in modules]
    return platform.link(compile_objects(sources, isa, cross=True), exports)
