"""Finds the groups of tensors whose channels cross-layer equalization may rescale together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from roundel.errors import located
from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import size_hint
from roundel.ops import declaration_of
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.matmul import FullyConnected
from roundel.quantization.editing import option
from roundel.quantization.node_traits import is_weighted, output_channels
from roundel.quantization.ptq.plan import weights_obstacle

_CLAMPS = (None, Activation.NONE, Activation.RELU, Activation.RELU6)


@dataclass
class EqualizationGroup:
    """Tensors whose channels must share their factors, with the layers that write and read them."""

    tensors: list[Tensor]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    channels: int = 0


def find_equalization_groups(graph: Graph) -> Iterator[EqualizationGroup]:
    use_def, visited = UseDef.of(graph), set()
    for node in filter(_is_layer, graph.nodes):
        if node.outputs[0] in visited:
            continue
        group, is_closed = EqualizationGroup([node.outputs[0]]), True
        members = set(group.tensors)
        for tensor in group.tensors:
            joined: list[Tensor] = []
            writer = use_def.producers.get(tensor)
            if writer and _is_layer(writer):
                group.writers.append(writer)
                is_closed &= option(writer, "fused_activation_function") in _CLAMPS
            else:
                joined += _scale_equivariant_inputs(writer) if writer else ()
                is_closed &= bool(joined)
            for reader in use_def.consumers(tensor):
                if _is_layer(reader):
                    group.readers.append(reader)
                elif tensor in (equivariant := _scale_equivariant_inputs(reader)):
                    joined += reader.outputs
                    is_closed &= tensor not in reader.operands[len(equivariant) :]
                else:
                    is_closed = False
            group.tensors += [t for t in dict.fromkeys(joined) if t not in members]
            members.update(joined)
        visited |= members
        if is_closed and members.isdisjoint(graph.outputs) and _resolve_channels(group):
            yield group


def _resolve_channels(group: EqualizationGroup) -> bool:
    """Sets the channel count, and returns whether offset % channels is the channel everywhere."""
    counts = {size_hint(output_channels(node)) for node in group.writers}
    group.channels = channels = counts.pop()
    dense = (node for node in group.readers if node.op == FullyConnected.name)
    lengths = [node.operands[1].shape[-1] for node in dense]
    lengths += [tensor.shape[-1] if tensor.rank else 1 for tensor in group.tensors]
    return (
        not counts
        and channels > 1
        and all(isinstance(length, int) and length % channels == 0 for length in lengths)
        and all(t.dtype is DType.FLOAT32 and not t.is_variable for t in group.tensors)
    )


def _is_layer(node: Node) -> bool:
    return is_weighted(node) and not weights_obstacle(node)


def _scale_equivariant_inputs(node: Node) -> Sequence[Tensor]:
    """Returns the inputs whose channel factors carry to the output, if they all have the same."""
    if option(node, "fused_activation_function") not in _CLAMPS:
        return ()
    declaration = declaration_of(node)
    if not declaration.defines("homogeneous_inputs"):
        return ()
    with located(node):
        return declaration(node).homogeneous_inputs()
