"""Parses and writes `metadata/MANIFEST`, which lists a package's models and their connections."""

import json
import re
from typing import Any, NamedTuple

from roundel.errors import FileError, ModelError, OptionError, UnsupportedError
from roundel.formats.content import Content
from roundel.formats.documents import list_in, parse_fields

MANIFEST_PATH = "metadata/MANIFEST"
#: The one file of a compiled package, whose type is its suffix.
COMPILED_NAME = "model.roundel"
MAX_MANIFEST_BYTES = 1 << 20
MAX_MODELS = 256

_END = re.compile(r"\s*([0-9]{1,9})\s*:(?:\s*([0-9]{1,9})\s*:)?\s*([0-9]{1,9})\s*")


class Endpoint(NamedTuple):
    """An input or an output of one of the models, by its position among them."""

    model: int
    position: int

    def __str__(self) -> str:
        return f"{self.model}:0:{self.position}"

    @classmethod
    def parse(cls, text: object) -> "Endpoint":
        """Reads `model:subgraph:position`. The subgraph may be left out."""
        found = _END.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise ModelError(f"{text!r:.60} is not MODEL:SUBGRAPH:POSITION, such as '0:0:1'")
        if int(found[2] or 0):
            raise UnsupportedError(f"{text!r:.60} is not in subgraph 0, the only one that connects")
        return cls(int(found[1]), int(found[3]))

    @classmethod
    def parse_pair(cls, pair: object) -> tuple["Endpoint", "Endpoint"]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OptionError(f"a connection is an output and an input, but got {pair!r:.60}")
        return cls.parse(pair[0]), cls.parse(pair[1])


class Manifest(NamedTuple):
    models: tuple[str, ...]
    #: Empty where the manifest leaves them out.
    inputs: tuple[Endpoint, ...] = ()
    outputs: tuple[Endpoint, ...] = ()
    #: Pairs of an output and an input that it feeds.
    connections: tuple[tuple[Endpoint, Endpoint], ...] = ()

    @property
    def is_wired(self) -> bool:
        """Whether the manifest states any connection or port. If not, only its first model runs."""
        return bool(self.inputs or self.outputs or self.connections)

    def to_json(self) -> bytes:
        """Serializes the manifest, taking each model's type from the suffix of its name."""
        fields: dict[str, Any] = {
            "major-version": "1",
            "minor-version": "3",
            "patch-version": "0",
            "models": self.models,
            "model-types": [name.rpartition(".")[2] for name in self.models],
        }
        if self.is_wired:
            fed: dict[Endpoint, list[str]] = {}
            for source, target in self.connections:
                fed.setdefault(source, []).append(str(target))
            fields["pkg-inputs"] = list(map(str, self.inputs))
            fields["pkg-outputs"] = list(map(str, self.outputs))
            fields["model-connect"] = [{"from": str(end), "to": to} for end, to in fed.items()]
        return f"{json.dumps(fields, indent=2)}\n".encode()


def parse_manifest(content: Content) -> Manifest:
    if len(content) > MAX_MANIFEST_BYTES:
        raise FileError(f"it passes the limit of {MAX_MANIFEST_BYTES} bytes")
    fields = parse_fields(content)
    models = list_in(fields, "models")
    if not models or not all(isinstance(name, str) for name in models):
        raise FileError("`models` should list the names of the model files")
    if len(models) > MAX_MODELS:
        raise ModelError(f"it lists {len(models)} models; the limit is {MAX_MODELS}")
    connections = [
        (Endpoint.parse(link.get("from")), Endpoint.parse(target))
        for link in list_in(fields, "model-connect")
        for target in list_in(link, "to", required=True)
    ]
    manifest = Manifest(
        tuple(models),
        tuple(map(Endpoint.parse, list_in(fields, "pkg-inputs"))),
        tuple(map(Endpoint.parse, list_in(fields, "pkg-outputs"))),
        tuple(connections),
    )
    if not manifest.is_wired:
        manifest = manifest._replace(models=manifest.models[:1])
    if COMPILED_NAME in models:
        raise UnsupportedError(
            "the package is compiled, so it holds machine code and no graph",
            remedy="give the model that it was compiled from; Session, run and inspect take this",
        )
    # Between Circle and TFLite, a file's content decides.
    for name, kind in zip(manifest.models, list_in(fields, "model-types"), strict=False):
        if str(kind).strip().lower() not in ("circle", "tflite"):
            raise UnsupportedError(
                f"{name!r:.200} has the type {kind!r:.40}, which is neither circle nor tflite"
            )
    return manifest
