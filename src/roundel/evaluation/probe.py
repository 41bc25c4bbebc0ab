"""Probes activations: compiles a model with any of its tensors as extra outputs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from roundel.compiler.program import Port
from roundel.data import Sample
from roundel.data.values import as_stored
from roundel.errors import located
from roundel.evaluation.map_reduce import CHUNK_SAMPLES
from roundel.evaluation.replay import GraphRunner, Reservoir
from roundel.ir import Array, Model, Node, Tensor
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ir.state import State
from roundel.ops import declaration_of
from roundel.ops.control.variables import ReadVariable
from roundel.ops.core.linking import link
from roundel.ops.recurrent.sequence import Recurrent
from roundel.runtime.probe_session import BriefSession, ProbeSession

#: A streaming model's samples are split into chunks this long, which can run in parallel.
_STREAM_SAMPLES = 256


def real_values(array: Array, tensor: Tensor) -> Array:
    """Dequantizes a tensor's stored values, or returns them as they are if it is not quantized."""
    stored = tensor.quantization
    if stored is None or not stored.scales.any() or array.dtype.kind not in "iu":
        return array
    return stored.real(array)


def is_streaming(model: Model) -> bool:
    """Whether the model carries state from run to run, so that its samples form a stream.

    A recurrent layer that takes a whole sequence in one run is not: each sample is its own.
    """

    def carries_state(node: Node) -> bool:
        if not any(tensor.is_variable for tensor in node.operands):
            return node.op == ReadVariable.name
        declaration = declaration_of(node)
        return not issubclass(declaration, Recurrent) or declaration(node).steps == 1

    return any(carries_state(node) for node in model.all_nodes)


class ActivationProbe:
    """Reads tensors as a model runs. It compiles lazily, so it can be pickled, and is thread-safe.

    `tensors` defaults to the outputs. One in a subgraph or in another signature may be computed any
    number of times for a sample. It then comes as a `Reservoir` gives it, and is empty if that
    number is zero.
    """

    def __init__(
        self, model: Model, tensors: Sequence[Tensor] | None = None, *, brief: bool = False
    ) -> None:
        """`brief` says that it will do so little work that compiling would take longer."""
        self._brief = brief
        self.tensors = model.main.outputs if tensors is None else tuple(tensors)
        in_main = set(model.main.tensors)
        #: The tensors that are not the main graph's.
        self.inner = frozenset(tensor for tensor in self.tensors if tensor not in in_main)
        self._model = model
        self.inputs = tuple(map(Port.of, model.main.inputs))
        self._is_streaming = is_streaming(model)
        #: How many samples to give to `runs` at once.
        self.chunk_size = _STREAM_SAMPLES if self._is_streaming else CHUNK_SAMPLES
        self._lock = ForkSafeLock(COMPILE_WAIT_SECONDS)
        #: The runners that are free to use. One without state always is.
        self._idle: list[_ModelRunner] = []

    def __reduce__(self) -> tuple[type["ActivationProbe"], tuple[Model, Sequence[Tensor]]]:
        return ActivationProbe, (self._model, self.tensors)

    @cached_property
    def _has_state(self) -> bool:
        graphs = (link(self._model, index) for index in self._model.entry_points)
        return any(node.touches_state for graph in graphs for node in graph.nodes)

    def run(self, sample: Sample) -> list[Array]:
        """Returns the stored values from fresh state, quantizing real inputs where needed."""
        (values,) = self.runs([sample])
        return values

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        """Like `run` for each sample, but a streaming model's state is reset only for the first."""
        with self._lock.held():
            self._idle = self._idle or [
                _ModelRunner(self._model, self.tensors, self.inner, self._brief)
            ]
            runner = self._idle.pop() if self._has_state else self._idle[0]
        for number, sample in enumerate(samples):
            if self._has_state and not (number and self._is_streaming):
                runner.state.reset()
            with located(sample.name):
                values = runner.run(sample, has_state=self._has_state)
            yield values
        if self._has_state:
            self._idle.append(runner)


class _ModelRunner:
    """Runs a model's signatures on one set of variables."""

    def __init__(
        self, model: Model, tensors: Sequence[Tensor], inner: frozenset[Tensor], brief: bool
    ) -> None:
        self.state, self._tensors, self._inner = State(), tensors, inner
        own = [tensor for tensor in tensors if tensor not in inner]
        session_type = BriefSession if brief else ProbeSession
        self._main = GraphRunner(model, 0, inner, own, self.state, session_type=session_type)
        self._main.compile()
        self._others = {
            signature.key: GraphRunner(model, signature.graph, inner, (), self.state)
            for signature in model.signatures
            if signature.graph
        }

    def run(self, sample: Sample, *, has_state: bool) -> list[Array]:
        reservoirs = {tensor: Reservoir() for tensor in self._inner}

        def call(runner: GraphRunner, arrays: Sequence[Array]) -> dict[Tensor, Array]:
            ports = map(Port.of, runner.graph.inputs)
            return runner.run(list(map(as_stored, arrays, ports)), reservoirs)

        values: dict[Tensor, Array] = {}
        for key, arrays in sample.calls or [("", None)]:
            if arrays is None:
                values = call(self._main, sample.arrays)
            elif (other := self._others.get(key)) and (other.records or has_state):
                with located(f"signature {key!r}"):
                    call(other, arrays)
        for other in self._others.values():
            if other.records and not other.graph.inputs:
                # It needs no data, but it may be the one that resets the variables.
                saved = self.state.saved()
                call(other, ())
                self.state.reset()
                self.state.restore(saved)
        return [reservoirs[t].values(t) if t in reservoirs else values[t] for t in self._tensors]
