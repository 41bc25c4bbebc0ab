"""Chooses chains for speed: layers are fused where the tensor between them would leave the cache.

It merges neighbours greedily, at the largest intermediate tensor first.
"""

from roundel.compiler.lower import LoweredGraph
from roundel.compiler.schedule.emit_kernel import emit_kernel
from roundel.compiler.schedule.line_buffers import Chain
from roundel.compiler.schedule.row_analysis import RowAnalysis
from roundel.ir import Tensor
from roundel.kernels.kernel import views_in
from roundel.lang.targets import Target

# These sizes are multiples of the L1 cache, of which L2 holds 16 or more.
LARGE_TENSOR = 32
_MAX_LINE_BUFFERS = 6
_MAX_WEIGHTS = 6

_MAX_CHAIN_STEPS = 3
_BANDS = (8, 4, 2)


def fuse_for_cache(graph: LoweredGraph, target: Target) -> LoweredGraph:
    """Returns the graph with one step in place of each chain that gains by fusion."""
    analysis = RowAnalysis(graph)

    def intermediate_bytes(number: int) -> int:
        output = graph.steps[number].written
        return output.size_in_bytes if output and analysis.has_one_consumer(number) else 0

    #: For each step, the numbers of the steps that it is fused with, its own among them.
    fused_with = [range(number, number + 1) for number in range(len(graph.steps))]
    chains: dict[range, Chain] = {}
    for number in sorted(range(len(graph.steps) - 1), key=intermediate_bytes, reverse=True):
        if intermediate_bytes(number) < LARGE_TENSOR * target.options.cache_bytes:
            break
        merged = range(fused_with[number].start, fused_with[number + 1].stop)
        if chain := _profitable_chain(analysis, merged, target):
            chains[merged] = chain
            fused_with[merged.start : merged.stop] = [merged] * len(merged)
    steps = [
        emit_kernel(chains[numbers]) if numbers in chains else graph.steps[numbers.start]
        for numbers in dict.fromkeys(fused_with)
    ]
    return graph._replace(steps=steps)


def _profitable_chain(analysis: RowAnalysis, numbers: range, target: Target) -> Chain | None:
    """Returns the chain with the largest band that fits the cache, unless its weights do not."""
    if len(numbers) > _MAX_CHAIN_STEPS:
        return None
    chain = Chain.of(analysis, numbers, _BANDS[0], target.options.alignment)
    if chain is None or chain.windows is None:
        return None
    buffers = {view.buffer for step in chain.steps for view in views_in(step.kernel)}
    weights = sum(t.size_in_bytes for t in buffers if isinstance(t, Tensor) and t.is_constant)
    if weights > _MAX_WEIGHTS * target.options.cache_bytes:
        return None
    for band in _BANDS:
        chain = chain.with_band(band)
        if chain.window_buffer_bytes <= _MAX_LINE_BUFFERS * target.options.cache_bytes:
            break
    return chain
