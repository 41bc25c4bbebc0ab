"""Weights and models are mapped from the code cache, which may suffer anything meanwhile."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.formats import identity, source
from roundel.ir import DType, Model
from roundel.ops.core.builder import GraphBuilder
from roundel.runtime.code_cache import blobs, cache, leases
from roundel.runtime.session import Session
from tests.support.models.onnx_models import with_external_data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")

#: Wide enough for a megabyte of weights, even if they are packed in 16 bits.
WIDTH = 800
X = np.ones((1, WIDTH), np.float32)


@pytest.fixture(autouse=True)
def _files_settle_at_once(monkeypatch, code_cache):
    monkeypatch.setattr(identity, "SETTLED_NANOSECONDS", 0)


def save(path, weight):
    """Saves a model of over a megabyte, whose outputs for X are `weight` times WIDTH."""
    builder = GraphBuilder()
    x = builder.input(DType.FLOAT32, X.shape)
    y = builder.add("FULLY_CONNECTED", x, np.full((WIDTH, WIDTH), weight, np.float32))
    roundel.Model(Model((builder.graph(y),))).save(path)
    return path


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model.circle", 2)


def weight_of(session):
    (value,) = set(session.run(X)[0].flat)
    return value / WIDTH


def mapped_files(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines if str(folder) in line]


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=120, check=True
    ).stdout


def overwrite(path, content):
    """Writes in place, and puts the file's time back."""
    status = path.stat()
    # The next tick of the clock that stamps files.
    time.sleep(0.02)
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGES = [
    lambda path: os.truncate(path, 0),
    lambda path: os.truncate(path, 5000),
    lambda path: overwrite(path, bytes(path.stat().st_size // 2)),
    lambda path: path.unlink() or path.write_bytes(b"another"),
    Path.unlink,
]


def test_programs_with_equal_weights_share_one_mapping(model, code_cache, compiles):
    sessions = [roundel.Session(model, float_io=choice) for choice in (False, True, False)]
    assert [weight_of(session) for session in sessions] == [2, 2, 2]
    assert len(compiles) == 2
    # The weights, and the copy of the model.
    assert len(files := list(map(str, code_cache.glob("*.blob")))) == 2
    assert sorted(mapped_files(code_cache)) == sorted(files)


def test_a_hit_neither_reads_nor_hashes(model, monkeypatch):
    roundel.Session(model)
    cache.mapped_blobs.clear()
    reads = counting(monkeypatch, source, "read_whole_file")
    hashes = counting(monkeypatch, blobs, "_hash")
    assert weight_of(roundel.Session(model)) == 2
    assert (reads, hashes) == ([], [])


def test_a_hit_imports_no_compiler(model, tmp_path):
    external = with_external_data(tmp_path, "w.bin")
    np.arange(5, dtype=np.float32).tofile(tmp_path / "w.bin")
    time.sleep(0.2)
    code = """if True:
        import sys, numpy, roundel
        from roundel.runtime.thread_pool import pool_addresses
        for path in sys.argv[1:]:
            session = roundel.Session(path, threads=2)
            session.run(numpy.ones(session.inputs[0].shape, "float32"))
        pool_addresses()
        print(*sys.modules)
    """
    first, second = (set(python(code, model, external).split()) for _ in range(2))
    heavy = {"llvmlite.binding", "google.protobuf", "roundel.lang", "roundel.ops"}
    assert heavy <= first
    assert not second & {*heavy, "onnx", "roundel.kernels"}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_a_miss_and_spares_running_sessions(model, code_cache, compiles, damage):
    sessions = [roundel.Session(model) for _ in range(2)]
    for path in code_cache.glob("*.blob"):
        damage(path)
    assert [weight_of(session) for session in sessions] == [2, 2]
    assert [weight_of(roundel.Session(model)) for _ in range(2)] == [2, 2]
    assert len(compiles) == 2
    # Pickling needs the graph, which the second session has only in the damaged copy.
    assert weight_of(pickle.loads(pickle.dumps(sessions[1]))) == 2


def test_a_forked_child_is_spared_too(model, code_cache):
    roundel.Session(model)
    code = """if True:
        import os, pathlib, sys, numpy, roundel
        session = roundel.Session(sys.argv[1])
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        for path in pathlib.Path(sys.argv[2]).rglob("*.*"):
            os.truncate(path, 0)
        print(session.run(numpy.ones(session.inputs[0].shape, "float32"))[0].max())
    """
    assert json.loads(python(code, model, code_cache)) == 2 * WIDTH


def test_without_leases_the_weights_are_read(model, code_cache, compiles, monkeypatch):
    monkeypatch.setattr(leases, "AVAILABLE", False)
    sessions = [roundel.Session(model) for _ in range(2)]
    assert not mapped_files(code_cache)
    (weights,) = code_cache.glob("*.blob")
    overwrite(weights, bytes(9000))
    assert [weight_of(session) for session in (*sessions, roundel.Session(model))] == [2, 2, 2]
    assert len(compiles) == 2


def test_a_model_overwritten_in_place_is_noticed_and_outlived(model, tmp_path, code_cache):
    roundel.Session(model)
    session = roundel.Session(model)
    overwrite(model, save(tmp_path / "new.circle", 7).read_bytes())
    assert weight_of(roundel.Session(model)) == 7
    model.unlink()
    shutil.rmtree(code_cache)
    assert weight_of(pickle.loads(pickle.dumps(session))) == 2


def test_changed_external_data_is_noticed_and_outlived(tmp_path):
    path, x = with_external_data(tmp_path, "w.bin"), np.ones(4, np.float32)
    np.arange(5, dtype=np.float32).tofile(tmp_path / "w.bin")
    roundel.Session(path)
    session = roundel.Session(path)
    overwrite(tmp_path / "w.bin", bytes(20))
    assert roundel.Session(path).run(x)[0].tolist() == [0, 0, 0, 0]
    assert pickle.loads(pickle.dumps(session)).run(x)[0].tolist() == [1, 2, 3, 4]


def test_a_file_that_has_just_changed_is_read_again(model, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_NANOSECONDS", 10**12)
    reads = counting(monkeypatch, source, "read_whole_file")
    assert [weight_of(roundel.Session(model)) for _ in range(2)] == [2, 2]
    assert len(reads) == 2


def test_writes_through_a_mapping_are_noticed(model):
    content = np.memmap(model, np.float32)
    places = content == 2
    for weight in (3, 4):
        content[places] = weight
        assert weight_of(roundel.Session(model)) == weight


def test_eviction_spares_what_is_mapped_and_what_is_not_ours(model, code_cache, monkeypatch):
    unused, session = blobs.store([bytes(50_000)])[0], roundel.Session(model)
    (code_cache / "notes.memo").write_bytes(bytes(50_000))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 40_000)
    cache.trim()
    names = {path.stem for path in code_cache.glob("*.blob")}
    assert len(names) == 2
    assert unused not in names
    assert (code_cache / "notes.memo").exists()
    assert weight_of(session) == 2


def test_the_first_session_lets_go_of_the_bytes_that_it_read(model):
    file = source.ModelFile(model)
    Session(file)
    assert file.content.obj in cache.mapped_blobs.values()
    assert file.content == model.read_bytes()
