"""Threads that share a run, and sessions that are shared, pickled, forked or dropped."""

import ctypes
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings

import roundel
from roundel.ir.dims import Symbol
from roundel.runtime import thread_pool
from roundel.runtime.session import Session
from tests.support.cases import FAMILIES, examples
from tests.support.cases.language import grouped_codes
from tests.support.engines import HOST_TARGETS, assert_agree
from tests.support.models.control_flow import accumulator
from tests.support.models.convolutions import dense_3x3, expanding, pruned
from tests.support.models.networks import networks, small_classifier
from tests.support.sketch import F32, I8, Sketch

_WORD = ctypes.c_int64
_JOB = ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 4)
_STRATEGIES = [*FAMILIES.values(), *[networks(F32), networks(I8)] * 3]
SUITES = 4
ROUNDS = range(max(settings().max_examples // 40, 1))


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr("roundel.runtime.host.usable_threads", lambda wanted: wanted)


@pytest.fixture
def pieces(monkeypatch, many_cores, code_cache):
    """In place of the pool: every call, however short, runs a row at a time, the last first."""
    ranges = []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 8)
    def share(_pool, _site, job, table, rows, _grain, threads, _shortest):
        for number, start in enumerate(reversed(range(rows))):
            ranges.append((start, start + 1))
            _JOB(job)(table, *ranges[-1], number % threads)
        return 0

    monkeypatch.setattr(
        thread_pool, "pool_addresses", lambda: (ctypes.cast(share, ctypes.c_void_p).value, 0)
    )
    monkeypatch.setattr("roundel.compiler.calls.MIN_PARALLEL_WORK", 0)
    return ranges


def assert_threads_agree(model, inputs, threads=3, target="host"):
    reference = Session(model, engine="reference")
    session = Session(model, threads=threads, target=target)
    assert_agree(session.run(*inputs), reference.run(*inputs))


def deep_case():
    """Its layers are divided by rows and by channels, and some have scratch."""
    sketch = Sketch(4)
    x = sketch.weighted("CONV_2D", sketch.operand([1, 60, 60, 8]), [48, 3, 3, 8])
    x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 48], stride_h=4, stride_w=4)
    x = sketch.weighted("CONV_2D", x, [300, 3, 3, 48], stride_h=5, stride_w=5)
    return sketch.case(sketch.weighted("FULLY_CONNECTED", x, [333, 2700]))


@pytest.mark.parametrize("suite", range(SUITES))
def test_every_kernel_gives_the_same_in_pieces(suite, pieces):
    strategies = _STRATEGIES[suite::SUITES]
    for number in ROUNDS:
        # A quick run leaves every other family to the tests of one thread.
        for strategy in strategies if len(ROUNDS) > 1 else strategies[::2]:
            assert_threads_agree(*examples(strategy, 1, number)[0])
    assert any(start for start, _ in pieces)


def test_layers_with_one_row_are_divided_by_channels(pieces):
    sketch = Sketch(dtype=F32)
    x = sketch.operand([1, 64])
    coded = grouped_codes(sketch, x, [32, 32], np.int32([[2, 70], [5, 9], [3, 100]]))
    for output in (coded, sketch.weighted("FULLY_CONNECTED", x, [999, 64])):
        pieces.clear()
        assert_threads_agree(*sketch.case(output))
        assert (2, 3) in pieces


@pytest.mark.parametrize(
    ("op", "dtype"), [("MEAN", F32), ("MEAN", I8), ("SUM", F32), ("AVERAGE_POOL_2D", F32)]
)
def test_a_whole_image_is_summed_by_its_rows(op, dtype, pieces, monkeypatch):
    # Its output alone would be too little to share.
    monkeypatch.setattr("roundel.compiler.calls.MIN_PARALLEL_WORK", 1000)
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([1, 9, 7, 19])
    if op == "AVERAGE_POOL_2D":
        y = sketch.add(op, x, filter_height=9, filter_width=7, stride_h=9, stride_w=7)
    else:
        y = sketch.add(op, x, np.int32([2, 1]))
    assert_threads_agree(*sketch.case(y))
    assert (8, 9) in pieces


def test_fused_and_transformed_layers_give_the_same_in_pieces(pieces, monkeypatch):
    monkeypatch.setattr("roundel.compiler.schedule.cache_fusion.LARGE_TENSOR", 1e-9)
    for case in (expanding((11, 9)), dense_3x3((40, 30)), dense_3x3((9, 9)), pruned((16, 15))):
        assert_threads_agree(*case)


@pytest.mark.parametrize(
    ("channels", "taps", "strides", "dilations"),
    [(136, 3, (1, 2), (2, 1)), (104, 5, (2, 1), (1, 1)), (64, 7, (1, 1), (1, 2))],
)
def test_depthwise_strips_that_move_along_rows(channels, taps, strides, dilations, pieces):
    s = Sketch()
    options = dict(zip(("stride_h", "stride_w"), strides, strict=True))
    options |= zip(("dilation_h_factor", "dilation_w_factor"), dilations, strict=True)
    x = s.operand([2, 9, 14, channels])
    y = s.weighted("DEPTHWISE_CONV_2D", x, [1, taps, taps, channels], **options)
    assert_threads_agree(*s.case(y))


@pytest.mark.parametrize("target", sorted({"avx2", *HOST_TARGETS[:1]} & {*HOST_TARGETS}))
@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_small_deep_image_is_divided_by_channels_from_layer_to_layer(dtype, target, pieces):
    s = Sketch(dtype=dtype)
    x = s.weighted("CONV_2D", s.operand([1, 3, 4, 16]), [320, 1, 1, 16])
    x = s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 5, 320])
    mean = s.add("MEAN", x, np.int32([1, 2]), keep_dims=True)
    assert_threads_agree(*s.case(s.add("MUL", x, mean)), target=target)
    # The border, the mean, the product and any depthwise layer that needs no copy have five slices.
    assert pieces.count((4, 5)) >= 3


