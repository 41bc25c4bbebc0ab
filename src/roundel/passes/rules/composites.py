"""Inlines composite operators in a model, so that other passes see the builtins inside them."""

from roundel.formats.flatbuffer.calls import reachable_graphs, with_only_graphs
from roundel.ir import Model
from roundel.ops.composite.base import Composite
from roundel.ops.composite.inlining import Selector, inlined
from roundel.passes.engine.registry import FOR_LITERT, Effect, Use, preparation
from roundel.passes.surgery.indexed_metadata import BY_POSITION, without_metadata


@preparation("inline_composites", effect=Effect.ROUNDING, use=Use.DEFAULT)
def without_composites(model: Model) -> Model:
    """STABLEHLO_COMPOSITE, CONV_3D and the like become the builtins that define them"""
    return _inlined(model, lambda kind: not (issubclass(kind, Composite) and kind.stays_in_files))


@preparation(FOR_LITERT)
def without_stablehlo(model: Model) -> Model:
    """The StableHLO operators that LiteRT has no kernel for become builtins"""
    return _inlined(model, lambda kind: kind.litert is None)


def _inlined(model: Model, selects: Selector) -> Model:
    result = inlined(model, selects)
    if result is model:
        return model
    kept = reachable_graphs(result, result.entry_points)
    return without_metadata(with_only_graphs(result, kept), BY_POSITION)
