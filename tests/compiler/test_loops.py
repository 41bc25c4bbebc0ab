"""Tests that loops update what they carry in place, and that doing so changes no result."""

import numpy as np
import pytest

import roundel
from roundel.compiler.lower import LoweredStep
from roundel.compiler.pipeline import run_stages_as_declared
from roundel.ir import Model, Tensor
from roundel.ir.dims import product, size_hint
from roundel.kernels.control import While, leaves
from roundel.kernels.copy import Copy
from roundel.kernels.kernel import views_in
from roundel.kernels.recurrent.state_product import StateProduct
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree, assert_native_agrees
from tests.support.models.control_flow import BOOL, counted, like, loop
from tests.support.models.onnx_models import assert_imports, operators, write_onnx
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c

ZERO = np.int32(0)
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
EARLY_EXIT = """g (float[3] x, float bound) => (float[3] last, float[?, 3] all, int64[?] turns) {
    last, all, turns = Loop("", yes, x) <body = b (int64 i, bool on, float[3] v)
        => (bool more, float[3] next, float[3] seen, int64 turn) {
      next = Add(v, x)  peak = ReduceMax<keepdims=0>(next)  more = Less(peak, bound)
      seen = Identity(v)  turn = Identity(i) }> }"""


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def innermost_loop(model, target="portable"):
    """Returns the actions of one iteration of a model's loop."""

    def find(actions):
        for action in actions:
            if isinstance(action, LoweredStep) and (inner := find(action.actions)):
                return inner
            if isinstance(action, While):
                return find(action.body) or action.body
        return None

    return find(run_stages_as_declared(link(model), TARGETS[target]).lowered.steps)


def kernels_in(actions):
    for leaf in leaves(actions):
        yield from kernels_in(leaf.actions) if isinstance(leaf, LoweredStep) else [leaf]


def copied_elements(actions):
    copies = (kernel for kernel in kernels_in(actions) if isinstance(kernel, Copy))
    return sum(size_hint(product(views_in(copy)[0].shape)) for copy in copies)


def write_layer(path, rng, op, options="", steps="steps", units=5, named_batch=True):
    """Writes a layer with every input and output that its kind has."""
    sides, rows = 2 if "bidirectional" in options else 1, GATES[op] * units
    states = "hc" if op == "LSTM" else "h"
    inputs = ", ".join(f"float[{sides}, batch, {units}] {name}0" for name in states)
    outputs = ", ".join(f"float[?,?,?] {name}" for name in states)
    text = f"""g (float[{steps}, batch, 3] x, int32[batch] n, {inputs})
        => (float[?,?,?,?] y, {outputs}) {{
        y, {", ".join(states)} = {op}<hidden_size={units}{options}>
            (x, w, r, b, n, {"h0, c0, p" if op == "LSTM" else "h0"}) }}"""
    shapes = {"w": (rows, 3), "r": (rows, units), "b": (2 * rows,), "p": (3 * units,)}
    text = text if named_batch else text.replace("batch", "?")
    write_onnx(path, text, **{name: floats(rng, sides, *s) / 3 for name, s in shapes.items()})

    def arrays(length, batch):
        lengths = rng.integers(1, length + 1, batch, np.int32)
        initial = [floats(rng, sides, batch, units) for _ in states]
        return [floats(rng, length, batch, 3), lengths, *initial]

    return arrays


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", ', direction="bidirectional"'),
        ("LSTM", ", clip=0.7, input_forget=1"),
        ("GRU", ', direction="reverse"'),
        ("GRU", ", linear_before_reset=1"),
        ("RNN", ', activations=["Relu"]'),
    ],
)
def test_one_program_runs_a_recurrent_layer_at_any_size(op, options, tmp_path, rng, compiles):
    arrays = write_layer(tmp_path / "m.onnx", rng, op, options, units=17)
    assert_imports(tmp_path / "m.onnx", arrays(1, 1), arrays(9, 2), arrays(3, 11))
    assert len(compiles) == 1


def test_a_layer_of_one_step_needs_no_loop(tmp_path, rng):
    arrays = write_layer(tmp_path / "m.onnx", rng, "LSTM", steps=1)
    assert "WHILE" not in operators(assert_imports(tmp_path / "m.onnx", arrays(1, 3)))


@pytest.mark.parametrize(("op", "options"), [("LSTM", ""), ("GRU", ", linear_before_reset=1")])
def test_a_recurrent_step_is_one_product_and_one_map(op, options, tmp_path, rng):
    write_layer(tmp_path / "m.onnx", rng, op, options)
    step = innermost_loop(roundel.load(tmp_path / "m.onnx")._ir)
    kinds = [type(kernel).__name__ for kernel in kernels_in(step)]
    assert (kinds.count("ConvGemm"), kinds.count("JointMap")) == (1, 1)
    assert copied_elements(step) == 0


