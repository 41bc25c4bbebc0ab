"""Lists the nodes for which LiteRT is known to differ. docs/arithmetic.md has the reasons."""

from math import log2

from roundel.formats.runtimes import LITERT
from roundel.ir import DType, Node
from roundel.ops.numerics.int16_luts import is_near_power_of_two

#: LiteRT's results for these can differ by one quantization step.
_ROUNDED_OTHERWISE = {
    DType.INT8: {"FULLY_CONNECTED"},
    DType.UINT8: {"FULLY_CONNECTED"},
    DType.INT16: {"FULLY_CONNECTED", "GELU", "RSQRT", "SOFTMAX"},
}


def departs(node: Node) -> bool:
    # Only LiteRT's default kernel for the normalization has the right window.
    if node.op in ("CUSTOM", "LOCAL_RESPONSE_NORMALIZATION"):
        return True
    lack = LITERT.lack(node)
    if lack is not None:
        # Saving rewrites such a node, and a quantized one may then go through floats.
        return not lack or any(t.is_quantized for t in (*node.operands, *node.outputs))
    if not node.outputs or not node.outputs[0].is_quantized:
        return False
    if node.op in ("CONCATENATION", "RELU6"):
        return len({(t.scale, t.zero_point) for t in (*node.operands, *node.outputs)}) > 1
    if node.op in ("ADD", "SUB") and node.outputs[0].dtype is DType.INT16:
        scales = [tensor.scale for tensor in (*node.operands, *node.outputs)]
        return all(is_near_power_of_two(scale, round(log2(scale))) for scale in scales)
    return node.op in _ROUNDED_OTHERWISE.get(node.outputs[0].dtype, ())
