"""Profiles a run: each layer's time, and how near it comes to the CPU's peak rate."""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.analysis.peak import peak_macs_per_second
from roundel.ir import Array
from roundel.lang.targets import Target
from roundel.runtime.inputs import checked_inputs
from roundel.runtime.lazy_graph import LazyGraph
from roundel.runtime.profile import time_steps


class LayerProfile(NamedTuple):
    node: int | None
    output: str
    #: More than one if they were fused.
    operators: tuple[str, ...]
    output_shape: tuple[int, ...]
    macs: int
    microseconds: float
    share_of_time: float
    #: None for a layer that does not multiply.
    share_of_peak: float | None


class Profile(NamedTuple):
    layers: list[LayerProfile]
    #: By the type that is multiplied.
    peak_gmacs_per_second: dict[str, float]


def profile(source: LazyGraph, target: Target, inputs: Sequence[Array], seconds: float) -> Profile:
    arrays = checked_inputs(source.interface.inputs, inputs)
    times = time_steps(source.graph, target, arrays, seconds)
    multiplied = {timed.step.multiplied for timed in times if timed.macs}
    peaks = {dtype: peak_macs_per_second(target, dtype) for dtype in multiplied}
    total = sum(timed.seconds for timed in times)
    layers = [
        LayerProfile(
            step.node,
            step.output.name,
            step.operators,
            shape,
            macs,
            elapsed * 1e6,
            elapsed / total,
            macs / elapsed / peaks[step.multiplied] if macs else None,
        )
        for step, shape, macs, elapsed in times
    ]
    return Profile(layers, {str(dtype): peak / 1e9 for dtype, peak in peaks.items()})
