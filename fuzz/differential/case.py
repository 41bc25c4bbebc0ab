"""Defines a test case: a model, and the inputs of its consecutive runs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import roundel
from roundel import reference
from roundel.formats.source import ModelFile
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ir.dims import format_shape
from roundel.ir.state import State
from roundel.ops import OPERATORS
from roundel.ops.core.linking import link

Sample = Sequence[Array]


@dataclass(frozen=True, eq=False)
class Case:
    model: Model
    samples: Sequence[Sample]
    #: Inputs that the reference refused, most often for their shapes.
    refused: Sequence[Sample] = ()

    def __str__(self) -> str:
        graphs = ((n, graph) for n, graph in enumerate(self.model.graphs) if graph.outputs)
        lines = [line for numbered in graphs for line in _listing(*numbered)]
        runs = (" ".join(format_shape(x.shape) for x in sample) for sample in self.samples)
        refused = (" ".join(format_shape(x.shape) for x in sample) for sample in self.refused)
        return "\n".join(
            [*lines, *(f"run on {s}" for s in runs), *(f"refuses {s}" for s in refused)]
        )

    def with_main(self, main: Graph) -> "Case":
        """Replaces the main graph. Unreachable subgraphs are emptied, so the rest keep indices."""
        graphs, used = (main, *self.model.graphs[1:]), [0]
        for number in used:
            used += {n for node in graphs[number].nodes for n in subgraphs_of(node)} - {*used}
        kept = (graphs[n] if n in used else Graph((), (), ()) for n in range(max(used) + 1))
        return replace(self, model=Model(tuple(kept)))

    def with_outputs(self, outputs: Sequence[Tensor]) -> "Case":
        return self.with_main(replace(self.model.main, outputs=tuple(outputs)))

    def without_run(self, number: int) -> "Case":
        return replace(self, samples=[s for n, s in enumerate(self.samples) if n != number])

    def at_declared_shapes(self) -> "Case":
        shapes = [tensor.static_shape for tensor in self.model.main.inputs]
        return replace(self, samples=[s for s in self.samples if [x.shape for x in s] == shapes])

    def values_of(self, tensors: Sequence[Tensor]) -> list[list[Array]]:
        """Returns the tensors' values in each run, as the reference computes them."""
        graph, state = link(self.with_outputs(tensors).model), State()
        return [reference.run(graph, sample, state) for sample in self.samples]

    def without(self, gone: Collection[Node]) -> "Case":
        """Removes nodes. Those of their results that are still used become inputs."""
        main = self.model.main
        nodes = tuple(node for node in main.nodes if node not in gone)
        read = {tensor for node in nodes for tensor in node.operands}
        made = results_of(gone)
        outputs = tuple(tensor for tensor in main.outputs if tensor not in made)
        inputs = tuple(t for t in (*main.inputs, *made) if t in read or t in outputs)
        graph = Graph(inputs, outputs, nodes, main.name)
        # A refused run has no values for the results of nodes.
        refused = [
            [sample[main.inputs.index(tensor)] for tensor in inputs]
            for sample in (self.refused if set(inputs) <= set(main.inputs) else ())
        ]
        return replace(self.with_main(graph), samples=self.values_of(inputs), refused=refused)

    def save(self, folder: Path) -> None:
        """Writes the model and its inputs in the formats that `roundel run` reads."""
        folder.mkdir(parents=True, exist_ok=True)
        roundel.Model(self.model).save(folder / "model.circle")
        for stale in folder.glob("*.npz"):
            stale.unlink()
        for stem, samples in (("run", self.samples), ("refused", self.refused)):
            for number, sample in enumerate(samples):
                np.savez(folder / f"{stem}{number}.npz", *sample)

    @classmethod
    def load(cls, folder: Path) -> "Case":
        samples, refused = (
            [list(np.load(path).values()) for path in sorted(folder.glob(f"{stem}*.npz"))]
            for stem in ("run", "refused")
        )
        return cls(ModelFile(str(folder / "model.circle")).model, samples, refused)


class Trial(NamedTuple):
    """The case that an engine ran, which may be a part of the original, and each run's outputs."""

    case: Case
    outputs: Sequence[Sequence[Array]]
    #: How the session served the runs' shapes, if the engine reports that.
    serving: str = ""
    #: How many runs it rightly refused.
    refusals: int = 0


class DeclinedError(Exception):
    """The case is beyond the stated limits of an engine."""


def subgraphs_of(node: Node) -> list[int]:
    options = node.options
    return [options.fields[name] for name in OPERATORS[node.kind].subgraph_options if options]


def results_of(nodes: Collection[Node]) -> list[Tensor]:
    return [t for node in nodes for t in node.outputs if t.dtype is not DType.RESOURCE]


def _listing(number: int, graph: Graph) -> Iterator[str]:
    yield f"graph {number}: {', '.join(map(_described, graph.inputs))}"
    for node in graph.nodes:
        operands = (t.name if t and t.data is None else _described(t) for t in node.inputs)
        fields = node.options.fields if node.options else {}
        arguments = [
            *operands,
            *(f"{name}={value}" for name, value in fields.items() if np.any(value)),
        ]
        yield f"  {', '.join(map(_described, node.outputs))} = {node.kind}({', '.join(arguments)})"
    yield f"  return {', '.join(tensor.name for tensor in graph.outputs)}"


def _described(tensor: Tensor | None) -> str:
    if tensor is None:
        return "-"
    value = tensor.value
    name = tensor.name if value is None or value.size > 8 else str(value.ravel().tolist())
    qparams = f"({tensor.scale:.6g}, {tensor.zero_point})" if tensor.is_quantized else ""
    return f"{name} {tensor.dtype}{format_shape(tensor.shape)}{qparams}"
