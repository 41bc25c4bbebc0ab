"""Takes a model through the legalizing rules, and refuses what LiteRT still lacks."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from roundel.errors import UnsupportedError
from roundel.formats.runtimes import LITERT, MICRO, Runtime
from roundel.ir import DType, Model, Node
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.ops.core.inference import check_model, describe_obstacles
from roundel.ops.nn.bcq import BcqFullyConnected, BcqGather
from roundel.passes.engine.driver import Log
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import FOR_LITERT, REWRITES, Replacement, Rewrite, Rule
from roundel.passes.legalization import conversions, forms, integers, structure  # noqa: F401
from roundel.passes.legalization.registry import LEGALIZATIONS, Legalization
from roundel.passes.pipeline import choose, prepare, rewrite_model, with_inferred_shapes

#: Importing the modules registers these. Rules for particular operators go before general ones.
_LEGALIZATIONS = sorted(LEGALIZATIONS, key=lambda legalization: legalization.operators is None)


def lacking(model: Model, runtime: Runtime) -> list[tuple[Node, str]]:
    """Returns the nodes that the runtime lacks or miscomputes, each with a phrase saying how."""
    return [
        (node, lack)
        for node, shapes_known in _nodes(model)
        if (lack := runtime.lack(node, shapes_known=shapes_known)) is not None
    ]


def _nodes(model: Model) -> Iterator[tuple[Node, bool]]:
    for _, graph, undecided in with_inferred_shapes(model):
        for node in graph.nodes:
            decoded = node.rewired({tensor: tensor.decoded for tensor in node.operands})
            yield decoded, undecided.isdisjoint(node.operands)


def _as_rule(legalization: Legalization, runtime: Runtime) -> Rule:
    def apply(op: Operator, g: Editor) -> Replacement:
        names = legalization.operators
        require(op.node.op != "CUSTOM" and (names is None or op.name in names), "another operator")
        shapes_known = g.is_decided(replace(op.node, outputs=()))
        require(runtime.lack(op.node, shapes_known=shapes_known) is not None, "no need")
        return legalization.function(op, g, runtime)

    name = legalization.function.__name__
    return Rule((name,), apply, roots=(Operator,), any_shape=legalization.any_shape)


def _rewrites(
    extra: Iterable[Legalization], skipped: Collection[type[Operator]]
) -> dict[Rewrite, str]:
    """Returns the rewrites for LiteRT, and the `extra` ones for tflite-micro."""
    custom = [r for r in REWRITES if any(name.startswith("resolve_") for name in r.names)]
    rules: list[Rewrite] = [*choose([FOR_LITERT]), *custom]
    rules = [r for r in rules if not (isinstance(r, Rule) and set(r.roots) & set(skipped))]
    rules += [_as_rule(legalization, LITERT) for legalization in _LEGALIZATIONS]
    rules += [_as_rule(legalization, MICRO) for legalization in extra]
    return {rule: rule.names[0] for rule in rules}


def _is_int8(model: Model) -> bool:
    tensors = (t for node in model.all_nodes for t in (*node.operands, *node.outputs))
    return any(t.dtype is DType.INT8 and t.data is None and has_scale(t) for t in tensors)


def _legalized(model: Model, skipped: Collection[type[Operator]] = ()) -> Model:
    """Rewrites what LiteRT lacks and, in an int8 model, what tflite-micro lacks, as far as can be.

    A graph with nothing of the kind stays exactly as it was.
    """
    model = structure.with_valid_channel_axes(structure.with_plain_activations(model))
    model = structure.with_stated_index_types(model)
    model = structure.with_four_bit_blocks(structure.with_written_outputs(model))
    model = prepare(structure.with_distinct_results(model), choose([FOR_LITERT]), Log())
    if _is_int8(model) and lacking(model, MICRO):
        exact = [legalization for legalization in _LEGALIZATIONS if legalization.exact]
        whole = rewrite_model(model, _rewrites(exact, skipped), Log(), tidy=False)
        if not lacking(whole, MICRO):
            return whole
        # tflite-micro cannot run the model anyway, so LiteRT should not be slowed for its sake.
        quick = [legalization for legalization in exact if not legalization.slow]
        return rewrite_model(model, _rewrites(quick, skipped), Log(), tidy=False)
    if lacking(model, LITERT):
        return rewrite_model(model, _rewrites((), skipped), Log(), tidy=False)
    return model


def lacking_when_saved(model: Model) -> dict[Runtime, list[tuple[Node, str]]]:
    """Returns what each runtime would still lack in the model saved as TFLite."""

    def will_be_decoded(node: Node) -> bool:
        return node.op.startswith("BCQ") and sum(t.data is None for t in node.operands) <= 1

    # Decoding a language model's binary codes would take gigabytes, only to find plain layers.
    saved = _legalized(model, skipped=(BcqFullyConnected, BcqGather))
    return {
        runtime: [found for found in lacking(saved, runtime) if not will_be_decoded(found[0])]
        for runtime in (LITERT, MICRO)
    }


def for_litert(model: Model) -> Model:
    """Returns the model to write as TFLite. Third-party custom operators stay as they are."""
    model = _legalized(model)
    # The shapes of nodes that no engine runs, such as those with a fused TANH, are still unchecked.
    check_model(model)
    obstacles = [
        (node, lack)
        for node, lack in lacking(model, LITERT)
        if node.op != "CUSTOM" or (node.custom_code or "").startswith("Roundel")
    ]
    if obstacles:
        remedy = "save the model as .circle"
        if any("weights" in lack for _, lack in obstacles):
            remedy += ", or quantize it to int8, w8 or w16, which LiteRT runs"
        raise UnsupportedError(
            f"LiteRT lacks {', '.join(describe_obstacles(obstacles))}", remedy=remedy
        )
    return model
