"""Builds a `Program` from lowered steps.

It generates each distinct kernel once, packs the constants into one block, and gives every buffer a
slot in the program's table.
"""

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

#: In the units of `StepInfo.work`. Above this, the measured time of a call decides.
MIN_PARALLEL_WORK = 20_000
_LONG_PROGRAM_WORK = 25_000_000
_DENSE_MACS_PER_OUTPUT = 100


def build_program(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    steps: Sequence[LoweredStep],
    placement: Placement,
    target: Target,
    *,
    in_place: bool = True,
) -> Program:
    """Returns the program. With `in_place`, an output may reuse the buffer of a dead input."""
    liveness = Liveness(steps)
    # A buffer that only one kernel touches is scratch, and each thread needs its own copy.
    scratch = {
        tensor: _padded(placement.size_in_bytes(tensor))
        for tensor in liveness.ranges.keys() - {*inputs, *outputs}
        if liveness.users[tensor] == 1 and is_in_arena(tensor) and target.options.threads > 1
    }
    is_long = sum(size_hint(lowered.info.work) for lowered in steps) >= _LONG_PROGRAM_WORK
    translator = _CallTranslator(target, scratch, is_long)
    calls = tuple(translator.translate([step], "") for step in steps)
    slots = {tensor: slot for slot, tensor in enumerate((*inputs, *outputs))}
    block = _ConstantBlock(target.options.alignment)
    constants, variables = [], []
    for tensor in liveness.ranges:
        if tensor not in slots and tensor.is_constant:
            slots[tensor] = len(slots)
            constants.append((block.reserve(tensor), tensor.size_in_bytes))
    for tensor in (tensor for tensor in liveness.ranges if tensor.is_variable):
        slots[tensor] = len(slots)
        initial = tensor.initial_bytes
        if isinstance(initial, int):
            fill, start = initial, None
        else:
            fill, start = 0, block.reserve(Tensor.constant("", initial))
        variables.append(StateBuffer(tensor.state_key, tensor.size_in_bytes, fill, start))

    first_temporary = len(slots)
    temporaries: list[Temporary] = []
    for tensor, (first, last) in liveness.ranges.items():
        if tensor in slots:
            continue
        size = (
            scratch[tensor] * target.options.threads
            if tensor in scratch
            else placement.size_in_bytes(tensor)
        )
        for replaced in (
            liveness.overwritable.get(tensor, ()) if in_place and tensor not in scratch else ()
        ):
            number = slots.get(replaced, -1) - first_temporary
            if (
                number >= 0
                and temporaries[number].size == size
                and temporaries[number].last == first
            ):
                temporaries[number] = temporaries[number]._replace(last=last)
                break
        else:
            number = len(temporaries)
            temporaries.append(Temporary(size, first, last))
        slots[tensor] = first_temporary + number

    manifest = Manifest(
        tuple(map(Port.of, inputs)),
        tuple(map(Port.of, outputs)),
        tuple(constants),
        tuple(variables),
        tuple(temporaries),
        tuple(sorted(symbols_in(dim for tensor in inputs for dim in tensor.shape))),
        tuple(lowered.info for lowered in steps),
        tuple(translator.faults),
        translator.loops,
        translator.parallel_calls,
    )
    kernels = {function.name: function for function, _ in translator.generated.values()}
    keys = {function.name: key for key, (function, _) in translator.generated.items()}
    return Program(manifest, block.write(), kernels, calls, slots, keys)


def _min_parallel_nanoseconds(step: StepInfo, in_long_program: bool) -> int | None:
    """Returns how long a call of the step must take to gain by threads, or None if none can."""
    if isinstance(step.work, int) and step.work < MIN_PARALLEL_WORK:
        return None
    if in_long_program:
        # Its inputs are in several cores' caches already.
        return 1_000
    # Otherwise every result may have to cross between cores, which only much work makes up for.
    outputs = size_hint(product(step.output.shape))
    is_dense = size_hint(step.macs) >= _DENSE_MACS_PER_OUTPUT * outputs
    return 5_000 if is_dense else 20_000


def _padded(size: Dim) -> Dim:
    """Pads per-thread scratch to prevent false sharing of cache lines."""
    return aligned(size) if isinstance(size, int) else size + ALIGNMENT


class _ConstantBlock:
    """Lays out the constants, then writes each straight to its final place.

    Low-bit weights are packed only at that point, a chunk at a time, so no second copy exists.
    """

    def __init__(self, alignment: int) -> None:
        self._alignment, self._size = alignment, 0
        self._starts: list[tuple[Tensor, int]] = []

    def reserve(self, constant: Tensor) -> int:
        start = self._size
        self._starts.append((constant, start))
        self._size = aligned(start + constant.size_in_bytes, self._alignment)
        return start

    def write(self) -> memoryview:
        block = aligned_bytes(self._size)
        for constant, start in self._starts:
            for piece in constant.chunks():
                stored = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
                block[start : start + stored.size] = stored
                start += stored.size
        return block.data.toreadonly()


class _CallTranslator:
    """Turns kernels into calls, and generates the code of each kernel that is new."""

    def __init__(self, target: Target, scratch: Mapping[Tensor, Dim], is_long: bool) -> None:
        self.target, self._scratch, self._is_long = target, scratch, is_long
        self.parallel_calls = 0
        self.generated: dict[Kernel, Generated] = {}
        self.faults: list[tuple[str, str, str]] = []
        self.loops = False

    def translate(
        self, actions: Sequence[Nested], label: str, *, min_nanoseconds: int | None = None
    ) -> list[Tree[Call]]:
        calls: list[Tree[Call]] = []
        for action in actions:
            if isinstance(action, LoweredStep):
                threshold = _min_parallel_nanoseconds(action.info, self._is_long)
                calls += self.translate(
                    action.actions, action.info.label, min_nanoseconds=threshold
                )
            elif isinstance(action, Repeat):
                calls.append(
                    Repeat(action.counter, action.count, self.translate(action.body, label))
                )
            elif isinstance(action, Branch):
                condition = self._call(action.condition, label)
                arms = (self.translate(arm, label) for arm in (action.then, action.otherwise))
                calls.append(Branch(condition, *arms))
            elif isinstance(action, While):
                self.loops = True
                test = self.translate(action.test, label)
                condition = self._call(action.condition, label)
                calls.append(
                    While(test, condition, self.translate(action.body, label), action.work)
                )
            elif min_nanoseconds and isinstance(action, Kernel):
                calls.append(
                    self._parallelize(self._call(action, label), action.grain, min_nanoseconds)
                )
            else:
                calls.append(self._call(action, label))
        return calls

    def _parallelize(self, call: Call, grain: int, min_nanoseconds: int) -> Call:
        if self.target.options.threads == 1 or call.rows == 1:
            return call
        strides = tuple(self._scratch.get(tensor, 0) for tensor, _ in call.buffers)
        self.parallel_calls += 1
        return call._replace(
            parallel=ParallelCall(
                self.parallel_calls - 1,
                grain,
                self.target.options.threads,
                min_nanoseconds,
                strides,
            )
        )

    def _call(self, action: Kernel | Failing | Part | LoweredStep, label: str) -> Call:
        if isinstance(action, Part):
            whole = self._call(action.kernel, label)
            buffers = []
            for tensor, offset in whole.buffers:
                storage, start = action.aliases.get(tensor, (tensor, 0))
                buffers.append((storage, start + offset))
            return whole._replace(buffers=tuple(buffers), start=action.start, rows=action.stop)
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
