"""Assembles the models that training runs: a step of gradient descent, and an evaluation.

Their inputs are the model's, a target for each of its outputs, and perhaps more. Their outputs are
a loss for each of its outputs, in one vector, and then those outputs themselves. The weights and
the optimizer's state are resource variables. On the desktop the host writes them, so the compiled
step is cached whatever the weights are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from roundel.autodiff.reverse_mode import NoDerivativeError, gradients
from roundel.errors import UnsupportedError
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef, live_nodes
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import Value, concatenate
from roundel.training.losses import sample_losses, target_for
from roundel.training.network import Network, Shapes
from roundel.training.objectives import objectives
from roundel.training.optimizers import update_rule
from roundel.training.settings import Settings
from roundel.training.variables import WEIGHTS, VariableKey, Variables, assignments, reads


class StepBuilder:
    """Builds one such model. With `weighted`, an input after the targets weights each sample."""

    def __init__(
        self, network: Network, settings: Settings, shapes: Shapes, *, weighted: bool
    ) -> None:
        self._network, self._settings = network, settings
        self._tape = tape = GraphBuilder("step", require_shapes=True)
        self.variables = Variables(tape)
        self._weights: dict[VariableKey, Tensor] = {
            (WEIGHTS, t.name): t for t in network.sources.values()
        }
        self._rate = Tensor("learning_rate", DType.FLOAT32, ())
        batch = settings.batch_size
        self._inputs, outputs = network.record(tape, shapes, batch)
        producers = UseDef(tape.nodes).producers
        tape.prefix, tape.origin = "loss", None
        suffixes = [str(n) for n in range(len(outputs))] if outputs[1:] else [""]
        kinds = objectives(settings, network.heads(shapes))
        targets = [
            target_for(kind, y.tensor, f"target{suffix}")
            for kind, y, suffix in zip(kinds, outputs, suffixes, strict=True)
        ]
        self._inputs += targets
        sample_weights = tape.value(
            np.full(batch, 1 / batch if settings.reduction == "mean" else 1, np.float32)
        )
        if weighted:
            sample_weights = tape.value(Tensor("sample_weights", DType.FLOAT32, (batch,)))
            self._inputs.append(sample_weights.tensor)
        per_sample = [
            sample_losses(kind, y, tape.value(target), producers)
            for kind, y, target in zip(kinds, outputs, targets, strict=True)
        ]
        self._seeds = {losses.tensor: sample_weights for losses in per_sample}
        first, *others = ((losses * sample_weights).sum(0, keepdims=True) for losses in per_sample)
        self._outputs = [concatenate([first, *others], 0).tensor, *(y.tensor for y in outputs)]
        self._names = ["loss", *(t.name for t in network.outputs)]

    def evaluation(self) -> Model:
        return self._model(self._inputs, self._tape.nodes)

    def training(self) -> Model:
        """Returns a step whose last input is the learning rate. The host sets its variables."""
        self._add_backward_pass()
        return self._model([*self._inputs, self._rate], self._tape.nodes)

    def standalone(self) -> Model:
        """Like `training`, but with its own initial weights. At a rate of 0 it only predicts."""
        tape, rate = self._tape, self._tape.value(self._rate)
        learns = (rate > 0).tensor
        forward = len(tape.nodes)
        self._add_backward_pass()
        # Read again in the branch, the weights are not copied for it.
        backward = live_nodes([*reads(self._weights), *tape.nodes[forward:]], ())
        produced = {tensor for node in backward for tensor in node.outputs}
        read = (tensor for node in backward for tensor in node.operands)
        passed = tuple(dict.fromkeys(t for t in read if t not in produced and t.data is None))
        initial = {
            (WEIGHTS, p.name): Tensor.constant(p.name, p.value) for p in self._network.sources
        }
        first = len(self._subgraphs(tape.nodes)) + 1
        start = make_node("CALL_ONCE", [], init_subgraph_index=first)
        branch = make_node(
            "IF", [learns, *passed], then_subgraph_index=first + 1, else_subgraph_index=first + 2
        )
        model = self._model([*self._inputs, self._rate], [*tape.nodes[:forward], branch], [start])
        added = (
            Graph((), (), tuple(assignments(initial)), "initialize"),
            _with_fresh_tensors(Graph(passed, (), backward, "learn")),
            _with_fresh_tensors(Graph(passed, (), (), "predict")),
        )
        return replace(model, graphs=(*model.graphs, *added))

    def _add_backward_pass(self) -> None:
        tape, network = self._tape, self._network
        found = gradients(tape, self._seeds, list(self._weights.values()))
        change = None
        try:
            for weights, gradient in found:
                tape.prefix = f"{weights.name}/update"
                change = change or update_rule(
                    self._settings, tape.value(self._rate), self.variables
                )
                updated: Value = tape.value(weights) - change(weights.name, gradient)
                self.variables.assign((WEIGHTS, weights.name), updated)
        except NoDerivativeError as error:
            error.remedy = network.advice(error)
            raise
        if change is None:
            raise UnsupportedError("the chosen weights have no effect on the model's outputs")

    def _subgraphs(self, nodes: Iterable[Node]) -> Sequence[Graph]:
        """Returns the model's subgraphs if frozen loops or branches still call them."""
        return self._network.model.graphs[1:] if any(node.subgraphs for node in nodes) else ()

    def _model(
        self, inputs: Sequence[Tensor], nodes: Sequence[Node], first: Sequence[Node] = ()
    ) -> Model:
        kept = live_nodes([*first, *reads(self._weights), *nodes], self._outputs)
        unlinked = tuple(replace(node, subgraphs=()) for node in kept)
        graph = Graph(tuple(inputs), tuple(self._outputs), unlinked, "step")
        names = zip(self._outputs, self._names, strict=True)
        named = graph.rewired({t: replace(t, name=name) for t, name in names})
        return Model((named, *self._subgraphs(nodes)), "A step of training")


def _with_fresh_tensors(graph: Graph) -> Graph:
    """Returns a copy of the graph that shares no tensor with any other."""
    return graph.rewired({tensor: replace(tensor) for tensor in graph.tensors})
