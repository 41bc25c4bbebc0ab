"""Holds the graph that a session runs, and parses and checks it only if something needs it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from roundel.compiler.program import Port
from roundel.errors import BrokenModelError, InputError, ModelError, UnsupportedError
from roundel.formats.recognition import FROM_ONNX
from roundel.formats.source import ModelFile
from roundel.ir import Dim, Graph, Model, Shape, Signature, Tensor
from roundel.ir.dims import format_shape
from roundel.ir.dtypes import INTERFACE_TYPES
from roundel.ir.fingerprint import fingerprint
from roundel.ir.locks import importing
from roundel.options import unknown_signature


@dataclass(frozen=True)
class Interface:
    """The inputs, outputs and signatures that a session shows its caller."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: For each input, its other name: its tensor's, or its signature's.
    aliases: tuple[str, ...]
    signatures: tuple[str, ...]
    has_state: bool


def _conflicting_sizes(ports: Sequence[Port], shapes: Sequence[Shape]) -> str:
    """Describes the first two axes that are one dimension but have different sizes, if any do."""
    first: dict[Dim, tuple[Dim, str]] = {}
    for port, shape in zip(ports, shapes, strict=False):
        for axis, (dim, size) in enumerate(zip(port.shape, shape, strict=False)):
            place = f"{size} on axis {axis} of input {port.name!r}"
            expected, earlier = first.setdefault(dim, (size, place))
            if size != expected and not isinstance(dim, int):
                return f"dimension {dim} is {earlier}, but {place}"
    return ""


class _ShapeChecker:
    @cached_property
    def graph(self) -> Graph:
        raise NotImplementedError

    @cached_property
    def _folded(self) -> Graph:
        with importing():
            from roundel.passes.simplify import simplify

        return simplify(self.graph, [None] * len(self.graph.inputs)).graph

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        """Runs every operator's checks again, now that the dynamic dimensions are known."""
        with importing():
            from roundel.ops.core.inference import raise_if_unsupported
            from roundel.passes.simplify import simplify

        raise_if_unsupported(simplify(self._folded, shapes).unsupported)


class LazyGraph(_ShapeChecker):
    """A model's graph for one signature.

    Its imports are deferred, because a model in the code cache opens without them.
    """

    def __init__(
        self,
        source: Model | ModelFile,
        *,
        float_io: bool,
        signature: str | None = None,
        for_compiler: bool = False,
    ) -> None:
        self._source = source
        self._for_compiler = for_compiler
        self._float_io = float_io
        self._key = signature

    @cached_property
    def model(self) -> Model:
        if not isinstance(self._source, ModelFile):
            return self._source
        return self._source.model_for_compiler() if self._for_compiler else self._source.model

    def without_axis_names(
        self, ports: Sequence[Port], shapes: Sequence[Shape]
    ) -> "LazyGraph | None":
        """Returns the graph to run instead, if ONNX axes of one name have got different sizes.

        The import relies on their being equal, but exporters let any axes have any names.
        """
        source, conflict = self._source, _conflicting_sizes(ports, shapes)
        if conflict and isinstance(source, ModelFile) and source.format == "onnx":
            return LazyGraph(
                source.without_axis_names(),
                float_io=self._float_io,
                for_compiler=self._for_compiler,
            )
        if conflict and isinstance(source, Model) and source.description.startswith(FROM_ONNX):
            raise InputError(
                conflict, remedy="if they may differ, export them with different names"
            )
        return None

    def release(self) -> None:
        """Frees the graphs, which are made again if needed. No thread may be using them."""
        for name in ("model", "_signature", "_linked", "graph", "_folded"):
            vars(self).pop(name, None)

    @cached_property
    def identity(self) -> object:
        if isinstance(self._source, ModelFile):
            return self._source.digest, self._float_io, self._key
        return fingerprint(self._linked), self._float_io, self._key, repr(self.model.signatures)

    @cached_property
    def _signature(self) -> Signature | None:
        """The signature that was asked for or, if none was, one that describes the first graph."""
        signatures = self.model.signatures
        if self._key is None:
            return next((signature for signature in signatures if signature.graph == 0), None)
        for signature in signatures:
            if signature.key == self._key:
                return signature
        raise unknown_signature(self._key, (signature.key for signature in signatures))

    @property
    def _index(self) -> int:
        return self._signature.graph if self._signature else 0

    @cached_property
    def _linked(self) -> Graph:
        with importing():
            from roundel.ops.core.linking import link

        return link(self.model, self._index)

    @cached_property
    def graph(self) -> Graph:
        """The linked graph with inferred shapes. Raises an error if the reference cannot run it."""
        with importing():
            from roundel.ir.analysis import remove_dead_nodes_everywhere
            from roundel.ops.core.checks import CARRIED_TYPES
            from roundel.ops.core.inference import infer, raise_if_unsupported
            from roundel.passes.surgery.float_io import with_float_io

        graph = self._linked
        inference = infer(with_float_io(graph) if self._float_io else graph)
        custom = any(node.op == "CUSTOM" and not lack for node, lack in inference.unsupported)
        remedy = "a custom one can be defined with roundel.register_operator"
        raise_if_unsupported(inference.unsupported, remedy if custom else "")
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor.dtype not in (*CARRIED_TYPES, *INTERFACE_TYPES) or tensor.is_encoded:
                raise UnsupportedError(f"tensor {tensor} cannot be an input or an output")
        # No engine should refuse inputs over a node that another leaves out.
        return remove_dead_nodes_everywhere(inference.graph)

    @cached_property
    def interface(self) -> Interface:
        declared, signature = self.model.graphs[self._index], self._signature
        sides = []
        for tensors, originals, named in (
            (self.graph.inputs, declared.inputs, signature and signature.inputs),
            (self.graph.outputs, declared.outputs, signature and signature.outputs),
        ):
            unused: dict[Tensor, list[str]] = {}
            for name, tensor in reversed(named or ()):
                unused.setdefault(tensor, []).append(name)
            ports = []
            for tensor, original in zip(tensors, originals, strict=True):
                names = [tensor.name, (unused.get(original) or [tensor.name]).pop()]
                name, alias = names if self._key is None else names[::-1]
                ports.append((Port.of(tensor)._replace(name=name), alias))
            sides.append(ports)
        inputs, outputs = (tuple(port for port, _ in side) for side in sides)
        keys = tuple(signature.key for signature in self.model.signatures)
        has_state = any(node.touches_state for node in self.graph.nodes)
        return Interface(inputs, outputs, tuple(alias for _, alias in sides[0]), keys, has_state)

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        try:
            for tensor, shape in zip(self.graph.inputs, shapes, strict=True):
                replace(tensor, shape=shape).check_limits()
            super().check_shapes(shapes)
        except (ModelError, UnsupportedError) as error:
            given = ", ".join(map(format_shape, shapes))
            raise InputError(f"the model cannot take inputs of shape {given}: {error}") from error

    @contextmanager
    def blaming_inputs(self) -> Iterator[None]:
        """The model has been checked, so a rule that breaks in a run is broken by the data."""
        try:
            yield
        except BrokenModelError:
            raise
        except ModelError as error:
            raise InputError(str(error)) from error


class GraphPart(_ShapeChecker):
    """Some nodes of a linked graph, or a subgraph. Its inputs may come in any shapes."""

    interface = Interface((), (), (), (), False)
    #: Errors pass on to the whole graph.
    blaming_inputs = nullcontext[None]

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def identity(self) -> object:
        return fingerprint(self.graph)
