"""Answers the quantizer's common questions about a node from the traits of its declaration."""

from roundel.ir import Dim, Graph, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.core.traits import Forms, ValueFlow
from roundel.ops.math.elementwise import Add, Mul, Sub
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.softmax import Softmax
from roundel.quantization.editing import input_named


def copies_values(node: Node) -> bool:
    """Checks that each output element is an element of the one data input, or zero."""
    return declaration_of(node).value_flow is ValueFlow.COPIED


def computes_values(node: Node) -> bool:
    """Checks that the node does more than copy or merge its inputs' elements."""
    return declaration_of(node).value_flow is ValueFlow.COMPUTED


def carries_masks(node: Node) -> bool:
    """Checks that an attention mask keeps its magnitude on the way through the node."""
    return declaration_of(node) in (Add, Sub, Mul) or not computes_values(node)


def softmax_scores(graph: Graph) -> set[Tensor]:
    """Returns the inputs of each SOFTMAX, and the tensors that could carry a mask into them."""
    scores = {node.operands[0] for node in graph.nodes if node.op == Softmax.name}
    for node in reversed(graph.nodes):
        if carries_masks(node) and not scores.isdisjoint(node.outputs):
            scores.update(node.operands)
    return scores


def is_weighted(node: Node) -> bool:
    """Checks for a convolution or the like, which has the inputs x, weights and bias."""
    return declaration_of(node).weight_channel_axis is not None


def output_channels(layer: Node) -> Dim:
    """Returns how many channels a weighted layer has."""
    weights, axis = input_named(layer, "weights"), declaration_of(layer).weight_channel_axis
    assert weights is not None and axis is not None
    return weights.shape[axis]


def sums_products(node: Node) -> bool:
    """Checks for a weighted layer or a product of matrices."""
    return is_weighted(node) or node.op == BatchMatMul.name


def has_hybrid_form(node: Node) -> bool:
    """Checks that the node can run with integer weights and float activations."""
    return Forms.HYBRID in declaration_of(node).quantized_forms
