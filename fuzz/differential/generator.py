"""Generates a random graph node by node, running each node as it is added.

Knowing the values lets it fit quantization scales, and reject steps whose results could not
reveal a fault.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.case import results_of
from fuzz.differential.oracle import Oracle, UndeterminedFlowError
from fuzz.differential.values import QUANTIZED, dequantize, fit_quantization, quantize, random_value
from roundel import reference
from roundel.errors import RoundelError
from roundel.ir import Array, Dim, DType, Graph, Model, Node, Quantization, Symbol, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops import OPERATORS, make_node
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link
from roundel.ops.tensor.base import DataMovement

F32 = DType.FLOAT32
_T = TypeVar("_T")
Operand = Tensor | Array | None

_MAX_ELEMENTS = 600_000
#: Far from where float32 overflows or underflows, which engines may reach at different times.
_MAGNITUDES = 1e-4, 1e4
#: The limit on most elements' bounds, relative to the largest magnitude. More would hide faults.
_MAX_RELATIVE_BOUND = 3e-3


class StepRejectedError(Exception):
    """The step does not suit the tensor, or its result could not reveal a fault."""


def require(condition: object) -> None:
    if not condition:
        raise StepRejectedError


class GraphGenerator:
    def __init__(self, rng: np.random.Generator, outer: "GraphGenerator | None" = None) -> None:
        self.rng = rng
        self.depth: int = outer.depth + 1 if outer else 0
        #: The model's other graphs, and the numbers for names. Nested generators share them.
        self.subgraphs: list[Graph] = outer.subgraphs if outer else []
        self._numbers: Iterator[int] = outer._numbers if outer else count()
        self.inputs: list[Tensor] = []
        #: The inputs that are the same in every run, since not any value will do.
        self.pinned: set[Tensor] = set()
        #: The size that an input's symbol has in the runs that the model is meant to take.
        self.ties: dict[Symbol, Dim] = {}
        self.nodes: list[Node] = []
        #: Each input and result, in the first run.
        self.known: dict[Tensor, BoundedValue] = {}

    def pick(self, *choices: _T) -> _T:
        require(choices)
        return choices[self.rng.integers(len(choices))]

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def between(self, least: int, most: int) -> int:
        require(least <= most)
        return int(self.rng.integers(least, most, endpoint=True))

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def value(self, tensor: Tensor) -> Array:
        return self.known[tensor].value if tensor.value is None else tensor.value

    def magnitude(self, tensor: Tensor) -> float:
        return (
            float(BoundedValue.exactly(dequantize(tensor, self.value(tensor))).size.max(initial=0))
            or 1
        )

    def any_that(self, suits: Callable[[Tensor], object]) -> Tensor:
        return self.pick(*filter(suits, self.known))

    def twin(self, x: Tensor) -> Tensor:
        """Returns a tensor of the same type and shape as `x`, preferably another."""
        kind = x.dtype, x.shape, x.is_quantized
        twins = [t for t in self.known if (t.dtype, t.shape, t.is_quantized) == kind and t is not x]
        return self.pick(*twins) if twins and self.chance(0.9) else x

    def input(self, dtype: DType, shape: Sequence[Dim], like: Quantization | None = None) -> Tensor:
        if dtype in QUANTIZED:
            like = like or fit_quantization(self.rng, self.rng.normal(size=8), dtype)
        value = random_value(self.rng, dtype, shape_hint(tuple(shape)))
        return self.add_input(Tensor("", dtype, tuple(shape), like), BoundedValue.exactly(value))

    def add_input(self, like: Tensor, estimate: BoundedValue) -> Tensor:
        tensor = Tensor(self.name(), like.dtype, like.shape, like.quantization)
        self.inputs.append(tensor)
        self.known[tensor] = estimate
        return tensor

    def constant(self, numbers: Any, like: Tensor, *, same_scale: bool = False) -> Tensor:
        """Returns a constant that holds real numbers in the type of `like`."""
        numbers, quantization = np.asarray(numbers), like.quantization
        if like.is_quantized and not same_scale:
            quantization = fit_quantization(self.rng, numbers, like.dtype)
        return Tensor.constant(
            self.name(), quantize(numbers, like.dtype, quantization), quantization
        )

    def add(
        self,
        op: str,
        *inputs: Operand,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> Tensor:
        return self.add_all(op, inputs, 1, dtype, quantization, **options)[0]

    def add_all(
        self,
        op: str,
        inputs: Sequence[Operand],
        outputs: int,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> list[Tensor]:
        """Adds a node. Its results take the first tensor operand's type, and a fitted scale."""
        first = next(x for x in inputs if isinstance(x, Tensor))
        operands = [
            Tensor.constant(self.name(), x) if isinstance(x, np.ndarray) else x for x in inputs
        ]
        if first.is_quantized and quantization is None and (dtype or first.dtype) in QUANTIZED:
            declared = OPERATORS[op]
            moves = issubclass(declared, DataMovement)
            may_change = getattr(declared, "rescales", True) and op != "CAST"
            keeps = moves or "POOL" in op or "RESIZE" in op or "IMUM" in op
            quantization = first.quantization
            if may_change and self.chance(0.15 if keeps else 0.85):
                numbers = self._in_floats(op, operands, outputs, options)
                quantization = fit_quantization(self.rng, numbers, dtype or first.dtype)
        results = [
            Tensor(self.name(), dtype or first.dtype, (), quantization) for _ in range(outputs)
        ]
        return self.append(make_node(op, operands, *results, **options))

    def _in_floats(
        self, op: str, operands: Sequence[Tensor | None], outputs: int, options: dict[str, Any]
    ) -> Array:
        inputs = [t and Tensor.constant("", dequantize(t, self.value(t))) for t in operands]
        results = (Tensor("", F32, ()) for _ in range(outputs))
        return reference.evaluate(make_node(op, inputs, *results, **options))[0]

    def append(self, *nodes: Node) -> list[Tensor]:
        """Checks and runs the nodes. Returns their results, with shapes."""
        made = results_of(nodes)
        read = tuple(dict.fromkeys(t for node in nodes for t in node.operands if t in self.known))
        graph = link(Model((Graph(read, tuple(made), nodes), *self.subgraphs)))
        inference = infer(graph)
        require(not inference.unsupported)
        require(all(np.prod(t.static_shape) <= _MAX_ELEMENTS for t in inference.graph.outputs))
        estimates = Oracle().run(graph, [self.known[tensor] for tensor in read])
        shaped = {}
        for tensor, inferred, estimate in zip(
            made, inference.graph.outputs, estimates, strict=True
        ):
            require(_is_informative(estimate))
            is_decided = inferred not in inference.undecided
            # Inference names a new dimension after its node's index, which here is always 0.
            shape = tuple(
                inferred.shape[axis]
                if is_decided and "node" not in str(inferred.shape[axis])
                else Symbol(f"{tensor.name}_{axis}", size).dim
                for axis, size in enumerate(estimate.value.shape)
            )
            shaped[tensor] = replace(tensor, shape=shape)
            self.known[shaped[tensor]] = estimate
        self.nodes += [node.rewired(shaped) for node in nodes]
        return list(shaped.values())

    def declare(self, tensor: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Replaces a tensor that is not read yet by one whose shape says more, or less."""
        renamed = {tensor: replace(tensor, shape=tuple(shape))}
        require(shape_hint(tuple(shape)) == self.value(tensor).shape)
        self.known[renamed[tensor]] = self.known.pop(tensor)
        self.inputs[:] = (renamed.get(other, other) for other in self.inputs)
        self.nodes[:] = (n.rewired(renamed) if tensor in n.outputs else n for n in self.nodes)
        return renamed[tensor]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Rolls back all that a step added, if it fails."""
        lists: list[list[Any]] = [self.inputs, self.nodes, self.subgraphs]
        counts, known = list(map(len, lists)), dict(self.known)
        try:
            yield
        except (StepRejectedError, UndeterminedFlowError, RoundelError):
            self.known = known
            for items, size in zip(lists, counts, strict=True):
                del items[size:]

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        return Graph(
            tuple(self.inputs), tuple(outputs), tuple(self.nodes), f"g{self.between(0, 9999)}"
        )


def _is_informative(estimate: BoundedValue) -> bool:
    """Returns whether the error bounds are tight enough for a comparison to reveal a fault."""
    value, bound = estimate
    if value.dtype.kind != "f" or not value.size:
        return value.dtype.kind in "iubf" and estimate.is_undetermined.sum() <= value.size / 4
    largest, (least, most) = estimate.size.max(), _MAGNITUDES
    is_sharp = (bound <= _MAX_RELATIVE_BOUND * largest).mean() >= 0.75
    return bool(is_sharp and (least < largest < most or estimate.is_exact))
