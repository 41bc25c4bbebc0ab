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


class CrossCompiler:
    """Compiles for one instruction set, and reuses the kernels that its programs have in common.

    Most are the same for each number of threads.
    """

    def __init__(self, isa: Isa, platform: Platform) -> None:
        self._isa, self._platform = isa, platform
        #: Object files, by their LLVM IR.
        self._objects: dict[str, bytes] = {}

    def program_code(self, program: Program) -> bytes:
        """Returns a program's code, whose table has one more slot: a trace's address, or 0."""

        def before_step(builder: Builder, table: Pointer, step: int) -> None:
            trace = (table + program.manifest.table_slots).to(I64.pointer).load()
            with builder.when(trace.not_equal(0)):
                read_clock(builder, Pointer(trace) + CLOCK_WORDS * step)

        modules = program_modules(program, before_step, one_per_kernel=True)
        return self._linked(modules, [PREPARE, ENTRY])

    def support_code(self) -> bytes:
        """Returns the code of the conversions to and from float32, and of the thread pool."""
        functions, platform = conversion_functions(self._isa), self._platform
        if platform.has_threads:
            functions += pool_functions(platform.architecture, can_yield=True, in_python=False)
        exports = [function.name for function in functions if function.exported]
        return self._linked([functions], exports)

    def _linked(self, modules: Sequence[Sequence[Function]], exports: Sequence[str]) -> bytes:
        isa = replace(self._isa, triple=self._platform.triple)
        sources = [print_llvm(module, isa) for module in modules]
        new = [source for source in sources if source not in self._objects]
        objects = compile_objects([partial(str, source) for source in new], isa, cross=True)
        self._objects.update(zip(new, objects, strict=True))
        return self._platform.link([self._objects[source] for source in sources], exports)