def test_a_sequence_is_divided_by_channels_if_short_and_else_by_tokens(pieces):
    s = Sketch(dtype=F32)
    x = s.input(F32, [Symbol("length").dim, 200])
    model = s.model(s.weighted("FULLY_CONNECTED", x, [260, 200]))
    one, three, counts = Session(model), Session(model, threads=3), []
    for length in (1, 5, 601):
        pieces.clear()
        tokens = s.random(F32, (length, 200))
        assert np.array_equal(three.run(tokens)[0], one.run(tokens)[0])
        counts.append(len(pieces))
    assert 1 < counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("shapes", [[(1, 37, 192), (1, 37, 192)], [(2, 30, 50), (2, 1, 1)]])
def test_a_map_of_few_long_rows_is_split_further(shapes, pieces):
    s = Sketch(dtype=F32)
    assert_threads_agree(*s.case(s.add("MUL", *(s.operand(list(shape)) for shape in shapes))))
    assert (3, 4) in pieces


def test_the_time_of_a_small_shape_does_not_keep_a_large_one_on_one_thread(
    monkeypatch, many_cores, code_cache
):
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 8)
    def share(_pool, site, job, table, rows, _grain, _threads, _shortest):
        time_taken = _WORD.from_address(site)
        seen.append(time_taken.value)
        time_taken.value = 7
        return _JOB(job)(table, 0, rows, 0)

    address = ctypes.cast(share, ctypes.c_void_p).value
    monkeypatch.setattr(thread_pool, "pool_addresses", lambda: (address, 0))
    monkeypatch.setattr("roundel.compiler.calls.MIN_PARALLEL_WORK", 0)
    s = Sketch(dtype=F32)
    model = s.model(s.add("TANH", s.input(F32, [Symbol("length").dim, 4096])))
    session, remembered = roundel.Session(roundel.Model(model), threads=2), []
    for length in (10, 10, 11, 100, 100, 10):
        session.run(np.zeros((length, 4096), np.float32))
        remembered.append(seen[-1])
    assert remembered == [0, 7, 7, 0, 7, 0]


def test_sessions_of_any_threads_run_side_by_side(many_cores):
    model, inputs = deep_case()
    sessions = [Session(model, threads=threads) for threads in (1, 2, 5)]
    (expected,) = sessions[0].run(*inputs)
    assert len(np.unique(expected)) > 20
    for callers in (1, 3):
        with ThreadPoolExecutor(callers) as executor:
            results = executor.map(lambda n: sessions[n % 3].run(*inputs), range(300))
            assert all(np.array_equal(result, expected) for (result,) in results)


_LIFE = """
import os, sys, time, warnings, numpy as np, roundel
roundel.Session
sys.modules["roundel.runtime.host"].usable_threads = lambda wanted: wanted
session = roundel.Session(sys.argv[1], threads=2)
x = np.ones(session.inputs[0].shape, np.int8)
count = lambda: len(os.listdir("/proc/self/task"))
before, (expected,) = count(), session.run(x)
assert count() == before + 1
time.sleep(0.05)
idle = time.process_time()
time.sleep(0.2)
assert time.process_time() - idle < 0.05, "the worker did not sleep"
warnings.simplefilter("ignore", DeprecationWarning)
if not (child := os.fork()):
    before = count()
    is_same = all(np.array_equal(session.run(x)[0], expected) for _ in range(20))
    os._exit(not (is_same and count() == before + 1))
assert os.waitpid(child, 0)[1] == 0
assert np.array_equal(session.run(x)[0], expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_workers_sleep_and_survive_fork_and_exit(tmp_path):
    roundel.Model(deep_case().model).save(tmp_path / "deep.circle")
    command = [sys.executable, "-c", _LIFE, tmp_path / "deep.circle"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (done.returncode, done.stderr) == (0, "")


def test_python_goes_on_during_a_long_run():
    sketch = Sketch(dtype=F32)
    model, inputs = sketch.case(sketch.add("BATCH_MATMUL", *[sketch.operand([900, 900])] * 2))
    session, turns, interval = Session(model), 0, sys.getswitchinterval()
    # With no switch on a timer, this thread runs only while the other has let go of the GIL.
    sys.setswitchinterval(100)
    try:
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(lambda: [session.run(*inputs) for _ in range(5)])
            while not future.done():
                turns += 1
                time.sleep(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert turns > 1


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_pickled_session_has_its_options_and_its_own_variables(engine, tmp_path):
    roundel.Model(accumulator()).save(path := tmp_path / "total.circle")
    session = roundel.Session(path, 2, engine=engine, signature="add")
    session.run(np.float32([1, 2]))
    path.unlink()
    twin = pickle.loads(pickle.dumps(session))
    assert (type(twin), twin.engine, twin.inputs) == (roundel.Session, engine, session.inputs)
    assert twin.run_named(x=np.float32([5, 5]))["new"].tolist() == [16, 27]
    assert session.run_named(x=np.float32([0, 0]))["new"].tolist() == [11, 22]
    twin.reset()
    assert twin.run_named(x=np.float32([0, 0]))["new"].tolist() == [10, 20]


def test_a_pickled_session_keeps_float_io():
    model, (x,) = small_classifier()
    session = Session(model, float_io=True)
    real = x.astype(np.float32) / 20
    assert_agree(pickle.loads(pickle.dumps(session)).run(real), session.run(real))
