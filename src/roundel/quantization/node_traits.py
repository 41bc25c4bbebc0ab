"""Answers the quantizer's common questions about a node from the traits of its declaration."""

from roundel.ir import Node
from roundel.ops import declaration_of
from roundel.ops.core.traits import Forms, ValueFlow


def copies_values(node: Node) -> bool:
    """Checks that each output element is an element of the one data input, or zero."""
    return declaration_of(node).value_flow is ValueFlow.COPIED


def computes_values(node: Node) -> bool:
    """Checks that the node does more than copy or merge its inputs' elements."""
    return declaration_of(node).value_flow is ValueFlow.COMPUTED


def is_weighted(node: Node) -> bool:
    """Checks for a convolution or the like, which has the inputs x, weights and bias."""
    return declaration_of(node).weight_channel_axis is not None


def has_hybrid_form(node: Node) -> bool:
    """Checks that the node can run with integer weights and float activations."""
    return Forms.HYBRID in declaration_of(node).quantized_forms
