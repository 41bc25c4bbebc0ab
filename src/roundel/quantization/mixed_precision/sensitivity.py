"""Estimates what every rounding in a model would cost, from one backward pass for each sample.

To first order, an error `e` in a tensor moves the outputs by `J @ e`. Backpropagating a random
vector gives a gradient `g` for which `(g @ e) ** 2` is, on average, the squared size of that move
(Hutchinson's estimator). The vector is scaled so that each part of an output counts relative to its
own size. The costs are then squared relative errors, which roughly add up.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from roundel.autodiff.backward_pass import BackwardPass
from roundel.data import Dataset
from roundel.evaluation.parts import OutputParts, PartFinder
from roundel.evaluation.subgraphs import activations
from roundel.ir import Array, DType, Model, Node, Tensor
from roundel.progress import Progress
from roundel.quantization.calibration.probe_view import ProbeView
from roundel.quantization.dynamic.transforms import rounding_variance
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.node_traits import is_weighted
from roundel.quantization.ptq.qparams import QParams

#: A gradient may vanish on the samples, as it does behind a saturated sigmoid. So this share of a
#: tensor's own relative error counts in any case.
_PRIOR = 1e-4
#: Of a larger tensor, only rows at even intervals are read.
_MAX_ELEMENTS = 1 << 18


@dataclass
class LayerSensitivity:
    """What the rounding of a layer's weights, or of its input for each token, depends on."""

    #: The cost of a unit of variance in each output channel.
    channel_costs: Array
    #: The mean of each of the input's channels, and of its square.
    input_moments: Array
    #: The variance of the error of rounding the input by its own range.
    input_rounding: float = 0.0

    @property
    def input_variance(self) -> float:
        """The mean does not count, since bias correction allows for it."""
        mean, mean_square = self.input_moments
        return float(np.maximum(mean_square - np.square(mean), 0).mean())


@dataclass
class Sensitivities:
    #: The cost of storing a tensor in a type.
    tensors: dict[tuple[Tensor, DType], float] = field(default_factory=lambda: defaultdict(float))
    layers: dict[Node, LayerSensitivity] = field(default_factory=dict)
    #: The cost of an error of 100% in each element of a tensor, if those are independent.
    relative: dict[Tensor, float] = field(default_factory=lambda: defaultdict(float))
    #: Each tensor's shape on the first sample.
    shapes: dict[Tensor, tuple[int, ...]] = field(default_factory=dict)


def estimate_sensitivities(
    model: Model,
    data: Dataset,
    roundings: Mapping[Tensor, Sequence[QParams]],
    progress: Progress,
    shared: ProbeView,
) -> Sensitivities:
    """`roundings` says how tensors might be stored. `shared` probes all the activations."""
    graph = model.main
    recorded = activations(graph)
    probe = ProbeView(shared.shared, recorded, shared.factors)
    outputs = [tensor for tensor in dict.fromkeys(floats_in(graph.outputs)) if tensor in recorded]
    layers = [n for n in graph.nodes if is_weighted(n) and n.outputs[0] in floats_in(recorded)]
    tensors = [*floats_in(recorded), *filter(is_constant, roundings)]
    backward = BackwardPass(model, layers, recorded, outputs, tensors)

    def runs() -> Iterable[dict[Tensor, Array]]:
        return (dict(zip(probe.tensors, values, strict=True)) for values in probe.runs(data))

    parts = PartFinder(graph).parts(runs())
    energies = sum(_energies(parts, outputs, values) for values in runs())
    found, generator, count = Sensitivities(), np.random.default_rng(0), data.counted()
    for number, values in enumerate(runs(), 1):
        seeds = {}
        for output, energy in zip(outputs, np.asarray(energies), strict=True):
            # The label -1, of elements that do not count, picks the zero at the end.
            weights = np.append(np.where(energy > 0, energy, np.inf) ** -0.5, 0).astype(np.float32)
            signs = generator.choice(np.array([-1, 1], np.float32), values[output].shape)
            seeds[output] = signs * weights[parts[output].labels(values[output])]
        with np.errstate(all="ignore"):
            gradients, _ = backward.run({t: values[t] for t in recorded}, seeds)
            for node in layers:
                _add_layer(found, node, values, gradients.get(node.outputs[0]), count)
            for tensor in tensors:
                value = value_of(tensor) if is_constant(tensor) else values[tensor]
                _add_tensor(found, tensor, value, gradients.pop(tensor, None), roundings, count)
        found.shapes = found.shapes or {tensor: value.shape for tensor, value in values.items()}
        progress(number / count)
    return found


