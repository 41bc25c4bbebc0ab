"""Fuses neighbouring layers by rows, where the tensor between them would not stay in cache."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from roundel.compiler.lower import LoweredGraph, LoweredStep
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.program import StepInfo
from roundel.ir import Tensor
from roundel.ir.dims import is_static
from roundel.kernels.banded import Banded, RowWindow, capacities
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import views_in
from roundel.kernels.layout import FillBorder
from roundel.lang.targets import Target

# In multiples of the fastest cache, of which the next level holds 16 or more.
LARGE_TENSOR = 32
_MOST_IN_LINES = 6
_MOST_WEIGHTS = 6
_LONGEST_CHAIN = 3
_BANDS = (8, 4, 2)


def fuse_for_cache(graph: LoweredGraph, target: Target) -> LoweredGraph:
    """The largest tensors get the first chance to go."""
    users, kept = Liveness(graph.steps).users, set(graph.outputs)

    def size_between(number: int) -> int:
        step = graph.steps[number]
        has_one_use = step.written not in kept and users[step.written or 0] == len(step.actions) + 1
        return step.written.size_in_bytes if step.written and has_one_use else 0

    # The steps so far that end with each one, and those that start with it.
    ending = {number: [step] for number, step in enumerate(graph.steps)}
    starting = dict(ending)
    for number in sorted(range(len(graph.steps) - 1), key=size_between, reverse=True):
        if size_between(number) < LARGE_TENSOR * target.options.cache_bytes:
            break
        before, after = ending[number], starting[number + 1]
        if _band_for(both := [*before, *after], target):
            starting[number + 1 - len(before)] = ending[number + len(after)] = both
            del ending[number], starting[number + 1]
    chains = (starting[number] for number in sorted(starting))
    return graph._replace(steps=[_fused(chain, target) for chain in chains])


def _stage(step: LoweredStep) -> Windowed | None:
    """The step's one kernel, if that computes rows of a single image."""
    kernel, others = next(iter(step.actions), None), step.actions[1:]
    if not isinstance(kernel, Windowed) or not all(isinstance(a, FillBorder) for a in others):
        return None
    is_one_image = kernel.rows == kernel.window.outputs[0] and kernel.by_image_rows
    return kernel if is_one_image and is_static(kernel.window.image.shape) else None


def _links(stages: Sequence[Windowed]) -> Iterator[RowWindow]:
    for writer, reader in pairwise(stages):
        image, window = writer.epilogue.output, reader.window
        if window.image == image and [v.buffer for v in views_in(reader)].count(image.buffer) == 1:
            yield RowWindow(image, window.row_axis, window.padding.top)


def _band_for(chain: Sequence[LoweredStep], target: Target) -> int | None:
    """The rows in a turn, if the steps can be fused and gain by it."""
    stages = [stage for step in chain if (stage := _stage(step))]
    links, unit = list(_links(stages)), target.options.cache_bytes
    if not len(chain) == len(stages) == len(links) + 1 <= _LONGEST_CHAIN:
        return None
    buffers = {view.buffer for view in views_in(tuple(stages))}
    weights = sum(t.size_in_bytes for t in buffers if isinstance(t, Tensor) and t.is_constant)
    if weights > _MOST_WEIGHTS * unit:
        return None

    def fits(band: int) -> bool:
        sizes = zip(capacities(links, band), links, strict=True)
        return sum(rows * link.row_bytes for rows, link in sizes) <= _MOST_IN_LINES * unit

    return next(filter(fits, _BANDS), _BANDS[-1])


def _fused(chain: Sequence[LoweredStep], target: Target) -> LoweredStep:
    if len(chain) == 1:
        return chain[0]
    stages, band = [stage for step in chain if (stage := _stage(step))], _band_for(chain, target)
    assert band
    kernel = Banded.of(stages, list(_links(stages)), band)
    return LoweredStep(
        StepInfo.joined([lowered.step for lowered in chain]), [kernel, *chain[-1].actions[1:]]
    )
