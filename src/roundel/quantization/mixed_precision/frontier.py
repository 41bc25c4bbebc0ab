"""Finds the fastest assignment of types to nodes for every level of error: the Pareto frontier.

Each node's options have a time and an error, and so has each edge whose ends store their values in
different types. For one exchange rate between error and time (a Lagrange multiplier), the best
assignment follows by dynamic programming over the nodes in order. The table has an axis for each
node whose result is still to be read, and one for the exchange rates, so one sweep serves them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array

#: With more results in use at once, the oldest one's node keeps the option that is best so far.
_MAX_TABLE = 256
#: The exchange rates, in units of the whole time for a squared error of the whole budget.
_RATES = np.geomspace(1e-6, 1e4, 100)


class Edge(NamedTuple):
    source: int
    #: These are [the source's options, the reader's options].
    times: Array
    errors: Array


class Vertex(NamedTuple):
    """The time and squared error of each option, and the edges from earlier vertices."""

    times: Array
    errors: Array
    edges: Sequence[Edge]


class Assignment(NamedTuple):
    time: float
    error: float
    #: Each vertex's option.
    options: tuple[int, ...]


def pareto_frontier(vertices: Sequence[Vertex], budget: float) -> list[Assignment]:
    """Returns assignments from the fastest to the most accurate. `budget` is a squared error."""
    whole_time = sum(vertex.times.min() for vertex in vertices) or 1
    chosen = _best_options(vertices, _RATES * whole_time / budget)
    times, errors = np.zeros((2, len(_RATES)))
    for vertex, own in zip(vertices, chosen, strict=True):
        times, errors = times + vertex.times[own], errors + vertex.errors[own]
        for edge in vertex.edges:
            pair = chosen[edge.source], own
            times, errors = times + edge.times[pair], errors + edge.errors[pair]
    frontier: list[Assignment] = []
    for index in np.lexsort((errors, times)):
        if not frontier or errors[index] < frontier[-1].error:
            options = tuple(int(own[index]) for own in chosen)
            frontier.append(Assignment(float(times[index]), float(errors[index]), options))
    return frontier


def _best_options(vertices: Sequence[Vertex], rates: Array) -> list[Array]:
    """Returns each vertex's option at each exchange rate, by variable elimination."""
    last_reader = {edge.source: n for n, vertex in enumerate(vertices) for edge in vertex.edges}
    each_rate = np.arange(len(rates))
    table, live = np.zeros([len(rates)]), list[int]()
    chosen: dict[int, Array] = {}
    #: A vertex, those that were live after it, and its best option for each choice of theirs.
    eliminated: list[tuple[int, list[int], Array]] = []
    for number, vertex in enumerate(vertices):
        while table[0].size > _MAX_TABLE:
            oldest = table.reshape(len(rates), table.shape[1], -1).min(axis=2).argmin(axis=1)
            table, chosen[live.pop(0)] = table[each_rate, oldest], oldest
        costs = vertex.times + np.outer(rates, vertex.errors)
        table = table[..., np.newaxis] + np.expand_dims(costs, tuple(range(1, table.ndim)))
        live.append(number)
        for edge in vertex.edges:
            costs = edge.times + np.multiply.outer(rates, edge.errors)
            if edge.source in chosen:
                costs, kept = costs[each_rate, chosen[edge.source]], [number]
            else:
                kept = [edge.source, number]
            others = tuple(axis for axis, other in enumerate(live, 1) if other not in kept)
            table = table + np.expand_dims(costs, others)
        for done in [other for other in live if last_reader.get(other, other) <= number]:
            axis = live.index(done) + 1
            live.remove(done)
            eliminated.append((done, list(live), table.argmin(axis).astype(np.int8)))
            table = table.min(axis)
        if len(vertex.times) == 1 and live[-1:] == [number]:
            table, chosen[live.pop()] = table[..., 0], np.zeros(len(rates), np.intp)
    for done, others_live, best in reversed(eliminated):
        chosen[done] = best[(each_rate, *(chosen[other] for other in others_live))]
    return [chosen[number] for number in range(len(vertices))]