@pytest.mark.parametrize(("target", "units"), [("host", 16), ("host", 37), ("avx2", 21)])
def test_the_product_with_the_state_covers_every_tile_edge(target, units, tmp_path, rng):
    arrays = write_layer(tmp_path / "m.onnx", rng, "LSTM", units=units)
    model = roundel.load(tmp_path / "m.onnx")
    step = innermost_loop(model._ir, "avx2")
    assert any(isinstance(kernel, StateProduct) for kernel in kernels_in(step))
    for batch in (*range(1, 8), 13):
        assert_native_agrees(model._ir, arrays(3, batch), [target])


def test_a_loop_stores_its_weights_in_16_bits_if_that_is_exact(rng):
    weights = (floats(rng, 100, 100) / 10).astype(np.float16).astype(np.float32)
    x = floats(rng, 2, 100)
    model = counted(3, [x], lambda s, state: [s.add("FULLY_CONNECTED", state, weights)])
    step = kernels_in(innermost_loop(model, "avx2"))
    assert [k.weights.element.bytes for k in step if isinstance(k, StateProduct)] == [2]
    assert_native_agrees(model, [ZERO, x], ["host"])


def test_threads_share_the_steps_of_a_large_layer(tmp_path, rng):
    inputs = write_layer(tmp_path / "m.onnx", rng, "GRU", units=300)(7, 9)
    alone, shared = (roundel.Session(tmp_path / "m.onnx", threads=n) for n in (1, 2))
    for _ in range(3):
        for mine, theirs in zip(alone.run(*inputs), shared.run(*inputs), strict=True):
            np.testing.assert_array_equal(mine, theirs)


def test_a_loop_that_may_end_early_doubles_its_scan_outputs(tmp_path, compiles):
    path, x = write_onnx(tmp_path / "m.onnx", EARLY_EXIT, yes=True), np.float32([1, 0, -2])
    bounds = (0, 16, 17, 18, 33, 34, 100)
    model = assert_imports(path, *([x, np.array(bound, np.float32)] for bound in bounds))
    assert len(compiles) == 1
    assert copied_elements(innermost_loop(model._ir)) <= x.size + 1


@pytest.mark.parametrize(
    "node",
    [
        """Scan<num_scan_inputs=1, scan_input_directions=[1], body = b (float[3] v, float[3] row)
            => (float[3] next, float[3] seen) { next = Add(v, row)  seen = Tanh(next) }>(v0, x)""",
        """Loop(turns, yes, v0) <body = b (int64 i, bool on, float[3] v)
            => (bool more, float[3] next, float[3] seen) {
          row = Gather(x, i)  next = Add(v, row)  seen = Tanh(next)  more = Identity(on) }>""",
    ],
    ids=["Scan", "Loop"],
)
def test_a_counted_loop_copies_nothing_at_any_length(node, tmp_path, rng, compiles):
    text = f"""g (float[n, 3] x, float[3] v0, int64 turns) => (float[3] last, float[?, 3] all) {{
        last, all = {node} }}"""
    path = write_onnx(tmp_path / "m.onnx", text, yes=True)
    inputs = ([floats(rng, n, 3), floats(rng, 3), np.array(n)] for n in (1, 40, 3))
    model = assert_imports(path, *inputs)
    assert len(compiles) == 1
    assert copied_elements(innermost_loop(model._ir)) == 0


@pytest.mark.parametrize("wrong", [1, 2, 3])
@pytest.mark.parametrize("batch", [1, 6])
def test_states_and_lengths_must_have_the_batch_of_the_input(wrong, batch, tmp_path, rng):
    path = tmp_path / "m.onnx"
    arrays = write_layer(path, rng, "LSTM", named_batch=False)
    inputs = arrays(4, 3)
    inputs[wrong] = arrays(4, batch)[wrong]
    with pytest.raises(roundel.InputError, match=["x", "'n'", "'h0'", "'c0'"][wrong]):
        roundel.Session(path).run(*inputs)


def test_a_state_whose_batch_is_not_its_first_axis_needs_no_variant(tmp_path, rng):
    text = """g (float[?, 4] x, float[2, ?, 4] state, bool flag) => (float[?, 4] y) {
        y = If(flag) <then_branch = t () => (float[?, 4] a) {
                        h = Gather(state, one)  a = Add(h, x) },
                      else_branch = e () => (float[?, 4] b) { b = Neg(x) }> }"""
    path = write_onnx(tmp_path / "m.onnx", text, one=1)
    sizes = (1, 1), (3, 3), (1, 3)
    inputs = ([floats(rng, n, 4), floats(rng, 2, m, 4), np.array(True)] for n, m in sizes)
    assert run_stages_as_declared(link(assert_imports(path, *inputs)._ir), TARGETS["portable"])


