"""Checks that each mutated file is either used, or refused with a RoundelError."""

import mmap
import os
import signal
from collections import Counter
from contextlib import closing

import pytest

from fuzz.readers import sandbox
from fuzz.readers.case import Seed, attempt
from fuzz.readers.kinds import KINDS, seeds_of

CASES = {"flatbuffer": 300} | dict.fromkeys(
    ["onnx", "recipe", "package", "arrays", "settings"], 100
)


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_are_used_or_refused(kind, tmp_path):
    seeds, count = seeds_of(kind, thorough=False), CASES.get(kind, 30)
    outcomes = Counter(attempt(seeds, number, tmp_path / "case") for number in range(count))
    assert min(outcomes["accepted"], outcomes["refused"]) > count / 30


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("use", "outcome"),
    [
        (lambda: [][0], "IndexError at test_mutations.py"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "the process ends with status -9"),
        (lambda: sum(range(10**12)), "it takes over 0.3 s"),
        # New pages, since malloc may reuse some that the parent had resident.
        (lambda: mmap.mmap(-1, 30 << 20).write(bytes(30 << 20)), "it takes over 8 MiB"),
    ],
)
def test_the_fuzzer_notices_each_sort_of_fault(use, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3 if "0.3" in outcome else 10)
    monkeypatch.setattr(sandbox, "MAX_BYTES", 8 << 20)
    with closing(sandbox.results([Seed({"a": b"1"}, use)], 0, tmp_path / "case")) as results:
        assert next(results).outcome.startswith(outcome)
