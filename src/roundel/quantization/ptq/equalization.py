"""Cross-layer equalization: weak channels are scaled up in one layer, and down again in the next.

An activation has one scale for all its channels, so a weak one gets few steps. Between layers
that are linear in each channel, a channel can be given any positive factor at no cost.
"""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.equalization_record import EQUALIZATION, STEPS_PER_DOUBLING, channel_factors
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, Model, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.progress import Progress
from roundel.quantization.calibration.statistics import add_each
from roundel.quantization.editing import input_named, with_constants
from roundel.quantization.floats import value_of
from roundel.quantization.ptq.equalization_groups import Bundle, find_bundles
from roundel.quantization.scheme import Scheme

#: A channel makes up at most this power of its shortfall. The rest is room for samples not seen.
_MOST_STRENGTH = 0.75
#: A channel that few samples excite may only seem weak, and would be clipped once one does. So the
#: power goes by how near to its peak it comes on the mean sample.
_STRENGTH_BY_STEADINESS = 1.3
_MOST_FACTOR = 16
_WEIGHT_STRENGTH = 0.5


@dataclass(frozen=True)
class _Reach:
    #: How far each channel goes below zero, and above it.
    ends: Array
    #: Of each sample's own greatest magnitude in the channel.
    sum_of_peaks: Array
    samples: int = 1

    @classmethod
    def of(cls, values: Array, channels: int) -> "_Reach":
        # NumPy reduces long rows much faster than short ones.
        together = int(np.gcd(values.size // channels, 64))
        rows = values.reshape(-1, together * channels)
        ends = np.stack([-rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)])
        ends = ends.reshape(2, together, channels).max(axis=1)
        return cls(ends, ends.max(axis=0).astype(np.float64))

    def __add__(self, other: "_Reach") -> "_Reach":
        ends = np.maximum(self.ends, other.ends)
        return _Reach(ends, self.sum_of_peaks + other.sum_of_peaks, self.samples + other.samples)

    @property
    def steadiness(self) -> Array:
        peaks = self.ends.max(axis=0)
        return np.asarray(self.sum_of_peaks / self.samples / np.where(peaks > 0, peaks, 1))


def equalize(
    model: Model,
    data: Dataset,
    scheme: Scheme,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Model:
    """The same function within the ranges that the samples reach. Activations stay themselves."""
    bundles = list(find_bundles(model.main))
    if not bundles or channel_factors(model):
        return model
    widths = {tensor: bundle.channels for bundle in bundles for tensor in bundle.tensors}
    job = _ChannelReach(ActivationProbe(model, list(widths)), list(widths.values()))
    found = map_merge(job, add_each, data, executor, progress, job.tap.chunk_size)
    reach = dict(zip(widths, found, strict=True))
    constants = {node: _constants(node) for b in bundles for node in (*b.writers, *b.readers)}
    record: dict[str, list[int]] = {}
    for bundle in bundles:
        steps = _steps(bundle, reach, constants, per_layer=scheme.granularity == "layer")
        if not steps.any():
            continue
        factors = np.exp2(steps / STEPS_PER_DOUBLING).astype(np.float32)
        for node in bundle.writers:
            for name, value in constants[node].items():
                by_row = name == "weights" and declaration_of(node).weight_channel_axis == 0
                constants[node][name] = (value.T * factors).T if by_row else value * factors
        for node in bundle.readers:
            weights = constants[node]["weights"]
            constants[node]["weights"] = weights / factors[_channels_met(node, bundle.channels)]
        for tensor in bundle.tensors:
            record[tensor.name] = np.resize(steps, tensor.static_shape[-1]).tolist()
    if not record:
        return model
    entry = EQUALIZATION, json.dumps(record, separators=(",", ":")).encode()
    return replace(with_constants(model, constants), metadata=(*model.metadata, entry))


def _steps(
    bundle: Bundle,
    reach: Mapping[Tensor, _Reach],
    constants: Mapping[Node, Mapping[str, Array]],
    *,
    per_layer: bool,
) -> Array:
    """No factor is below 1 or widens a tensor's range, so no clamp bites where it did not."""
    fill = np.max([_share(reach[tensor].ends).max(axis=0) for tensor in bundle.tensors], axis=0)
    if not np.isfinite(fill).all():
        return np.zeros(bundle.channels, int)
    room = 1 / np.where(fill > 0, fill, 1)
    if per_layer:
        written = [_row_peaks(node, constants[node]["weights"]) for node in bundle.writers]
        rows = np.max(list(map(_share, written)), axis=0).clip(min=1e-6)
        wanted = np.minimum(np.minimum((room / rows) ** (_WEIGHT_STRENGTH / 2), room), 1 / rows)
    else:
        steadiness = np.mean([reach[tensor].steadiness for tensor in bundle.tensors], axis=0)
        strength = np.minimum(_STRENGTH_BY_STEADINESS * steadiness, _MOST_STRENGTH)
        wanted = np.minimum(room**strength, _MOST_FACTOR)
    return np.asarray(np.floor(np.log2(wanted) * STEPS_PER_DOUBLING + 1e-6), int)


def _share(peaks: Array) -> Array:
    """Of the greatest along the last axis."""
    greatest = peaks.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray(peaks / np.where(greatest == 0, 1, greatest), np.float64)


def _row_peaks(node: Node, weights: Array) -> Array:
    rows = weights if declaration_of(node).weight_channel_axis == 0 else weights.T
    return np.asarray(np.abs(rows).reshape(len(rows), -1).max(axis=1))


def _constants(node: Node) -> dict[str, Array]:
    named = ((name, input_named(node, name)) for name in ("weights", "bias"))
    return {name: value_of(tensor) for name, tensor in named if tensor}


def _channels_met(node: Node, channels: int) -> Array:
    """For each weight, by broadcasting, the channel of the bundle that it multiplies."""
    x, weights = input_named(node, "x"), _constants(node)["weights"]
    assert x is not None
    met, depth = np.arange(weights.shape[-1]), x.static_shape[-1]
    if node.op == DepthwiseConv2D.name:
        met = met // (len(met) // depth)
    elif node.op == Conv2D.name:
        groups = np.arange(len(weights)) // (len(weights) * len(met) // depth)
        met = met + groups.reshape(-1, 1, 1, 1) * len(met)
    return met % channels


@dataclass(frozen=True)
class _ChannelReach:
    tap: ActivationProbe
    widths: list[int]

    def __call__(self, samples: Sequence[Sample]) -> list[_Reach]:
        each = (list(map(_Reach.of, values, self.widths)) for values in self.tap.runs(samples))
        return reduce(add_each, each)
