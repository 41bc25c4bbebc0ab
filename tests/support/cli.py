"""Runs the `roundel` command in this process, for the `cli` fixture."""

import json
import sys
from typing import NamedTuple

import numpy as np
import pytest

import roundel
from roundel.cli.main import main
from tests.support.models.networks import small_classifier

MODEL, (X,) = small_classifier()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def command_runner(tmp_path, monkeypatch, capfd):
    """Returns a function that runs a command line beside `model.tflite` and its input, `x.npy`."""
    monkeypatch.chdir(tmp_path)
    roundel.Model(MODEL).save("model.tflite")
    np.save("x.npy", X)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["roundel", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capfd.readouterr())

    return run
