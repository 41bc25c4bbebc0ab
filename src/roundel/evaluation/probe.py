"""Probes activations: compiles a model with any tensors of its main graph as extra outputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from roundel.compiler.program import Port
from roundel.data import Sample
from roundel.data.values import as_stored
from roundel.errors import located
from roundel.evaluation.map_reduce import CHUNK_SAMPLES
from roundel.ir import Array, Graph, Model, Node, Tensor
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ops import OPERATORS, Operator
from roundel.ops.control.variables import ReadVariable
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.ops.core.linking import link
from roundel.ops.recurrent.sequence import Recurrent
from roundel.runtime.session import Session

#: A streaming model's samples are split into chunks this long, which can run in parallel.
_STREAM_SAMPLES = 256


def constant_tensors(graph: Graph) -> set[Tensor]:
    """Returns the constants, and the tensors that nodes compute from constants alone."""
    constants = {t for t in graph.tensors if t.data is not None and not t.is_variable}
    for node in graph.nodes:
        if node.operands and constants.issuperset(node.operands) and not node.subgraphs:
            constants.update(node.outputs)
    return constants


def activations(graph: Graph) -> list[Tensor]:
    """Returns the inputs, and the numeric tensors that are not computed from constants alone."""
    constants = constant_tensors(graph)
    computed = (t for node in graph.nodes for t in node.outputs if t not in constants)
    found = dict.fromkeys([*graph.inputs, *computed])
    return [tensor for tensor in found if tensor.dtype in MOVABLE_TYPES and not tensor.is_variable]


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
        declaration = OPERATORS.get(node.kind, Operator)
        return not issubclass(declaration, Recurrent) or declaration(node).steps == 1

    return any(carries_state(node) for graph in model.graphs for node in graph.nodes)


class ActivationProbe:
    """Reads tensors as a model runs. It compiles lazily, so it can be pickled, and is thread-safe.

    `tensors` defaults to the outputs. What happens inside a subgraph shows in its node's outputs.
    """

    def __init__(self, model: Model, tensors: Sequence[Tensor] | None = None) -> None:
        self.tensors = model.main.outputs if tensors is None else tuple(tensors)
        main = replace(model.main, outputs=self.tensors)
        self._model = Model((main, *model.graphs[1:]))
        self.inputs = tuple(map(Port.of, main.inputs))
        self._is_streaming = is_streaming(model)
        #: How many samples to give to `runs` at once.
        self.chunk_size = _STREAM_SAMPLES if self._is_streaming else CHUNK_SAMPLES
        self._lock = ForkSafeLock(COMPILE_WAIT_SECONDS)
        #: The sessions that are free to use. One without state always is.
        self._idle: list[Session] = []

    def __reduce__(self) -> tuple[type["ActivationProbe"], tuple[Model]]:
        return ActivationProbe, (self._model,)

    @cached_property
    def _has_state(self) -> bool:
        return any(node.touches_state for node in link(self._model).nodes)

    def run(self, sample: Sample) -> list[Array]:
        """Returns the stored values from fresh state, quantizing real inputs where needed."""
        (values,) = self.runs([sample])
        return values

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        """Like `run` for each sample, but a streaming model's state is reset only for the first."""
        with self._lock.held():
            self._idle = self._idle or [Session(self._model)]
            session = self._idle.pop() if self._has_state else self._idle[0]
        for number, sample in enumerate(samples):
            if self._has_state and not (number and self._is_streaming):
                session.reset()
            with located(sample.name):
                values = session.run(*map(as_stored, sample.arrays, self.inputs))
            yield values
        if self._has_state:
            self._idle.append(session)
