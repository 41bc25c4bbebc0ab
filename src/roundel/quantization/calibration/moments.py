"""Accumulates the mean and the mean outer product of each layer's input patches.

The outer product is the Hessian of GPTQ, and the mean serves bias correction. They are kept as
sums, so that the results of chunks merge. They are those of the float inputs, and so hold for any
type that the inputs get: a sample of the inputs' pixels shows what rounding does to them.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from zlib import crc32

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_merge
from roundel.ir import Array, Node, Tensor
from roundel.ir.dims import ceil_div
from roundel.progress import Progress
from roundel.quantization.calibration.im2col import Patches, choose
from roundel.quantization.calibration.probe_view import Probe
from roundel.quantization.calibration.statistics import add_each, expect_finite
from roundel.quantization.editing import input_named
from roundel.quantization.subgraphs.shared_weights import sharing_weights

#: Moments are taken from at most this many samples.
MAX_MOMENT_SAMPLES = 1024
#: The most patches to take for a layer, over all the samples. More add time, but little accuracy.
_MAX_PATCHES = 8192
#: A wide layer gets fewer, so that its patches hold about this many values...
_PATCH_VALUES = 1 << 21
#: ...but never fewer than so many for each column of a block, or than so many in all.
_PATCHES_PER_COLUMN, _MIN_PATCHES = 4, 256
#: How many values of a layer's input are kept as they are.
_PIXEL_VALUES = 1 << 19


@dataclass(frozen=True)
class Moments:
    patches: Patches
    count: int
    sums: Array
    products: Array
    #: For each tap, the number of patches in which it meets no padding.
    covered: Array
    #: A random choice of the input's pixels or tokens, in arrays of [pixels, channels].
    pixels: tuple[Array, ...]
    #: Whether they are those of several layers' inputs, which may differ in range.
    is_pooled: bool = False

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        return Moments(
            self.patches,
            self.count + other.count,
            self.sums + other.sums,
            self.products + other.products,
            self.covered + other.covered,
            self.pixels + other.pixels,
        )

    def as_patch(self, by_channel: Array) -> Array:
        """Returns the mean patch of an input that has these values in every pixel."""
        window = np.outer(self.covered / self.count, by_channel)
        return self.patches.layout(window[None])[:, :, 0]


#: Those of a layer that did not run.
_NO_MOMENTS = Moments(Patches("", ()), 0, np.zeros(0), np.zeros(0), np.zeros(0), ())


def measure_moments(
    probe: Probe,
    layers: Iterable[Node],
    data: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
    *,
    small_blocks: bool = False,
) -> dict[Tensor, Moments]:
    """Returns moments by the float layers' outputs, for those whose inputs the probe gives."""
    data = data.spread(MAX_MOMENT_SAMPLES)
    job = MomentsJob(probe, layers, data.count or 1, small_blocks=small_blocks)
    if not job.inputs:
        return {}
    return job.by_output(map_merge(job, add_each, data, executor, progress, probe.chunk_size))


