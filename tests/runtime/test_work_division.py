"""How the pool's policy and the compiler divide work among many cores. Nothing here is timed."""

import ctypes
from itertools import product

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.runtime.codegen import jit
from roundel.runtime.codegen import work_division as policy
from roundel.runtime.codegen.work_division import POOL_WORDS, Pool, Slot
from roundel.runtime.library import load_library, prelink
from tests.support.sketch import F32, I8, Sketch

UNEQUAL = [1.0] * 4 + [0.4] * 4
_ARGUMENTS = {policy.DEAL: 7, policy.CLAIM: 1, policy.STEAL: 2, policy.LEARN: 2}


@pytest.fixture(scope="module")
def library():
    functions = policy.policy_functions()
    for function in functions:
        function.exported = True
    code = jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)
    return load_library(prelink([code], [*_ARGUMENTS]), [*_ARGUMENTS], ())


class Cores:
    """Runs the pool's policy on cores of these speeds, with rows that take a given time."""

    def __init__(self, library, speeds):
        self.speeds, self.state = speeds, np.zeros(POOL_WORDS, np.int64)
        self.slots = self.state[Pool.SLOTS :].reshape(-1, Slot.SIZE)
        self.deal, self.claim, self.steal, self.learn = (
            ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(library.address(name))
            for name, count in _ARGUMENTS.items()
        )

    def run(self, rows, row_time, grain=1, asleep=()):
        """Returns the job's length in rows of a fast core, and each thread's pieces."""
        pool, threads = self.state.ctypes.data, len(self.speeds)
        self.deal(pool, 0, 0, rows, grain, threads, rows * row_time)
        clocks = {thread: 0.0 for thread in range(threads) if thread not in asleep}
        pieces, length = [[] for _ in range(threads)], 0
        while clocks:
            thread = min(clocks, key=clocks.get)
            own, *others = (self.slots[(thread + n) % threads].ctypes.data for n in range(threads))
            may_steal = thread == 0 or (pieces[thread] and self.slots[thread, Slot.VICTIMS])
            stolen = (self.steal(own, other) for other in (others if may_steal else ()))
            if piece := self.claim(own) or next(filter(None, stolen), 0):
                pieces[thread].append(range(*policy.bounds(piece)))
                clocks[thread] += len(pieces[thread][-1]) / self.speeds[thread]
                continue
            length = clocks.pop(thread)
            report = 0, sum(map(len, pieces[thread])), length * row_time
            self.slots[thread, [Slot.RANGE, Slot.ROWS_DONE, Slot.TIME_TAKEN]] = report
        self.learn(pool, threads)
        assert sorted(row for own in pieces for piece in own for row in piece) == [*range(rows)]
        return length, pieces


def shortest_length(rows, speeds):
    return sorted(n / speed for speed in speeds for n in range(1, rows + 1))[rows - 1]


@pytest.mark.parametrize("speeds", [[1.0] * 2, [1.0] * 4, [1.0] * 8, UNEQUAL, [1.0, 0.25, 1.0]])
def test_rows_are_divided_about_as_well_as_they_can_be(library, speeds):
    cores = Cores(library, speeds)
    for _ in range(20):
        cores.run(200, 50_000)
    for rows, row_time in product([7, 8, 14, 15, 28, 57, 197], [200, 20_000]):
        if rows >= len(speeds):
            assert cores.run(rows, row_time)[0] <= 1.1 * shortest_length(rows, speeds), rows


def test_equal_cores_keep_to_their_own_rows_in_whole_grains(library):
    _, pieces = Cores(library, [1.0] * 2).run(197, 100, grain=9)
    assert pieces == [[range(99)], [range(99, 197)]]


def test_stealing_helps_cores_not_yet_known_to_be_slow(library):
    assert Cores(library, UNEQUAL).run(800, 20_000)[0] < 0.8 * 100 / min(UNEQUAL)


@pytest.mark.parametrize("row_time", [0, 100, 50_000])
def test_the_rows_of_sleeping_workers_are_taken_over(library, row_time):
    for rows, grain in product([4, 5, 31], [1, 3, 40]):
        _, pieces = Cores(library, [1.0] * 4).run(rows, row_time, grain, asleep=(1, 3))
        assert not pieces[1] + pieces[3]


@pytest.mark.parametrize("dtype", [F32, I8])
def test_every_large_call_of_a_mobile_block_has_rows_for_eight_threads(dtype):
    s = Sketch(dtype=dtype)
    x = s.weighted("CONV_2D", s.operand([1, 7, 7, 160]), [960, 1, 1, 160])
    x = s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 960], padding=0)
    scores = s.weighted("FULLY_CONNECTED", s.operand([1, 1280]), [500, 1280])
    one_long_row = s.add("ABS", s.operand([1, 197, 192]))
    graph = link(s.model(x, scores, one_long_row))
    program = compile_declared(graph, TARGETS["avx512-vnni"].with_options(threads=8))
    calls = [call for step in program.calls for call in step]
    assert len(calls) >= 4
    assert all(call.parallel and call.rows >= 7 for call in calls)
    # Eight threads that each read all of the first layer's weights would gain little.
    assert program.kernel_keys[calls[0].function].by_channels
