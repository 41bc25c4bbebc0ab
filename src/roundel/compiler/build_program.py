"""Generates each distinct kernel once, and gives every buffer its word in the table."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundel.compiler.lower import LoweredStep, Nested
from roundel.compiler.memory.allocation import aligned_bytes
from roundel.compiler.memory.arena import is_in_arena
from roundel.compiler.memory.buffer_assignment import Placement
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.program import (
    ALIGNMENT,
    Call,
    Manifest,
    ParallelCall,
    Port,
    Program,
    StateBuffer,
    StepInfo,
    Temporary,
)
from roundel.ir import Dim, Tensor
from roundel.ir.dims import product, size_hint, symbols_in
from roundel.kernels.control import Branch, Failing, Part, Repeat, Tree, While
from roundel.kernels.kernel import Generated, Kernel, abstract, generate
from roundel.lang.targets import Target

#: In the units of `StepInfo.work`. Beyond this, the time that a call takes decides.
MIN_PARALLEL_WORK = 20_000
_LONG_PROGRAM_WORK = 25_000_000
_MANY_MACS_EACH = 100


def build_program(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    steps: Sequence[LoweredStep],
    placement: Placement,
    target: Target,
    *,
    in_place: bool = True,
) -> Program:
    """With `in_place`, a step's output may share the word of an input that is done with."""
    lifetimes = Liveness(steps)
    # What one kernel alone touches is its scratch, of which each thread needs its own.
    private = {
        tensor: _padded(placement.size_in_bytes(tensor))
        for tensor in lifetimes.of.keys() - {*inputs, *outputs}
        if lifetimes.users[tensor] == 1 and is_in_arena(tensor) and target.options.threads > 1
    }
    is_long = sum(size_hint(lowered.info.work) for lowered in steps) >= _LONG_PROGRAM_WORK
    walk = _Calls(target, private, is_long)
    calls = tuple(walk.of([step], "") for step in steps)
    words = {tensor: word for word, tensor in enumerate((*inputs, *outputs))}
    block = _Block(target.options.alignment)
    constants, variables = [], []
    for tensor in lifetimes.of:
        if tensor not in words and tensor.is_constant:
            words[tensor] = len(words)
            constants.append((block.reserve(tensor), tensor.size_in_bytes))
    for tensor in (tensor for tensor in lifetimes.of if tensor.is_variable):
        words[tensor] = len(words)
        initial = tensor.initial_bytes
        if isinstance(initial, int):
            fill, start = initial, None
        else:
            fill, start = 0, block.reserve(Tensor.constant("", initial))
        variables.append(StateBuffer(tensor.state_key, tensor.size_in_bytes, fill, start))

    first_temporary = len(words)
    temporaries: list[Temporary] = []
    for tensor, (first, last) in lifetimes.of.items():
        if tensor in words:
            continue
        size = (
            private[tensor] * target.options.threads
            if tensor in private
            else placement.size_in_bytes(tensor)
        )
        for replaced in (
            lifetimes.overwritable.get(tensor, ()) if in_place and tensor not in private else ()
        ):
            number = words.get(replaced, -1) - first_temporary
            if number >= 0 and temporaries[number][::2] == (size, first):
                temporaries[number] = temporaries[number]._replace(last=last)
                break
        else:
            number = len(temporaries)
            temporaries.append(Temporary(size, first, last))
        words[tensor] = first_temporary + number

    manifest = Manifest(
        tuple(map(Port.of, inputs)),
        tuple(map(Port.of, outputs)),
        tuple(constants),
        tuple(variables),
        tuple(temporaries),
        tuple(sorted(symbols_in(dim for tensor in inputs for dim in tensor.shape))),
        tuple(lowered.info for lowered in steps),
        tuple(walk.faults),
        walk.loops,
        walk.parallel_calls,
    )
    kernels = {function.name: function for function, _ in walk.generated.values()}
    keys = {function.name: key for key, (function, _) in walk.generated.items()}
    return Program(manifest, block.filled(), kernels, calls, words, keys)


