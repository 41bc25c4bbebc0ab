"""Reads and writes the metadata that tells how a model's tensors relate to the original's.

A tensor that keeps its name keeps its values, unless the record gives its factors.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Model
from roundel.passes.surgery.indexed_metadata import without_metadata

#: A metadata entry in JSON, which holds a `RewriteRecord` and its version.
REWRITES = "roundel.rewrites"
#: The unversioned form of the entry, which holds the steps alone.
EQUALIZATION = "roundel.equalization"
STEPS_PER_DOUBLING = 4
_VERSION = 1


@dataclass(frozen=True)
class RewriteRecord:
    #: By tensor name, a k for each channel of the last axis. Equalization has multiplied the
    #: original's values by 2 ** (k / STEPS_PER_DOUBLING).
    steps: Mapping[str, list[int]] = field(default_factory=dict)
    #: The names of the optimizer's own tensors, whose values the original need not have.
    intermediates: frozenset[str] = frozenset()
    #: For those of them that are an original tensor times a constant: its name, and the constant.
    rescaled: Mapping[str, tuple[str, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> "RewriteRecord":
        metadata = dict(model.metadata)
        key = REWRITES if REWRITES in metadata else EQUALIZATION
        try:
            entry = json.loads(metadata.get(key, b"{}"))
            if key == EQUALIZATION:
                entry = {"version": _VERSION, "steps": entry, "intermediates": [], "rescaled": {}}
            if entry["version"] > _VERSION:
                raise ModelError(
                    f"its metadata entry {key!r} is of a later version", remedy="upgrade Roundel"
                )
            steps = {
                name: np.array(steps, np.int16).reshape(-1).tolist()
                for name, steps in entry["steps"].items()
            }
            rescaled = {
                name: (str(source), float(factor))
                for name, (source, factor) in entry["rescaled"].items()
            }
            return cls(steps, frozenset(map(str, entry["intermediates"])), rescaled)
        except (
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise ModelError(f"its metadata entry {key!r} is damaged") from error

    @property
    def factors(self) -> dict[str, Array]:
        return {name: np.exp2(np.array(k) / STEPS_PER_DOUBLING) for name, k in self.steps.items()}

    def stored_in(self, model: Model) -> Model:
        """Returns the model with this record, less the intermediates that its main graph lacks."""
        computed = {tensor.name for node in model.main.nodes for tensor in node.outputs}
        rescaled = {
            name: (source, factor)
            for name, (source, factor) in self.rescaled.items()
            if name in computed and factor
        }
        record = replace(self, intermediates=self.intermediates & computed, rescaled=rescaled)
        if record == self.of(model):
            return model
        names = sorted(record.intermediates)
        entry = {
            "version": _VERSION,
            "steps": self.steps,
            "intermediates": names,
            "rescaled": rescaled,
        }
        others = without_metadata(model, (REWRITES, EQUALIZATION)).metadata
        encoded = json.dumps(entry, separators=(",", ":")).encode()
        return replace(model, metadata=(*others, (REWRITES, encoded)))
