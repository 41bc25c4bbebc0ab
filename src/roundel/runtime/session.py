"""Defines `Session`, a model that is compiled and ready to run."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from roundel.compiler.program import Port
from roundel.errors import OptionError
from roundel.formats.source import ModelFile
from roundel.ir import Array, Model
from roundel.ir.locks import compiling, importing, running
from roundel.ir.state import Saved, State
from roundel.runtime.calls import Caller
from roundel.runtime.code_cache.model_cache import remember
from roundel.runtime.host import LazyTarget, require_jit_support
from roundel.runtime.lazy_graph import LazyGraph
from roundel.runtime.native import NativeEngine

if TYPE_CHECKING:
    from roundel.formats.package.compiled import CompiledFile
    from roundel.runtime.packaged import PackageEngine

ENGINES = ("native", "reference")


class Session:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    signatures: tuple[str, ...]
    engine: str
    target: str | None
    threads: int

    def __init__(
        self,
        source: "Model | ModelFile | CompiledFile",
        *,
        threads: int = 1,
        engine: str = "native",
        target: str | None = None,
        float_io: bool = False,
        signature: str | None = None,
        state: State | None = None,
        bf16: bool = False,
        fp16: bool = False,
        seed: int = 0,
    ) -> None:
        if engine not in ENGINES:
            raise OptionError(
                f"there is no engine {engine!r}", remedy=f"choose {' or '.join(ENGINES)}"
            )
        if not isinstance(threads, int) or threads < 1:
            raise OptionError(f"threads is {threads!r}, but must be a whole number from 1 up")
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise OptionError(f"seed is {seed!r}, but must be a whole number from 0 below 2**64")
        if engine == "native":
            require_jit_support()
        self.engine, self._float_io = engine, bool(float_io)
        self._package: PackageEngine | None = None
        if isinstance(source, Model | ModelFile):
            with compiling():
                self._target = self._new_target(target, threads, bf16=bool(bf16), fp16=bool(fp16))
            self.target = self._target.name if engine == "native" else None
            self.threads = self._target.threads if engine == "native" else 1
            self._graph_for = partial(
                LazyGraph, source, float_io=self._float_io, for_compiler=engine == "native"
            )
        else:
            self._package = _package_engine(source, engine, target, threads, bf16=bf16, fp16=fp16)
            self.target, self.threads = self._package.instruction_set.name, self._package.threads
        self._state = state or State()
        if seed:
            self._state.seed(seed)
        options = {"threads": threads, "engine": engine, "target": target, "float_io": float_io}
        self._arguments = source, options | {"bf16": bf16, "fp16": fp16, "seed": seed}
        with compiling():
            self._open(signature)
            if engine == "native" and isinstance(source, ModelFile):
                remember(source)

    def _new_target(self, name: str | None, threads: int, **precision: bool) -> LazyTarget:
        return LazyTarget(name, threads, **precision)

    @property
    def fp16(self) -> bool:
        """Whether layers compute in float16, which must be asked for and needs an Armv8.2 CPU."""
        if self._package:
            return "fullfp16" in self._package.instruction_set.features
        wanted = self.engine == "native" and self._target.fp16
        return wanted and self._target.resolved.options.float16

    def __getstate__(self) -> tuple[object, ...]:
        """Pickles the model, options and variables. Unpickling compiles for the CPU at hand."""
        source, options = self._arguments
        model = source.model if isinstance(source, ModelFile) else source
        return model, options | {"signature": self._signature}, self._state.saved()

    def __setstate__(self, pickled: tuple[Model, dict[str, Any], Saved]) -> None:
        model, options, variables = pickled
        Session.__init__(self, model, **options)
        self._state.restore(variables)

    def _open(self, signature: str | None) -> None:
        self._signature = signature
        state = self._state
        if self._package:
            interface, run, runner = self._package.open(signature, state, float_io=self._float_io)
            self._caller = Caller(interface, run, state)
        elif self.engine == "native":
            native = NativeEngine(self._graph_for(signature=signature), self._target, state)
            interface, runner = native.open()
            self._caller = Caller(interface, native.run, state)
        else:
            lazy = self._graph_for(signature=signature)
            interface, runner = lazy.interface, None
            self._caller = Caller(interface, _interpreter(lazy, state), state)
        self.inputs, self.outputs = interface.inputs, interface.outputs
        self.signatures = interface.signatures
        self._siblings: dict[str, Self] = {}
        self._run: Callable[..., list[Array]] = self._caller.run
        if runner:
            self._run = runner.entry_point(fallback=self._caller.run)
            if interface.has_state:
                self._run = _locked(self._run, state)
        if type(self).run is Session.run:
            # Shadows the method, so that no Python runs between the caller and the machine code.
            vars(self)["run"] = self._run

    def run(self, /, *inputs: Any, **named: Any) -> list[Array]:
        """Runs the model on one array for each input, and returns a list of new arrays."""
        return self._run(*inputs, **named)

    def run_named(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, Array]:
        """Takes inputs by name, and gives the outputs by theirs."""
        names = [port.name for port in self.outputs]
        if len(set(names)) < len(names):
            raise OptionError("some of the model's outputs share a name", remedy="use run")
        given = [] if inputs is None else [inputs]
        return dict(zip(names, self._run(*given, **named), strict=True))

    def run_many(self, /, *stacks: Any, **named: Any) -> list[Array]:
        """Runs once for each entry of the inputs' first axis, in order, and stacks the outputs."""
        return self._caller.run_many(self._run, stacks, named)

    def signature(self, key: str) -> Self:
        """A session for one of the model's signatures, which shares this one's variables."""
        if key not in self._siblings:
            sibling = object.__new__(type(self))
            vars(sibling).update(vars(self))
            with compiling():
                sibling._open(key)
            self._siblings.setdefault(key, sibling)
        return self._siblings[key]

    def reset(self) -> None:
        """Puts every variable back as it was before the first run."""
        self._state.reset()


def _package_engine(
    file: "CompiledFile", engine: str, target: str | None, threads: int, *, bf16: bool, fp16: bool
) -> "PackageEngine":
    with importing():
        from roundel.runtime.packaged import PackageEngine

    if fp16:
        raise OptionError(
            f"{file.name} is a compiled package, whose arithmetic is fixed",
            remedy="leave out fp16 here, and give --fp16 to roundel compile",
        )
    if engine != "native" or bf16:
        option = "bf16" if bf16 else "the reference engine"
        raise OptionError(
            f"{option} needs a model, and {file.name} is a compiled package",
            remedy="open the model that it was compiled from",
        )
    return PackageEngine(file, target, threads)


def _locked(run: Callable[..., list[Array]], state: State) -> Callable[..., list[Array]]:
    locked = state.locked

    def run_alone(*inputs: object, **named: object) -> list[Array]:
        with locked():
            return run(*inputs, **named)

    return run_alone


def _interpreter(lazy: LazyGraph, state: State) -> Callable[[Sequence[Array]], list[Array]]:
    with importing():
        from roundel import reference

    unnamed: list[LazyGraph] = []

    @lru_cache
    def checked_for(shapes: tuple[tuple[int, ...], ...]) -> LazyGraph:
        other = lazy.without_axis_names(lazy.interface.inputs, shapes)
        if other and not unnamed:
            unnamed.append(other)
        chosen = unnamed[0] if other else lazy
        chosen.check_shapes(shapes)
        return chosen

    def run(arrays: Sequence[Array]) -> list[Array]:
        with running(), lazy.blaming_inputs():
            chosen = checked_for(tuple(array.shape for array in arrays))
            return reference.run(chosen.graph, arrays, state)

    return run
