"""StableHLO's operators, the segment reductions, BUCKETIZE and hash tables.

Each is compared with LiteRT or, where that has no kernel, with NumPy.
"""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.formats.flatbuffer import schema
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.ir import DType, Graph, Model, Symbol, Tensor
from roundel.ops import make_node
from roundel.ops.core.inference import check_model, infer
from roundel.ops.core.linking import Linker
from roundel.ops.core.value import int32s
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.firmware import assert_exports_agree
from tests.support.models.composites import assert_runs
from tests.support.sketch import F32, Case, Sketch

RNG = np.random.default_rng(0)
N = Symbol("n", 3).dim


def floats(*shape):
    return np.asarray(RNG.normal(size=shape), np.float32)


def one_node(op, inputs, outputs=((F32, ()),), body=None, dynamic=(), **options):
    """Returns a case of one node. A tensor among the inputs is a constant, and an array is not."""
    s = Sketch()
    operands = [
        x
        if isinstance(x, Tensor)
        else s.given(x, shape=(N, *x.shape[1:]) if n in dynamic else None)
        for n, x in enumerate(inputs)
    ]
    results = tuple(Tensor(f"y{n}", *output) for n, output in enumerate(outputs))
    node = make_node(op, operands, *results, **options)
    if node.options:
        types, fields = schema.field_types(node.options.table), node.options.fields
        vectors = {k: np.array(v, types[k].dtype) for k, v in fields.items() if types[k].is_vector}
        node = replace(node, options=node.options._replace(fields=fields | vectors))
    s.add_unchecked(node)
    model = Model((s.graph(*results), *([body] if body else [])))
    check_model(model)
    shaped = infer(Linker(model).link(0)).graph.outputs
    return Case(model.rewired(dict(zip(results, shaped, strict=True))), s.values)


def body_of(op, dtype=F32, **options):
    a, b, y = (Tensor(name, dtype, ()) for name in "aby")
    if op is None:
        return Graph((a, b), (b,), ())
    return Graph((a, b), (y,), (make_node(op, [a, b], y, **options),))


def gather(shape, indices, offsets, collapsed, mapped, vector_axis, sizes, **more):
    return one_node(
        "STABLEHLO_GATHER",
        [floats(*shape), indices],
        offset_dims=offsets,
        collapsed_slice_dims=collapsed,
        start_index_map=mapped,
        index_vector_dim=vector_axis,
        slice_sizes=sizes,
        **more,
    )


def scatter(shape, indices, updates, windows, inserted, mapped, vector_axis, op, **more):
    return one_node(
        "STABLEHLO_SCATTER",
        [floats(*shape), indices, floats(*updates)],
        body=body_of(op),
        update_window_dims=windows,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=mapped,
        index_vector_dim=vector_axis,
        update_computation_subgraph_index=1,
        **more,
    )


def windows(op, initial, **options):
    operands = [floats(2, 5, 6), Tensor.constant("initial", np.array(initial, np.float32))]
    return one_node(
        "STABLEHLO_REDUCE_WINDOW", operands, body=body_of(op), body_subgraph_index=1, **options
    )


def segments(kind, x, ids, count):
    output = (DType(x.dtype.name), ())
    return one_node(f"UNSORTED_SEGMENT_{kind}", [x, ids, count], [output], dynamic=(0, 1))


