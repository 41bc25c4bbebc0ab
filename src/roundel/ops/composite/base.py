"""Defines `Composite`, the base of operators that are nothing but a composition of others.

Such an operator has no NumPy meaning and no kernel of its own: `link` puts its definition in its
place, for both engines and for export. Its shape rule is the definition's too.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, Graph, Node, Shape, Symbol, Tensor
from roundel.ir.dims import free_symbols, size_hint, substitute
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import MOVABLE_TYPES, expect, has_scale
from roundel.ops.core.declaration import (
    InferredShape,
    Operator,
    ShapeUndecidedError,
    TypeSignature,
    require_static,
)
from roundel.ops.core.registry import bind
from roundel.ops.core.traits import ValueFlow
from roundel.ops.core.value import Value

#: The operators that a definition may apply to weights, which are then rearranged at once.
_FOLDED = frozenset({"TRANSPOSE", "GATHER", "REVERSE_V2"})


class Definition(NamedTuple):
    """The nodes that one composite node stands for."""

    nodes: Sequence[Node]
    results: Sequence[Tensor]
    #: The results' shapes, in the symbols of the composite node's inputs.
    shapes: Sequence[InferredShape]


class _DefinitionBuilder(GraphBuilder):
    """Rearranges constants as it goes, so that each layer's weights are a constant of its own."""

    def append(self, node: Node) -> tuple[Tensor, ...]:
        is_plain = all(t.value is not None and not t.is_quantized for t in node.operands)
        if node.op in _FOLDED and is_plain:
            (output,) = node.outputs
            if size_hint(output.size) <= size_hint(node.operands[0].size):
                value = bind(node).evaluate(*(tensor.value for tensor in node.operands))
                return (Tensor.constant(output.name, np.asarray(value)),)
        return super().append(node)


class Composite(Operator):
    """An operator that `define` builds from others. It takes the types that they take."""

    signatures: ClassVar[Sequence[TypeSignature]] = ((MOVABLE_TYPES,),)
    #: Whether the node stays when a model is optimized or quantized, because its definition uses
    #: operators that LiteRT lacks.
    stays_in_files: ClassVar[bool] = False

    def define(self, *args: Any, **kwargs: Any) -> Value | Sequence[Value]:
        """Computes the outputs from a `Value` for each input. Dimensions may be symbolic."""
        raise NotImplementedError

    @cached_property
    def builder(self) -> GraphBuilder:
        builder = _DefinitionBuilder(require_shapes=True)
        builder.derive_from(self.node)
        return builder

    @property
    def body(self) -> Graph:
        """The function of scalars that `body_option` names. Linking finds it."""
        expect("body" in self.node.extras, "it lacks its options")
        body: Graph = self.node.extras["body"]
        return body

    @property
    def declared_shape(self) -> list[int]:
        """The output's shape in the file, for an operator that takes it from there."""
        return [require_static(dim) for dim in self.output.shape]

    def check_types(self) -> None:
        super().check_types()
        expect(self.outputs, "it has no output")
        tensors = *self.node.operands, *self.outputs
        if self.value_flow is ValueFlow.COMPUTED and any(map(has_scale, tensors)):
            raise UnsupportedError("on quantized tensors")

    def infer_all(self) -> Sequence[InferredShape]:
        return self.definition().shapes

    def evaluate(self, *arrays: Array | None) -> Array:
        """Runs only if the node could not be inlined with the shapes that the file declares."""
        raise UnsupportedError(f"{self.node}: its inputs' shapes depend on data")

    def definition(self) -> Definition:
        """Builds the nodes. Each dynamic dimension becomes a symbol that SHAPE can read."""
        builder, symbols = self.builder, dict[Dim, Symbol]()

        def plain(dim: Dim) -> Dim:
            if isinstance(dim, int):
                return dim
            return symbols.setdefault(dim, Symbol(builder.fresh_name("dim"), size_hint(dim))).dim

        stand_ins = {
            tensor: replace(tensor, shape=tuple(map(plain, tensor.shape)))
            for tensor in self.node.operands
            if tensor.data is None
        }
        try:
            found = self.define(*builder.values(t and stand_ins.get(t, t) for t in self.inputs))
        except ShapeUndecidedError:
            raise UnsupportedError("with these dimensions dynamic") from None
        except UnsupportedError as error:
            raise UnsupportedError(error.problem) from None
        results = [value.tensor for value in ([found] if isinstance(found, Value) else found)]
        given, made = ([str(t.dtype) for t in side] for side in (self.outputs, results))
        if given != made:
            raise ModelError(f"it gives {', '.join(made)}, not {', '.join(given)}")
        real = {new: old for old, new in stand_ins.items()}
        dims = {symbol: dim for dim, symbol in symbols.items()}
        return Definition(
            [node.rewired(real) for node in builder.nodes],
            [real.get(tensor, tensor) for tensor in results],
            [_in_terms_of(dims, tensor.shape) for tensor in results],
        )


def _in_terms_of(dims: dict[Symbol, Dim], shape: Shape) -> InferredShape:
    return [substitute(dim, dims) if free_symbols([dim]) <= dims.keys() else None for dim in shape]


def expect_axes(rank: int, **options: Sequence[int]) -> None:
    """Checks that each option lists distinct axes of a tensor of that rank."""
    for name, axes in options.items():
        is_valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
        expect(is_valid, f"option `{name}` is {list(axes[:16])}, not distinct axes below {rank}")


def expect_entries(count: int, **options: Sequence[int]) -> None:
    for name, entries in options.items():
        expect(len(entries) == count, f"option `{name}` has {len(entries)} entries, not {count}")


def other_axes(rank: int, *listed: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in listed)]


def with_axes_at(x: Value, places: Sequence[int]) -> Value:
    """Moves each axis i to `places[i]`, which is the inverse of `transpose`."""
    return x.transpose(np.argsort(places).tolist())
