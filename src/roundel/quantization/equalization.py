"""Cross-layer equalization: weak channels are scaled up in one layer, and down again in the next.

An activation has one scale for all its channels, so a weak one gets few steps. Between layers
that are linear in each channel, a channel can be given any positive factor at no cost.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from roundel.analysis.equalization import EQUALIZATION, STEPS_PER_DOUBLING, channel_factors
from roundel.analysis.parallel import map_merge
from roundel.analysis.tapping import Tap
from roundel.data import Dataset, Sample
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops.activation import Activation
from roundel.progress import Progress
from roundel.quantization.conventions import WEIGHTED
from roundel.quantization.editing import input_named, option, with_constants
from roundel.quantization.floats import is_constant, value_of
from roundel.quantization.precisions import weights_obstacle
from roundel.quantization.scheme import Scheme
from roundel.quantization.statistics import add_each
from roundel.quantization.wiring import Wiring

#: A channel makes up at most this power of its shortfall. The rest is room for samples not seen.
_MOST_STRENGTH = 0.75
#: A channel that few samples excite may only seem weak, and would be clipped once one does. So the
#: power goes by how near to its peak it comes on the mean sample.
_STRENGTH_BY_STEADINESS = 1.3
_MOST_FACTOR = 16
_WEIGHT_STRENGTH = 0.5
#: f(x * s) = f(x) * s in each channel of their first input, for RELU6 as long as x * s is below 6.
_PASSING = {
    *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
}
_REDUCING = {"MEAN", "SUM", "REDUCE_MAX"}
_CLAMPS = (None, Activation.NONE, Activation.RELU, Activation.RELU6)


@dataclass
class _Bundle:
    """Tensors whose channels must share their factors, with the layers at its two ends."""

    tensors: list[Tensor]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    channels: int = 0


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
    bundles = list(_bundles(model.main))
    if not bundles or channel_factors(model):
        return model
    widths = {tensor: bundle.channels for bundle in bundles for tensor in bundle.tensors}
    job = _ChannelReach(Tap(model, list(widths)), list(widths.values()))
    reach = dict(zip(widths, map_merge(job, add_each, data, executor, progress), strict=True))
    constants = {node: _constants(node) for b in bundles for node in (*b.writers, *b.readers)}
    record: dict[str, list[int]] = {}
    for bundle in bundles:
        steps = _steps(bundle, reach, constants, per_layer=scheme.granularity == "layer")
        if not steps.any():
            continue
        factors = np.exp2(steps / STEPS_PER_DOUBLING).astype(np.float32)
        for node in bundle.writers:
            for name, value in constants[node].items():
                by_row = name == "weights" and node.op != "DEPTHWISE_CONV_2D"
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
    bundle: _Bundle,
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
    rows = weights.T if node.op == "DEPTHWISE_CONV_2D" else weights
    return np.asarray(np.abs(rows).reshape(len(rows), -1).max(axis=1))


def _constants(node: Node) -> dict[str, Array]:
    named = ((name, input_named(node, name)) for name in ("weights", "bias"))
    return {name: value_of(tensor) for name, tensor in named if tensor}


def _channels_met(node: Node, channels: int) -> Array:
    """For each weight, by broadcasting, the channel of the bundle that it multiplies."""
    x, weights = input_named(node, "x"), _constants(node)["weights"]
    assert x is not None
    met, depth = np.arange(weights.shape[-1]), x.static_shape[-1]
    if node.op == "DEPTHWISE_CONV_2D":
        met = met // (len(met) // depth)
    elif node.op == "CONV_2D":
        groups = np.arange(len(weights)) // (len(weights) * len(met) // depth)
        met = met + groups.reshape(-1, 1, 1, 1) * len(met)
    return met % channels


def _is_layer(node: Node) -> bool:
    return node.op in WEIGHTED and not weights_obstacle(node)


def _passed(node: Node) -> Sequence[Tensor]:
    """The inputs whose factors the output has too, if they all have the same."""
    if option(node, "fused_activation_function") not in _CLAMPS:
        return ()
    if node.op in ("ADD", "SUB"):
        return node.operands if len({t.shape[-1:] for t in node.operands}) == 1 else ()
    if node.op in _PASSING:
        return node.operands[:1]
    if node.op in (*_REDUCING, "PAD", "MIRROR_PAD") and is_constant(node.operands[1]):
        x, given = node.operands[0], value_of(node.operands[1])
        touches = np.isin(given, (-1, x.rank - 1)) if node.op in _REDUCING else given[-1:]
        return () if touches.any() else (x,)
    return ()


def _bundles(graph: Graph) -> Iterator[_Bundle]:
    wiring, met = Wiring(graph), set()
    for node in filter(_is_layer, graph.nodes):
        if node.outputs[0] in met:
            continue
        bundle, is_closed = _Bundle([node.outputs[0]]), True
        members = set(bundle.tensors)
        for tensor in bundle.tensors:
            joined: list[Tensor] = []
            writer = wiring.producers.get(tensor)
            if writer and _is_layer(writer):
                bundle.writers.append(writer)
                is_closed &= option(writer, "fused_activation_function") in _CLAMPS
            else:
                joined += _passed(writer) if writer else ()
                is_closed &= bool(joined)
            for reader in wiring.readers[tensor]:
                if _is_layer(reader):
                    bundle.readers.append(reader)
                elif tensor in (passed := _passed(reader)):
                    joined += reader.outputs
                    is_closed &= tensor not in reader.operands[len(passed) :]
                else:
                    is_closed = False
            bundle.tensors += [t for t in dict.fromkeys(joined) if t not in members]
            members.update(joined)
        met |= members
        if is_closed and members.isdisjoint(graph.outputs) and _settle_channels(bundle):
            yield bundle


def _settle_channels(bundle: _Bundle) -> bool:
    """Whether an element's place in memory tells its channel, in every tensor and layer."""
    counts = {len(_row_peaks(node, _constants(node)["weights"])) for node in bundle.writers}
    bundle.channels = channels = counts.pop()
    dense = (node for node in bundle.readers if node.op == "FULLY_CONNECTED")
    lengths = [node.operands[1].shape[-1] for node in dense]
    lengths += [tensor.shape[-1] if tensor.rank else 1 for tensor in bundle.tensors]
    return (
        not counts
        and channels > 1
        and all(isinstance(length, int) and length % channels == 0 for length in lengths)
        and all(t.dtype is DType.FLOAT32 and not t.is_variable for t in bundle.tensors)
    )


@dataclass(frozen=True)
class _ChannelReach:
    tap: Tap
    widths: list[int]

    def __call__(self, samples: Sequence[Sample]) -> list[_Reach]:
        each = (list(map(_Reach.of, self.tap.run(sample), self.widths)) for sample in samples)
        return reduce(add_each, each)
