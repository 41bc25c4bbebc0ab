"""An array or file that bears an input's name reaches that input, and no other."""

from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.data import open_data
from roundel.data.hdf5 import pack_list
from roundel.data.input_files import InputFiles
from roundel.errors import InputError
from roundel.ir import Signature
from tests.support.models.with_metadata import difference, port, saved
from tests.support.tools import package

IDS, MASK = np.float32([[10, 20]]), np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def _files(desk):
    saved(difference(), "m.circle")
    for name, array in {"input_ids": IDS, "attention_mask": MASK}.items():
        for path in (f"{name}.npy", f"7-{name.upper()}.npy", f"{name}/0.npy", f"one/{name}.npy"):
            Path(path).parent.mkdir(exist_ok=True)
            np.save(path, array)
        array.tofile(f"{name}.bin")
        np.savetxt(f"{name}.csv", array, delimiter=",")
    np.save("other.npy", IDS)
    Path("runs").mkdir()
    np.savez("runs/a.npz", attention_mask=MASK, ids=IDS)
    np.savez("more.npz", y=[0], attention_mask=MASK, input_ids=IDS)
    Path("list.txt").write_text("attention_mask.bin input_ids.bin\n")
    Path("both.csv").write_text(
        "attention_mask_0,attention_mask_1,input_ids_0,input_ids_1\n1,2,10,20"
    )


def result(desk, line):
    outcome = desk.roundel(f"run {line} --engine reference --json")
    assert outcome.err == ""
    return outcome.json["outputs"][0]["first_values"]


@pytest.mark.parametrize("flag", ["-i", "-d"])
@pytest.mark.parametrize(
    "files",
    [
        "attention_mask.npy input_ids.npy",
        "attention_mask.npy other.npy",
        "7-ATTENTION_MASK.npy 7-INPUT_IDS.npy",
        "attention_mask/0.npy input_ids/0.npy",
        "runs/a.npz",
        "runs",
        "more.npz",
    ],
)
def test_arrays_go_by_name(desk, flag, files):
    assert result(desk, "m.circle " + " ".join(f"{flag} {f}" for f in files.split())) == [9, 18]


@pytest.mark.parametrize(
    "data", ["list.txt", "one", "both.csv", "attention_mask.csv -d input_ids.csv"]
)
def test_other_files_go_by_name(desk, data):
    assert result(desk, f"m.circle -d {data}") == [9, 18]


def test_a_packed_list_keeps_its_names(desk):
    package("h5py")
    pack_list("list.txt", "d.h5", raw=True)
    assert result(desk, "m.circle -d d.h5") == [9, 18]


def test_python_objects_go_by_name():
    item = namedtuple("Item", "attention_mask input_ids")(MASK, IDS)
    for source in ([item], {"attention_mask": MASK, "ids": IDS}):
        (sample,) = open_data(source, roundel.load("m.circle").inputs)
        np.testing.assert_array_equal(sample.arrays, [IDS, MASK])


def test_a_signatures_names_count(desk):
    model = difference("arg0", "arg1")
    named = tuple(zip(("input_ids", "attention_mask"), model.main.inputs, strict=True))
    signature = Signature("serve", 0, named, (("out", model.main.outputs[0]),))
    saved(replace(model, signatures=(signature,)), "signed.circle")
    assert result(desk, "signed.circle -i attention_mask.npy input_ids.npy") == [9, 18]


@pytest.mark.parametrize("command", ["run", "bench", "optimize -o o.circle"])
def test_one_name_is_not_given_to_two_inputs(desk, command):
    outcome = desk.roundel(f"{command} m.circle -i input_ids.npy -i one/input_ids.npy")
    assert outcome.status == 1
    assert "bear the name of input 'input_ids'" in outcome.err


@pytest.mark.parametrize(
    ("inputs", "files"), [("a b c", "c one two"), ("input_1 input_2", "input_0 input_1")]
)
def test_an_order_that_the_names_leave_open_is_refused(inputs, files):
    paths = [Path(f"{name}.npy") for name in files.split()]
    for path in paths:
        np.save(path, IDS)
    with pytest.raises(InputError, match="is not in its place"):
        InputFiles("", paths).read([port(1, 2, name=name) for name in inputs.split()])


def test_two_models_inputs_pair_by_name():
    names = "serving_default_input_ids:0", "serving_default_attention_mask:0"
    converted = roundel.Model(difference(*names, swapped=True))
    assert roundel.diff("m.circle", converted, [[IDS, MASK]]).outputs[0].identical