def _shortest_shared(step: StepInfo, in_long_program: bool) -> int | None:
    """The nanoseconds from which the step's calls pay to be shared, if they ever may."""
    if isinstance(step.work, int) and step.work < MIN_PARALLEL_WORK:
        return None
    if in_long_program:
        # Its inputs are in several cores' caches already.
        return 1_000
    # Otherwise every result may have to cross between cores, which only much work makes up for.
    is_dense = size_hint(step.macs) >= _MANY_MACS_EACH * size_hint(product(step.output.shape))
    return 5_000 if is_dense else 20_000


def _padded(size: Dim) -> Dim:
    """So that no two threads write to one cache line."""
    return aligned(size) if isinstance(size, int) else size + ALIGNMENT


class _Block:
    """The constants, which are written once, to where they will be read from."""

    def __init__(self, alignment: int) -> None:
        self._alignment, self._size = alignment, 0
        self._starts: list[tuple[Tensor, int]] = []

    def reserve(self, constant: Tensor) -> int:
        start = self._size
        self._starts.append((constant, start))
        self._size = aligned(start + constant.size_in_bytes, self._alignment)
        return start

    def filled(self) -> memoryview:
        block = aligned_bytes(self._size)
        for constant, start in self._starts:
            for piece in constant.chunks():
                stored = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
                block[start : start + stored.size] = stored
                start += stored.size
        return block.data.toreadonly()


class _Calls:
    def __init__(self, target: Target, private: Mapping[Tensor, Dim], is_long: bool) -> None:
        self.target, self._private, self._is_long = target, private, is_long
        self.parallel_calls = 0
        self.generated: dict[Kernel, Generated] = {}
        self.faults: list[tuple[str, str, str]] = []
        self.loops = False

    def of(
        self, actions: Sequence[Nested], label: str, *, shortest: int | None = None
    ) -> list[Tree[Call]]:
        calls: list[Tree[Call]] = []
        for action in actions:
            if isinstance(action, LoweredStep):
                least = _shortest_shared(action.info, self._is_long)
                calls += self.of(action.actions, action.info.label, shortest=least)
            elif isinstance(action, Repeat):
                calls.append(Repeat(action.counter, action.count, self.of(action.body, label)))
            elif isinstance(action, Branch):
                condition = self._call(action.condition, label)
                arms = (self.of(arm, label) for arm in (action.then, action.otherwise))
                calls.append(Branch(condition, *arms))
            elif isinstance(action, While):
                self.loops = True
                test, condition = self.of(action.test, label), self._call(action.condition, label)
                calls.append(While(test, condition, self.of(action.body, label), action.work))
            elif shortest and isinstance(action, Kernel):
                calls.append(self._shared(self._call(action, label), action.grain, shortest))
            else:
                calls.append(self._call(action, label))
        return calls

    def _shared(self, call: Call, grain: int, shortest: int) -> Call:
        if self.target.options.threads == 1 or call.rows == 1:
            return call
        strides = tuple(self._private.get(tensor, 0) for tensor, _ in call.buffers)
        self.parallel_calls += 1
        return call._replace(
            sharing=ParallelCall(
                self.parallel_calls - 1, grain, self.target.options.threads, shortest, strides
            )
        )

    def _call(self, action: Kernel | Failing | Part | LoweredStep, label: str) -> Call:
        if isinstance(action, Part):
            whole = self._call(action.kernel, label)
            homes = ((action.homes.get(t, (t, 0)), offset) for t, offset in whole.buffers)
            buffers = tuple((home, moved + offset) for (home, moved), offset in homes)
            return whole._replace(buffers=buffers, start=action.start, rows=action.stop)
        fault = None
        if isinstance(action, Failing):
            fault = len(self.faults)
            self.faults.append((label, *action.fault))
            action = action.kernel
        assert isinstance(action, Kernel)
        key, arguments = abstract(action)
        if key not in self.generated:
            name = f"{type(key).__name__.lstrip('_')}_{len(self.generated)}"
            self.generated[key] = generate(key, name, self.target)
        function, extras = self.generated[key]
        assert fault is not None or None not in extras, f"{function.name} can fail"
        return Call(function.name, tuple(arguments), key.rows, extras, fault)
