"""Builds models with composite operators, and compares both engines with LiteRT on them."""

from dataclasses import replace

import roundel
from roundel.ir import Node, Record
from roundel.ops.core.custom_options import encode_custom_options
from tests.support.engines import assert_agree, litert_reference


def composite(s, graph, index, *arguments):
    """Adds a STABLEHLO_COMPOSITE whose decomposition is the graph, which has that number."""
    outputs = tuple(
        replace(t, name=s.fresh_name(f"out{n}"), data=None) for n, t in enumerate(graph.outputs)
    )
    fields = {"name": b"test.block", "decomposition_subgraph_index": index}
    fields["composite_attributes"] = encode_custom_options({})
    s.add_unchecked(
        Node("STABLEHLO_COMPOSITE", arguments, outputs, Record("StableHLOCompositeOptions", fields))
    )
    return outputs


def assert_runs(model, *runs, expected=None, native=True):
    """Compares the engines with the expected outputs, or else with LiteRT's."""
    engines = ["reference", "native"] if native else ["reference"]
    sessions = [roundel.Session(roundel.Model(model), engine=engine) for engine in engines]
    for inputs in runs:
        wanted = expected or litert_reference(model, inputs, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        for engine, session in zip(engines, sessions, strict=True):
            assert_agree(session.run(*inputs), wanted, engine)
