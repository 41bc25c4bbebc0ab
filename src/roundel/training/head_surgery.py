"""Replaces a classifier's last layer by an untrained float32 one with another number of classes.

The nodes between that layer and the output, such as reshapes, pooling and a softmax, are kept and
made float32. The old layer's bias, scales and rectifier go with it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import RoundelError, UnsupportedError
from roundel.formats.flatbuffer.tflite_metadata import with_labels
from roundel.ir import DType, Model, Node, Tensor
from roundel.ir.analysis import UseDef, downstream, live_nodes
from roundel.ops import Operator, declaration_of, make_node
from roundel.ops.core.checks import has_scale
from roundel.ops.core.inference import check_model
from roundel.ops.core.traits import ActivationKind
from roundel.ops.core.value import int32s
from roundel.ops.math.elementwise import Broadcasting
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.matmul import FullyConnected, MatrixProduct
from roundel.passes.surgery.extraction import with_shapes
from roundel.passes.surgery.indexed_metadata import renumbered
from roundel.passes.surgery.refresh_shapes import infer_declared_shapes

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_WINDOW_OPTIONS = ("padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"the model's head cannot be replaced: {reason}")


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype is DType.FLOAT32 or has_scale(tensor)


class ClassifierHead:
    """A model's last layer, and the chain of nodes from there to its only output of scores."""

    def __init__(self, model: Model) -> None:
        self._model, graph = model, model.main
        outputs = list(filter(_is_real, graph.outputs))
        if len(outputs) != 1:
            raise _refusal(f"it has {len(outputs)} float outputs; keep one with `roundel edit`")
        if len(model.signatures) > 1:
            raise _refusal("its other signatures may share that head")
        self._activations = downstream(graph, graph.inputs)
        producers = UseDef.of(graph).producers
        self._output = tensor = outputs[0]
        self._tail: list[Node] = []
        while True:
            node = producers.get(tensor)
            sources = self._sources(node) if node else []
            if node is None or len(sources) != 1 or len(node.outputs) != 1:
                raise _refusal(f"{tensor.name!r} does not come from one layer alone")
            if issubclass(declaration_of(node), FullyConnected | Conv2D | MatrixProduct):
                break
            # A resize may be a GATHER, which has weights only as an embedding.
            if declaration_of(node).learned_inputs and node.op != "GATHER":
                raise _refusal(f"its last layer is {node}, and not a dense layer or a CONV_2D")
            self._tail.insert(0, node)
            tensor = sources[0]
        self._layer, self._features = node, sources[0]
        channels = tensor.shape[-1] if tensor.shape else None
        if self._features is not node.inputs[0] or not isinstance(channels, int):
            raise _refusal(f"{node} does not have its weights second")
        self.classes = channels

    def _sources(self, node: Node) -> list[Tensor]:
        return [t for t in node.operands if t in self._activations and _is_real(t)]

    def replaced(self, labels: Sequence[str]) -> Model:
        """Returns the model with a head of zeros for these classes, also in any attached labels."""
        classes = len(labels)
        new_nodes = {self._layer: self._new_layer(classes)}
        scores = new_nodes[self._layer][-1].outputs[0]
        replacements = {self._layer.outputs[0]: scores}
        for node in self._tail:
            new_nodes[node] = []
            if not self._belongs_to_old_layer(node):
                scores = self._scores(node.outputs[0], classes)
                new_nodes[node] = [self._resized(node, classes)]
            replacements[node.outputs[0]] = scores
        named = replace(scores, name=self._output.name)
        replacements = {old: named if t is scores else t for old, t in replacements.items()}
        graph = self._model.main
        nodes = [new for node in graph.nodes for new in new_nodes.get(node, [node])]
        graph = replace(graph, nodes=tuple(nodes), listed_tensors=())
        model = replace(self._model, graphs=(graph, *self._model.graphs[1:]))
        model = model.rewired(replacements | {scores: named})
        graph = replace(model.main, nodes=live_nodes(model.main.nodes, model.main.outputs))
        model = replace(model, graphs=(graph, *model.graphs[1:]))
        try:
            model = with_shapes(model, infer_declared_shapes(model))
            check_model(model)
        except RoundelError as error:
            raise _refusal(f"the nodes after it depend on its size ({error})") from error
        shape = model.main.outputs[self._model.main.outputs.index(self._output)].shape
        if classes not in shape:
            raise _refusal("its output does not have a score for each class")
        return with_labels(renumbered(self._model, model), labels)

    def _scores(self, old: Tensor, classes: int) -> Tensor:
        """Declares the new size, since shape inference may not reach past a dynamic resize."""
        shape = old.shape
        if shape.count(self.classes) == 1:
            shape = tuple(classes if dim == self.classes else dim for dim in shape)
        return Tensor(old.name, DType.FLOAT32, shape)

    def _new_layer(self, classes: int) -> list[Node]:
        """Zeros give every class the same score, so no noise reaches the trained features."""
        x, nodes = self._features, []
        if x.dtype is not DType.FLOAT32:
            x = Tensor(f"{x.name}/float", DType.FLOAT32, x.shape)
            nodes.append(make_node("DEQUANTIZE", [self._features], x))
        old: Operator = declaration_of(self._layer)(self._layer)
        if isinstance(old, Conv2D):
            kind, depth = "CONV_2D", (*old.weights.shape[1:3], x.shape[3])
            options = {name: getattr(old, name) for name in _WINDOW_OPTIONS}
        elif isinstance(old, FullyConnected):
            kind, depth = "FULLY_CONNECTED", old.weights.shape[1:]
            options = {"keep_num_dims": old.keep_num_dims}
        else:
            kind, depth, options = "FULLY_CONNECTED", x.shape[-1:], {"keep_num_dims": True}
        sizes = [dim for dim in depth if isinstance(dim, int)]
        if len(sizes) < len(depth):
            raise _refusal("its number of features is not fixed")
        output = self._scores(self._layer.outputs[0], classes)
        names = [*(t.name for t in self._layer.operands[1:]), f"{output.name}/bias"][:2]
        shapes = (classes, *sizes), (classes,)
        parameters = [
            Tensor.constant(name, np.zeros(shape, np.float32))
            for name, shape in zip(names, shapes, strict=True)
        ]
        return [*nodes, make_node(kind, [x, *parameters], output, **options)]

    def _belongs_to_old_layer(self, node: Node) -> bool:
        """A rectifier would also stop the gradients of scores that start at zero."""
        declaration = declaration_of(node)
        if issubclass(declaration, Broadcasting):
            return any(t.size == self.classes for t in node.operands if t not in self._activations)
        is_rectifier = declaration(node).activation_kind is ActivationKind.RECTIFIER
        return is_rectifier or node.op in _CONVERSIONS

    def _resized(self, node: Node, classes: int) -> Node:
        """Gives a RESHAPE the new number of classes. Other operators infer it."""
        shape = node.outputs[0].shape
        dims = [dim if isinstance(dim, int) else -1 for dim in shape]
        if node.op != "RESHAPE" or self.classes not in dims or dims.count(-1) > 1:
            return node
        axis = max(axis for axis, dim in enumerate(dims) if dim == self.classes)
        dims[axis] = classes
        # A file may declare a batch of 1, and still take others through a -1 in the operand.
        stated = node.operands[-1].value if len(node.operands) > 1 else None
        if stated is not None and axis and stated.flat[0] == -1:
            dims[0] = -1
        new_shape = Tensor.constant(f"{node.outputs[0].name}/shape", int32s(dims))
        return make_node("RESHAPE", [node.operands[0], new_shape], *node.outputs)
