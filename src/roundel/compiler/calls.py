"""Turns lowered actions into calls, and generates the code of each distinct kernel once."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from roundel.compiler.lower import LoweredStep, Nested
from roundel.compiler.program import Call, ParallelCall, StepInfo
from roundel.compiler.shape_actions import Check, Reserve, ShapeAction
from roundel.compiler.symbol_renaming import renamed, without_data_symbols
from roundel.compiler.thread_axes import divided_for_threads
from roundel.ir import Dim, Symbol, Tensor
from roundel.ir.dims import product, size_hint
from roundel.ir.guards import Guard
from roundel.kernels.control import Branch, Failing, Part, Repeat, Tree, While
from roundel.kernels.kernel import Generated, Kernel, abstract, generate
from roundel.kernels.layout import FillBorder
from roundel.kernels.view import View
from roundel.lang.targets import Target

#: In the units of `StepInfo.work`. Above this, the measured time of a call decides.
MIN_PARALLEL_WORK = 20_000
_DENSE_MACS_PER_OUTPUT = 100
_MANY_ELEMENTS = 8192

Calls: TypeAlias = list[Tree[Call | ShapeAction]]


def _min_parallel_nanoseconds(step: StepInfo, in_long_program: bool) -> int | None:
    """Returns how long a call of the step must take to gain by threads, or None if none can."""
    if isinstance(step.work, int) and step.work < MIN_PARALLEL_WORK:
        return None
    outputs = size_hint(product(step.output.shape))
    if in_long_program:
        # Its inputs are in several cores' caches already. One thread would have to fetch a large
        # tensor, and the others to fetch it back, which takes longer than the work on it.
        return 1 if outputs + size_hint(step.reduced_elements) >= _MANY_ELEMENTS else 1_000
    # Otherwise every result may have to cross between cores, which only much work makes up for.
    is_dense = size_hint(step.macs) >= _DENSE_MACS_PER_OUTPUT * outputs
    return 5_000 if is_dense else 20_000


def _with_follower(call: object, follower: Call) -> Call | None:
    """Returns one parallel call that makes both, if they have the same rows."""
    if not isinstance(call, Call) or not call.parallel or call.parallel.follower:
        return None
    joined = call._replace(parallel=call.parallel._replace(follower=follower))
    return joined if call.rows == follower.rows else None


class CallTranslator:
    """Translates actions to calls, and collects the kernels, faults and guards that they use.

    `scratch` has the size of each thread's copy of a buffer. `data_sized` has the size of each
    buffer that must be reserved in the run, before its first use.
    """

    def __init__(
        self,
        target: Target,
        scratch: Mapping[Tensor, Dim],
        data_sized: Mapping[Tensor, Dim],
        is_long: bool,
    ) -> None:
        self.target, self._scratch, self._is_long = target, scratch, is_long
        self._data_sized, self._unreserved = data_sized, dict(data_sized)
        self._reservations: list[Reserve] = []
        self.parallel_calls = 0
        self.generated: dict[Kernel, Generated] = {}
        #: For kernels that are equal but for their symbols, the first one seen and its symbols.
        self._representatives: dict[Hashable, tuple[Kernel, list[Symbol]]] = {}
        self.faults: list[tuple[str, str, str]] = []
        self.guards: dict[Guard, None] = {}
        self.loops = False

    def translate(
        self, actions: Sequence[Nested], label: str, *, min_nanoseconds: int | None = None
    ) -> Calls:
        calls: Calls = []
        for action in actions:
            if min_nanoseconds and isinstance(action, Kernel) and self.target.options.threads > 1:
                action = divided_for_threads(action, self.target)
            # The thread that wrote an image's rows has their cache lines, so it fills their border.
            may_follow = calls and isinstance(action, FillBorder)
            if may_follow and (joined := _with_follower(calls[-1], self._call(action, label))):
                calls[-1] = joined
                continue
            translated = self._translate(action, label, min_nanoseconds)
            calls += [*self._reservations, *translated]
            self._reservations = []
        return calls

    def _translate(self, action: Nested, label: str, min_nanoseconds: int | None) -> Calls:
        if isinstance(action, LoweredStep):
            threshold = _min_parallel_nanoseconds(action.info, self._is_long)
            return self.translate(action.actions, action.info.label, min_nanoseconds=threshold)
        if isinstance(action, Repeat):
            # Buffers are reserved before the loop, which may not run at all.
            body = [call for inner in action.body for call in self._translate(inner, label, None)]
            return [Repeat(action.counter, action.count, body)]
        if isinstance(action, Branch):
            condition = self._call(action.condition, label)
            arms = (self.translate(arm, label) for arm in (action.then, action.otherwise))
            return [Branch(condition, *arms)]
        if isinstance(action, While):
            self.loops = True
            test = self.translate(action.test, label)
            condition = self._call(action.condition, label)
            return [While(test, condition, self.translate(action.body, label), action.work)]
        if isinstance(action, Reserve):
            assert isinstance(action.buffer.buffer, Tensor)
            self._unreserved.pop(action.buffer.buffer, None)
            return [action] if action.buffer.buffer in self._data_sized else []
        if isinstance(action, Check):
            self.guards[action.guard] = None
        if isinstance(action, ShapeAction):
            return [action]
        call = self._call(action, label)
        for tensor, _ in call.buffers:
            if tensor in self._unreserved:
                self._reservations.append(Reserve(View.dense(tensor), self._unreserved.pop(tensor)))
        if min_nanoseconds and isinstance(action, Kernel):
            return [self._parallelize(call, action.grain, min_nanoseconds)]
        return [call]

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

    def _call(self, action: Nested, label: str) -> Call:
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
        pattern, symbols = without_data_symbols(key)
        first, first_symbols = self._representatives.setdefault(pattern, (key, symbols))
        if first not in self.generated:
            name = f"{type(key).__name__.lstrip('_')}_{len(self.generated)}"
            self.generated[key] = generate(key, name, self.target)
        function, extras = self.generated[first]
        if symbols != first_symbols:
            names = dict(zip(first_symbols, symbols, strict=True))
            extras = tuple(symbol and renamed(symbol, names) for symbol in extras)
        assert fault is not None or None not in extras, f"{function.name} can fail"
        return Call(function.name, tuple(arguments), key.rows, extras, fault)
