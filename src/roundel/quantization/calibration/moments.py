"""The mean and the mean outer product of each layer's input patches, from sums that merge."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, Node, Tensor
from roundel.progress import Progress
from roundel.quantization.calibration.im2col import Patches
from roundel.quantization.calibration.statistics import add_each, expect_finite
from roundel.quantization.editing import input_named
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.ptq.weights import WeightedLayer

#: For each layer, over all the samples. More add time, but little accuracy.
_PATCHES_WANTED = 8192


@dataclass(frozen=True)
class Moments:
    patches: Patches
    count: int
    sums: Array
    products: Array
    #: The sums of what storing the inputs in their own type adds to them, and of its square.
    drift: Array
    drift_squared: Array

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.patches,
            self.count + other.count,
            self.sums + other.sums,
            self.products + other.products,
            self.drift + other.drift,
            self.drift_squared + other.drift_squared,
        )


def measure_moments(
    tap: ActivationProbe,
    layers: Sequence[WeightedLayer],
    data: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> dict[Tensor, Moments]:
    """By the float layers' outputs, for those whose inputs the tap gives."""
    places = {tensor: place for place, tensor in enumerate(tap.tensors)}
    inputs = {layer: input_named(layer.node, "x") for layer in layers}
    probes = {
        layer.node.outputs[0]: _Probe(layer.node, places[x], _grid_of(layer.x))
        for layer, x in inputs.items()
        if x in places and layer.weights.size
    }
    if not probes:
        return {}
    job = _Accumulate(tap, list(probes.values()), -(-_PATCHES_WANTED // (data.count or 1)))
    found = map_merge(job, add_each, data, executor, progress, tap.chunk_size)
    return {output: each for output, each in zip(probes, found, strict=True) if each.count}


def _grid_of(x: Tensor) -> QParams | None:
    is_stored = x.is_quantized and x.dtype.numpy.kind != "f"
    return QParams.of(x.dtype, x.scale, x.zero_point) if is_stored else None


@dataclass(frozen=True)
class _Probe:
    node: Node
    place: int
    qparams: QParams | None

    def moments(self, patches: Patches, sampled: list[Array]) -> Moments:
        rows = np.concatenate(sampled, axis=2)
        drift = np.zeros_like(rows[:, :, :1])
        if self.qparams:
            step, (least, most) = (
                self.qparams.scales[0],
                self.qparams.limits - self.qparams.zero_points,
            )
            stored = np.clip(np.rint(rows / step), int(least), int(most)) * step
            rows, drift = stored, stored - rows
        return Moments(
            patches,
            rows.shape[2],
            rows.sum(axis=2, dtype=np.float64),
            rows.swapaxes(2, 3) @ rows,
            drift.sum(axis=2, dtype=np.float64),
            np.square(drift).sum(axis=2, dtype=np.float64),
        )


@dataclass(frozen=True)
class _Accumulate:
    tap: ActivationProbe
    probes: list[_Probe]
    patches_per_sample: int

    def __call__(self, samples: Sequence[Sample]) -> list[Moments]:
        layouts: dict[int, Patches] = {}
        sampled: Mapping[int, list[Array]] = {number: [] for number in range(len(self.probes))}
        for sample, values in zip(samples, self.tap.runs(samples), strict=True):
            # The same patches wherever the sample was read from, and whichever worker has it.
            generator = np.random.default_rng([crc32(array.tobytes()) for array in values[:1]])
            for number, probe in enumerate(self.probes):
                x = values[probe.place]
                if number not in layouts:
                    layouts[number] = Patches.of(probe.node, x.shape[-1] if x.ndim else 1)
                expect_finite(sample, self.tap.tensors[probe.place], x)
                sampled[number].append(
                    layouts[number].sampled(x, self.patches_per_sample, generator)
                )
        with np.errstate(over="ignore", invalid="ignore"):
            return [probe.moments(layouts[n], sampled[n]) for n, probe in enumerate(self.probes)]
