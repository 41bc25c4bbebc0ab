"""A transformer with dynamic lengths is one program, with the steps that fixed shapes would get."""

import numpy as np
import pytest

import roundel
from roundel.compiler import pipeline
from roundel.errors import InputError
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, write_onnx

#: One layer as PyTorch exports it: four query heads of depth 20, which share two key heads.
DECODER = """
g (float[batch, length, 80] x, bool[batch, "past + length"] keep,
   float[batch, 2, past, 20] past_k, float[batch, 2, past, 20] past_v)
  => (float[] y, float[] k, float[] v) {
  lead = Shape<end = 2>(x)
  heads = Concat<axis = 0>(lead, head_dims)
  q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
  k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k2 = Transpose<perm = [0, 2, 1, 3]>(k1)
  v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
  k = Concat<axis = 2>(past_k, k2)
  v = Concat<axis = 2>(past_v, v2)
  b = Shape<end = 1>(k)  tail = Shape<start = 2>(k)
  wide = Concat<axis = 0>(b, two, two, tail)
  merged = Concat<axis = 0>(b, four, tail)
  k3 = Unsqueeze(k, two)  k4 = Expand(k3, wide)  k5 = Reshape(k4, merged)
  v3 = Unsqueeze(v, two)  v4 = Expand(v3, wide)  v5 = Reshape(v4, merged)
  k6 = Transpose<perm = [0, 1, 3, 2]>(k5)
  qs = Mul(q, scale)  ks = Mul(k6, scale)
  products = MatMul(qs, ks)

  n = Shape<start = 1, end = 2>(x)  total = Shape<start = 2, end = 3>(k)
  square = Concat<axis = 0>(n, total)
  ones = ConstantOfShape<value = bool[1] {1}>(square)
  before = Sub(total, n)  diagonal = Squeeze(before)
  causal = Trilu<upper = 0>(ones, diagonal)
  keep4 = Unsqueeze(keep, middle)
  visible = And(causal, keep4)
  mask = Where(visible, zero, hidden)
  scores = Add(products, mask)
  p = Softmax(scores)  is_nan = IsNaN(p)  safe = Where(is_nan, zero, p)
  a = MatMul(safe, v5)
  a1 = Transpose<perm = [0, 2, 1, 3]>(a)
  a2 = Reshape(a1, rows)  o = Gemm(a2, wo)
  whole = Shape(x)  o1 = Reshape(o, whole)
  y = Add(o1, x)
}"""


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def decoder(folder, rng, hidden=-np.inf):
    widths = {"wq": 80, "wk": 40, "wv": 40, "wo": 80}
    weights = {name: floats(rng, 80, width) / 8 for name, width in widths.items()}
    numbers = {"scale": 0.47, "zero": 0, "hidden": hidden}
    dims = {"head_dims": (-1, 20), "two": (2,), "four": (4,), "middle": (1, 2), "rows": (-1, 80)}
    weights |= {name: np.float32(number) for name, number in numbers.items()}
    weights |= {name: ints(*entries) for name, entries in dims.items()}
    return write_onnx(folder / "decoder.onnx", DECODER, **weights)


def compiled(path, target="avx2"):
    return pipeline.compile_declared(link(roundel.load(path)._ir), TARGETS[target])


