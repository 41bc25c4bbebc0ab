"""Builds the page's JSON: a box for each input, node and output, with its position."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from roundel.analysis.contents import options_of, shape_of
from roundel.analysis.json_numbers import finite
from roundel.analysis.macs import count_macs, total
from roundel.analysis.summary import constant_bytes
from roundel.compiler.program import Port
from roundel.evaluation.metrics import Difference
from roundel.evaluation.page.layout import lay_out
from roundel.evaluation.subgraphs import constant_tensors
from roundel.ir import Dim, Graph, Model, Node, Tensor
from roundel.ops import OPERATORS, declaration_of
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link
from roundel.runtime.input_shapes import has_static_shapes, with_default_sizes


class PageComparison(NamedTuple):
    """What a comparison adds to the page of its second model."""

    reference: str
    report: dict[str, Any]
    layers: Mapping[Tensor, Difference]
    outputs: Mapping[Tensor, Difference]


def page_content(model: Model, name: str, findings: PageComparison | None = None) -> dict[str, Any]:
    describer = _Describer(model, findings)
    content: dict[str, Any] = {
        "name": PurePath(name).name or name,
        "constant_bytes": constant_bytes(model),
        "macs": _number(describer.total_macs),
        "has_sizes": describer.has_sizes,
        "graphs": [describer.graph(graph) for graph in model.graphs],
    }
    if findings:
        reference = PurePath(findings.reference).name
        if reference == content["name"]:
            reference, content["name"] = findings.reference, name
        summary = {key: findings.report[key] for key in ("samples", "accuracy", "threshold")}
        content["comparison"] = summary | {"reference": reference}
    return content


class _Describer:
    def __init__(self, model: Model, findings: PageComparison | None) -> None:
        self.layers = findings.layers if findings else {}
        self.outputs = findings.outputs if findings else {}
        self.inference = infer(link(model))
        self.macs: dict[Tensor, Dim | None] = {}
        self.iterations: dict[Tensor, Dim | None] = {}
        # The main graph comes last, so that its counts hold for the subgraphs that it shares.
        for index in sorted(model.entry_points, reverse=True):
            ports = with_default_sizes([Port.of(tensor) for tensor in model.graphs[index].inputs])
            count = count_macs(model, [port.shape for port in ports], index)
            self.macs |= count.by_node
            self.iterations |= count.iterations
        self.has_sizes = has_static_shapes(ports)
        self.total_macs = total(count.by_kind.values())

    def graph(self, graph: Graph) -> dict[str, Any]:
        """Describes a graph's boxes. Nodes that only unpack a constant appear as that constant."""
        constants = constant_tensors(graph)
        stored: dict[Tensor, list[Tensor]] = {}
        boxes = [self._port("input", tensor, self.layers) for tensor in graph.inputs]
        producers = {tensor: number for number, tensor in enumerate(graph.inputs)}
        for position, node in enumerate(graph.nodes):
            held = [part for t in node.operands if t in constants for part in stored.get(t, [t])]
            if node.op in ("DEQUANTIZE", "DENSIFY") and node.outputs[0] in constants:
                stored[node.outputs[0]] = held
                continue
            sources = list(dict.fromkeys(producers[t] for t in node.operands if t in producers))
            producers.update(dict.fromkeys(node.outputs, len(boxes)))
            weights = [tensor for tensor in held if tensor.data is not None]
            boxes.append(self._node(node, weights) | {"position": position, "sources": sources})
        for tensor in graph.outputs:
            sources = [producers[tensor]] if tensor in producers else []
            boxes.append(self._port("output", tensor, self.outputs) | {"sources": sources})
        layout = lay_out([box["sources"] for box in boxes])
        for box, row, column, trunk in zip(boxes, *layout, strict=True):
            box.update(row=row, column=column, trunk=trunk)
        return {"name": graph.name, "boxes": boxes}

    def _port(
        self, role: str, tensor: Tensor, found: Mapping[Tensor, Difference]
    ) -> dict[str, Any]:
        return {
            "role": role,
            "operator": role.upper(),
            "tensors": [self._tensor(tensor, found.get(tensor))],
            "sources": [],
        }

    def _node(self, node: Node, weights: list[Tensor]) -> dict[str, Any]:
        first = node.outputs[0] if node.outputs else None
        return {
            "role": "node",
            "operator": node.custom_code or node.op,
            "tensors": [self._tensor(tensor, self.layers.get(tensor)) for tensor in node.outputs],
            "constants": [self._tensor(tensor, None) for tensor in weights],
            "bytes": sum(tensor.data.size for tensor in weights if tensor.data is not None),
            "macs": _number(self.macs.get(first, _uncounted(node))) if first else _uncounted(node),
            "options": options_of(node),
            "calls": _calls(node),
        } | ({"iterations": _number(self.iterations[first])} if first in self.iterations else {})

    def _tensor(self, tensor: Tensor, difference: Difference | None) -> dict[str, Any]:
        shape = shape_of(self.inference.tensors.get(tensor, tensor))
        described = {"name": tensor.name, "dtype": str(tensor.dtype), "shape": shape}
        return described | _ranges(tensor) | ({"error": difference.to_json()} if difference else {})


def _number(count: Dim | None) -> int | None:
    return count if isinstance(count, int) else None


def _uncounted(node: Node) -> int | None:
    """Returns the MACs of a node that was not counted: none, if its operator never has any."""
    kind = OPERATORS.get(node.kind)
    return 0 if kind and not kind.defines("macs") and not kind.subgraph_options else None


def _calls(node: Node) -> list[dict[str, Any]]:
    """Lists the subgraphs that a node runs, each with its role, such as "body"."""
    fields = node.options.fields if node.options else {}
    names = declaration_of(node).subgraph_options
    return [{"role": name.split("_")[0], "graph": fields[name]} for name in names if name in fields]


def _ranges(tensor: Tensor) -> dict[str, Any]:
    """Returns the scales, and the real range that the tensor can hold or was calibrated to."""
    port, recorded = Port.of(tensor), tensor.quantization
    if port.scale is not None:
        scales = [float(tensor.scales.min()), float(tensor.scales.max())]
        ranges = {"scales": finite(scales), "channels": tensor.scales.size}
        if tensor.scales.size == 1 and tensor.dtype in QUANTIZED_TYPES:
            limits = [(limit - port.zero_point) * port.scale for limit in tensor.dtype.limits]
            ranges |= {"zero_point": port.zero_point, "limits": finite(limits)}
        return ranges
    if recorded and recorded.minimum is not None and recorded.maximum is not None:
        ends = np.concatenate([recorded.minimum, recorded.maximum])
        return {"limits": finite([float(ends.min()), float(ends.max())])} if ends.size else {}
    return {}
