"""Saves and loads checkpoints, from which a run resumes. docs/training.md has the format."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from blake3 import blake3

from roundel.errors import FileError, OptionError
from roundel.files import PathLike, reading, replacing
from roundel.formats.arrays import read_arrays
from roundel.ir import Array, Model
from roundel.training.variables import VariableKey

FORMAT, VERSION = "roundel-checkpoint", 1
_HEADER = "header"
_ONERT_MAGIC = (429).to_bytes(2, "little")
#: The parts of an identity that are too long, or too cryptic, to quote in a message.
_NOT_SHOWN = {"model": "is not the same", "data": "is not the same", "layers": "are not the same"}


def model_digest(model: Model) -> str:
    """Hashes the operators, constants and scales, including those of frozen layers."""
    digest = blake3()
    for node in model.all_nodes:
        digest.update(node.kind.encode(errors="replace"))
        for tensor in (*node.operands, *node.outputs):
            if tensor.data is not None:
                digest.update(np.ascontiguousarray(tensor.data).data)
            if tensor.quantization:
                digest.update(tensor.quantization.scales.tobytes())
    return digest.hexdigest()


@dataclass
class RunPosition:
    """How far a run has come."""

    #: The measures of each finished epoch.
    history: list[dict[str, float]] = field(default_factory=list)
    #: The steps taken in the epoch after those.
    step: int = 0
    #: For each measure, its sum over those steps and what to divide that by.
    totals: dict[str, list[float]] = field(default_factory=dict)


def encode_header(
    identity: Mapping[str, Any], position: RunPosition, variables: Iterable[VariableKey]
) -> Array:
    """The C library has no JSON parser, and relies on this order of keys and this spacing."""
    header = {
        "format": FORMAT,
        "version": VERSION,
        "identity": identity,
        **vars(position),
        "variables": list(variables),
    }
    return np.frombuffer(json.dumps(header).encode(), np.uint8)


@dataclass(frozen=True)
class Checkpoint:
    #: What a run must have in common with this one to resume from it.
    identity: Mapping[str, Any]
    position: RunPosition
    variables: Mapping[VariableKey, Array]

    def save(self, path: PathLike) -> None:
        arrays: dict[str, Any] = {f"variable{n}": v for n, v in enumerate(self.variables.values())}
        arrays[_HEADER] = encode_header(self.identity, self.position, self.variables)
        with replacing(path) as file:
            np.savez(file, **arrays)
            # Without a sync, a loss of power could leave the new name on an unwritten file.
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def load(cls, path: PathLike) -> "Checkpoint":
        remedy = "name another file, or delete it to start afresh"
        with reading(path) as file:
            if file.read(len(_ONERT_MAGIC)) == _ONERT_MAGIC:
                raise FileError(
                    f"{path} is a checkpoint of onert's, which does not say which tensor is which",
                    remedy="have onert write its weights as a model, with train_export_circle",
                )
        try:
            arrays = read_arrays(path)
            header = json.loads(arrays[_HEADER].tobytes())
            if header["format"] != FORMAT:
                raise ValueError
            if header["version"] != VERSION:
                raise OptionError(
                    f"{path} is a checkpoint of version {header['version']!r:.20}, "
                    f"and this release reads version {VERSION}",
                    remedy="upgrade Roundel",
                )
            position = RunPosition(
                [{name: float(v) for name, v in epoch.items()} for epoch in header["history"]],
                int(header["step"]),
                {name: [float(a), float(b)] for name, (a, b) in header["totals"].items()},
            )
            keys = [(str(container), str(name)) for container, name in header["variables"]]
            variables = {key: arrays[f"variable{n}"] for n, key in enumerate(keys)}
            return cls(dict(header["identity"]), position, variables)
        except FileError as error:
            raise FileError(f"the checkpoint is damaged: {error.problem}", remedy=remedy) from error
        except (
            KeyError,
            ValueError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise FileError(f"{path} is not a checkpoint of Roundel's", remedy=remedy) from error

    def expect_same(
        self, identity: Mapping[str, Any], variables: Mapping[VariableKey, Array]
    ) -> None:
        remedy = "run it as it was run then, or name another checkpoint"
        for name, now in identity.items():
            if (then := self.identity.get(name)) != now:
                change = _NOT_SHOWN.get(name, f"was {then}, not {now}")
                raise OptionError(f"it is from a run whose {name} {change}", remedy=remedy)
        saved, current = (
            {k: (v.shape, v.dtype) for k, v in side.items()} for side in (self.variables, variables)
        )
        if saved != current:
            raise OptionError("its variables are not those of this run", remedy=remedy)