def steps_of(path):
    return ["+".join(step.operators) for step in compiled(path).manifest.steps]


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Gets an entry for each run of the compiler."""
    found, run_stages = [], pipeline.run_stages
    monkeypatch.setenv("ROUNDEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "run_stages", lambda *a: found.append(a) or run_stages(*a))
    return found


def assert_one_program(path, compiles, input_sets, **options):
    session, judge = roundel.Session(path, **options), onnxruntime_session(path)
    for inputs in input_sets:
        assert_agree(session.run(*inputs), judge(*inputs))
    assert len(compiles) == 1


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_decoder_is_one_program_for_all_lengths(tmp_path, rng, compiles, hidden, threads):
    def inputs(batch, length, past):
        keep = np.ones((batch, past + length), bool)
        # Padding on the left leaves the first queries of a prompt with no key at all.
        keep[1:, :2] = False
        keep[2:, -3:] = False
        cache = floats(rng, 2, batch, 2, past, 20)
        return floats(rng, batch, length, 80), keep, *cache

    sizes = [(1, 1, 0), (1, 1, 15), (2, 1, 16), (3, 2, 40), (3, 7, 0), (1, 37, 3), (3, 33, 31)]
    path = decoder(tmp_path, rng, hidden)
    assert_one_program(path, compiles, [inputs(*size) for size in sizes], threads=threads)


def test_a_decoder_copies_its_cache_only_into_the_outputs(tmp_path, rng):
    steps = compiled(decoder(tmp_path, rng)).manifest.steps
    names = ["+".join(step.operators) for step in steps]
    as_large_as_the_cache = [
        name
        for name, step in zip(names, steps, strict=True)
        if step.output.shape[-1:] == (20,) and "past" in str(step.output.shape)
    ]
    assert as_large_as_the_cache == ["CONCATENATION"] * 2
    assert names[-2:] == ["FUSED_ATTENTION", "FULLY_CONNECTED+ADD"]
    assert not {"READ_DIMS", "copy", "SOFTMAX", "BATCH_MATMUL"} & set(names)


def test_attention_to_an_input_is_one_step(tmp_path, rng, compiles):
    text = """g (float[b, 3, n, 32] q, float[b, 3, m, 32] k, float[b, 3, m, 32] v) => (float[] y) {
        t = Transpose<perm = [0, 1, 3, 2]>(k)  ts = Mul(t, scale)
        s = MatMul(q, ts)  p = Softmax(s)  y = MatMul(p, v)
    }"""
    path = write_onnx(tmp_path / "m.onnx", text, scale=np.float32(0.2))
    sizes = [(1, 1), (1, 17), (2, 16), (3, 50), (13, 5)]
    sets = [(floats(rng, 2, 3, n, 32), *floats(rng, 2, 2, 3, m, 32)) for n, m in sizes]
    assert_one_program(path, compiles, sets)
    assert steps_of(path) == ["FUSED_ATTENTION"]
    no_keys = floats(rng, 2, 2, 3, 0, 32)
    assert not roundel.Session(path).run(floats(rng, 2, 3, 4, 32), *no_keys)[0].any()


def test_attention_with_merged_heads_and_a_sliced_mask_is_fused(tmp_path, rng, compiles):
    """Older exporters multiply in three axes, and cut the causal mask out of a stored triangle."""
    text = """g (float[b, 2, n, 8] q, float[b, 2, m, 8] k, float[b, 2, m, 8] v) => (float[] y) {
        batch = Shape<end = 1>(q)  n = Shape<start = 2, end = 3>(q)
        m = Shape<start = 2, end = 3>(k)
        all = Mul(batch, two)  flat = Concat<axis = 0>(all, rest)
        q3 = Reshape(q, flat)  k3 = Reshape(k, flat)  v3 = Reshape(v, flat)
        t = Transpose<perm = [0, 2, 1]>(k3)  s3 = MatMul(q3, t)
        four = Concat<axis = 0>(batch, two, n, m)  s = Reshape(s3, four)
        first = Sub(m, n)  rows = Slice(triangle, first, m, two)  mask = Slice(rows, zero, m, three)
        masked = Where(mask, s, hidden)
        merged = Concat<axis = 0>(all, n, m)  masked3 = Reshape(masked, merged)
        p = Softmax(masked3)  y3 = MatMul(p, v3)
        whole = Shape(q)  y = Reshape(y3, whole)
    }"""
    constants = {"zero": ints(0), "two": ints(2), "three": ints(3), "rest": ints(-1, 8)}
    constants |= {"triangle": np.tri(64, dtype=bool)[None, None], "hidden": np.float32(-1e4)}
    path = write_onnx(tmp_path / "m.onnx", text, **constants)
    sizes = [(1, 1, 1), (1, 1, 64), (2, 9, 9), (3, 5, 40)]
    sets = [(floats(rng, b, 2, n, 8), *floats(rng, 2, b, 2, m, 8)) for b, n, m in sizes]
    assert_one_program(path, compiles, sets)
    assert steps_of(path)[-1] == "FUSED_ATTENTION"


@pytest.mark.parametrize(
    "arithmetic",
    [
        "r = Mul(f, half)",
        "d = Div(f, three)  r = Ceil(d)",
        "m = Mul(f, half)  s = Sub(m, half)  d = Div(s, three)  l = Floor(d)  r = Add(l, three)",
    ],
)
def test_sizes_that_pass_through_floats_stay_symbolic(tmp_path, rng, compiles, arithmetic):
    text = f"""g (float[n] x) => (float[] y) {{
        size = Shape(x)  f = Cast<to = 1>(size)  {arithmetic}
        end = Cast<to = 7>(r)  y = Slice(x, start, end)
    }}"""
    numbers = {"half": np.float32(0.5), "three": np.float32(3), "start": ints(0)}
    path = write_onnx(tmp_path / "m.onnx", text, **numbers)
    assert_one_program(path, compiles, [(floats(rng, n),) for n in range(3, 24)])
    assert "READ_DIMS" not in steps_of(path)


def test_a_table_is_sliced_by_the_length_of_the_cache(tmp_path, rng, compiles):
    text = """g (float[n, 4] x, float[past, 4] cache) => (float[] y) {
        start = Shape<end = 1>(cache)  count = Shape<end = 1>(x)  end = Add(start, count)
        rows = Slice(table, start, end, axis)  y = Add(x, rows)
    }"""
    path = write_onnx(tmp_path / "m.onnx", text, table=floats(rng, 30, 4), axis=ints(0))
    sizes = [(1, 0), (1, 29), (7, 3), (30, 0)]
    assert_one_program(path, compiles, [(floats(rng, n, 4), floats(rng, p, 4)) for n, p in sizes])
    assert "READ_DIMS" not in steps_of(path)
    with pytest.raises(InputError):
        roundel.Session(path).run(floats(rng, 5, 4), floats(rng, 28, 4))


def as_bfloat16(array):
    return (array.view(np.uint32) & 0xFFFF0000).view(np.float32)


def as_float16(array):
    return array.astype(np.float16).astype(np.float32)


def tied_model(folder, table):
    text = """g (int64[batch, n] ids) => (float[] rows, float[] logits) {
        rows = Gather(table, ids)  logits = MatMul(rows, head)
    }"""
    return write_onnx(folder / "m.onnx", text, table=table, head=table.T.copy())


@pytest.mark.parametrize(("rounded", "size"), [(np.copy, 4), (as_float16, 2), (as_bfloat16, 2)])
def test_a_tied_embedding_is_stored_once_and_no_wider_than_needed(tmp_path, rng, rounded, size):
    table = rounded(floats(rng, 2053, 128) * np.logspace(-7, 0, 128, dtype=np.float32))
    path = tied_model(tmp_path, table)
    assert len(compiled(path).constants) < 1.02 * size * table.size
    session, ids = roundel.Session(path), ints(0, 63, 64, 1000, 2047, 2048, 2052, -1)[None]
    rows, logits = session.run(ids)
    np.testing.assert_array_equal(rows, table[ids])
    assert_agree([logits], [table[ids] @ table.T])
    with pytest.raises(InputError, match="2053"):
        session.run(ints(2053)[None])


@pytest.mark.parametrize("odd", [1 + 2**-11, 2**-25, 2**17 + 2**7])
def test_one_weight_that_float16_lacks_keeps_a_matrix_in_float32(tmp_path, rng, odd):
    table = as_float16(floats(rng, 2053, 128))
    table[-1, -1] = odd
    assert len(compiled(tied_model(tmp_path, table)).constants) >= table.nbytes


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_axes_that_wrongly_share_a_name_may_differ(tmp_path, rng, compiles, engine):
    text = """g (float[n] new, float[n] past) => (int64[1] start, float[] present) {
        start = Shape(past)  present = Concat<axis = 0>(past, new)
    }"""
    path = write_onnx(tmp_path / "m.onnx", text)
    session = roundel.Session(path, engine=engine)
    for length in range(24):
        new, past = floats(rng, 2), floats(rng, length)
        assert_agree(session.run(new, past), [ints(length), np.concatenate([past, new])])
    assert len(compiles) == (2 if engine == "native" else 0)
    with pytest.raises(InputError, match="n is 2 on axis 0 of input 'new', but 23 on axis 0"):
        Session(roundel.load(path)._ir, engine=engine).run(new, past)
