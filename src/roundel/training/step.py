"""The models that training runs: a step of descent, and the same without the descent.

Their inputs are the model's, a target for each of its outputs, and perhaps more. Their outputs are
a loss for each of its outputs, in one vector, and then those outputs themselves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef, live_nodes
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder, Value, concatenate
from roundel.training.autodiff import NoDerivativeError, gradients
from roundel.training.losses import sample_losses, target_for
from roundel.training.network import Network, Shapes
from roundel.training.objectives import objectives
from roundel.training.optimizers import descent
from roundel.training.settings import Settings
from roundel.training.variables import WEIGHTS, Key, Variables, assignments, reads


class Step:
    """Makes one model. With `weighted`, an input after the targets says what each sample counts."""

    def __init__(
        self, network: Network, settings: Settings, shapes: Shapes, *, weighted: bool
    ) -> None:
        self._network, self._settings = network, settings
        self._tape = tape = GraphBuilder("step", require_shapes=True)
        self.variables = Variables(tape)
        self._weights: dict[Key, Tensor] = {(WEIGHTS, t.name): t for t in network.sources.values()}
        self._rate = Tensor("learning_rate", DType.FLOAT32, ())
        batch = settings.batch_size
        self._inputs, outputs = network.record(tape, shapes, batch)
        makers = UseDef(tape.nodes).producers
        tape.prefix, tape.origin = "loss", None
        suffixes = [str(n) for n in range(len(outputs))] if outputs[1:] else [""]
        kinds = objectives(settings, network.heads(shapes))
        targets = [
            target_for(kind, y.tensor, f"target{suffix}")
            for kind, y, suffix in zip(kinds, outputs, suffixes, strict=True)
        ]
        self._inputs += targets
        shares = tape.value(
            np.full(batch, 1 / batch if settings.reduction == "mean" else 1, np.float32)
        )
        if weighted:
            shares = tape.value(Tensor("sample_weights", DType.FLOAT32, (batch,)))
            self._inputs.append(shares.tensor)
        each = [
            sample_losses(kind, y, tape.value(target), makers)
            for kind, y, target in zip(kinds, outputs, targets, strict=True)
        ]
        self._seeds = {losses.tensor: shares for losses in each}
        first, *others = ((losses * shares).sum(0, keepdims=True) for losses in each)
        self._outputs = [concatenate([first, *others], 0).tensor, *(y.tensor for y in outputs)]
        self._names = ["loss", *(t.name for t in network.outputs)]

    def evaluation(self) -> Model:
        return self._model(self._inputs, self._tape.nodes)

    def training(self) -> Model:
        """Its last input is the learning rate. The host must give its variables their values."""
        self._descend()
        return self._model([*self._inputs, self._rate], self._tape.nodes)

    def standalone(self) -> Model:
        """Like `training`, but with its own first weights. At a rate of 0 it only predicts."""
        tape, rate = self._tape, self._tape.value(self._rate)
        learns = (rate > 0).tensor
        forward = len(tape.nodes)
        self._descend()
        # Read again in the branch, the weights are not copied for it.
        backward = live_nodes([*reads(self._weights), *tape.nodes[forward:]], ())
        made = {tensor for node in backward for tensor in node.outputs}
        read = (tensor for node in backward for tensor in node.operands)
        passed = tuple(dict.fromkeys(t for t in read if t not in made and t.data is None))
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
            _own(Graph(passed, (), backward, "learn")),
            _own(Graph(passed, (), (), "predict")),
        )
        return replace(model, graphs=(*model.graphs, *added))

    def _descend(self) -> None:
        tape, network = self._tape, self._network
        found = gradients(tape, self._seeds, list(self._weights.values()))
        change = None
        try:
            for weights, gradient in found:
                tape.prefix = f"{weights.name}/update"
                change = change or descent(self._settings, tape.value(self._rate), self.variables)
                moved: Value = tape.value(weights) - change(weights.name, gradient)
                self.variables.assign((WEIGHTS, weights.name), moved)
        except NoDerivativeError as error:
            error.remedy = network.advice(error)
            raise
        if change is None:
            raise UnsupportedError("the chosen weights have no effect on the model's outputs")

    def _subgraphs(self, nodes: Iterable[Node]) -> Sequence[Graph]:
        """Frozen loops and branches name the model's own by number."""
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


def _own(graph: Graph) -> Graph:
    """With tensors that no other graph has."""
    return graph.rewired({tensor: replace(tensor) for tensor in graph.tensors})
