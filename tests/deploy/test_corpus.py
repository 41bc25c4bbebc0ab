"""Real models run from C, on this CPU and on QEMU's, with the integers of a Session.

Two run whenever there is a corpus, and all if ROUNDEL_PACKAGES is `all`. That may instead be a
pattern of the models' paths within the corpus.
"""

import os
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.ir import DType
from tests.support.engines import assert_agree

#: The platform of each CPU, and the one instruction set that it would pick.
_CPUS = {
    None: (None, "host"),
    "Haswell": ("x86_64-linux", "avx2"),
    "cortex-a53": ("aarch64-linux", "neon"),
    "max": ("aarch64-linux", "neon-i8mm"),
    "cortex-a15": ("armv7-linux", "armv7-neon"),
}


def _models():
    corpus, wanted = os.environ.get("ROUNDEL_CORPUS"), os.environ.get("ROUNDEL_PACKAGES")
    if not corpus or not wanted:
        return ["models/ad01_int8.tflite", "exported/dynamic_seq.onnx"]
    patterns = ["models/*.tflite", "exported/*.onnx"] if wanted == "all" else [wanted]
    paths = (path for pattern in patterns for path in sorted(Path(corpus).glob(pattern)))
    return [path.relative_to(corpus).as_posix() for path in paths]


def _inputs(path, ports):
    """Returns the first two sets of inputs that are stored beside a model."""
    stored = np.load(path.with_suffix(".npz"))
    names = ([f"in{number}_{index}" for index in range(len(ports))] for number in count())
    sets = takewhile(lambda keys: keys[0] in stored, names)
    return [[stored[key] for key in keys] for keys in sets][:2]


@pytest.mark.parametrize("name", _models())
def test_a_model_runs_from_c_on_each_cpu(corpus, start, tmp_path, name):
    model = roundel.load(corpus / name)
    if any(port.dtype is DType.STRING for port in model.inputs):
        pytest.skip("a package cannot take strings")
    session, sets = roundel.Session(corpus / name), _inputs(corpus / name, model.inputs)
    expected = [session.run(*inputs) for inputs in sets]
    assert expected
    for cpu, (platform, target) in _CPUS.items():
        package = roundel.compile(
            model, tmp_path / "p", platform=platform, target=target, threads=1
        )
        with start(cpu) as api:
            api.open(package)
            for inputs, outputs in zip(sets, expected, strict=True):
                assert_agree(api.run(*inputs), outputs, f"on {cpu or 'this CPU'}")
