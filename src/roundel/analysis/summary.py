"""Summarizes what a model holds, and which engines can run it."""

from collections import Counter
from typing import Any, NamedTuple

from roundel.analysis.contents import shape_of
from roundel.compiler.pipeline import without_kernels
from roundel.compiler.program import Port
from roundel.formats.runtimes import LITERT, MICRO
from roundel.formats.source import ModelFile
from roundel.ir import Model, Node
from roundel.ir.dims import size_hint
from roundel.ops import bind
from roundel.ops.core.inference import Inference, describe_obstacles, infer
from roundel.ops.core.linking import link
from roundel.passes.legalization import lacking, lacking_when_saved


class OperatorUse(NamedTuple):
    name: str
    nodes: int
    #: At the example shapes. None if some of the nodes could not be analysed.
    macs: int | None


class RuntimeSupport(NamedTuple):
    """The operators of a model that another TFLite runtime cannot run."""

    name: str
    #: The operators that it lacks or miscomputes in the model as it stands.
    unsupported: list[str]
    #: Those that are left once Roundel has saved the model as TFLite.
    unsupported_when_saved: list[str]


class Summary(NamedTuple):
    path: str
    format: str
    description: str
    file_bytes: int
    constant_bytes: int
    graphs: int
    signatures: list[str]
    inputs: list[Port]
    outputs: list[Port]
    operators: list[OperatorUse]
    #: For each engine, what keeps it from running the model.
    obstacles: dict[str, list[str]]
    #: What the native engine leaves to the reference: operators on strings, and users' own.
    fallbacks: list[str]
    #: By "litert" and "tflite-micro".
    runtimes: dict[str, RuntimeSupport]

    @property
    def macs(self) -> int | None:
        counts = [use.macs for use in self.operators]
        return None if None in counts else sum(filter(None, counts))

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        engines = fields.pop("obstacles").items()
        return fields | {
            "inputs": [describe_port(port) for port in self.inputs],
            "outputs": [describe_port(port) for port in self.outputs],
            "operators": [use._asdict() for use in self.operators],
            "macs": self.macs,
            "engines": {name: {"runs": not lacks, "unsupported": lacks} for name, lacks in engines},
            "runtimes": {
                key: {"runs": not support.unsupported, **support._asdict()}
                for key, support in self.runtimes.items()
            },
        }


def describe_port(port: Port) -> dict[str, Any]:
    return port._asdict() | {"dtype": str(port.dtype), "shape": shape_of(port)}


def macs_of(node: Node, inference: Inference) -> int | None:
    """Returns an inferred node's multiply-accumulates at the example shapes, if they are known."""
    is_decided = node.outputs and inference.undecided.isdisjoint(node.outputs)
    return size_hint(bind(node).macs()) if is_decided else None


def constant_bytes(model: Model) -> int:
    """Returns the size of the constants. Tensors that share their data count once."""
    buffers = {
        tensor.data.ctypes.data: tensor.data.size
        for graph in model.graphs
        for tensor in graph.tensors
        if tensor.data is not None
    }
    return sum(buffers.values())


def runtime_support(model: Model) -> dict[str, RuntimeSupport]:
    lacks = {runtime: lacking(model, runtime) for runtime in (LITERT, MICRO)}
    left = lacking_when_saved(model) if any(lacks.values()) else lacks
    return {
        runtime.name.lower(): RuntimeSupport(
            runtime.name, describe_obstacles(found), describe_obstacles(left[runtime])
        )
        for runtime, found in lacks.items()
    }


def summarize(file: ModelFile) -> Summary:
    model = file.model
    inference = infer(link(model))

    costs: dict[str, list[int | None]] = {}
    for node in inference.graph.nodes:
        costs.setdefault(node.kind, []).append(macs_of(node, inference))
    counts = Counter(node.kind for graph in model.graphs for node in graph.nodes)
    operators = []
    for kind, count in counts.most_common():
        known = [cost for cost in costs.get(kind, []) if cost is not None]
        operators.append(OperatorUse(kind, count, sum(known) if len(known) == count else None))
    return Summary(
        file.name,
        file.format,
        model.description,
        file.size,
        constant_bytes(model),
        len(model.graphs),
        [signature.key for signature in model.signatures],
        [Port.of(tensor) for tensor in inference.graph.inputs],
        [Port.of(tensor) for tensor in inference.graph.outputs],
        operators,
        dict.fromkeys(("native", "reference"), describe_obstacles(inference.unsupported)),
        describe_obstacles((node, "") for node in without_kernels(inference.graph)),
        runtime_support(model),
    )
