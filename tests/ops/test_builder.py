"""The graph builder's values give NumPy's results, on static and on symbolic dimensions."""

import numpy as np
import pytest

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import DType, Symbol
from roundel.ir.dims import evaluate
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import concatenate, stack, where
from roundel.runtime.session import Session

N, M = Symbol("n").dim, Symbol("m").dim

#: Each takes a value or an array of [n, m, 4], with its n and m.
CASES = {
    "reshape": (lambda x, n, m: x.reshape([m * 2, n, 2]), lambda x, n, m: x.reshape(m * 2, n, 2)),
    "reshape with -1": (lambda x, n, m: x.reshape([n, -1]), lambda x, n, m: x.reshape(n, -1)),
    "narrow": (lambda x, n, m: x.narrow(2, 1, 2), lambda x, n, m: x[..., 1:3]),
    "slice": (
        lambda x, n, m: x.slice([1, 0, 0], [n - 1, m - 1, 4]),
        lambda x, n, m: x[1:, :-1],
    ),
    "broadcast_to": (
        lambda x, n, m: x.broadcast_to([m, n, m, 4]),
        lambda x, n, m: np.broadcast_to(x, (m, n, m, 4)),
    ),
    "sum": (lambda x, n, m: x.sum([0, 2]), lambda x, n, m: x.sum((0, 2))),
    "sum_to": (lambda x, n, m: x.sum_to([m, 1]), lambda x, n, m: x.sum((0, 2))[:, None]),
    "matmul": (lambda x, n, m: x.matmul(x, transpose_b=True), lambda x, n, m: x @ x.mT),
    "pad_to": (
        lambda x, n, m: x.pad_to([1, 0, -1], [n + 3, m, 3]),
        lambda x, n, m: np.pad(x[..., 1:], [(1, 2), (0, 0), (0, 0)]),
    ),
    "dilate": (
        lambda x, n, m: x.dilate([1, 2]),
        lambda x, n, m: np.stack([x, np.zeros_like(x)], 2).reshape(n, 2 * m, 4),
    ),
    "split": (
        lambda x, n, m: concatenate(x.split(2, 2)[::-1], 2),
        lambda x, n, m: np.roll(x, 2, 2),
    ),
    "unstack": (lambda x, n, m: stack(x.unstack(2), 0), lambda x, n, m: np.moveaxis(x, 2, 0)),
    "where": (lambda x, n, m: where(x > 0, 1 - x, 2), lambda x, n, m: np.where(x > 0, 1 - x, 2)),
    "zeros": (lambda x, n, m: x.builder.zeros([m, n]), lambda x, n, m: np.zeros((m, n))),
}


@pytest.mark.parametrize("dims", [(3, 5), (N, 5), (N, M)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_value_computes_what_numpy_does(case, dims, rng):
    build, compute = CASES[case]
    builder = GraphBuilder(require_shapes=True)
    y = build(builder.value(builder.input(DType.FLOAT32, [*dims, 4])), *dims)
    x = rng.integers(-4, 5, (3, 5, 4)).astype(np.float32)
    expected = compute(x, 3, 5).astype(np.float32)

    (result,) = Session(builder.model(y.tensor), engine="reference").run(x)

    np.testing.assert_array_equal(result, expected, strict=True)
    values = {Symbol("n"): 3, Symbol("m"): 5}
    assert tuple(evaluate(dim, values) for dim in y.shape) == expected.shape


def test_a_node_that_cannot_run_is_kept_unless_shapes_are_required():
    lenient, strict = GraphBuilder(), GraphBuilder(require_shapes=True)
    assert lenient.add("SIN", lenient.input(DType.BOOL, [2])) in lenient.undecided
    with pytest.raises(UnsupportedError):
        strict.add("SIN", strict.input(DType.BOOL, [2]))


def test_a_wrong_node_is_refused():
    builder = GraphBuilder()
    with pytest.raises(ModelError, match="do not broadcast"):
        builder.add("ADD", builder.input(DType.FLOAT32, [2]), np.zeros(3, np.float32))
