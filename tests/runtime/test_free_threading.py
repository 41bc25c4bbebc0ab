"""Threads that share a session each get their own results, with or without the GIL.

This file needs no extras, so that it also runs on a free-threaded Python.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roundel
from roundel.runtime.codegen import build, builtin_code
from tests.support.models.control_flow import accumulator
from tests.support.recipes import DENSE

THREADS = 6
RUNS = 3000


@pytest.fixture(params=sorted({builtin_code._FREE_THREADED, True}))
def each_builtin(request, monkeypatch, code_cache):
    """The code for free-threaded builds is valid under the GIL too, so every Python tests it."""
    monkeypatch.setattr(builtin_code, "_FREE_THREADED", request.param)
    monkeypatch.setattr(build, "_python_binding", build._python_binding.__wrapped__)
    monkeypatch.setattr(builtin_code, "_RELEASE_GIL_FROM_WORK", 0)


def in_threads(job):
    barrier = threading.Barrier(THREADS)

    def start_together(number):
        barrier.wait()
        return job(number)

    with ThreadPoolExecutor(THREADS) as executor:
        return list(executor.map(start_together, range(THREADS)))


@pytest.mark.usefixtures("each_builtin")
@pytest.mark.parametrize("batches", [1, 3])
def test_each_thread_gets_its_own_results(batches, tmp_path):
    (tmp_path / "dense.recipe").write_text(DENSE)
    session = roundel.Session(tmp_path / "dense.recipe")

    def wrong_results(number):
        x = np.float32([[number, 0, 0]] * (1 + number % batches))
        results = [session.run(x)[0] for _ in range(RUNS)]
        return np.count_nonzero(np.array(results)[..., 0] != number)

    assert in_threads(wrong_results) == [0] * THREADS


@pytest.mark.usefixtures("each_builtin")
def test_no_update_of_a_variable_is_lost():
    session, ones = roundel.Session(roundel.Model(accumulator())), np.float32([1, 1])
    in_threads(lambda _: [session.signature("add").run(ones) for _ in range(RUNS)])
    assert session.signature("peek").run()[0][0] == 10 + THREADS * RUNS


_FIRST_SESSIONS = """
import sys, roundel
from concurrent.futures import ThreadPoolExecutor
Session, source = roundel.Session, sys.argv[1]
with ThreadPoolExecutor(4) as executor:
    list(executor.map(lambda engine: Session(source, engine=engine), ["native", "reference"] * 2))
"""


def test_threads_may_open_the_first_sessions_at_once(tmp_path, code_cache):
    """They import the operators by different modules."""
    roundel.Model(accumulator()).save(tmp_path / "total.circle")
    command = [sys.executable, "-c", _FIRST_SESSIONS, tmp_path / "total.circle"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
