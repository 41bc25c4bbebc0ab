"""A child that is forked while other threads work gets whole runs' state, and no held lock."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import roundel
from roundel.compiler import pipeline
from roundel.ir import Tensor, encodings
from roundel.ir.locks import ForkSafeLock
from roundel.ir.state import State
from roundel.runtime.session import Session
from tests.support.models.control_flow import accumulator
from tests.support.models.llama import tiny_llama

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
ONES = np.float32([1, 1])


def assert_in_child(check):
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = 0 if check() else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def repeating(*jobs):
    stop = threading.Event()

    def repeat(job):
        while not stop.is_set():
            job()

    with ThreadPoolExecutor(len(jobs)) as executor:
        futures = [executor.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def pausing(monkeypatch, module, name):
    """Makes the function's first call slow, and returns an event that is set as it begins."""
    entered, function = threading.Event(), getattr(module, name)

    def slow(*arguments):
        if not entered.is_set():
            entered.set()
            time.sleep(0.2)
        return function(*arguments)

    monkeypatch.setattr(module, name, slow)
    return entered


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_child_sees_only_whole_runs(engine):
    sessions = [Session(accumulator(), engine=engine) for _ in range(2)]
    # These hold the lock for ten additions, and nearly all the time.
    jobs = [partial(session.run_many, np.stack([ONES] * 10)) for session in sessions * 2]
    with repeating(*jobs):
        for _ in range(5):
            time.sleep(0.002)
            assert_in_child(lambda: all(s.run(ONES)[0][0] % 10 == 0 for s in sessions))


def test_a_fork_waits_for_a_compile(code_cache, monkeypatch):
    entered = pausing(monkeypatch, pipeline, "compile_declared")
    with ThreadPoolExecutor(1) as executor:
        opening = executor.submit(Session, accumulator())
        entered.wait()
        assert_in_child(
            lambda: (
                any(code_cache.glob("*.program"))
                and Session(accumulator(), signature="peek").run()[0].tolist() == [10, 20]
            )
        )
        opening.result()


def test_a_child_can_use_a_property_that_another_thread_was_computing(monkeypatch):
    tensor = Tensor.constant("ones", ONES)
    entered = pausing(monkeypatch, encodings, "elements")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: tensor.value)
        entered.wait()
        assert_in_child(lambda: tensor.value.tolist() == [1, 1])


def test_a_run_that_outlasts_the_wait_leaves_the_child_an_error_until_reset():
    state = State(fork_wait_seconds=0.01)
    session = Session(accumulator(), state=state)
    entered, finish = threading.Event(), threading.Event()

    def endless_run():
        with state.locked():
            session.run(ONES)
            entered.set()
            finish.wait()

    def check():
        with pytest.raises(roundel.RoundelError, match=r"half updated; call reset\(\)"):
            session.run(ONES)
        session.reset()
        return session.run(ONES)[0].tolist() == [10, 20]

    with ThreadPoolExecutor(1) as executor:
        executor.submit(endless_run)
        entered.wait()
        try:
            assert_in_child(check)
        finally:
            finish.set()
    assert session.run(ONES)[0].tolist() == [11, 21]


def test_locks_may_be_nested_in_any_order_and_held_by_the_forking_thread():
    locks = [ForkSafeLock(wait_seconds=60) for _ in range(5)]

    def nest(outer, inner):
        with outer.held():
            time.sleep(0.001)
            with inner.held():
                time.sleep(0.001)

    with repeating(partial(nest, *locks[:2]), partial(nest, *locks[3:1:-1])), locks[4].held():
        for _ in range(5):
            assert_in_child(lambda: not any(lock.was_abandoned for lock in locks))


def test_a_child_generates_the_same_text_while_its_parent_generates_another(tmp_path):
    folder = tiny_llama(tmp_path, tie_word_embeddings=False).folder
    model = roundel.LanguageModel(roundel.convert(folder), engine="reference")

    def reply(prompt):
        return model.generate(prompt, raw=True, max_tokens=3).text

    expected = reply("Once")
    with repeating(partial(reply, "Something else")):
        for _ in range(3):
            time.sleep(0.01)
            assert_in_child(lambda: reply("Once") == expected)