def _energies(
    parts: Mapping[Tensor, OutputParts], outputs: Sequence[Tensor], values: Mapping[Tensor, Array]
) -> Array:
    """Returns the sum of squares of each part of each output, as [outputs, parts]."""
    most = max((len(parts[output].kinds) for output in outputs), default=1)
    energies = np.zeros((len(outputs), most))
    for energy, output in zip(energies, outputs, strict=True):
        labels = parts[output].labels(values[output]).reshape(-1) + 1
        squares = np.square(_finite(values[output]), dtype=np.float64).reshape(-1)
        energy[:] = np.bincount(labels, squares, most + 1)[1:]
    return energies


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.float32(0))


def _rows(values: Array) -> tuple[Array, float]:
    """Returns some of the vectors along the last axis, and how many each of them stands for."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    # An odd stride does not fall in step with an image's width.
    few = rows[:: values.size // _MAX_ELEMENTS | 1]
    return _finite(few), len(rows) / len(few)


def _add_tensor(
    found: Sensitivities,
    tensor: Tensor,
    value: Array,
    gradient: Array | None,
    roundings: Mapping[Tensor, Sequence[QParams]],
    count: int,
) -> None:
    if not value.size:
        return
    x, share = _rows(value)
    energy = float(np.square(x, dtype=np.float64).sum()) or np.inf
    # Where no gradient arrives, as before a loop, a relative error is taken to pass on as it is.
    prior = (1 if gradient is None else _PRIOR) / count
    g = np.zeros_like(x) if gradient is None else _rows(np.broadcast_to(gradient, value.shape))[0]
    found.relative[tensor] += share * float(np.square(g * x, dtype=np.float64).sum()) + prior
    for qparams in roundings.get(tensor, ()):
        (step,), (low, high) = qparams.scales, qparams.ends
        error = np.rint(x.clip(low, high) / step) * step - x
        # A channel's errors are summed first, since one that is rounded coarsely errs the same
        # way at every position.
        by_channel = np.einsum("rc,rc->c", g, error, dtype=np.float64)
        own = float(np.square(error, dtype=np.float64).sum()) / energy
        found.tensors[tensor, qparams.dtype] += share * by_channel @ by_channel + prior * own


def _add_layer(
    found: Sensitivities,
    node: Node,
    values: Mapping[Tensor, Array],
    gradient: Array | None,
    count: int,
) -> None:
    source, output = values.get(node.operands[0]), values[node.outputs[0]]
    if source is None or not source.size or not output.size:
        return
    (x, _), (y, share) = _rows(source), _rows(output)
    own = len(y) / (float(np.square(y, dtype=np.float64).sum()) or np.inf) / count
    moments = np.stack([x.mean(0, np.float64), np.square(x, dtype=np.float64).mean(axis=0)])
    layer = found.layers.setdefault(node, LayerSensitivity(np.zeros(y.shape[1]), 0 * moments))
    if gradient is None:
        layer.channel_costs += own
    else:
        squares = np.square(_rows(gradient)[0], dtype=np.float64)
        layer.channel_costs += share * squares.sum(axis=0) + _PRIOR * own
    if moments.shape == layer.input_moments.shape:
        layer.input_moments += moments / count
    axis = 1 if node.op == "FULLY_CONNECTED" else None
    layer.input_rounding += rounding_variance(x.min(axis), x.max(axis), 255).mean() / count
