"""Implements `one-optimize`, including the rewrites that ONE always applies."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from roundel.compat.onecc.keys import Entries, Key, key, keys_of, split_list, whole_numbers
from roundel.compat.onecc.origins import with_origins
from roundel.compat.onecc.tool import Conversion, warn, write_circle
from roundel.evaluation.verified_optimization import optimize
from roundel.formats.source import ModelFile
from roundel.ir import DType, Model, Node, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.passes.engine.catalogue import catalogue
from roundel.passes.engine.decompose import Expansion, expand
from roundel.passes.engine.editor import require
from roundel.passes.pipeline import NHWC_INTERFACE
from roundel.passes.surgery.edit import with_outputs
from roundel.passes.surgery.sparsify import sparsified
from roundel.progress import Progress

_PASSES = {entry.name: Key(entry.name, bool, entry.summaries[0]) for entry in catalogue()}
_TO_NHWC = "convert_nchw_to_nhwc"


@dataclass(frozen=True, kw_only=True)
class Optimize(Conversion):
    """Optimize a model with only the passes that are named."""

    name = "one-optimize"
    example = "-i kws.circle -o kws.opt.circle -O1 --convert_nchw_to_nhwc"

    change_outputs: str = key("The tensors to make the outputs, comma-separated.", "")
    generate_profile_data: bool = key("Record where each operator came from.", False, short="p")
    exp_disable_sep_transposeconv_actfunc: bool = key(
        "Keep a TRANSPOSE_CONV's activation fused.", False
    )
    sparsify_tensor: str = key("A constant to store in a sparse format.", "")
    sparsify_format: str = key("Dense or sparse for each axis, as in d,s.", "")
    sparsify_traversal_order: str = key("The order in which the axes are stored.", "")
    sparsify_block_size: str = key("The size of the dense blocks.", "")
    sparsify_block_map: str = key("The axes that are split into blocks.", "")
    mute_warnings: bool = key("No effect: warnings are always shown.", False)
    disable_validation: bool = key("No effect: rewrites are always checked.", False)
    passes: Collection[str] = ()

    @classmethod
    def known_keys(cls) -> dict[str, Key]:
        return keys_of(cls) | _PASSES

    @classmethod
    def of(cls, entries: Entries) -> Self:
        values = cls._values(entries)
        passes = [name for name in _PASSES if values.pop(name, False)]
        return cls(passes=passes, **values)

    def _value_of(self, name: str) -> Any:
        return name in self.passes if name in _PASSES else getattr(self, name)

    def run(self, progress: Progress) -> Iterator[str]:
        file = ModelFile(self.input_path)
        model = file.model
        if self.change_outputs:
            model = with_outputs(model, split_list(self.change_outputs))
        result = optimize(_with_int32_paddings(model), self._effective_passes())
        model = result.model
        for name, count in result.passes.items():
            yield f"{name}: {count} {'rewrite' if count == 1 else 'rewrites'}"
        if not self.exp_disable_sep_transposeconv_actfunc:
            model = expand(model, TransposeConv, _unfuse_activation)
        if self.sparsify_tensor:
            model = sparsified(
                model,
                self.sparsify_tensor,
                formats=split_list(self.sparsify_format.lower()),
                traversal_order=whole_numbers(self.sparsify_traversal_order),
                block_size=whole_numbers(self.sparsify_block_size),
                block_map=whole_numbers(self.sparsify_block_map),
            )
        model = with_origins(model, file.model if self.generate_profile_data else None)
        yield write_circle(model, self.output_path, external_buffers=file.external_buffers)

    def _effective_passes(self) -> list[str]:
        if _TO_NHWC in self.passes:
            return [*self.passes, *(name for name in _PASSES if name.startswith("resolve_"))]
        for name in (name for name in NHWC_INTERFACE if name in self.passes):
            warn(f"{name} has no effect without {_TO_NHWC}")
        return [name for name in self.passes if name not in NHWC_INTERFACE]


def _with_int32_paddings(model: Model) -> Model:
    def narrowed(node: Node) -> Node:
        paddings = node.inputs[1] if node.op in ("PAD", "PADV2") else None
        if paddings is None or paddings.dtype is not DType.INT64 or paddings.value is None:
            return node
        narrow = Tensor.constant(f"{paddings.name}_S32", paddings.value.astype(np.int32))
        return replace(node, inputs=(node.inputs[0], narrow, *node.inputs[2:]))

    graphs = (replace(graph, nodes=tuple(map(narrowed, graph.nodes))) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))


def _unfuse_activation(op: TransposeConv, b: Expansion) -> Tensor:
    activation = op.fused_activation_function
    require(
        op.x.dtype is DType.FLOAT32 and activation is not Activation.NONE, "no float activation"
    )
    options: dict[str, Any] = {
        "padding": op.padding,
        "stride_h": op.stride_h,
        "stride_w": op.stride_w,
    }
    return b.add(activation.name, b.add(op.name, *op.inputs, dtype=DType.FLOAT32, **options))
