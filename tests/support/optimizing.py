"""Runs passes, checking the graph after every rewrite and the results at the end."""

from collections import Counter
from dataclasses import replace

import numpy as np

from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import Tensor
from roundel.ops.core.inference import check_model
from roundel.passes.engine.driver import Log
from roundel.passes.pipeline import choose, prepare, rewrite_model
from tests.support.engines import assert_agree, interpret
from tests.support.sketch import F32

#: Checking after every rewrite takes quadratic time, so larger graphs are checked at the end.
_MOST_NODES_CHECKED_THROUGHOUT = 40


def operators(model):
    return Counter(
        node.op if node.op != "CUSTOM" else node.custom_code for node in model.main.nodes
    )


def optimized(model, passes=None, log=None):
    """The result as it is after saving and loading."""
    rewrites, log = choose(passes), log or Log()
    if len(model.graphs) == 1 and len(model.main.nodes) <= _MOST_NODES_CHECKED_THROUGHOUT:
        log.after_each = lambda g: check_model(replace(model, graphs=(g.graph(),), signatures=()))
    result = rewrite_model(prepare(model, rewrites, log), rewrites, log)
    saved = read_model(serialize(result, Dialect.CIRCLE), Dialect.CIRCLE)
    check_model(saved)
    return saved


def assert_same_results(model, inputs, passes=None):
    """Returns the optimized model, which also has the interface of the original."""
    result = optimized(model, passes)
    for side in ("inputs", "outputs"):
        old, new = ([(t.name, t.dtype) for t in getattr(m.main, side)] for m in (model, result))
        assert old == new
    assert_agree(interpret(result, inputs), interpret(model, inputs))
    return result


def reasons(model, name):
    """Why a pass declined each node that it looked at."""
    log = Log(declined={})
    optimized(model, [name], log)
    return list(log.declined.values())


def ints(*numbers):
    return np.array(numbers, np.int32)


def transposed(s, x, order):
    return s.add("TRANSPOSE", x, ints(*order))


def parts(s, op, inputs, count, **options):
    outputs = [Tensor(f"part{number}", F32, ()) for number in range(count)]
    return s.add_all(op, inputs, outputs, **options)
