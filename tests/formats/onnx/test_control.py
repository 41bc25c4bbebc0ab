"""Sequences, optionals and branches that differ in rank, against onnxruntime."""

import numpy as np
import pytest

import roundel
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, operators, write_onnx

CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "last": np.array(-1),
    "first_axis": np.array([0]),
    "last_axis": np.array([-1]),
    "true": np.array(True),
    "w": np.float32([[1, 2], [3, 4], [5, 6]]),
}
LENGTH = "dims = Shape(x)  n = Gather(dims, zero)"


def loop(body, after):
    """A loop over the rows of x, whose body turns the list `before` into `grown`."""
    return f"""{LENGTH}  empty = SequenceEmpty()
        list = Loop(n, true, empty) <body = b (int64 i, bool c, seq(float) before)
            => (bool more, seq(float) grown) {{ more = Identity(c)  row = Gather(x, i)  {body} }}>
        {after}"""


def branches(condition, then, otherwise, result="y", declared=""):
    return f"""{result} = If({condition}) <then_branch = t () => ({declared} a) {{ {then} }},
        else_branch = e () => ({declared} b) {{ {otherwise} }}>"""


STACK = "y = ConcatFromSequence<axis=1, new_axis=1>(list)"
APPEND = "grown = SequenceInsert(before, row)"
PREFIX = """next = Add(i, one)  end = Unsqueeze(next, first_axis)
    prefix = Slice(x, first_axis, end)  grown = SequenceInsert(before, prefix)"""
IS_SINGLE = f"{LENGTH}  single = Equal(n, one)"
SQUEEZE = IS_SINGLE + " " + branches("single", "a = Squeeze(x, first_axis)", "b = Identity(x)", "s")
GRAPHS = {
    "append": loop(APPEND, STACK),
    "append twice": loop(
        "minus = Neg(row)  half = SequenceInsert(before, minus)  grown = SequenceInsert(half, row)",
        "y = ConcatFromSequence<axis=0>(list)",
    ),
    "growing elements": loop(PREFIX, "y = ConcatFromSequence<axis=0>(list)"),
    "one of growing elements": loop(PREFIX, "y = SequenceAt(list, zero)"),
    "prepend": loop("grown = SequenceInsert(before, row, zero)", STACK),
    "read while appending": loop(
        """longer = SequenceInsert(before, row)  head = SequenceAt(longer, zero)
        total = Add(head, row)  grown = SequenceInsert(longer, total)""",
        STACK,
    ),
    "append some": loop(
        "rest = Mod(i, two)  even = Equal(rest, zero) "
        + branches("even", "a = SequenceInsert(before, row)", "b = Identity(before)", "grown"),
        STACK,
    ),
    "unbind": """r = Gather(x, zero)  rows = SplitToSequence<keepdims=0>(x, one)
        longer = SequenceInsert(rows, r, last)  list = SequenceErase(longer, zero) """
    + STACK,
    "uneven chunks": """chunks = SplitToSequence(x, two)  y = SequenceAt(chunks, last)""",
    "fixed chunks": """parts = SplitToSequence<axis=1>(x, two)  a = SequenceAt(parts, zero)
        b = SequenceAt(parts, last)  y = Mul(a, b)""",
    "map": """chunks = SplitToSequence(x, two)
        list = SequenceMap(chunks, w) <body = b (float[?, 3] c, float[3, 2] m) => (float[?, 2] d) {
            d = MatMul(c, m) }>
        y = ConcatFromSequence<axis=0>(list)""",
    "lists of two lengths": IS_SINGLE
    + " "
    + branches("single", "a = SequenceConstruct(x, x)", "b = SequenceConstruct(x)", "list")
    + " y = ConcatFromSequence<axis=-1>(list)",
    "optional": "o = Optional(x)  has = OptionalHasElement(o) "
    + branches("has", "v = OptionalGetElement(o)  a = Neg(v)", "b = Identity(x)"),
    "ranks that agree again": SQUEEZE
    + " p = MatMul(s, w)  q = Relu(p)  flat = Reshape(q, last_axis)  y = Neg(flat)",
    "ranks that differ to the end": SQUEEZE + " p = MatMul(s, w)  y = Softmax(p)",
    "ranks without a squeeze": IS_SINGLE
    + " "
    + branches("single", "a = ReduceSum<keepdims=0>(x)", "b = Neg(x)", "s")
    + " y = Add(s, x)",
}


