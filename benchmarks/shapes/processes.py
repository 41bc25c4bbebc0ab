"""Starts the worker processes that measure one model, with a code cache of their own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

Figures = dict[str, float]


class WorkerError(Exception):
    """A worker ended without a result. Its own error is on the terminal."""


class Trial(NamedTuple):
    model: Path
    #: A folder that starts empty, for the code cache and for outputs.
    scratch: Path
    #: The name of a clock in the `time` module.
    clock: str

    @contextmanager
    def running(self, measurement: str, *arguments: object) -> Iterator[tuple[int, Figures]]:
        """Yields a worker's process id and its result, and keeps it alive meanwhile."""
        request = json.dumps([self.model, self.clock, measurement, arguments], default=str)
        paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        settings = {
            "ROUNDEL_CACHE_DIR": str(self.scratch / "cache"),
            "PYTHONPATH": os.pathsep.join(paths),
            "OPENBLAS_NUM_THREADS": "1",
            # An installed package has its bytecode, which a checkout gets only if it is written.
            "PYTHONDONTWRITEBYTECODE": "",
        }
        with subprocess.Popen(
            [sys.executable, "-m", "shapes.worker", request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
        ) as process:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise WorkerError
            yield process.pid, json.loads(line)

    def measure(self, measurement: str, *arguments: object) -> Figures:
        with self.running(measurement, *arguments) as (_, figures):
            return figures
