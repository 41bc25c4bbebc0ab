"""Shrinks a failing case by greedy delta debugging, while it still fails in the same way."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from fuzz.differential.case import Case, results_of
from fuzz.differential.oracle import UndeterminedFlowError, expectations
from roundel.errors import RoundelError
from roundel.ir import Node, Tensor

Cut = Callable[[Case], Case]


def shrink(case: Case, fails: Callable[[Case], bool], seconds: float) -> Case:
    deadline, size = time.monotonic() + seconds, None
    while size != _size(case):
        size = _size(case)
        for cut in _cuts(case):
            if time.monotonic() > deadline:
                return case
            with suppress(RoundelError, UndeterminedFlowError):
                smaller = cut(case)
                is_smaller = smaller.model.main.outputs and _size(smaller) < _size(case)
                if is_smaller and expectations(smaller) and fails(smaller):
                    case = smaller
    return case


def _size(case: Case) -> tuple[int, int, int]:
    return len(case.model.main.nodes), len(case.model.main.outputs), len(case.samples)


def _cuts(case: Case) -> Iterator[Cut]:
    """Yields reductions, the largest first. Each still applies after the case has shrunk."""
    main = case.model.main
    for tensor in dict.fromkeys([*main.outputs, *results_of(main.nodes)]):
        yield partial(_pruned, outputs=[tensor])
    for tensor in main.outputs:
        yield partial(_without_output, tensor=tensor)
    for node in main.nodes:
        yield partial(_without, node=node)
    for number in reversed(range(len(case.samples))):
        yield partial(Case.without_run, number=number)


def _without_output(case: Case, tensor: Tensor) -> Case:
    return _pruned(case, [other for other in case.model.main.outputs if other is not tensor])


def _pruned(case: Case, outputs: list[Tensor]) -> Case:
    main = case.model.main
    if not set(outputs) <= set(main.tensors):
        return case
    needed, dead = set(outputs), []
    for node in reversed(main.nodes):
        if node.outputs and needed.isdisjoint(node.outputs):
            dead.append(node)
        else:
            needed.update(node.operands)
    return case.with_outputs(outputs).without(dead)


def _without(case: Case, node: Node) -> Case:
    is_there = node in case.model.main.nodes and node.op != "VAR_HANDLE"
    return case.without([node]) if is_there else case
