"""A package of two connected models, as a folder or a zip archive."""

import json
import zipfile

from roundel.ir import Graph, Model, Node, Record, Tensor
from tests.support.recipes import as_circle
from tests.support.sketch import F32

CHAIN = {
    "models": ["mul.circle", "add.circle"],
    "model-types": ["circle", "circle"],
    "pkg-inputs": ["1:0:0", "1:0:1"],
    "pkg-outputs": ["0:0:0", "1:0:0"],
    "model-connect": [{"from": "1:0:0", "to": ["0:0:0", "0:0:1"]}],
}


def binary(op, dtype=F32, shape=(1, 2), quantization=None):
    x, y, z = (Tensor(name, dtype, shape, quantization) for name in "xyz")
    options = Record(f"{op.title()}Options", {})
    return Model((Graph((x, y), (z,), (Node(op, (x, y), (z,), options),)),))


def package_files(manifest=CHAIN, **models):
    models = {"add": binary("ADD"), "mul": binary("MUL")} | models
    listing = manifest if isinstance(manifest, bytes) else json.dumps(manifest, indent=1).encode()
    return {"metadata/MANIFEST": listing} | {f"{n}.circle": as_circle(m) for n, m in models.items()}


def write_folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path
