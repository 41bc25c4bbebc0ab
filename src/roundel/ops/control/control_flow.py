"""Declares the control-flow operators, which run subgraphs of the model."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from roundel.errors import ModelError
from roundel.ir import Array, DType, Graph, Shape, Tensor
from roundel.ir.dims import format_shape
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import CARRIED_TYPES, expect
from roundel.ops.core.declaration import Operator
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support

#: Runs a graph on arrays. Each engine passes its own.
Call = Callable[[Graph, Sequence[Array]], list[Array]]
#: The output shapes of the subgraph with a given number, for given input shapes, if decided.
InferGraph = Callable[[int, Sequence[Shape] | None], Sequence[Shape] | None]


class ControlFlow(Operator):
    """The base of operators with subgraphs.

    `evaluate` takes a `Call` before the inputs, and `infer_graphs` replaces `infer`.
    """

    output_count: ClassVar[int | None] = None

    def infer_graphs(self, infer: InferGraph) -> Sequence[Shape] | None:
        """Returns the outputs' shapes, or None if they are known only at run time."""
        raise NotImplementedError

    def interfaces(self) -> Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Returns, for each subgraph, tensors with the types of its inputs and outputs."""
        raise NotImplementedError

    def check_types(self) -> None:
        super().check_types()
        self.check_interfaces()

    def check_interfaces(self) -> None:
        expect(len(self.node.subgraphs) == len(self.subgraph_options), "it lacks its options")
        for graph, wanted in zip(self.node.subgraphs, self.interfaces(), strict=True):
            found, needed = (
                " to ".join(format_shape(t.dtype for t in side) for side in interface)
                for interface in ((graph.inputs, graph.outputs), wanted)
            )
            expect(found == needed, f"subgraph {graph.name!r} goes from {found}, not {needed}")


def expect_one_condition(shape: Shape) -> None:
    if not all(must_equal(dim, 1) for dim in shape):
        raise ModelError(f"the condition has the shape {format_shape(shape)}, not one element")


def _holds(condition: Array) -> bool:
    expect_one_condition(condition.shape)
    return bool(condition.item())


class _PlainCall(ControlFlow):
    """Passes its inputs to one subgraph, and gives that one's outputs."""

    arguments: tuple[Tensor, ...]

    signatures = ((CARRIED_TYPES,),)

    def interfaces(self) -> list[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return [(self.arguments, self.outputs)]

    def infer_graphs(self, infer: InferGraph) -> Sequence[Shape] | None:
        return infer(0, [tensor.shape for tensor in self.arguments])

    def evaluate(self, call: Call, *arguments: Array) -> list[Array]:
        return call(self.node.subgraphs[0], arguments)


@operator("CALL", options="CallOptions")
class CallGraph(_PlainCall):
    """Runs a subgraph."""

    subgraph: int = 0

    subgraph_options = ("subgraph",)


@operator("STABLEHLO_COMPOSITE", options="StableHLOCompositeOptions")
class CompositeCall(_PlainCall):
    """Whatever its decomposition computes, which is a subgraph. Its name changes nothing."""

    decomposition_subgraph_index: int = 0

    subgraph_options = ("decomposition_subgraph_index",)
    litert = Support()


@operator("CALL_ONCE", options="CallOnceOptions")
class CallOnce(ControlFlow):
    """Runs a subgraph that gives variables their first values: once, and again after a reset."""

    done: Tensor | None
    init_subgraph_index: int = 0

    signatures = ((DType.BOOL,),)
    output_count = 0
    state_inputs = ("done",)
    subgraph_options = ("init_subgraph_index",)
    litert = Support()
    tflite_micro = Support()

    def hidden_state(self) -> Tensor:
        # Every signature that names the subgraph shares the flag.
        key = f"initialized by {self.init_subgraph_index}"
        return Tensor("done", DType.BOOL, (), state_key=key)

    def check(self) -> None:
        expect(self.done and self.done.shape == (), "it takes no input")

    def interfaces(self) -> list[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return [((), ())]

    def infer_graphs(self, infer: InferGraph) -> Sequence[Shape] | None:
        return infer(0, [])

    def evaluate(self, call: Call, done: Array) -> list[Array]:
        if not done:
            call(self.node.subgraphs[0], [])
            done[...] = True
        return []


@operator("IF", options="IfOptions")
class If(ControlFlow):
    """Runs one of two subgraphs, whose outputs may differ in shape."""

    condition: Tensor
    arguments: tuple[Tensor, ...]
    then_subgraph_index: int = 0
    else_subgraph_index: int = 0

    signatures = ((DType.BOOL, CARRIED_TYPES),)
    subgraph_options = ("then_subgraph_index", "else_subgraph_index")
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        expect_one_condition(self.condition.shape)

    def interfaces(self) -> list[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return [(self.arguments, self.outputs)] * 2

    def infer_graphs(self, infer: InferGraph) -> Sequence[Shape] | None:
        """A branch that does not suit the arguments' shapes is an error only if it is taken."""
        shapes = [tensor.shape for tensor in self.arguments]
        results, errors = [], []
        for arm in (0, 1):
            try:
                results.append(infer(arm, shapes))
            except ModelError as error:
                errors.append(error)
        if not results:
            raise errors[0]
        then, otherwise = results[0], None if errors else results[1]
        return then if then == otherwise else None

    def evaluate(self, call: Call, condition: Array, *arguments: Array) -> list[Array]:
        return call(self.node.subgraphs[0 if _holds(condition) else 1], arguments)


@operator("WHILE", options="WhileOptions")
class While(ControlFlow):
    """Passes values through one subgraph for as long as another holds. Shapes may change."""

    values: tuple[Tensor, ...]
    cond_subgraph_index: int = 0
    body_subgraph_index: int = 0

    signatures = ((CARRIED_TYPES,),)
    subgraph_options = ("cond_subgraph_index", "body_subgraph_index")
    litert = Support()
    tflite_micro = Support()

    def check_types(self) -> None:
        given, made = ([t.dtype for t in side] for side in (self.values, self.outputs))
        expect(given == made, f"it takes {format_shape(given)}, but gives {format_shape(made)}")
        super().check_types()

    def interfaces(self) -> list[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return [(self.values, [Tensor("", DType.BOOL, ())]), (self.values, self.values)]

    def infer_graphs(self, infer: InferGraph) -> Sequence[Shape] | None:
        shapes = [tensor.shape for tensor in self.values]
        condition, after = infer(0, shapes), infer(1, shapes)
        if condition is None or after != shapes:
            return None
        expect_one_condition(condition[0])
        return shapes

    def evaluate(self, call: Call, *values: Array) -> list[Array]:
        condition, body = self.node.subgraphs
        current = [value.copy() for value in values]
        while _holds(call(condition, current)[0]):
            current = call(body, current)
        return current


@operator("STABLEHLO_WHILE", options="StablehloWhileOptions")
class StablehloWhile(While):
    """Another name for WHILE."""
