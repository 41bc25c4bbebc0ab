"""Cross-layer equalization: weak channels are scaled up in one layer, and down again in the next.

An activation has one scale for all its channels, so a weak one gets few levels. Between layers
that are linear in each channel, a channel can be given any positive factor at no cost.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.rewrite_record import STEPS_PER_DOUBLING, RewriteRecord
from roundel.evaluation.shared_probe import SharedProbe
from roundel.ir import Array, Model, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.progress import Progress
from roundel.quantization.calibration.probe_view import ProbeView
from roundel.quantization.calibration.statistics import add_each
from roundel.quantization.editing import input_named, with_constants
from roundel.quantization.floats import value_of
from roundel.quantization.ptq.equalization_groups import EqualizationGroup, find_equalization_groups
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.shared_weights import sharing_weights

#: A channel makes up at most this power of its shortfall. The rest is room for samples not seen.
_MAX_STRENGTH = 0.75
#: A channel that few samples excite may only seem weak, and would be clipped once one does. So the
#: power goes by how near to its peak it comes on the mean sample.
_STRENGTH_BY_STEADINESS = 1.3
_MAX_FACTOR = 16
_WEIGHT_STRENGTH = 0.5


@dataclass(frozen=True)
class _ChannelRange:
    #: How far each channel goes below zero, and above it.
    extents: Array
    #: The sum of each sample's own greatest magnitude in the channel.
    sum_of_peaks: Array
    samples: int = 1

    @classmethod
    def of(cls, values: Array, channels: int) -> "_ChannelRange":
        # NumPy reduces long rows much faster than short ones.
        together = int(np.gcd(values.size // channels, 64))
        rows = values.reshape(-1, together * channels)
        extents = np.stack([-rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)])
        extents = extents.reshape(2, together, channels).max(axis=1)
        return cls(extents, extents.max(axis=0).astype(np.float64))

    def __add__(self, other: "_ChannelRange") -> "_ChannelRange":
        extents = np.maximum(self.extents, other.extents)
        return _ChannelRange(
            extents, self.sum_of_peaks + other.sum_of_peaks, self.samples + other.samples
        )

    @property
    def steadiness(self) -> Array:
        peaks = self.extents.max(axis=0)
        return np.asarray(self.sum_of_peaks / self.samples / np.where(peaks > 0, peaks, 1))


def equalize(
    model: Model,
    data: Dataset,
    scheme: Scheme,
    shared: SharedProbe,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> tuple[Model, dict[Tensor, Array]]:
    """Returns an equalized model, and the factors by which its tensors' last axes have grown.

    It is the same function within the ranges that the samples reach. Activation functions such as
    RELU6 are not replaced. `shared` probes the model's float activations.
    """
    probed = set(shared.probe.tensors)
    # Rescaling one user of shared weights would leave the file with two copies.
    nodes = model.all_nodes
    sharing = {layer for layers in sharing_weights(nodes) for layer in layers}
    groups = find_equalization_groups(model.main)
    groups = (group for group in groups if sharing.isdisjoint((*group.writers, *group.readers)))
    equalization_groups = [group for group in groups if probed.issuperset(group.tensors)]
    earlier = RewriteRecord.of(model)
    if not equalization_groups or earlier.steps:
        return model, {}
    widths = {tensor: group.channels for group in equalization_groups for tensor in group.tensors}
    job = _ChannelRangeJob(ProbeView(shared, list(widths)), list(widths.values()))
    found = map_merge(job, add_each, data, executor, progress, job.probe.chunk_size)
    channel_ranges = dict(zip(widths, found, strict=True))
    constants = {
        node: _constants(node)
        for group in equalization_groups
        for node in (*group.writers, *group.readers)
    }
    record: dict[str, list[int]] = {}
    applied: dict[Tensor, Array] = {}
    for group in equalization_groups:
        log_factors = _log_factors(
            group, channel_ranges, constants, per_layer=scheme.granularity == "layer"
        )
        if not log_factors.any():
            continue
        factors = np.exp2(log_factors / STEPS_PER_DOUBLING).astype(np.float32)
        for node in group.writers:
            for name, value in constants[node].items():
                by_row = name == "weights" and declaration_of(node).weight_channel_axis == 0
                constants[node][name] = (value.T * factors).T if by_row else value * factors
        for node in group.readers:
            weights = constants[node]["weights"]
            constants[node]["weights"] = weights / factors[_input_channels(node, group.channels)]
        for tensor in group.tensors:
            record[tensor.name] = np.resize(log_factors, tensor.static_shape[-1]).tolist()
            applied[tensor] = np.resize(factors, tensor.static_shape[-1])
    if not record:
        return model, {}
    return replace(earlier, steps=record).stored_in(with_constants(model, constants)), applied


def _log_factors(
    group: EqualizationGroup,
    channel_ranges: Mapping[Tensor, _ChannelRange],
    constants: Mapping[Node, Mapping[str, Array]],
    *,
    per_layer: bool,
) -> Array:
    """Returns each channel's log2 factor, in units of 1 / STEPS_PER_DOUBLING.

    No factor is below 1 or widens a tensor's range, so nothing is clamped that was not before.
    """
    utilization = np.max(
        [_relative_to_max(channel_ranges[tensor].extents).max(axis=0) for tensor in group.tensors],
        axis=0,
    )
    if not np.isfinite(utilization).all():
        return np.zeros(group.channels, int)
    headroom = 1 / np.where(utilization > 0, utilization, 1)
    if per_layer:
        written = [_row_peaks(node, constants[node]["weights"]) for node in group.writers]
        rows = np.max(list(map(_relative_to_max, written)), axis=0).clip(min=1e-6)
        factors = np.minimum(
            np.minimum((headroom / rows) ** (_WEIGHT_STRENGTH / 2), headroom), 1 / rows
        )
    else:
        steadiness = np.mean(
            [channel_ranges[tensor].steadiness for tensor in group.tensors], axis=0
        )
        strength = np.minimum(_STRENGTH_BY_STEADINESS * steadiness, _MAX_STRENGTH)
        factors = np.minimum(headroom**strength, _MAX_FACTOR)
    return np.asarray(np.floor(np.log2(factors) * STEPS_PER_DOUBLING + 1e-6), int)


def _relative_to_max(peaks: Array) -> Array:
    """Divides by the greatest value along the last axis."""
    greatest = peaks.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray(peaks / np.where(greatest == 0, 1, greatest), np.float64)


def _row_peaks(node: Node, weights: Array) -> Array:
    rows = weights if declaration_of(node).weight_channel_axis == 0 else weights.T
    return np.asarray(np.abs(rows).reshape(len(rows), -1).max(axis=1))


def _constants(node: Node) -> dict[str, Array]:
    named = ((name, input_named(node, name)) for name in ("weights", "bias"))
    return {name: value_of(tensor) for name, tensor in named if tensor}


def _input_channels(node: Node, channels: int) -> Array:
    """Returns the group's channel that each weight multiplies, in a shape that broadcasts."""
    x, weights = input_named(node, "x"), _constants(node)["weights"]
    assert x is not None
    indices, depth = np.arange(weights.shape[-1]), x.static_shape[-1]
    if node.op == DepthwiseConv2D.name:
        indices = indices // (len(indices) // depth)
    elif node.op == Conv2D.name:
        groups = np.arange(len(weights)) // (len(weights) * len(indices) // depth)
        indices = indices + groups.reshape(-1, 1, 1, 1) * len(indices)
    return indices % channels


@dataclass(frozen=True)
class _ChannelRangeJob:
    probe: ProbeView
    widths: list[int]

    def __call__(self, samples: Sequence[Sample]) -> list[_ChannelRange]:
        per_sample = (
            list(map(_ChannelRange.of, values, self.widths)) for values in self.probe.runs(samples)
        )
        return reduce(add_each, per_sample)
