"""Runs a model with dynamic shapes in one session, and finds out how many programs that took."""

import os
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import roundel
from fuzz.differential.case import Case, DeclinedError, Sample, Trial
from roundel import reference
from roundel.compiler import pipeline
from roundel.compiler.build_program import build_program
from roundel.compiler.lower import lower_graph
from roundel.errors import InputError, ModelError
from roundel.ir import Graph
from roundel.ir.analysis import remove_dead_nodes_everywhere
from roundel.ir.dims import free_symbols, is_static
from roundel.ir.guards import ShapeEnv
from roundel.kernels.view import NeedsStaticShapeError
from roundel.lang.targets import TARGETS, Target
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.linking import link
from roundel.passes.pipeline import for_session
from roundel.passes.simplify import simplify_with_guards
from roundel.runtime import native, programs
from roundel.runtime.shape_guards import symbol_values

ONE_PROGRAM = "one program"


def at_every_shape(case: Case, target: str) -> Trial:
    """Makes the case's runs, and then requires an InputError for each that it should refuse."""
    if all(is_static(tensor.shape) for tensor in case.model.main.tensors):
        raise DeclinedError
    with (
        TemporaryDirectory() as cache,
        patch.dict(os.environ, ROUNDEL_CACHE_DIR=cache),
        patch.object(native, "load_or_compile", wraps=programs.load_or_compile) as loading,
    ):
        session = roundel.Session(roundel.Model(case.model), target=target)
        outputs = [session.run(*sample) for sample in case.samples]
        is_one = loading.call_count == 1
        refused = [sample for sample in case.refused if _reference_refuses(case, sample)]
        for sample in refused:
            session.reset()
            try:
                session.run(*sample)
            except InputError:
                continue
            raise AssertionError(f"takes {[x.shape for x in sample]}, which the reference refuses")
    serving = ONE_PROGRAM if is_one else _why_several(case, TARGETS[target])
    return Trial(case, outputs, serving, len(refused))


def _reference_refuses(case: Case, sample: Sample) -> bool:
    """Whether a node that runs refuses the inputs. Machine code checks no skipped branch."""
    try:
        roundel.Session(roundel.Model(case.model), engine="reference").run(*sample)
    except InputError:
        try:
            reference.run(remove_dead_nodes_everywhere(link(case.model)), sample)
        except (InputError, ModelError):
            return True
    return False


def _why_several(case: Case, target: Target) -> str:
    graph = link(case.model)
    program = pipeline.compile_declared(graph, target)
    if program is None:
        return _why_no_program(graph, target)
    for sample in case.samples:
        values = symbol_values(program.manifest, tuple(x.shape for x in sample))
        if values is None:
            return "a variant: axes of one name differ"
        for guard in program.manifest.guards:
            if not guard.holds(values):
                is_empty = "an empty input breaks " if 0 in values.values() else ""
                return f"a variant: {is_empty}an assumption of {_kind_at(guard.place)}"
    return "a rerun: an assumption broke in a subgraph, or on a size from data"


def _kind_at(place: str) -> str:
    return next((word for word in place.split() if word.isupper()), "the model")


def _why_no_program(graph: Graph, target: Target) -> str:
    """Repeats the compiler's stages, to see which of them gives up."""
    shapes = pipeline.declared_shapes(graph)
    symbols = sorted(free_symbols(dim for shape in shapes for dim in shape))
    env = ShapeEnv(symbols)
    try:
        with env.active():
            inference = simplify_with_guards(graph, shapes, env)
            for node in inference.graph.nodes:
                if not inference.undecided.isdisjoint(node.outputs):
                    return f"no symbolic shape rule for {node.kind}"
            build_program(
                lower_graph(for_session(inference.graph), target, symbols), target, shapes
            )
    except (NeedsStaticShapeError, ShapeUndecidedError, ModelError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(f for f in reversed(frames) if f.name not in ("require_static", "expect"))
        return f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
    return "variables with an assumption about data, or a later stage"
