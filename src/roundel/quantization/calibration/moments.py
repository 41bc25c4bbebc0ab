"""Accumulates the mean and the mean outer product of each layer's input patches.

The outer product is the Hessian of GPTQ, and the mean serves bias correction. They are kept as
sums, so that the results of chunks merge.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, Node, Tensor
from roundel.ir.dims import ceil_div
from roundel.progress import Progress
from roundel.quantization.calibration.im2col import Patches
from roundel.quantization.calibration.statistics import add_each, expect_finite
from roundel.quantization.editing import input_named
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.ptq.weights import WeightedLayer

#: The patches to take for each layer, over all the samples. More add time, but little accuracy.
_TARGET_PATCHES = 8192


@dataclass(frozen=True)
class Moments:
    patches: Patches
    count: int
    sums: Array
    products: Array
    #: The sums of the inputs' quantization errors, and of their squares.
    drift: Array
    drift_squared: Array

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        return Moments(
            self.patches,
            self.count + other.count,
            self.sums + other.sums,
            self.products + other.products,
            self.drift + other.drift,
            self.drift_squared + other.drift_squared,
        )


#: Those of a layer that did not run.
_NO_MOMENTS = Moments(Patches("", ()), 0, *[np.zeros(0)] * 4)


def measure_moments(
    probe: ActivationProbe,
    layers: Sequence[WeightedLayer],
    data: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> dict[Tensor, Moments]:
    """Returns moments by the float layers' outputs, for those whose inputs the probe gives."""
    indices = {tensor: index for index, tensor in enumerate(probe.tensors)}
    inputs = {layer: input_named(layer.node, "x") for layer in layers}
    layer_inputs = {
        layer.node.outputs[0]: _LayerInput(layer.node, indices[x], _qparams_of(layer.x))
        for layer, x in inputs.items()
        if x in indices and layer.weights.size
    }
    if not layer_inputs:
        return {}
    job = _MomentsJob(
        probe, list(layer_inputs.values()), ceil_div(_TARGET_PATCHES, data.count or 1)
    )
    found = map_merge(job, add_each, data, executor, progress, probe.chunk_size)
    return {
        output: moments
        for output, moments in zip(layer_inputs, found, strict=True)
        if moments.count
    }


def _qparams_of(x: Tensor) -> QParams | None:
    is_stored = x.is_quantized and x.dtype.numpy.kind != "f"
    return QParams.of(x.dtype, x.scale, x.zero_point) if is_stored else None


@dataclass(frozen=True)
class _LayerInput:
    node: Node
    index: int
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
class _MomentsJob:
    probe: ActivationProbe
    layer_inputs: list[_LayerInput]
    patches_per_sample: int

    def __call__(self, samples: Sequence[Sample]) -> list[Moments]:
        layouts: dict[int, Patches] = {}
        sampled: Mapping[int, list[Array]] = {
            number: [] for number in range(len(self.layer_inputs))
        }
        for sample, values in zip(samples, self.probe.runs(samples), strict=True):
            # The same patches wherever the sample was read from, and whichever worker has it.
            generator = np.random.default_rng([crc32(array.tobytes()) for array in values[:1]])
            for number, layer_input in enumerate(self.layer_inputs):
                x = values[layer_input.index]
                if not x.size:
                    continue
                if number not in layouts:
                    layouts[number] = Patches.of(layer_input.node, x.shape[-1] if x.ndim else 1)
                expect_finite(sample, self.probe.tensors[layer_input.index], x)
                sampled[number].append(
                    layouts[number].sampled(x, self.patches_per_sample, generator)
                )
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                layer_input.moments(layouts[n], sampled[n]) if sampled[n] else _NO_MOMENTS
                for n, layer_input in enumerate(self.layer_inputs)
            ]
