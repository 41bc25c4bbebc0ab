"""Small models with subgraphs, variables and signatures."""

import numpy as np

from roundel.ir import DType, Model, Signature, Symbol, Tensor
from tests.support.sketch import F32, Sketch

I32, BOOL = DType.INT32, DType.BOOL


def like(*tensors):
    return [Tensor(f"after_{t.name}", t.dtype, t.shape, t.quantization) for t in tensors]


def subgraph(name, tensors, build):
    """`build` takes a sketch and inputs like `tensors`, and returns the outputs."""
    sketch = Sketch(dtype=F32)
    inputs = [sketch.input(t.dtype, t.shape, t.quantization) for t in tensors]
    return sketch.graph(*build(sketch, *inputs), name=name)


def loop(arrays, holds, turn, dynamic=()):
    """A WHILE over all its inputs. The first axis of those numbered in `dynamic` is."""
    sketch = Sketch(dtype=F32)
    values = [
        sketch.given(a, shape=[Symbol("n").dim, *a.shape[1:]] if n in dynamic else None)
        for n, a in enumerate(arrays)
    ]
    outputs = sketch.add_all(
        "WHILE", values, like(*values), cond_subgraph_index=1, body_subgraph_index=2
    )
    test = subgraph("test", values, lambda *arguments: [holds(*arguments)])
    return Model((sketch.graph(*outputs), test, subgraph("turn", values, turn)))


def counted(times, arrays, turn, dynamic=()):
    """Its inputs are a counter that starts at zero, then the arrays."""
    return loop(
        [np.int32(0), *arrays],
        lambda s, count, *_: s.add("LESS", count, np.array(times, np.int32), dtype=BOOL),
        lambda s, count, *rest: [s.add("ADD", count, np.array(1, np.int32)), *turn(s, *rest)],
        [n + 1 for n in dynamic],
    )


def dense(sketch, x):
    """Doubles four values, by 16 multiply-accumulates."""
    return sketch.add("FULLY_CONNECTED", x, 2 * np.eye(4, dtype=np.float32), None, name="doubled")


def repeated_dense(limit, start=0, step=1, comparison="LESS"):
    """A counted WHILE around `dense`. If `start` is None, the counter is an input."""
    sketch = Sketch(dtype=F32)
    first = sketch.input(I32, []) if start is None else Tensor.constant("start", np.int32(start))
    values = [first, sketch.input(F32, [1, 4])]
    outputs = sketch.add_all(
        "WHILE", values, like(*values), cond_subgraph_index=1, body_subgraph_index=2
    )
    bound, increment = np.array(limit, np.int32), np.array(step, np.int32)
    test = subgraph("test", values, lambda s, n, _: [s.add(comparison, n, bound, dtype=BOOL)])
    turn = subgraph("turn", values, lambda s, n, x: [s.add("ADD", n, increment), dense(s, x)])
    return Model((sketch.graph(*outputs), test, turn))


def choice(x, then, otherwise):
    sketch = Sketch(dtype=F32)
    condition, value = sketch.input(BOOL, [1]), sketch.given(x)
    results = [Tensor("chosen", value.dtype, ())]
    outputs = sketch.add_all(
        "IF", [condition, value], results, then_subgraph_index=1, else_subgraph_index=2
    )
    arms = (
        subgraph(n, [value], lambda s, v, arm=arm: [arm(s, v)])
        for n, arm in (("then", then), ("else", otherwise))
    )
    return Model((sketch.graph(*outputs), *arms))


def accumulator():
    """Signature `add` adds to a variable that starts at [10, 20], and `peek` reads it."""

    def with_handle(sketch):
        handle = Tensor("handle", DType.RESOURCE, ())
        return sketch.add_all("VAR_HANDLE", [], [handle], shared_name="total")[0]

    def begin():
        sketch = Sketch(dtype=F32)
        sketch.add_all("CALL_ONCE", [], [], init_subgraph_index=2)
        handle = with_handle(sketch)
        (total,) = sketch.add_all("READ_VARIABLE", [handle], [Tensor("total:0", F32, (2,))])
        return sketch, handle, total

    add, handle, before = begin()
    x = add.input(F32, [2], name="x:0")
    after = add.add_all("ADD", [before, x], [Tensor("after:0", F32, (2,))])[0]
    add.add_all("ASSIGN_VARIABLE", [handle, after], [])
    peek, _, total = begin()
    start = Sketch(dtype=F32)
    start.add_all("ASSIGN_VARIABLE", [with_handle(start), np.float32([10, 20])], [])
    signatures = (
        Signature("add", 0, (("x", x),), (("new", after), ("old", before))),
        Signature("peek", 1, (), (("total", total),)),
    )
    graphs = add.graph(before, after), peek.graph(total, name="peek"), start.graph(name="start")
    return Model(graphs, signatures=signatures)
