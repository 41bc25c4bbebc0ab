"""Opens the calibration samples, and carries an explicit state from each to the next.

A streaming cell takes its state as an input, for which users mostly have only zeros at hand. Those
alone would calibrate the first step of a stream and no other.
"""

from collections.abc import Iterator, Mapping

from roundel.data import Dataset, Sample
from roundel.data.dataset import Spool
from roundel.data.signatures import open_for_signatures
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, Model, Tensor
from roundel.quantization.subgraphs.cells import Cells


def open_samples(model: Model, data: object) -> Dataset:
    """Returns the samples. A state that is zero in all is taken from the sample before instead."""
    dataset = open_for_signatures(model, data)
    states = _state_ports(model)
    if not states or any(sample.arrays[n].any() for sample in dataset for n in states):
        return dataset
    return Dataset(Spool(_streamed(model, dataset, states)).read, dataset.count)


def _state_ports(model: Model) -> dict[int, int]:
    """Maps the position of each input that is a cell's state to that of the output for it."""
    inputs, outputs = model.main.inputs, model.main.outputs
    if len(inputs) < 2:
        return {}
    cells = Cells(model)
    states: dict[int, int] = {}
    for number, before in enumerate(inputs):
        group = cells.groups.members(before) if before in cells.tensors else ()
        free = (n for n, after in enumerate(outputs) if n not in states.values() and after in group)
        # The output of the whole sequence may share the scale, but is longer.
        fitting = [n for n in free if _static_dims(outputs[n]) == _static_dims(before)]
        if fitting:
            states[number] = fitting[0]
    return states


def _static_dims(tensor: Tensor) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in tensor.shape]


def _streamed(model: Model, dataset: Dataset, states: Mapping[int, int]) -> Iterator[Sample]:
    probe = ActivationProbe(model)
    carried: dict[int, Array] = {}
    for given in dataset:
        arrays = tuple(
            carried[n] if n in carried and carried[n].shape == array.shape else array
            for n, array in enumerate(given.arrays)
        )
        yield (sample := given._replace(arrays=arrays))
        outputs = probe.run(sample)
        carried = {before: outputs[after] for before, after in states.items()}