def test_a_squeeze_that_depends_on_a_size_is_one_program_if_the_ranks_agree_again(
    tmp_path, rng, compiles
):
    text = """g (float[n, m] x) => (float[?] y) {
        shape = Shape(x)  size = Gather(shape, one)  is_one = Equal(size, one)
        squeezed = If(is_one) <then_branch = t () => (float[?] a) { a = Squeeze(x, one) },
                               else_branch = e () => (float[?, ?] b) { b = Identity(x) }>
        bent = Tanh(squeezed)  y = Reshape(bent, flat) }"""
    path = write_onnx(tmp_path / "m.onnx", text, one=[1], flat=[-1])
    session = roundel.Session(path)
    for shape in ((1, 1), (5, 1), (5, 2), (3, 4)):
        x = floats(rng, *shape)
        np.testing.assert_allclose(session.run(x)[0], np.tanh(x).reshape(-1), atol=1e-6)
    assert len(compiles) == 1


def test_slices_of_a_carried_tensor_are_updated_in_place(rng):
    def turn(s, count, table, row):
        corner = s.add("MUL", count, np.int32([2, 0]))
        for _ in range(2):
            table = s.add("DYNAMIC_UPDATE_SLICE", table, row, corner)
            corner, row = s.add("ADD", corner, np.int32([1, 0])), s.add("TANH", row)
        return [s.add("ADD", count, np.array(1, np.int32)), table, row]

    def holds(s, count, *_):
        return s.add("LESS", count, np.array(20, np.int32), dtype=BOOL)

    inputs = [np.array(ZERO), floats(rng, 50, 4), floats(rng, 1, 4)]
    model, table = loop(inputs, holds, turn), inputs[1].copy()
    assert copied_elements(innermost_loop(model)) == 0
    expected = assert_native_agrees(model, inputs, ["host"])
    assert_agree(run_as_c(model, inputs, "portable"), expected)
    np.testing.assert_array_equal(inputs[1], table)


def random_operator(s, values, rng):
    """Adds an operator on some of the [4, 4] values. Half of the kinds could work in place."""
    a, b = (values[n] for n in rng.integers(len(values), size=2))
    match rng.integers(7):
        case 0:
            return [s.add("SUB", a, b)]
        case 1:
            return [s.add("TRANSPOSE", a, np.int32([1, 0]))]
        case 2:
            return [s.add("RESHAPE", s.add("RESHAPE", a, np.int32([16])), np.int32([4, 4]))]
        case 3:
            return [s.add("SUB", a, s.add("SLICE", b, np.int32([1, 0]), np.int32([1, 4])))]
        case 4:
            both = s.add("CONCATENATION", a, b, axis=1)
            left, right = s.add_all(
                "SPLIT", [np.array(1, np.int32), both], like(a, b), num_splits=2
            )
            gate = s.add("LOGISTIC", left)
            return [s.add("MUL", gate, b), s.add("SUB", s.add("MUL", gate, right), a)]
    row = s.add("SLICE", b, np.int32([2, 0]), np.int32([1, 4]))
    return [s.add("DYNAMIC_UPDATE_SLICE", a, row, np.int32([rng.integers(4), 0]))]


@pytest.mark.parametrize("seed", range(20))
def test_random_loops_overwrite_nothing_that_is_still_needed(seed):
    rng = np.random.default_rng(seed)

    def compute(s, *given):
        values = list(given)
        for _ in range(4):
            values += random_operator(s, values, rng)
        return [values[n] for n in rng.integers(len(values), size=3)], values

    arrays = [floats(rng, 4, 4) for _ in range(3)]
    inner = counted(3, arrays, lambda s, *given: compute(s, *given)[0])
    sketch = Sketch(dtype=F32)
    initial, earlier = compute(sketch, *map(sketch.given, arrays))
    carried = [Tensor.constant("zero", np.array(ZERO)), *initial]
    _, *results = sketch.add_all(
        "WHILE", carried, like(*carried), cond_subgraph_index=1, body_subgraph_index=2
    )
    outputs, _ = compute(sketch, *results, earlier[-1])
    main = sketch.graph(*dict.fromkeys([*outputs, results[0]]))
    assert_native_agrees(Model((main, *inner.graphs[1:])), arrays, ["host"])


@pytest.mark.parametrize(
    ("step", "is_unrolled"),
    [("Abs(row)", True), ("RandomUniformLike<low=2.0, high=2.0>(row)", False)],
    ids=["pure", "random"],
)
def test_a_few_pure_steps_with_large_rows_are_unrolled(step, is_unrolled, tmp_path, rng):
    text = f"""g (float[3, 5000] x, float[5000] v0) => (float[5000] last, float[3, 5000] all) {{
        last, all = Scan<num_scan_inputs=1, scan_output_directions=[1],
          body = b (float[5000] v, float[5000] row) => (float[5000] next, float[5000] seen) {{
            term = {step}  next = Add(v, term)  seen = Neg(next) }}>(v0, x) }}"""
    path = write_onnx(tmp_path / "m.onnx", text)
    model = assert_imports(path, [floats(rng, 3, 5000), floats(rng, 5000)])
    assert ("WHILE" not in operators(model)) == is_unrolled
