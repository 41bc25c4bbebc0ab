"""Runs LiteRT's reference kernels on the nodes that they support and define as Roundel does."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import roundel
from fuzz.differential.case import Case, DeclinedError, Trial, results_of, subgraphs_of
from fuzz.differential.departures import departs
from fuzz.differential.isolation import ChildError, isolated
from roundel.ir import Array, DType, Graph, Node
from tests.support.engines import litert_reference

_MAX_REFUSALS = 12


def litert(case: Case) -> Trial:
    """Runs the case without the nodes that LiteRT refuses, whose results the reference supplies."""
    case = replace(case, samples=[s for s in case.samples if all(map(_is_ordinary, s))][-1:])
    if not case.samples:
        raise DeclinedError
    results = results_of(case.model.main.nodes)
    values = dict(zip(results, case.values_of(results)[0], strict=True))
    odd = {tensor for tensor, value in values.items() if not _is_ordinary(value)}
    gone = [
        node
        for node in case.model.main.nodes
        if not odd.isdisjoint((*node.operands, *node.outputs)) or _is_left_out(node, case)
    ]
    whole = case.with_outputs(results)
    for _ in range(_MAX_REFUSALS):
        part = whole.without(gone)
        if not part.model.main.nodes:
            break
        try:
            return Trial(part, [isolated(partial(_outputs, part))])
        except ChildError as error:
            if not (refused := re.findall(r"Node number (\d+)", str(error))):
                break
            # Saving may add nodes, so this is a guess, and a wrong one costs only coverage.
            nodes = part.model.main.nodes
            gone.append(nodes[min(int(refused[-1]), len(nodes) - 1)])
    raise DeclinedError


def _is_ordinary(value: Array) -> bool:
    """LiteRT does not define what becomes of NaN and infinity, nor of most empty tensors."""
    return bool(value.size and np.isfinite(value).all())


def _is_left_out(node: Node, case: Case) -> bool:
    tensors = *node.operands, *node.outputs
    if any(t.is_variable or t.dtype is DType.RESOURCE for t in tensors):
        return True
    graphs = [case.model.graphs[number] for number in subgraphs_of(node)]
    # LiteRT fills only one of the places in which a subgraph gives the same tensor.
    repeats = any(len(set(graph.outputs)) < len(graph.outputs) for graph in graphs)
    if node.op == "WHILE" and any(map(_moves_an_input, graphs)):
        return True
    inner = (inside for graph in graphs for inside in graph.nodes)
    return repeats or departs(node) or any(_is_left_out(inside, case) for inside in inner)


def _moves_an_input(body: Graph) -> bool:
    """Returns whether a loop body permutes its inputs, which LiteRT may overwrite too early."""
    pairs = zip(body.inputs, body.outputs, strict=False)
    return any(result in body.inputs and result is not argument for argument, result in pairs)


def _outputs(case: Case) -> list[Array]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        roundel.Model(case.model).save(path)
        content = path.read_bytes()
    return list(litert_reference(content, case.samples[0]))
