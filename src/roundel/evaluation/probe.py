"""Runs a model on the native engine, and gives the values of any tensors of its main graph."""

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

#: A stream is cut into stretches, which can then run on different workers.
_STREAM_SAMPLES = 256


def constant_tensors(graph: Graph) -> set[Tensor]:
    """The constants, and what nodes compute from them alone."""
    constants = {t for t in graph.tensors if t.data is not None and not t.is_variable}
    for node in graph.nodes:
        if node.operands and constants.issuperset(node.operands) and not node.subgraphs:
            constants.update(node.outputs)
    return constants


def activations(graph: Graph) -> list[Tensor]:
    """The inputs, and the numbers that nodes compute from anything but constants alone."""
    constants = constant_tensors(graph)
    computed = (t for node in graph.nodes for t in node.outputs if t not in constants)
    found = dict.fromkeys([*graph.inputs, *computed])
    return [tensor for tensor in found if tensor.dtype in MOVABLE_TYPES and not tensor.is_variable]


def real_values(array: Array, tensor: Tensor) -> Array:
    """What a tensor's stored values stand for."""
    stored = tensor.quantization
    if stored is None or not stored.scales.any() or array.dtype.kind not in "iu":
        return array
    return stored.real(array)


def is_streaming(model: Model) -> bool:
    """Whether it is made to carry its state from run to run, so that its samples are a stream.

    A recurrent layer that takes a whole sequence in one run is not: each sample is its own.
    """

    def carries_state(node: Node) -> bool:
        if not any(tensor.is_variable for tensor in node.operands):
            return node.op == ReadVariable.name
        declaration = OPERATORS.get(node.kind, Operator)
        return not issubclass(declaration, Recurrent) or declaration(node).steps == 1

    return any(carries_state(node) for graph in model.graphs for node in graph.nodes)


class ActivationProbe:
    """Compiled when first run, so it can be sent to a worker. Threads may share one.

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
        """The stored values, from fresh state. Real inputs are quantized where they need to be."""
        (values,) = self.runs([sample])
        return values

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        """Like `run` for each, but a streaming model has fresh state only for the first."""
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
