"""Compiles a program to object files. Nothing imports this when the code cache has them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from roundel.compiler.entry import ENTRY, POLL, Hook, program_functions
from roundel.compiler.prepare import PREPARE, prepare_function
from roundel.compiler.program import Program
from roundel.compiler.table_code import RESERVE
from roundel.lang import Builder, Function, Pointer
from roundel.lang.print_llvm import print_llvm
from roundel.lang.syntax import walk
from roundel.lang.targets import TARGETS, Target
from roundel.runtime.clock import CLOCK_WORDS, read_clock
from roundel.runtime.codegen import jit
from roundel.runtime.codegen.builtin_code import builtin_function, python_call, signal_check
from roundel.runtime.codegen.jit import compile_objects
from roundel.runtime.codegen.linker import link_image
from roundel.runtime.cpython_builtin import BUILTIN

#: LLVM takes some tens of milliseconds over this many, against a few to set a module up.
_STATEMENTS_PER_MODULE = 2_000


def _portable_object(*functions: Function) -> bytes:
    return jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)


@cache
def _python_binding() -> bytes:
    builtin = builtin_function(PREPARE, ENTRY)
    return _portable_object(signal_check(POLL), python_call(RESERVE), builtin)


def binding_images() -> list[bytes]:
    """Returns the Python binding for code that is linked already: the builtin and its callbacks."""
    return [
        link_image([_portable_object(builtin_function(PREPARE, ENTRY))], [BUILTIN]),
        link_image([_portable_object(signal_check(POLL), python_call(RESERVE))], [POLL, RESERVE]),
    ]


def object_code(
    program: Program,
    target: Target,
    *,
    timed: bool = False,
    meanwhile: Callable[[], object] | None = None,
    optimize: bool = True,
) -> list[bytes]:
    """Returns the object files of the program and of its Python binding.

    If `timed`, the clock is read around each step, into slots that follow the table.
    This thread calls `meanwhile` while other cores, if there are any, begin to compile.
    """

    def before_step(builder: Builder, table: Pointer, step: int) -> None:
        for reading in (step, step + 1) if step == len(program.calls) else (step,):
            read_clock(builder, table + program.manifest.table_slots + CLOCK_WORDS * reading)

    modules = program_modules(program, before_step if timed else None)
    sources = [partial(print_llvm, module, target.isa) for module in modules]
    return [*compile_objects(sources, target.isa, meanwhile, optimize), _python_binding()]


def program_modules(
    program: Program, before_step: Hook | None, *, one_per_kernel: bool = False
) -> list[list[Function]]:
    """Returns all the functions of a program, in modules."""
    functions = program_functions(program, before_step)
    functions.append(prepare_function(program))
    kernels = [function for function in functions if function.name in program.kernels]
    callers = [function for function in functions if function.name not in program.kernels]
    return _split_into_modules(kernels, callers, 0 if one_per_kernel else _STATEMENTS_PER_MODULE)


def _split_into_modules(
    kernels: Sequence[Function], callers: Sequence[Function], statements: int
) -> list[list[Function]]:
    """Returns modules of about so many statements, to compile in parallel, the largest first.

    The split does not depend on the number of cores, so neither does the code. The callers stay
    together, since they refer to each other.
    """
    modules: list[list[Function]] = [list(callers)]
    sizes = [sum(map(_size, callers))]
    for kernel in kernels:
        if sizes[-1] >= statements:
            modules.append([])
            sizes.append(0)
        modules[-1].append(kernel if len(modules) == 1 else replace(kernel, exported=True))
        sizes[-1] += _size(kernel)
    return [module for _, module in sorted(zip(sizes, modules, strict=True), key=lambda x: -x[0])]


def _size(function: Function) -> int:
    return sum(1 for _ in walk(function.body))