class MomentsJob:
    """Gives a chunk's moments. Layers that take the same patches of one input share theirs."""

    def __init__(
        self, probe: Probe, layers: Iterable[Node], samples: int, *, small_blocks: bool
    ) -> None:
        self.probe, self.samples, self.small_blocks = probe, samples, small_blocks
        indices = {tensor: index for index, tensor in enumerate(probe.tensors)}
        sharing: dict[tuple[int, Patches], list[Node]] = {}
        for layer in layers:
            patches = Patches.of(layer, 0)
            if (x := input_named(layer, "x")) in indices and all(patches.shape):
                windows = replace(patches, shape=patches.shape[1:])
                sharing.setdefault((indices[x], windows), []).append(layer)
        #: The index of an input among the probe's tensors, with the layers that read it.
        self.inputs = [(index, nodes) for (index, _), nodes in sharing.items()]

    def __call__(self, samples: Sequence[Sample]) -> list[Moments]:
        sampler = PatchSampler(self)
        for sample, values in zip(samples, self.probe.runs(samples), strict=True):
            for index, _ in self.inputs:
                expect_finite(sample, self.probe.tensors[index], values[index])
            sampler.add(values)
        return sampler.moments()

    def by_output(self, found: Sequence[Moments]) -> dict[Tensor, Moments]:
        """Layers that share their weights get one object, with the moments of all their inputs."""
        by_layer = {
            layer: replace(
                moments, patches=replace(moments.patches, shape=Patches.of(layer, 0).shape)
            )
            for (_, layers), moments in zip(self.inputs, found, strict=True)
            for layer in layers
            if moments.count
        }
        for layers in sharing_weights(by_layer):
            alike = [n for n in layers if by_layer[n].patches == by_layer[layers[0]].patches]
            total = reduce(add, map(by_layer.__getitem__, alike))
            by_layer |= dict.fromkeys(alike, replace(total, is_pooled=True))
        return {layer.outputs[0]: moments for layer, moments in by_layer.items()}


class PatchSampler:
    """Takes patches from the probed values of one chunk of samples."""

    def __init__(self, job: MomentsJob) -> None:
        self._job = job
        self._inputs: dict[int, _SampledInput] = {}

    def add(self, values: Sequence[Array]) -> None:
        # The same patches wherever the sample was read from, and whichever worker has it.
        generator = np.random.default_rng([crc32(array.tobytes()) for array in values[:1]])
        for number, (index, layers) in enumerate(self._job.inputs):
            if (x := values[index]).size:
                if number not in self._inputs:
                    self._inputs[number] = _SampledInput(layers[0], x, self._job)
                self._inputs[number].add(x, generator)

    def moments(self) -> list[Moments]:
        with np.errstate(over="ignore", invalid="ignore"):
            # Each input's patches are freed as soon as they have been multiplied.
            return [
                self._inputs.pop(number).moments() if number in self._inputs else _NO_MOMENTS
                for number in range(len(self._job.inputs))
            ]


class _SampledInput:
    def __init__(self, layer: Node, first: Array, job: MomentsJob) -> None:
        last = first.shape[-1] if first.ndim else 1
        self._layout = layout = Patches.of(layer, last, small_blocks=job.small_blocks)
        depth, samples = layout.groups * layout.channels, job.samples
        affordable = _PATCH_VALUES // (depth * layout.taps)
        wanted = max(affordable, _PATCHES_PER_COLUMN * layout.block_columns, _MIN_PATCHES)
        self._patches_each = ceil_div(min(wanted, _MAX_PATCHES), samples)
        self._pixels_each = ceil_div(min(ceil_div(_PIXEL_VALUES, depth), _MAX_PATCHES), samples)
        self._patches: list[Array] = []
        self._pixels: list[Array] = []
        self._covered = np.zeros(layout.taps)

    def add(self, x: Array, generator: np.random.Generator) -> None:
        patches, pixels = (
            self._layout.sampled(x, self._patches_each, generator),
            self._layout.pixels(x),
        )
        self._patches.append(patches)
        self._covered += self._layout.coverage(x) * patches.shape[2]
        self._pixels.append(pixels[choose(len(pixels), self._pixels_each, generator)])

    def moments(self) -> Moments:
        first, count = self._patches[0], sum(part.shape[2] for part in self._patches)
        # NumPy calls BLAS's SYRK for a matrix times its own transpose, if the rows are contiguous.
        rows = np.empty((*first.shape[:2], count, first.shape[3]), np.float32)
        np.concatenate(self._patches, axis=2, out=rows)
        sums = (np.ones(count, np.float32) @ rows).astype(np.float64)
        pixels = (np.concatenate(self._pixels),)
        return Moments(self._layout, count, sums, rows.mT @ rows, self._covered, pixels)
