"""Emits a chain as one `Banded` kernel, which works out its bands at run time."""

from roundel.compiler.lower import LoweredStep
from roundel.compiler.schedule.line_buffers import Chain
from roundel.kernels.banded import Banded


def emit_kernel(chain: Chain) -> LoweredStep:
    assert chain.windows is not None
    kernel = Banded.of([step.kernel for step in chain.steps], chain.windows, chain.band)
    # The line buffers fill their own borders, so only the last output's is left to fill.
    _, *fill_borders = chain.steps[-1].step.actions
    return LoweredStep(chain.info, [kernel, *fill_borders])
