"""Compiling a program as several modules, on several threads."""

import threading

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType
from roundel.lang.targets import TARGETS
from roundel.ops.core.builder import GraphBuilder
from roundel.runtime import programs
from roundel.runtime.codegen import build, parallel
from roundel.runtime.codegen.parallel import parallel_map
from roundel.runtime.lazy_graph import LazyGraph


def layers():
    rng, builder = np.random.default_rng(0), GraphBuilder()
    x = builder.input(DType.FLOAT32, [64, 40])
    for units in (48, 24, 72, 9):
        weights = rng.normal(size=(units, x.shape[1])).astype(np.float32) / 8
        x = builder.add("SOFTMAX", builder.add("FULLY_CONNECTED", x, weights))
    return builder.model(x)


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr(parallel, "usable_cores", lambda: count)


@pytest.fixture
def started(monkeypatch):
    threads, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (threads.append(self), start(self)))
    return threads


def test_the_code_does_not_depend_on_the_cores(cores, started, monkeypatch):
    monkeypatch.setattr(build, "_STATEMENTS_PER_MODULE", 1)
    target = TARGETS["portable"]
    program = compile_declared(LazyGraph(layers(), float_io=False).graph, target)
    cores(1)
    alone = build.object_code(program, target)
    assert len(alone) == len(program.kernels) + 2
    assert not started
    cores(4)
    assert build.object_code(program, target) == alone
    assert len(started) == 3
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("linker", ["image", "llvm"])
def test_a_split_program_gives_the_same_bits(linker, threads, code_cache, cores, monkeypatch):
    x = np.random.default_rng(1).normal(size=(64, 40)).astype(np.float32)
    monkeypatch.setattr(build, "_STATEMENTS_PER_MODULE", 10**9)
    (whole,) = roundel.Session(roundel.Model(layers()), threads).run(x)
    monkeypatch.setenv("ROUNDEL_CACHE_DIR", str(code_cache / "split"))
    monkeypatch.setattr(build, "_STATEMENTS_PER_MODULE", 1)
    if linker == "llvm":
        monkeypatch.setattr(programs, "prelink", lambda objects, _: objects)
    cores(3)
    (split,) = roundel.Session(roundel.Model(layers()), threads).run(x)
    np.testing.assert_array_equal(split, whole)


def test_a_tiny_model_starts_no_thread(compiles, cores, started):
    cores(4)
    builder = GraphBuilder()
    model = builder.model(builder.add("RELU", builder.input(DType.FLOAT32, [8])))
    roundel.Session(roundel.Model(model))
    assert len(compiles) == 1
    assert "roundel-compile" not in [thread.name for thread in started]


def test_an_interrupt_starts_no_more_work_and_leaves_no_thread(cores, started, monkeypatch):
    cores(2)
    begun, joining, done, join = threading.Event(), threading.Event(), [], threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda self: (joining.set(), join(self)))

    def work(item):
        begun.set()
        joining.wait(60)
        done.append(item)

    def interrupt():
        begun.wait(60)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        parallel_map(work, range(10), interrupt)
    assert done == [0]
    assert not started[0].is_alive()


def test_another_threads_error_reaches_the_caller(cores, started):
    cores(2)
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda item: 1 / item, range(5), lambda: started[0].join())


def test_the_caller_does_it_all_where_no_thread_can_start(cores, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    cores(4)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert parallel_map(abs, [-1, -2, -3]) == [1, 2, 3]
