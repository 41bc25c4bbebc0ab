"""A file that names others cannot make Roundel read outside its own folder."""

import json
import shutil
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest

import roundel
from tests.support.models.llama import tiny_llama
from tests.support.models.onnx_models import with_external_data
from tests.support.models.packages import binary, package_files, write_folder, write_zip
from tests.support.recipes import as_circle
from tests.support.tools import package

#: Also right for the 16 bytes of ONNX weights, so that each name would work if it were followed.
MODEL = as_circle(binary("ADD"))
INSIDE = Path("outer/inner")
ESCAPES = [
    "../m.circle",
    "sub/../../m.circle",
    "..\\m.circle",
    "sub\\..\\..\\m.circle",
    "{outer}/m.circle",
    "/{outer}/m.circle",
    "\\m.circle",
    "C:/m.circle",
    "C:\\m.circle",
    "C:m.circle",
]
LINKS = ["link.circle", "up/m.circle", "UP/M.circle"]


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(INSIDE, {"../m.circle": MODEL, "sub/m.circle": MODEL})
    (INSIDE / "link.circle").symlink_to("../m.circle")
    (INSIDE / "up").symlink_to("..")


def folder_package(name):
    return write_folder(INSIDE, package_files({"models": [name]}))


def zip_package(name):
    return write_zip(INSIDE / "p.zip", package_files({"models": [name]}) | {name: MODEL})


def connection_file(name):
    entry = {"file": name, "inputs": ["x", "y"], "outputs": ["z"]}
    (INSIDE / "m.conn.json").write_text(json.dumps({"source": entry, "parts": [entry]}))
    return INSIDE / "m.conn.json"


def onnx_file(name):
    return with_external_data(INSIDE, name)


@pytest.mark.parametrize("naming", [folder_package, zip_package, connection_file, onnx_file])
def test_a_name_cannot_lead_outside(naming):
    for name in ("sub/m.circle", "sub\\m.circle", "./sub/../sub/m.circle"):
        roundel.load(naming(name))
    links = {zip_package: [], onnx_file: LINKS[:2]}.get(naming, LINKS)
    for name in ESCAPES + links:
        with pytest.raises(roundel.FileError, match="outside"):
            roundel.load(naming(name.format(outer=INSIDE.parent.absolute())))


def test_a_link_in_a_zip_is_only_text():
    link = zipfile.ZipInfo("m.circle")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    files = package_files({"models": ["m.circle"]}) | {link: b"../m.circle"}
    with pytest.raises(roundel.FileError, match="not a TFLite or Circle model"):
        roundel.load(write_zip(INSIDE / "p.zip", files))


def test_a_manifest_cannot_be_a_link_to_the_outside():
    folder_package("sub/m.circle")
    (INSIDE / "metadata").rename("metadata")
    (INSIDE / "metadata").symlink_to("../../metadata")
    with pytest.raises(roundel.FileError, match="outside the package"):
        roundel.load(INSIDE)


def test_a_shard_must_lie_beside_its_index():
    tiny_llama(INSIDE, shards=2, num_hidden_layers=1)
    shutil.copy(INSIDE / "model-0.safetensors", "outer/m.safetensors")
    index = INSIDE / "model.safetensors.index.json"
    for escape in ESCAPES:
        name = escape.format(outer=INSIDE.parent.absolute()).replace("circle", "safetensors")
        index.write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
        with pytest.raises(roundel.FileError, match="not a safetensors file beside it"):
            roundel.convert(INSIDE)


def test_hdf5_takes_no_values_from_another_file():
    h5py, model = package("h5py"), roundel.Model(binary("ADD"))
    with h5py.File("outer/other.h5", "w") as other:
        other["x"] = np.ones((1, 2), "f")
    layout = h5py.VirtualLayout((1, 2), "f")
    layout[:] = h5py.VirtualSource("outer/other.h5", "x", (1, 2))
    for add in (
        lambda g: g.create_dataset("1", (1, 2), "f", external=[("outer/m.circle", 0, 8)]),
        lambda g: g.create_virtual_dataset("1", layout),
        lambda g: g.update({"1": h5py.ExternalLink("outer/other.h5", "x")}),
    ):
        with h5py.File("d.h5", "w") as file:
            file["value/0/0"] = np.ones((1, 2), "f")
            add(file["value/0"])
        with pytest.raises(roundel.FileError, match=r"another file|no dataset 1"):
            roundel.calibrate(model, "d.h5")