PAIRS = int32s([[0, 1], [3, 4], [1, 0]])
IDS, FOUR = int32s([2, -1, 0, 2]), Tensor.constant("count", int32s(4))
IN_LITERT = {
    "gather rows": gather((4, 5), int32s([[2], [0], [9]]), [1], [0], [0], 1, [1, 5], dynamic=[1]),
    "gather boxes": gather((4, 3, 5), PAIRS.astype("i8"), [1, 2, 3], [], [2, 0], 1, [2, 2, 3]),
    "gather columns": gather((4, 5), PAIRS[..., None], [0], [1], [1], 2, [3, 1]),
    "gather elements": gather((4, 5), PAIRS.T.copy(), [], [0, 1], [0, 1], 0, [1, 1]),
    "scatter elements": scatter((4, 5), PAIRS, [3], [], [0, 1], [0, 1], 1, None, dynamic=[1, 2]),
    "scatter columns": scatter(
        (4, 5), int32s([[1], [1], [7]]), [4, 3], [0], [1], [1], 1, "STABLEHLO_ADD"
    ),
    "scatter boxes": scatter(
        (4, 3, 5), PAIRS, [3, 2, 2, 2], [1, 2, 3], [], [0, 2], 1, "STABLEHLO_MAXIMUM"
    ),
    "pad": one_node(
        "STABLEHLO_PAD",
        [floats(3, 4, 2), floats()],
        edge_padding_low=[1, -2, 0],
        edge_padding_high=[2, 1, -1],
        interior_padding=[0, 2, 1],
    ),
    "maximum of windows": windows(
        "STABLEHLO_MAXIMUM",
        -np.inf,
        window_dimensions=[1, 2, 3],
        window_strides=[1, 2, 1],
        base_dilations=[1, 1, 1],
        window_dilations=[1, 1, 2],
        padding=[0, 0, 1, 1, 0, 2],
    ),
    "sum of windows": windows(
        "STABLEHLO_ADD",
        0.5,
        window_dimensions=[2, 3, 1],
        window_strides=[1, 1, 2],
        base_dilations=[1, 2, 1],
        window_dilations=[1, 1, 1],
        padding=[1, 0, -1, 2, 0, 0],
    ),
    "multiply": one_node("STABLEHLO_MULTIPLY", [floats(3), floats(3)]),
    "and": one_node("STABLEHLO_AND", [int32s([6, -3]), int32s([3, 14])], [(DType.INT32, ())]),
    "shift": one_node(
        "STABLEHLO_SHIFT_LEFT", [int32s([6, -3]), int32s([3, 9])], [(DType.INT32, ())]
    ),
    "segment sum": segments("SUM", floats(4, 3), IDS, int32s(4)),
    "segment product": segments("PROD", int32s([3, 4, 5, -6]), IDS, FOUR),
    "segment maximum": segments("MAX", floats(2, 2, 9), IDS.reshape(2, 2), FOUR),
    "segment minimum": segments("MIN", floats(4), IDS, FOUR),
    "bucketize": one_node(
        "BUCKETIZE",
        [np.array([-1, 0, 0.5, 2, 3, 9, np.nan, np.inf], np.float32)],
        [(DType.INT32, ())],
        boundaries=[0, 2, 2, 5],
    ),
}


@pytest.mark.parametrize("name", IN_LITERT)
def test_both_engines_equal_litert(name):
    assert_runs(*IN_LITERT[name])


def test_they_are_exported():
    assert_exports_agree(
        [IN_LITERT[name] for name in ("gather boxes", "scatter boxes")], "portable"
    )


def test_a_gather_may_leave_out_the_axis_of_its_index_tuples():
    """LiteRT reads past the end of the shape here, and may crash."""
    model, (x, indices) = gather((4, 5), PAIRS, [0], [1], [1], 2, [3, 1])
    assert_runs(model, [x, indices], expected=[x[:3, indices]], native=False)


def test_a_scatter_drops_what_lies_before_the_start():
    model, (x, indices, updates) = scatter(
        (4,), int32s([-1, -(2**31)]), [2, 2], [1], [], [0], 1, None
    )
    assert_runs(
        model, [x, indices, updates], expected=[np.array([updates[0, 1], *x[1:]])], native=False
    )


def test_a_scatter_stays_through_optimizing_and_quantizing():
    model, inputs = IN_LITERT["scatter boxes"]
    expected = interpret(model, inputs)
    assert_agree(litert_reference(roundel.optimize(roundel.Model(model))._ir, inputs), expected)
    quantized = roundel.quantize(roundel.Model(model), [inputs], to="int8")
    got = roundel.Session(quantized, float_io=True, engine="reference").run(*inputs)
    assert_agree(got, expected, tolerance=0.05)


