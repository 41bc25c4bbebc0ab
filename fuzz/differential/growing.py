"""Grows a graph node by node, while running it, so that scales fit and results stay telling."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from fuzz.differential.case import results_of
from fuzz.differential.estimate import Estimate
from fuzz.differential.oracle import OpenCourseError, Oracle
from fuzz.differential.values import QUANTIZED, fitted, random_value, real, stored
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

_MOST_ELEMENTS = 600_000
#: Far from where float32 overflows or underflows, which engines may reach at different times.
_MAGNITUDES = 1e-4, 1e4
#: Of a tensor's largest magnitude, for most of its elements. More would hide faults.
_MOST_SLACK = 3e-3


class UnfitError(Exception):
    """The step does not suit the tensor, or its result would tell little."""


def need(condition: object) -> None:
    if not condition:
        raise UnfitError


class Grower:
    def __init__(self, rng: np.random.Generator, outer: "Grower | None" = None) -> None:
        self.rng = rng
        self.depth: int = outer.depth + 1 if outer else 0
        #: The model's other graphs, and the numbers for names. All its growers share them.
        self.subgraphs: list[Graph] = outer.subgraphs if outer else []
        self._numbers: Iterator[int] = outer._numbers if outer else count()
        self.inputs: list[Tensor] = []
        #: The inputs that are the same in every run, since not any value will do.
        self.pinned: set[Tensor] = set()
        self.nodes: list[Node] = []
        #: Each input and result, in the first run.
        self.known: dict[Tensor, Estimate] = {}

    def pick(self, *choices: _T) -> _T:
        need(choices)
        return choices[self.rng.integers(len(choices))]

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def between(self, least: int, most: int) -> int:
        need(least <= most)
        return int(self.rng.integers(least, most, endpoint=True))

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def value(self, tensor: Tensor) -> Array:
        return self.known[tensor].value if tensor.value is None else tensor.value

    def magnitude(self, tensor: Tensor) -> float:
        return float(Estimate.exactly(real(tensor, self.value(tensor))).size.max(initial=0)) or 1

    def any_that(self, suits: Callable[[Tensor], object]) -> Tensor:
        return self.pick(*filter(suits, self.known))

    def twin(self, x: Tensor) -> Tensor:
        """A tensor of the same type and shape: another, if there is one."""
        kind = x.dtype, x.shape, x.is_quantized
        twins = [t for t in self.known if (t.dtype, t.shape, t.is_quantized) == kind and t is not x]
        return self.pick(*twins) if twins and self.chance(0.9) else x

    def input(self, dtype: DType, shape: Sequence[Dim], like: Quantization | None = None) -> Tensor:
        if dtype in QUANTIZED:
            like = like or fitted(self.rng, self.rng.normal(size=8), dtype)
        value = random_value(self.rng, dtype, shape_hint(tuple(shape)))
        return self.given(Tensor("", dtype, tuple(shape), like), Estimate.exactly(value))

    def given(self, like: Tensor, estimate: Estimate) -> Tensor:
        tensor = Tensor(self.name(), like.dtype, like.shape, like.quantization)
        self.inputs.append(tensor)
        self.known[tensor] = estimate
        return tensor

    def constant(self, numbers: Any, like: Tensor, *, same_scale: bool = False) -> Tensor:
        """Real numbers in the type of another tensor."""
        numbers, quantization = np.asarray(numbers), like.quantization
        if like.is_quantized and not same_scale:
            quantization = fitted(self.rng, numbers, like.dtype)
        return Tensor.constant(self.name(), stored(numbers, like.dtype, quantization), quantization)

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
        """Results are like the first operand that is given as a tensor, with a scale that fits."""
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
                quantization = fitted(self.rng, numbers, dtype or first.dtype)
        results = [
            Tensor(self.name(), dtype or first.dtype, (), quantization) for _ in range(outputs)
        ]
        return self.append(make_node(op, operands, *results, **options))

    def _in_floats(
        self, op: str, operands: Sequence[Tensor | None], outputs: int, options: dict[str, Any]
    ) -> Array:
        inputs = [t and Tensor.constant("", real(t, self.value(t))) for t in operands]
        results = (Tensor("", F32, ()) for _ in range(outputs))
        return reference.evaluate(make_node(op, inputs, *results, **options))[0]

    def append(self, *nodes: Node) -> list[Tensor]:
        """Checks and runs the nodes. Returns their results, with shapes."""
        made = results_of(nodes)
        read = tuple(dict.fromkeys(t for node in nodes for t in node.operands if t in self.known))
        graph = link(Model((Graph(read, tuple(made), nodes), *self.subgraphs)))
        inference = infer(graph)
        need(not inference.unsupported)
        need(all(np.prod(t.static_shape) <= _MOST_ELEMENTS for t in inference.graph.outputs))
        estimates = Oracle().run(graph, [self.known[tensor] for tensor in read])
        shaped = {}
        for tensor, inferred, estimate in zip(
            made, inference.graph.outputs, estimates, strict=True
        ):
            need(_tells(estimate))
            dims = enumerate(estimate.value.shape)
            is_decided = inferred not in inference.undecided
            # Inference names a new length for its node's place, which here is always the first.
            shape = tuple(
                dim
                if is_decided and "node" not in str(dim := inferred.shape[axis])
                else Symbol(f"{tensor.name}_{axis}", length).dim
                for axis, length in dims
            )
            shaped[tensor] = replace(tensor, shape=shape)
            self.known[shaped[tensor]] = estimate
        self.nodes += [node.rewired(shaped) for node in nodes]
        return list(shaped.values())

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back all that a step added, if it does not work out."""
        lists: list[list[Any]] = [self.inputs, self.nodes, self.subgraphs]
        lengths, known = list(map(len, lists)), dict(self.known)
        try:
            yield
        except (UnfitError, OpenCourseError, RoundelError):
            self.known = known
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        return Graph(
            tuple(self.inputs), tuple(outputs), tuple(self.nodes), f"g{self.between(0, 9999)}"
        )


def _tells(estimate: Estimate) -> bool:
    value, slack = estimate
    if value.dtype.kind != "f" or not value.size:
        return value.dtype.kind in "iubf" and estimate.is_open.sum() <= value.size / 4
    largest, (least, most) = estimate.size.max(), _MAGNITUDES
    is_sharp = (slack <= _MOST_SLACK * largest).mean() >= 0.75
    return bool(is_sharp and (least < largest < most or estimate.is_exact))