def write(folder, nodes):
    return write_onnx(folder / "m.onnx", f"g (float[n, 3] x) => (y) {{ {nodes} }}", **CONSTANTS)


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 3)).astype(np.float32)


@pytest.mark.parametrize("name", GRAPHS)
def test_it_equals_onnxruntime_at_any_length(name, tmp_path):
    path = write(tmp_path, GRAPHS[name])
    judge, model = onnxruntime_session(path), roundel.load(path)
    model.save(tmp_path / "m.circle")
    for session in (
        roundel.Session(model),
        roundel.Session(tmp_path / "m.circle", engine="reference"),
    ):
        for x in map(rows, (1, 4, 5)):
            assert_agree(session.run(x), judge(x), session.engine)


def test_a_list_that_only_grows_is_written_in_place(tmp_path):
    found = operators(roundel.load(write(tmp_path, GRAPHS["append"])))
    assert "DYNAMIC_UPDATE_SLICE" in found
    assert "CONCATENATION" not in found


@pytest.mark.parametrize("name", ["append", "uneven chunks", "ranks that differ to the end"])
def test_it_exports_as_c(name, tmp_path):
    model = roundel.load(write(tmp_path, GRAPHS[name])).with_input_shapes([(5, 3)])
    assert roundel.export(model, tmp_path / "c", data=[[rows(5)]])["exact"]


def test_a_squeeze_before_a_dense_layer_needs_no_branch(tmp_path):
    squeeze = SQUEEZE.replace("Squeeze(x, first_axis)", "Squeeze(t, last_axis)")
    nodes = f"t = Transpose(x)  {squeeze.replace('Identity(x)', 'Identity(t)')}  y = MatMul(s, w)"
    assert "IF" not in operators(roundel.load(write(tmp_path, nodes)))


def test_a_squeeze_stands_alone_if_only_one_rank_suits_what_follows(tmp_path):
    model = roundel.load(write(tmp_path, SQUEEZE + " y = Transpose<perm=[0]>(s)"))
    assert "IF" not in operators(model)
    session = roundel.Session(model, engine="reference")
    assert_agree(session.run(rows(1)), [rows(1)[0]])
    with pytest.raises(roundel.InputError):
        session.run(rows(2))


@pytest.mark.parametrize(
    "nodes",
    [
        loop(APPEND, "y = SequenceAt(list, n)"),
        loop(APPEND, "shorter = SequenceErase(list, n)  y = SequenceAt(shorter, zero)"),
        loop(PREFIX, STACK),
    ],
)
def test_a_position_or_shape_that_does_not_suit_is_an_input_error(nodes, tmp_path):
    with pytest.raises(roundel.InputError):
        roundel.Session(write(tmp_path, nodes), engine="reference").run(rows(3))


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("s = SequenceConstruct(x)  y = Relu(s)", "takes a tensor"),
        ("y = SequenceAt(x, zero)", "takes a sequence"),
        ("s = SequenceConstruct(x)  y = SequenceAt(s, two)", "outside a sequence of 1"),
        ("s = SequenceEmpty()  y = ConcatFromSequence<axis=0>(s)", "empty"),
        ("s = SplitToSequence(x, zero)  y = SequenceAt(s, zero)", "positive"),
        ("y = SequenceConstruct(x)", "unsupported as an output"),
        (IS_SINGLE + " " + branches("single", "a = SequenceEmpty()", "b = Neg(x)"), "only one"),
    ],
)
def test_a_misused_sequence_is_named(nodes, problem, tmp_path):
    with pytest.raises(roundel.RoundelError, match=problem):
        roundel.load(write(tmp_path, nodes))
