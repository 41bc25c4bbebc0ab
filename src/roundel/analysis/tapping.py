"""Runs a model on the native engine, and gives the values of any tensors of its main graph."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from roundel.compiler.program import Port
from roundel.data import Sample
from roundel.data.values import as_stored
from roundel.errors import located
from roundel.ir import Array, Graph, Model, Tensor
from roundel.ops.checks import MOVABLE_TYPES
from roundel.ops.linking import link
from roundel.runtime.session import Session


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


class Tap:
    """Compiled when first run, so it can be sent to a worker. Threads may share one.

    `tensors` defaults to the outputs. What happens inside a subgraph shows in its node's outputs.
    """

    def __init__(self, model: Model, tensors: Sequence[Tensor] | None = None) -> None:
        self.tensors = model.main.outputs if tensors is None else tuple(tensors)
        main = replace(model.main, outputs=self.tensors)
        self._model = Model((main, *model.graphs[1:]))
        self.inputs = tuple(map(Port.of, main.inputs))
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._has_state = False

    def __reduce__(self) -> tuple[type["Tap"], tuple[Model]]:
        return Tap, (self._model,)

    def _opened(self) -> Session:
        with self._lock:
            if self._session is None:
                self._has_state = any(node.touches_state for node in link(self._model).nodes)
                self._session = Session(self._model)
            return self._session

    def run(self, sample: Sample) -> list[Array]:
        """The stored values, from fresh state. Real inputs are quantized where they need to be."""
        session = self._session or self._opened()
        arrays = map(as_stored, sample.arrays, self.inputs)
        with located(sample.name), self._lock if self._has_state else nullcontext():
            if self._has_state:
                session.reset()
            return session.run(*arrays)