X, Y, K = floats(3, 4), floats(3, 4), floats(2, 4, 3)
CONVOLVED = np.pad(np.kron(X, [[1], [0]]), [(1, 0), (0, 0)]).astype("f4")
#: The operator, its inputs and options, and the result.
IN_NUMPY = [
    ("EXPONENTIAL", [X], {}, np.exp(X)),
    ("SUBTRACT", [X, Y], {}, X - Y),
    ("OR", [X > 0, Y > 0], {}, (X > 0) | (Y > 0)),
    ("REMAINDER", [X, Y], {}, np.fmod(X, Y)),
    ("REMAINDER", [int32s([7, -7]), int32s([-2, 4])], {}, int32s([1, -3])),
    ("CLAMP", [Y, X, Y + 1], {}, np.clip(X, Y, Y + 1)),
    ("SELECT", [X > 0, X, Y], {}, np.where(X > 0, X, Y)),
    ("CONVERT", [X * 9], {}, (X * 9).astype("i4")),
    ("COMPARE", [X, Y], {"comparison_direction": 4, "compare_type": 2}, X <= Y),
    ("RESHAPE", [X], {}, X.reshape(2, 6)),
    ("TRANSPOSE", [K], {"permutation": [1, 2, 0]}, K.transpose(1, 2, 0)),
    ("BROADCAST_IN_DIM", [X], {"broadcast_dimensions": [2, 1]}, np.stack([X.T, X.T])),
    ("CONCATENATE", [X, Y], {"dimension": 1}, np.hstack([X, Y])),
    (
        "SLICE",
        [X],
        {"start_indices": [1, 0], "limit_indices": [3, 3], "strides": [1, 2]},
        X[1:, :3:2],
    ),
    ("DYNAMIC_SLICE", [X, int32s(5), int32s(-1)], {"slice_sizes": [2, 3]}, X[1:, :3]),
    ("DYNAMIC_UPDATE_SLICE", [X, Y[:1], int32s(9), int32s(0)], {}, np.vstack([X[:2], Y[:1]])),
    ("IOTA", [], {"iota_dimension": 0}, np.indices([3, 2], "f4")[0]),
    (
        "REDUCE",
        [K, np.array(0.5, "f4")],
        {"dimensions": [0, 2], "body": body_of("MAXIMUM"), "body_subgraph_index": 1},
        K.max((0, 2), initial=0.5),
    ),
    (
        "DOT_GENERAL",
        [X, K],
        {
            "lhs_batching_dimensions": [0],
            "rhs_batching_dimensions": [2],
            "lhs_contracting_dimensions": [1],
            "rhs_contracting_dimensions": [1],
        },
        np.einsum("bk,nkb->bn", X, K),
    ),
    (
        "CONVOLUTION",
        [X[None], K],
        {
            "padding": [1, 1],
            "lhs_dilation": [2],
            "window_reversal": [True],
            "input_feature_dimension": 2,
            "input_spatial_dimensions": [1],
            "kernel_input_feature_dimension": 1,
            "kernel_output_feature_dimension": 2,
            "kernel_spatial_dimensions": [0],
            "output_feature_dimension": 2,
            "output_spatial_dimensions": [1],
        },
        (CONVOLVED[:-1] @ K[1] + CONVOLVED[1:] @ K[0])[None],
    ),
]


def numpy_case(op, inputs, options, result):
    return one_node(
        f"STABLEHLO_{op}", inputs, [(DType(result.dtype.name), result.shape)], **options
    )


