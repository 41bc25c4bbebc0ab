"""Reads a package as one model."""

from roundel.errors import FileError, located
from roundel.formats.content import Content
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.package.joining import join
from roundel.formats.package.manifest import Endpoint
from roundel.formats.package.members import Package
from roundel.formats.package.wiring import ModelConnections
from roundel.ir import Model
from roundel.ops.core.inference import check_model


def read_package(package: Package) -> Model:
    """Checks each model alone, so that an error names its file, and merges them unchecked."""
    manifest = package.manifest
    models = list(map(read_member, manifest.models, package.parts[1:]))
    wiring = ModelConnections(manifest, [model.main for model in models])
    main = models[0].main
    in_order = (
        tuple(Endpoint(0, position) for position in range(len(side)))
        for side in (main.inputs, main.outputs)
    )
    if len(models) == 1 and (wiring.inputs, wiring.outputs) == tuple(in_order):
        return models[0]
    return join(models, wiring, manifest.models)


def read_member(name: str, content: Content) -> Model:
    with located(name):
        dialect = Dialect.of(content)
        if dialect is None:
            raise FileError("it is not a TFLite or Circle model")
        model = read_model(content, dialect)
        check_model(model)
    return model
