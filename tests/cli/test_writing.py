"""Whatever a command writes, a full disk or Ctrl-C leaves every file as it was."""

import io
import os
import resource
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import roundel
from roundel.cli.main import app
from roundel.files import write_files
from tests.support.models.packages import write_folder
from tests.support.training import labelled, perceptron

PLAIN = "--no-optimize --no-equalize --no-compensate --no-correct-bias"
#: With the files that each would replace.
COMMANDS = {
    "convert m.circle out.tflite": "out.tflite",
    "convert m.circle out.recipe": "out.recipe",
    "optimize m.circle -o out.circle": "out.circle",
    "edit m.circle --by-id 0 -o out.circle": "out.circle",
    f"quantize m.circle -d d.npz {PLAIN} -o out.circle": "out.circle",
    "run m.circle -d d.npz -o out.npz": "out.npz",
    "inspect m.circle --html out.html": "out.html",
    "inspect m.circle --constants out.npz": "out.npz",
    "diff m.circle m.circle -d d.npz --no-layers --html out.html": "out.html",
    "bench m.circle --seconds 0.01 --profile --trace out.json": "out.json",
    "export m.circle -o new/out": "",
    "partition m.circle --part a.part": "m.00001_cpu.circle m.conn.json",
    "partition m.circle --part a.part -o new/out": "",
    "pack m.circle -o out.zip": "out.zip",
    "pack m.circle -o out": "",
    "train m.circle -d d.npz --epochs 1 --last 1 -o out.circle": "out.circle",
    "train m.circle -d d.npz --epochs 1 --last 1 -o out.circle --checkpoint run": "out.circle",
    "onecc optimize -i m.circle -o out.circle": "out.circle",
    "onecc pack -i m.circle -o new/out": "",
    "onecc create-quant-dataset -i numpy -l d.txt -p out.h5": "out.h5",
}
command = cache(typer.main.get_command)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.testing, "_get_command", command)
    x, y = labelled(4)
    perceptron().save("m.circle")
    np.savez("d.npz", x=x, y=y)
    np.save("x.npy", x[:1])
    Path("d.txt").write_text("x.npy\n")
    Path("a.part").write_text("[partition]\nbackends=cpu,npu\ndefault=cpu\n[OPCODE]\nSOFTMAX=npu")


def contents():
    """ONE's tools leave a log of a failure too."""
    paths = (path for path in Path().rglob("*") if path.suffix != ".log")
    return {path: path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class InterruptedFile(io.FileIO):
    def write(self, data):
        if super().tell():
            return super().write(data)
        super().write(data[:1])
        raise KeyboardInterrupt


def interrupted_open(path, mode, opener):
    """The code cache is left to work."""
    kind = InterruptedFile if path.is_relative_to(Path.cwd()) else io.FileIO
    return io.BufferedRandom(kind(path, mode, opener=opener))


@pytest.mark.parametrize(("line", "outputs"), COMMANDS.items(), ids=list(COMMANDS))
def test_a_command_that_cannot_finish_changes_nothing(line, outputs, monkeypatch):
    write_folder(Path(), dict.fromkeys(outputs.split(), b"old"))
    before = contents()
    monkeypatch.setattr("roundel.files.open", interrupted_open, raising=False)
    assert CliRunner().invoke(app, line.split()).exit_code == 130
    assert contents() == before
    monkeypatch.delattr("roundel.files.open")
    with room_for(200):
        error = CliRunner().invoke(app, line.split()).exception
    assert isinstance(error, roundel.FileError)
    assert str(error).count("cannot write") == str(error).count("File too large") == 1
    assert contents() == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt, PermissionError])
def test_several_files_change_together_whichever_renaming_fails(failure, monkeypatch):
    """Windows refuses to rename a file that is open or mapped."""
    rename, files = os.replace, {"d.txt": [b"1"], "deep/er/b": [b"2"], "a.part": [b"3", b"4"]}
    Path("d.txt").chmod(0o640)
    before = contents()
    for failing in range(6):

        def replace(source, target, left=count(failing, -1)):  # noqa: B008
            is_last = next(left) == 0
            if failure is KeyboardInterrupt or not is_last:
                rename(source, target)
            if is_last:
                raise failure

        monkeypatch.setattr(os, "replace", replace)
        if failing < 5:
            with pytest.raises((KeyboardInterrupt, roundel.FileError)):
                write_files(".", files)
            assert contents() == before
    write_files(".", files)
    changed = {str(p): new for p, new in contents().items() if new and before.get(p) != new}
    assert changed == {"d.txt": b"1", "deep/er/b": b"2", "a.part": b"34"}
    assert Path("d.txt").stat().st_mode & 0o777 == 0o640


def test_packing_again_drops_the_earlier_models():
    roundel.pack("m.circle", "out")
    roundel.pack(perceptron(), "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["metadata", "model.circle"]


@pytest.mark.parametrize("source", ["columns.npy", (row for row in np.zeros((99, 4), "f"))])
def test_samples_that_find_no_temporary_room(source):
    np.save("columns.npy", np.zeros((99, 4), np.float32, order="F"))
    with room_for(200), pytest.raises(roundel.FileError, match=r"File too large.*TMPDIR"):
        roundel.calibrate("m.circle", source)
