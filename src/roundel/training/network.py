"""Builds the forward pass for a batch of any size, with the trained weights as free tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from roundel.autodiff.reverse_mode import NoDerivativeError
from roundel.errors import UnsupportedError, shortened
from roundel.ir import DType, Graph, Model, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ir.dims import ceil_div
from roundel.ops import bind
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import has_scale
from roundel.ops.core.linking import link
from roundel.ops.core.value import Value, int32s
from roundel.ops.recurrent.sequence import Recurrent
from roundel.passes.pipeline import for_session
from roundel.training.heads import Head, find_heads
from roundel.training.unrolling import unrolled
from roundel.training.vmap import batched
from roundel.training.weights.parameters import ModelWeights, with_parameters

#: The shape of each input, for one run of the model as its file has it.
Shapes = tuple[tuple[int, ...], ...]
_MOST_NAMES_SHOWN = 4


class Network:
    def __init__(self, model: Model, layers: int | Sequence[str] | frozenset[int] | None) -> None:
        self.model, self.weights = model, ModelWeights(model)
        #: The placeholder tensor that replaces each trained parameter in the graphs.
        self.sources = {
            parameter: Tensor(parameter.name, DType.FLOAT32, parameter.value.shape)
            for parameter in self.weights.chosen(layers)
        }
        numbered = tuple(replace(node, origin=n) for n, node in enumerate(model.main.nodes))
        graphs = (replace(model.main, nodes=numbered), *model.graphs[1:])
        copies = {copy: tensor for p, tensor in self.sources.items() for copy in p.copies}
        linked = link(with_parameters(replace(model, graphs=graphs), self.sources | copies))
        reals = tuple(t for t in linked.outputs if t.dtype is DType.FLOAT32 or has_scale(t))
        if not reals or not linked.inputs:
            raise UnsupportedError("the model needs an input and a float output to be trained")
        self._linked = remove_dead_nodes(replace(linked, outputs=reals))
        self.single, self.rows = cache(self._single), cache(self._rows)
        self.heads = cache(self._heads)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._linked.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs that can have a loss."""
        return self._linked.outputs

    def _single(self, shapes: Shapes) -> Graph:
        """Returns the unrolled graph for one run of the model."""
        inputs = [replace(t, shape=s) for t, s in zip(self.inputs, shapes, strict=True)]
        return unrolled(self._linked, inputs, self.sources.values())

    def _rows(self, shapes: Shapes) -> int:
        """Returns the samples along the first axis of one run, or 0 if that is no batch axis."""
        graph = self.single(shapes)
        first_dims = {t.static_shape[0] if t.rank else 0 for t in (*graph.inputs, *graph.outputs)}
        consumers = (n for n in self._linked.nodes if not set(n.operands).isdisjoint(self.inputs))
        starts_with_time = any(
            isinstance(op, Recurrent) and op.input_rank == 3 and not op.time_axis
            for op in (bind(node, shapes_known=False) for node in consumers)
        )
        is_vector = all(t.rank == 1 for t in graph.inputs) and first_dims != {1}
        return 0 if len(first_dims) > 1 or starts_with_time or is_vector else first_dims.pop()

    def sample_shapes(self, shapes: Shapes) -> tuple[Shapes, Shapes]:
        """Returns the shapes of one sample's inputs and outputs."""
        graph, first = self.single(shapes), (1 if self.rows(shapes) else 0)
        inputs, outputs = (
            tuple(t.static_shape[first:] for t in side) for side in (graph.inputs, graph.outputs)
        )
        return inputs, outputs

    def _heads(self, shapes: Shapes) -> list[Head]:
        names = [tensor.name for tensor in self.outputs]
        return find_heads(self.single(shapes), names, self.sample_shapes(shapes)[1])

    def record(
        self, tape: GraphBuilder, shapes: Shapes, batch: int
    ) -> tuple[list[Tensor], list[Value]]:
        """Returns the inputs and the float outputs, whose first axes count the samples."""
        rows = self.rows(shapes) or 1
        copies = ceil_div(batch, rows)
        graph = batched(self.single(shapes), copies)
        sources, count = tuple(self.sources.values()), len(graph.inputs)
        optimized = for_session(replace(remove_dead_nodes(graph), inputs=(*graph.inputs, *sources)))
        input_shapes, output_shapes = self.sample_shapes(shapes)
        inputs = [
            replace(t, shape=(batch, *s)) for t, s in zip(self.inputs, input_shapes, strict=True)
        ]
        operands = []
        for tensor, wanted in zip(inputs, optimized.inputs[:count], strict=True):
            x = tape.value(tensor)
            if batch % rows:
                x = x.apply("GATHER", int32s(np.arange(copies * rows) % batch))
            operands.append(x.reshape(wanted.static_shape).tensor)
        # The passes may have fused operators that must be decomposed again for their VJPs.
        decomposed = unrolled(optimized, [*operands, *sources], sources)
        tape.nodes += decomposed.nodes
        outputs = []
        for tensor, shape in zip(decomposed.outputs, output_shapes, strict=True):
            y = tape.value(tensor)
            y = (
                y
                if tensor.dtype is DType.FLOAT32
                else tape.apply("DEQUANTIZE", y, dtype=DType.FLOAT32)
            )
            outputs.append(y.reshape([copies * rows, *shape]).narrow(0, 0, batch))
        return inputs, outputs

    def advice(self, error: NoDerivativeError) -> str:
        """Says which layers can still be trained, although gradients stop at a node."""
        stop = error.node.origin
        after = [
            repr(shortened(layer.name, 60))
            for layer in self.weights.layers
            if stop is not None and min(layer.positions) > stop
        ]
        if not after:
            return "no later layer has weights, so end the model earlier: `roundel edit --outputs`"
        more = len(after) - _MOST_NAMES_SHOWN
        names = ", ".join(after[:_MOST_NAMES_SHOWN])
        if more > 0:
            names += f" and {more} more"
        how = f"--last {len(after)} or layers={len(after)}"
        return f"the layers after it can still be trained ({names}), with {how}"
