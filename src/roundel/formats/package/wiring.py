"""Checks how a manifest connects its models, and finds the order in which they run."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from roundel.errors import ModelError
from roundel.formats.package.manifest import Endpoint, Manifest
from roundel.ir import Graph, Tensor
from roundel.ir.dims import surely_differ


class ModelConnections:
    """A manifest's validated connections, with the models in topological order."""

    def __init__(self, manifest: Manifest, graphs: Sequence[Graph]) -> None:
        """Inputs and outputs that the manifest leaves out default to the unconnected ones."""
        self._names = manifest.models
        self._ends: dict[str, dict[Endpoint, Tensor]] = {
            side: {
                Endpoint(number, position): tensor
                for number, graph in enumerate(graphs)
                for position, tensor in enumerate(getattr(graph, f"{side}s"))
            }
            for side in ("input", "output")
        }
        #: The output that feeds each connected input.
        self.feeds: dict[Endpoint, Endpoint] = {}
        for source, target in manifest.connections:
            self._check_fit(source, target)
            if self.feeds.setdefault(target, source) != source:
                raise ModelError(f"{self._describe('input', target)} is fed by two outputs")
        used = set(self.feeds.values())
        self.inputs = manifest.inputs or tuple(
            e for e in self._ends["input"] if e not in self.feeds
        )
        self.outputs = manifest.outputs or tuple(e for e in self._ends["output"] if e not in used)
        self.order = self._order()
        self._check_interface()

    def _tensor(self, side: str, end: Endpoint) -> Tensor:
        if end.model >= len(self._names):
            raise ModelError(f"{end} names model {end.model}, but there are {len(self._names)}")
        if end not in self._ends[side]:
            model = self._names[end.model]
            raise ModelError(f"{end} names {side} {end.position} of {model!r}, which has fewer")
        return self._ends[side][end]

    def _describe(self, side: str, end: Endpoint) -> str:
        return f"{side} {end} ({self._tensor(side, end)} of {self._names[end.model]!r})"

    def _check_fit(self, source: Endpoint, target: Endpoint) -> None:
        if difference := _difference(self._tensor("output", source), self._tensor("input", target)):
            raise ModelError(
                f"{self._describe('output', source)} cannot feed "
                f"{self._describe('input', target)}: their {difference} differ"
            )

    def _check_interface(self) -> None:
        for end in self.outputs:
            self._tensor("output", end)
        supplied = set(self.feeds)
        for end in self.inputs:
            described = self._describe("input", end)
            if end in supplied:
                raise ModelError(f"{described} is given a value twice")
            supplied.add(end)
        for end in self._ends["input"]:
            if end not in supplied:
                raise ModelError(
                    f"nothing feeds {self._describe('input', end)}",
                    remedy="connect it, or list it among the package's inputs",
                )

    def _order(self) -> list[int]:
        sorter = TopologicalSorter[int](dict.fromkeys(range(len(self._names)), ()))
        for target, source in self.feeds.items():
            sorter.add(target.model, source.model)
        try:
            return list(sorter.static_order())
        except CycleError as error:
            cycle = " -> ".join(repr(self._names[number]) for number in error.args[1])
            raise ModelError(f"the models are connected in a cycle: {cycle}") from error


def _difference(source: Tensor, target: Tensor) -> str | None:
    if source.dtype is not target.dtype:
        return "types"
    # Converters write an empty shape for an output whose shape they do not know.
    if source.shape and (
        source.rank != target.rank or any(map(surely_differ, source.shape, target.shape))
    ):
        return "shapes"
    if source.dtype.startswith(("int", "uint")) and (source.is_quantized or target.is_quantized):
        same = (
            source.is_quantized and target.is_quantized and source.zero_point == target.zero_point
        )
        if not (same and np.array_equal(source.scales, target.scales)):
            return "scales or zero points"
    return None
