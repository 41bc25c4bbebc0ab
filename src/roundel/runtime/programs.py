"""Finds a graph's programs in the code cache, and compiles those that are not there."""

from collections.abc import Callable
from functools import cache as once
from typing import NamedTuple

from roundel.compiler.manifest_json import from_json, to_json
from roundel.compiler.program import Program
from roundel.ir.locks import importing
from roundel.runtime.code_cache import blobs, cache
from roundel.runtime.cpython_builtin import BUILTIN
from roundel.runtime.executable import Executable
from roundel.runtime.host import LazyTarget, machine_code_key
from roundel.runtime.lazy_graph import GraphPart, Interface, LazyGraph
from roundel.runtime.library import prelink

#: Keeps a vector load that begins in the last constant inside the mapping.
_PADDING_BYTES = 4096


class Loaded(NamedTuple):
    interface: Interface
    #: None if the compiler gave no program.
    executable: Executable | None


def load_or_compile(
    subject: LazyGraph | GraphPart,
    target: LazyTarget,
    variant: object,
    compile_program: Callable[[], Program | None],
    *,
    remember_failure: bool = True,
) -> Loaded:
    """Returns one of the subject's programs. `variant` tells it from the others in the cache."""
    options = target.name, target.threads, target.bf16, target.fp16, target.optimizes
    key = machine_code_key(subject.identity, *options, variant)
    if loaded := _load(key):
        return loaded
    with importing():
        from roundel.runtime.code_cache.compile_lock import compiling_alone
        from roundel.runtime.codegen.reclaim import reclaiming_memory

    with compiling_alone(key), reclaiming_memory():
        # Another process or thread may have compiled it while this one waited.
        if loaded := _load(key):
            return loaded
        program = compile_program()
        if program is None and not remember_failure:
            return Loaded(subject.interface, None)
        loaded = _store(key, subject, program, target)
        del program
        # The main program, which is compiled as a session opens, seldom needs another.
        if variant is None and loaded.executable and isinstance(subject, LazyGraph):
            subject.release()
        return loaded


def _load(key: str) -> Loaded | None:
    """An entry is the description, the code, the name of the weights' blob or else the weights."""
    if not (stored := cache.load(key)):
        return None
    description, *code, blob, inline = stored
    constants = blobs.load(bytes(blob).decode()) if blob else inline
    if constants is None:
        return None
    interface, manifest = from_json(bytes(description))
    executable = manifest and Executable(manifest, list(map(bytes, code)), constants)
    return Loaded(Interface(*interface), executable)


def _store(
    key: str, subject: LazyGraph | GraphPart, program: Program | None, target: LazyTarget
) -> Loaded:
    with importing():
        from roundel.runtime.codegen.build import object_code

    fields = tuple(vars(subject.interface).values())
    description = to_json((fields, program and program.manifest)).encode()
    if program is None:
        cache.store(key, [description, b"", b""])
        return Loaded(subject.interface, None)

    @once
    def stored_weights() -> tuple[str, memoryview]:
        """Returns the name of their blob, if they get one, and the weights."""
        packed = program.write_constants()
        is_wanted = len(packed) >= blobs.MIN_BYTES and target.caches_weights
        # This process shares the mapping too, so its own copy is freed while LLVM still works.
        return (is_wanted and blobs.store([packed, bytes(_PADDING_BYTES)])) or ("", packed)

    objects = object_code(
        program, target.resolved, meanwhile=stored_weights, optimize=target.optimizes
    )
    code = prelink(objects, [BUILTIN])
    name, constants = stored_weights()
    if len(constants) < blobs.MIN_BYTES:
        cache.store(key, [description, *code, b"", constants])
    elif name:
        cache.store(key, [description, *code, name.encode(), b""])
    return Loaded(subject.interface, Executable(program.manifest, code, constants))