@pytest.mark.parametrize("entry", IN_NUMPY, ids=lambda entry: entry[0])
def test_what_litert_lacks_equals_numpy_and_is_saved_as_builtins(entry, tmp_path):
    model, inputs = numpy_case(*entry)
    assert_agree(interpret(model, inputs), entry[-1:])
    roundel.Model(model).save(tmp_path / "m.tflite")
    assert_agree(litert_reference((tmp_path / "m.tflite").read_bytes(), inputs), entry[-1:])


@pytest.mark.parametrize("descends", [False, True])
def test_a_sort_is_stable_and_in_the_total_order(descends):
    keys = np.array([[1, 0.0, np.nan, -0.0, 1, -np.inf]], np.float32).T
    types = F32, F32, DType.INT32, DType.INT32
    arguments, y = tuple(Tensor("", t, ()) for t in types), Tensor("", DType.BOOL, ())
    direction = 3 if descends else 5
    compare = make_node(
        "STABLEHLO_COMPARE", arguments[:2], y, comparison_direction=direction, compare_type=2
    )
    case = one_node(
        "STABLEHLO_SORT",
        [keys, int32s([range(6)]).T.copy()],
        [(F32, ()), (DType.INT32, ())],
        Graph(arguments, (y,), (compare,)),
        dynamic=(0, 1),
        comparator_subgraph_index=1,
    )
    order = int32s([2, 0, 4, 1, 3, 5] if descends else [5, 3, 1, 0, 4, 2])
    assert_runs(*case, expected=[keys[order], order[:, None]], native=descends)


@pytest.mark.parametrize(
    ("algorithm", "size", "dtype"), [(0, 2, DType.UINT32), (1, 3, DType.INT64), (2, 2, DType.INT32)]
)
def test_random_bits_equal_literts(algorithm, size, dtype):
    # The counter's low words overflow on the way.
    state = np.array([0x89ABCDEF_F1234567, 2**64 - 2, 5][:size], np.uint64)
    outputs = [(DType.UINT64, ()), (dtype, (3, 5))]
    case = one_node("STABLEHLO_RNG_BIT_GENERATOR", [state], outputs, algorithm=algorithm)
    assert_runs(*case, native=algorithm == 0)


def test_a_case_chooses_as_litert_does():
    branches = []
    for op in ("NEG", "ABS", "EXP"):
        inner = Sketch(dtype=F32)
        branches.append(inner.graph(inner.add(op, inner.operand([4])), name=op))
    s, y = Sketch(dtype=F32), Tensor("y", F32, (4,))
    operands = [s.input(DType.INT32, ()), s.input(F32, (4,))]
    s.add_unchecked(
        make_node("STABLEHLO_CASE", operands, y, branch_subgraph_indices=int32s([1, 2, 3]))
    )
    model = roundel.optimize(roundel.Model(Model((s.graph(y), *branches))))._ir
    assert_runs(model, *([int32s(index), X[0]] for index in range(-1, 4)))


