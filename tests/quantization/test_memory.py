"""Quantization streams its samples.

These stand apart from the tests on executors, whose Dask cluster allocates as long as it lives.
"""

import tracemalloc

import pytest

import roundel
from roundel.quantization.calibration.collect import ONE_METHODS, Calibration
from tests.support.quantizing import normal
from tests.support.sketch import F32, Sketch


def peak_bytes(work):
    """The least of three runs, since all of the process is counted.

    One run may pay for a table of the interpreter that happens to double. What the work needs each
    time shows in all three, but what it caches on first use does not.
    """
    return min(peak_of_one_run(work) for _ in range(3))


def peak_of_one_run(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_samples():
    s = Sketch(dtype=F32)
    x = s.weighted("CONV_2D", s.input(F32, [1, 64, 64, 1]), [2, 1, 1, 1])
    model = roundel.Model(s.model(s.weighted("CONV_2D", x, [1, 1, 1, 2])))

    def quantize(count):
        # Few distinct values, or choosing a range would take more memory than anything else.
        roundel.quantize(model, ([normal(1, 64, 64, 1, seed=n).round()] for n in range(count)))

    # Compiling is slow while memory is traced.
    quantize(32)
    # Keeping the 96 further samples alone would take 1.5 MB.
    assert peak_bytes(lambda: quantize(128)) < peak_bytes(lambda: quantize(32)) + 300_000


@pytest.mark.parametrize("method", ONE_METHODS)
def test_ones_methods_do_not_hold_every_samples_extremes(method):
    chunk = normal(16, 40, 2)
    ranges_from = Calibration(method).one_ranges
    # They come to 2.5 MB.
    assert peak_bytes(lambda: ranges_from(chunk.copy() for _ in range(500))) < 400_000
