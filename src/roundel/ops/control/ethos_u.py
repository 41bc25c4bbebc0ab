"""Recognizes the custom operator into which Arm's Vela compiles layers for an Ethos-U NPU.

Its inputs are a command stream, the weights, two scratch tensors and then the layers' own inputs.
Roundel cannot compute it, but exported firmware hands it to the NPU's driver.
"""

from roundel.ir import Node, Tensor

#: The metadata that gives each tensor its offset in the arena, on which the command streams rely.
OFFLINE_PLAN = "OfflineMemoryAllocation"
_SCRATCH_INPUTS = slice(2, 4)


def is_ethos_u(node: Node) -> bool:
    return node.op == "CUSTOM" and node.custom_code == "ethos-u"


def scratch_tensors(node: Node) -> list[Tensor]:
    """Returns the inputs that are only room for the NPU to work in, which no node writes."""
    inputs = node.inputs[_SCRATCH_INPUTS] if is_ethos_u(node) else ()
    return [tensor for tensor in inputs if tensor and not tensor.is_constant]
