"""Summarizes what a model holds, and which engines can run it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from roundel.analysis.contents import shape_of
from roundel.analysis.macs import count_macs, total
from roundel.compiler.pipeline import without_kernels
from roundel.compiler.program import Port
from roundel.errors import InputError, ModelError
from roundel.formats.runtimes import LITERT, MICRO
from roundel.formats.source import ModelFile
from roundel.ir import Dim, Model, Node
from roundel.ir.dims import format_shape, size_hint
from roundel.ops import bind
from roundel.ops.core.inference import Inference, describe_obstacles, infer
from roundel.ops.core.linking import link
from roundel.passes.legalization import lacking, lacking_when_saved
from roundel.passes.simplify import infer_computed_shapes
from roundel.runtime.input_shapes import InputShapes, with_default_sizes, with_given_shapes


class OperatorUse(NamedTuple):
    name: str
    nodes: int
    #: For one run of the main graph, in terms of the inputs' dynamic axes. None if it is unknown.
    macs: Dim | None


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
    #: The inputs at the sizes that the MACs are for.
    sized_inputs: list[Port]
    operators: list[OperatorUse]
    #: For each engine, what keeps it from running the model.
    obstacles: dict[str, list[str]]
    #: What the native engine leaves to the reference: operators on strings, and users' own.
    fallbacks: list[str]
    #: By "litert" and "tflite-micro".
    runtimes: dict[str, RuntimeSupport]

    @property
    def macs(self) -> Dim | None:
        return total(use.macs for use in self.operators)

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        engines = fields.pop("obstacles").items()
        del fields["sized_inputs"]
        return fields | {
            "input_shapes": list(map(shape_of, self.sized_inputs)),
            "inputs": [describe_port(port) for port in self.inputs],
            "outputs": [describe_port(port) for port in self.outputs],
            "operators": [use._asdict() | _describe_macs(use.macs) for use in self.operators],
            **_describe_macs(self.macs),
            "engines": {name: {"runs": not lacks, "unsupported": lacks} for name, lacks in engines},
            "runtimes": {
                key: {"runs": not support.unsupported, **support._asdict()}
                for key, support in self.runtimes.items()
            },
        }


def _describe_macs(macs: Dim | None) -> dict[str, object]:
    if macs is None or isinstance(macs, int):
        return {"macs": macs}
    return {"macs": None, "macs_formula": str(macs)}


def describe_port(port: Port) -> dict[str, Any]:
    return port._asdict() | {"dtype": str(port.dtype), "shape": shape_of(port)}


def macs_of(node: Node, inference: Inference) -> int | None:
    """Returns an inferred node's multiply-accumulates at the example shapes, if they are known."""
    is_decided = node.outputs and inference.undecided.isdisjoint(node.outputs)
    return size_hint(bind(node).macs()) if is_decided else None


def sized_inference(inference: Inference, ports: Sequence[Port]) -> Inference:
    """Infers again with the ports' shapes, if they differ from the graph's own."""
    graph, shapes = inference.graph, [port.shape for port in ports]
    if shapes == [tensor.shape for tensor in graph.inputs]:
        return inference
    try:
        return infer_computed_shapes(graph, shapes)
    except ModelError as error:
        listed = ", ".join(map(format_shape, shapes))
        raise InputError(f"the model cannot take inputs of shape {listed}: {error}") from error


def constant_bytes(model: Model) -> int:
    """Returns the size of the constants. Tensors that share their data count once."""
    buffers = {
        tensor.data.ctypes.data: tensor.data.size
        for tensor in model.all_tensors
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


def summarize(file: ModelFile, input_shapes: InputShapes | None = None) -> Summary:
    model = file.model
    inference = infer(link(model))
    declared = [Port.of(tensor) for tensor in inference.graph.inputs]
    public = {t: name for s in model.signatures if s.graph == 0 for name, t in s.inputs}
    aliases = [public.get(tensor, tensor.name) for tensor in model.main.inputs]
    ports = with_default_sizes(with_given_shapes(declared, input_shapes, aliases))
    try:
        sized = sized_inference(inference, ports)
    except InputError:
        if input_shapes is not None:
            raise
        # The model refuses a batch of 1.
        ports, sized = declared, inference
    shown = inference.graph if input_shapes is None else sized.graph

    macs = count_macs(model, [port.shape for port in ports]).by_kind
    counts = Counter(node.kind for node in model.all_nodes)
    operators = [OperatorUse(kind, n, macs.get(kind, 0)) for kind, n in counts.most_common()]
    return Summary(
        file.name,
        file.format,
        model.description,
        file.size,
        constant_bytes(model),
        len(model.graphs),
        [signature.key for signature in model.signatures],
        [Port.of(tensor) for tensor in shown.inputs],
        [Port.of(tensor) for tensor in shown.outputs],
        ports,
        operators,
        dict.fromkeys(("native", "reference"), describe_obstacles(inference.unsupported)),
        describe_obstacles((node, "") for node in without_kernels(inference.graph)),
        runtime_support(model),
    )
