"""Finds a graph's programs in the code cache, and compiles those that are not there."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from roundel.compiler.manifest_json import from_json, to_json
from roundel.compiler.program import Program
from roundel.ir.locks import importing
from roundel.lang.targets import Target
from roundel.runtime import cache
from roundel.runtime.executable import Executable
from roundel.runtime.lazy_graph import GraphPart, Interface, LazyGraph


class Loaded(NamedTuple):
    interface: Interface
    #: None if the compiler gave no program.
    executable: Executable | None


def load_or_compile(
    subject: LazyGraph | GraphPart,
    target: Target,
    variant: object,
    compile_program: Callable[[], Program | None],
    *,
    remember_failure: bool = True,
) -> Loaded:
    """Returns one of the subject's programs. `variant` tells it from the others in the cache."""
    options = target.options
    key = cache.make_key(
        subject.identity, target.isa.name, options.threads, options.bfloat16, variant
    )
    if stored := cache.load(key):
        description, *code, constants = stored
        interface, manifest = from_json(bytes(description))
        executable = manifest and Executable(manifest, list(map(bytes, code)), constants)
        return Loaded(Interface(*interface), executable)
    with _collector_paused():
        program = compile_program()
        if program is None and not remember_failure:
            return Loaded(subject.interface, None)
        return _store(key, subject, program, target)


def _store(
    key: str, subject: LazyGraph | GraphPart, program: Program | None, target: Target
) -> Loaded:
    with importing():
        from roundel.runtime.build import object_code

    fields = tuple(vars(subject.interface).values())
    description = to_json((fields, program and program.manifest)).encode()
    if program is None:
        cache.store(key, [description, b""])
        return Loaded(subject.interface, None)
    code = object_code(program, target)
    cache.store(key, [description, *code, program.constants])
    return Loaded(subject.interface, Executable(program.manifest, code, program.constants))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so collecting would add a third to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
