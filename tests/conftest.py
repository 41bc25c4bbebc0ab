import gc
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from roundel.analysis.peers import turn_off_telemetry

turn_off_telemetry()

# The same examples on every run, and no shrinking, since each attempt is a compile.
# `--hypothesis-profile=thorough` searches afresh and for longer, and shrinks what it finds.
_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "thorough", max_examples=400, derandomize=False, phases=list(Phase), **_PATIENT
)
settings.register_profile(
    "quick", max_examples=16, derandomize=True, phases=[Phase.generate], **_PATIENT
)
settings.load_profile("quick")


def pytest_collection_finish():
    # Otherwise the collector keeps walking every module and test, for a twentieth of the run.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(scope="session", autouse=True)
def _private_code_cache(tmp_path_factory):
    """One for the whole run: the folder of each worker lies in that of the run."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_CACHE_DIR", str(folder / "code-cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _verified_llvm_modules():
    from roundel.runtime.codegen import jit

    jit.VERIFIES_MODULES = True


@pytest.fixture
def code_cache(tmp_path, monkeypatch):
    """An empty code cache for one test."""
    monkeypatch.setenv("ROUNDEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(code_cache, monkeypatch):
    """A list that grows by one each time that machine code is generated."""
    from roundel.runtime.codegen import build

    sources, compile_objects = [], build.compile_objects

    def counting(modules, *arguments):
        sources.append("\n".join(print_module() for print_module in modules))
        return compile_objects(modules, *arguments)

    monkeypatch.setattr(build, "compile_objects", counting)
    return sources


@pytest.fixture(scope="session")
def corpus():
    if "ROUNDEL_CORPUS" not in os.environ:
        pytest.skip("ROUNDEL_CORPUS does not name the corpus")
    return Path(os.environ["ROUNDEL_CORPUS"]).resolve(strict=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def desk(tmp_path, monkeypatch, capfd):
    """A folder with a model and the doubles that ONE's commands need."""
    from tests.support.onecc import Desk

    return Desk(tmp_path, monkeypatch, capfd)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line in a folder that holds `model.tflite` and its input, `x.npy`."""
    from tests.support.cli import command_runner

    return command_runner(tmp_path, monkeypatch, capfd)