def test_a_loop_runs_and_is_saved_as_while(tmp_path):
    test, step, s = (Sketch() for _ in range(3))
    more = test.add("LESS", test.input(F32, ()), np.float32(9), dtype=DType.BOOL)
    doubled = step.add("STABLEHLO_MULTIPLY", step.input(F32, ()), np.float32(2))
    y, options = Tensor("y", F32, ()), {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    s.add_unchecked(make_node("STABLEHLO_WHILE", [s.input(F32, ())], y, **options))
    model = Model((s.graph(y), test.graph(more), step.graph(doubled)))
    one, sixteen = ([np.array(n, np.float32)] for n in (1, 16))
    assert_runs(model, one, expected=sixteen)
    roundel.Model(model).save(tmp_path / "m.tflite")
    assert_agree(litert_reference((tmp_path / "m.tflite").read_bytes(), one), sixteen)


def test_a_body_that_is_not_understood_is_refused_by_name():
    model, _ = scatter((4,), int32s([1]), [1], [], [0], [0], 1, "SUB")
    with pytest.raises(roundel.UnsupportedError, match="STABLEHLO_SCATTER whose body is no sum"):
        roundel.Session(roundel.Model(model))


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_a_segment_id_beyond_the_count_is_an_error(engine):
    model, (x, ids) = IN_LITERT["segment minimum"]
    with pytest.raises(roundel.InputError, match="index 4"):
        roundel.Session(roundel.Model(model), engine=engine).run(x, ids + 2)


def test_damaged_options_end_in_a_roundel_error():
    cases = [*IN_LITERT.values(), *(numpy_case(*entry) for entry in IN_NUMPY)]
    rng, refused = np.random.default_rng(0), 0
    for model, inputs in cases:
        (node,) = model.main.nodes
        for name, value in node.options.fields.items() if node.options else ():
            for wrong in (-1, 7, 2**40):
                changed = np.array(value).ravel()
                changed = np.array([*changed[: rng.integers(changed.size + 1)], wrong])
                fields = node.options.fields | {
                    name: changed[-np.size(value) :] if np.ndim(value) else wrong
                }
                nodes = (replace(node, options=node.options._replace(fields=fields)),)
                try:
                    damaged = Model((replace(model.main, nodes=nodes), *model.graphs[1:]))
                    check_model(damaged)
                    roundel.Session(roundel.Model(damaged), engine="reference").run(*inputs)
                except roundel.RoundelError:
                    refused += 1
    assert refused > 100


def table_model(keys, values, default):
    def handle(s):
        codes = schema.TYPE_CODES[Dialect.TFLITE]
        types = {"key_dtype": codes[keys.dtype], "value_dtype": codes[values.dtype]}
        table = Tensor("table", DType.RESOURCE, (1,))
        s.add_unchecked(make_node("HASHTABLE", [], table, table_id=3, **types))
        return table

    keys, values, default = (Tensor.constant("", array) for array in (keys, values, default))
    setup, s = Sketch(), Sketch()
    setup.add_unchecked(make_node("HASHTABLE_IMPORT", [handle(setup), keys, values]))
    s.add_unchecked(make_node("CALL_ONCE", [], init_subgraph_index=1))
    table, asked = handle(s), s.input(keys.dtype, (N,))
    found, size = Tensor("found", values.dtype, (N,)), Tensor("size", DType.INT64, (1,))
    s.add_unchecked(make_node("HASHTABLE_FIND", [table, asked, default], found))
    s.add_unchecked(make_node("HASHTABLE_SIZE", [table], size))
    return Model((s.graph(found, size), setup.graph(name="setup")))


def test_a_table_of_numbers_is_compiled():
    model = table_model(
        np.array([9, -4, 9, 2**40]), np.array([1, 2, 3, 4], "f4"), np.array([-1], "f4")
    )
    expected = [np.array([1, -1, 4, 2, -1], "f4"), np.array([3])]
    assert_runs(model, [np.array([9, 0, 2**40, -4, 2**41])], expected=expected)
    fixed = roundel.Model(model).with_input_shapes([[2]])._ir
    assert_exports_agree([Case(fixed, [np.array([9, 0])])], "portable")


@pytest.mark.parametrize("has_text_keys", [False, True])
def test_a_table_of_strings_equals_litert(has_text_keys, tmp_path):
    words, numbers = np.array([b"b", b"", b"a", b"b"], object), np.array([5, 3, 8, 5])
    keys, values = (words, numbers) if has_text_keys else (numbers, words)
    asked = np.array([b"b", b"c", b"a"], object) if has_text_keys else np.array([5, 4, 8])
    model = table_model(keys, values, values[1:2])
    roundel.optimize(roundel.Model(model)).save(tmp_path / "m.tflite")
    expected = litert_reference((tmp_path / "m.tflite").read_bytes(), [asked])
    for engine in ("reference", "native"):
        got = roundel.Session(tmp_path / "m.tflite", engine=engine).run(asked)
        assert [x.tolist() for x in got] == [x.tolist() for x in expected]
