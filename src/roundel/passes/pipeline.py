"""Selects rewrites by pass name, and applies them to every graph of a model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from roundel.errors import OptionError, nearest_hint
from roundel.ir import Graph, Model, Shape, Signature, Tensor
from roundel.ops.core.linking import Linker, link, subgraph_indices
from roundel.ops.core.strictness import with_strictness
from roundel.passes import rules  # noqa: F401 (they register themselves)
from roundel.passes.engine.driver import Driver, Log
from roundel.passes.engine.editor import Editor
from roundel.passes.engine.registry import REWRITES, Preparation, Rewrite, Use
from roundel.passes.simplify import infer_computed_shapes
from roundel.passes.surgery.indexed_metadata import renumbered

#: Among the names of passes, this stands for the whole default pipeline.
DEFAULT = "default"
DEAD_NODES = "remove_dead_nodes"
NHWC_INTERFACE = ("nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape")
#: Default passes that run again when a session compiles a graph with computed shapes. They find
#: more matches there, since only the compiler knows which dynamic dimensions are equal.
_NEED_EQUAL_DIMS = frozenset(
    {
        "fuse_batch_matmul",
        "fuse_mask",
        "substitute_expand_dims_to_reshape",
        "substitute_squeeze_to_reshape",
    }
)


def choose(names: Iterable[str] | None) -> dict[Rewrite, str]:
    """Returns the rewrites of the named passes, each with the name to report it under."""
    known = {DEFAULT, *(name for rewrite in REWRITES for name in rewrite.names)}
    wanted = set()
    for given in [DEFAULT] if names is None else names:
        name = str(given).strip().lstrip("-").lower().replace("-", "_")
        if name not in known:
            remedy = nearest_hint(name, known) or "`roundel optimize --list` lists them"
            raise OptionError(f"there is no pass {given!r:.60}", remedy=remedy)
        wanted.add(name)
    undone = {name for r in REWRITES if wanted.intersection(r.names) for name in r.undoes.split()}
    return {
        rewrite: next((name for name in rewrite.names if name in wanted), rewrite.names[0])
        for rewrite in REWRITES
        if wanted.intersection(rewrite.names)
        or (DEFAULT in wanted and rewrite.use and undone.isdisjoint(rewrite.names))
    }


def prepare(model: Model, rewrites: Mapping[Rewrite, str], log: Log) -> Model:
    """Runs the whole-model rewrites (preparations), which may change the interface."""
    for rewrite, name in rewrites.items():
        if isinstance(rewrite, Preparation) and (changed := rewrite.function(model)) is not model:
            model = renumbered(model, changed)
            log.applied.append(name)
    return model


def rewrite_model(
    model: Model, rewrites: Mapping[Rewrite, str], log: Log, *, tidy: bool = True
) -> Model:
    """Runs the rules and sweeps. A graph that none of them changes stays exactly as it was."""
    driver, graphs = Driver(rewrites, log), list(model.graphs)
    renamed: dict[Tensor, Tensor] = {}
    # Default passes must keep a strict model's bits. Passes that run only if asked for need not.
    strict = all(rewrite.use for rewrite in rewrites) and link(model).strict
    for index, shaped, undecided in with_inferred_shapes(model):
        shaped = with_strictness(shaped, strict)
        decoded = {
            tensor: tensor.decoded for tensor in shaped.tensors if tensor.decoded is not tensor
        }
        editor, before = Editor(_rewired(shaped, decoded), undecided), len(log.applied)
        if tidy:
            log.applied += [DEAD_NODES] * editor.remove_dead_nodes()
        driver.run_to_fixed_point(editor)
        if len(log.applied) > before:
            old = graphs[index]
            edited = with_strictness(editor.graph(), False)
            new = graphs[index] = _rewired(edited, {b: a for a, b in decoded.items()})
            renamed.update(
                zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True)
            )
    signatures = tuple(_renamed(s, renamed, graphs[s.graph]) for s in model.signatures)
    return renumbered(model, replace(model, graphs=tuple(graphs), signatures=signatures))


def _rewired(graph: Graph, replacements: Mapping[Tensor, Tensor]) -> Graph:
    """Skips the usual case of no replacements, where copying would take a tenth of the time."""
    return graph.rewired(replacements) if replacements else graph


def _renamed(signature: Signature, renamed: Mapping[Tensor, Tensor], graph: Graph) -> Signature:
    present = set(graph.tensors)
    inputs, outputs = (
        tuple((name, renamed.get(t, t)) for name, t in side if renamed.get(t, t) in present)
        for side in (signature.inputs, signature.outputs)
    )
    return signature._replace(inputs=inputs, outputs=outputs)


def with_inferred_shapes(model: Model) -> Iterator[tuple[int, Graph, set[Tensor]]]:
    """Yields each reachable graph's index, the graph with shapes, and its undecided tensors.

    A subgraph's inputs are undecided unless all its calls agree on their shapes.
    """
    calls: dict[int, list[list[Shape] | None]] = {
        index: [[tensor.shape for tensor in model.graphs[index].inputs]]
        for index in model.entry_points
    }
    linker = Linker(model)
    for index in _callers_first(model):
        graph, (shapes, *others) = model.graphs[index], calls[index]
        agreed = shapes == [t.shape for t in graph.inputs] and all(s == shapes for s in others)
        linked = linker.link(index)
        inference = infer_computed_shapes(linked, None if agreed else [None] * len(linked.inputs))
        inferred = {
            old: replace(old, shape=new.shape)
            for old, new in inference.tensors.items()
            if old.shape != new.shape
        }
        callers = ([node for node in g.nodes if node.subgraphs] for g in (linked, inference.graph))
        for before, after in zip(*callers, strict=True):
            for number, old, new in zip(
                subgraph_indices(before), before.subgraphs, after.subgraphs, strict=False
            ):
                # Inference returns the same object for a subgraph that it could not infer.
                calls.setdefault(number, []).append(
                    None if new is old else [t.shape for t in new.inputs]
                )
        undecided = set(inference.undecided) | (set() if agreed else set(graph.inputs))
        yield index, _rewired(graph, inferred), undecided


def _callers_first(model: Model) -> list[int]:
    """Sorts the graphs topologically. A checked model has no deep or cyclic calls."""
    postorder: dict[int, None] = {}

    def visit(index: int) -> None:
        if index not in postorder:
            for called in (n for node in model.graphs[index].nodes for n in subgraph_indices(node)):
                visit(called)
            postorder[index] = None

    for entry in sorted(model.entry_points, reverse=True):
        visit(entry)
    return list(reversed(postorder))


def for_session(graph: Graph, *, for_speed: bool = False) -> Graph:
    """Applies the rewrites that always pay to a linked graph whose shapes are all inferred."""
    nodes = (
        replace(n, subgraphs=tuple(for_session(g, for_speed=for_speed) for g in n.subgraphs))
        if n.subgraphs
        else n
        for n in graph.nodes
    )
    editor = Editor(replace(graph, nodes=tuple(nodes)))
    rewrites = {
        r: r.names[0]
        for r in REWRITES
        if r.use is Use.ALWAYS or r.in_session or (r.for_speed and for_speed)
    }
    if any(t.symbolic_value is not None for node in graph.nodes for t in node.operands):
        rewrites |= {
            r: r.names[0] for r in REWRITES if r.use and not _NEED_EQUAL_DIMS.isdisjoint(r.names)
        }
    Driver(rewrites, Log()).run_to_fixed_point(editor)
    return editor.graph()
