"""Measures how far quantized models' outputs are from the float model's."""

from collections.abc import Sequence

import numpy as np

from roundel.analysis.peers import Run
from roundel.ir import Array


def relative_errors(runs: Sequence[Run], exact: Run, samples: Sequence[Sequence[Array]]) -> Array:
    """Returns the relative RMS error of each run's first output."""
    energy, noise = 0.0, np.zeros(len(runs))
    for inputs in samples:
        expected = exact(*inputs)[0].astype(np.float64)
        energy += np.square(expected).sum()
        noise += [np.square(run(*inputs)[0] - expected).sum() for run in runs]
    return np.sqrt(noise / energy)
