"""A model with its chosen weights taken out, as a graph for a batch of any size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from roundel.errors import UnsupportedError, shortened
from roundel.ir import DType, Graph, Model, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ops import bind
from roundel.ops.core.builder import GraphBuilder, Value, int32s
from roundel.ops.core.checks import has_scale
from roundel.ops.core.linking import link
from roundel.ops.recurrent.sequence import Recurrent
from roundel.passes.pipeline import for_session
from roundel.training.autodiff import NoDerivativeError
from roundel.training.heads import Head, find_heads
from roundel.training.parameters import Weights, with_parameters
from roundel.training.unrolling import unrolled
from roundel.training.vmap import batched

#: The shape of each input, for one run of the model as its file has it.
Shapes = tuple[tuple[int, ...], ...]
_MOST_NAMES_SHOWN = 4


class Network:
    def __init__(self, model: Model, layers: int | Sequence[str] | frozenset[int] | None) -> None:
        self.model, self.weights = model, Weights(model)
        #: What stands for each parameter in the graphs.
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
        """Those that a loss can be about."""
        return self._linked.outputs

    def _single(self, shapes: Shapes) -> Graph:
        """For one run."""
        inputs = [replace(t, shape=s) for t, s in zip(self.inputs, shapes, strict=True)]
        return unrolled(self._linked, inputs, self.sources.values())

    def _rows(self, shapes: Shapes) -> int:
        """The samples along the first axis of one run, or 0 if that axis does not count them."""
        graph = self.single(shapes)
        lengths = {t.static_shape[0] if t.rank else 0 for t in (*graph.inputs, *graph.outputs)}
        readers = (n for n in self._linked.nodes if not set(n.operands).isdisjoint(self.inputs))
        starts_with_time = any(
            isinstance(op, Recurrent) and op.input_rank == 3 and not op.time_axis
            for op in (bind(node, shapes_known=False) for node in readers)
        )
        is_vector = all(t.rank == 1 for t in graph.inputs) and lengths != {1}
        return 0 if len(lengths) > 1 or starts_with_time or is_vector else lengths.pop()

    def sample_shapes(self, shapes: Shapes) -> tuple[Shapes, Shapes]:
        """Of the inputs and of the outputs."""
        graph, first = self.single(shapes), int(self.rows(shapes) > 0)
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
        copies = -(-batch // rows)
        graph = batched(self.single(shapes), copies)
        sources, count = tuple(self.sources.values()), len(graph.inputs)
        tidy = for_session(replace(remove_dead_nodes(graph), inputs=(*graph.inputs, *sources)))
        given, made = self.sample_shapes(shapes)
        inputs = [replace(t, shape=(batch, *s)) for t, s in zip(self.inputs, given, strict=True)]
        operands = []
        for tensor, wanted in zip(inputs, tidy.inputs[:count], strict=True):
            x = tape.value(tensor)
            if batch % rows:
                x = x.apply("GATHER", int32s(np.arange(copies * rows) % batch))
            operands.append(x.reshape(wanted.static_shape).tensor)
        # Tidying may have fused operators that are spelled out for their derivatives.
        plain = unrolled(tidy, [*operands, *sources], sources)
        tape.nodes += plain.nodes
        outputs = []
        for tensor, shape in zip(plain.outputs, made, strict=True):
            y = tape.value(tensor)
            y = (
                y
                if tensor.dtype is DType.FLOAT32
                else tape.apply("DEQUANTIZE", y, dtype=DType.FLOAT32)
            )
            outputs.append(y.reshape([copies * rows, *shape]).narrow(0, 0, batch))
        return inputs, outputs

    def advice(self, error: NoDerivativeError) -> str:
        """Which layers can be trained, although gradients stop at a node."""
        stop = error.node.origin
        after = [
            repr(shortened(layer.name, 60))
            for layer in self.weights.layers
            if stop is not None and min(layer.positions) > stop
        ]
        if not after:
            return "no later layer has weights, so end the model earlier: `roundel edit --outputs`"
        more = len(after) - _MOST_NAMES_SHOWN
        names = ", ".join(after[:_MOST_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
        how = f"--last {len(after)} or layers={len(after)}"
        return f"the layers after it can still be trained ({names}), with {how}"
