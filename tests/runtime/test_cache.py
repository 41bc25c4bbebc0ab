"""Whatever happens to the code cache, sessions open and give the right answer."""

import os
import subprocess
import sys

import numpy as np
import pytest

import roundel
from roundel.runtime import host
from roundel.runtime.code_cache import cache
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier

FEATURES = host.features()


@pytest.fixture
def check(tmp_path):
    """Saves a model under one fixed name, opens it, and checks its answer."""

    def open_and_check(seed=0, **options):
        model, inputs = small_classifier(seed=seed)
        roundel.Model(model).save(tmp_path / "model.tflite")
        session = roundel.Session(tmp_path / "model.tflite", **options)
        for batch in (inputs, [np.concatenate(inputs * 3)]):
            assert_agree(session.run(*batch), interpret(model, batch))

    return open_and_check


def test_a_second_session_compiles_nothing(check, compiles, code_cache):
    check()
    check()
    assert len(compiles) == 1
    (entry,) = code_cache.glob("*.program")
    assert (code_cache.stat().st_mode | entry.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:20],
        lambda content: content[: len(content) // 2],
        lambda content: content + b"\0",
        lambda content: bytes(len(content)),
        lambda content: content[:3000] + bytes([content[3000] ^ 1]) + content[3001:],
        lambda content: content[:-1] + bytes([content[-1] ^ 128]),
    ],
)
def test_a_damaged_entry_is_replaced(check, compiles, code_cache, damage):
    check()
    (entry,) = code_cache.glob("*.program")
    entry.write_bytes(damage(entry.read_bytes()))
    check()
    check()
    assert len(compiles) == 2


def test_new_weights_under_the_same_name_are_noticed(check, compiles):
    check(seed=0)
    check(seed=1)
    assert len(compiles) == 2


def test_models_made_in_memory_are_told_apart(compiles):
    for seed in (0, 1, 0):
        model, inputs = small_classifier(seed=seed)
        assert_agree(roundel.Session(roundel.Model(model)).run(*inputs), interpret(model, inputs))
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_ignored(check, code_cache):
    check(seed=0)
    check(seed=1)
    first, second = code_cache.glob("*.program")
    second.write_bytes(first.read_bytes())
    check(seed=0)
    check(seed=1)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("roundel.runtime.host.features", lambda: FEATURES | {"another"}),
        ("roundel.runtime.code_cache.cache._source_digest", lambda: "another release"),
        ("llvmlite.__version__", "another"),
    ],
)
def test_entries_of_another_cpu_or_release_are_not_used(check, compiles, monkeypatch, name, other):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(name, other)
        check()
    check()
    assert len(compiles) == 2


def test_an_entry_that_others_could_write_is_not_trusted(check, compiles, code_cache):
    check()
    next(code_cache.glob("*.program")).chmod(0o666)
    check()
    assert len(compiles) == 2


@pytest.mark.parametrize("obstacle", [os.mkdir, os.mkfifo])
def test_something_else_in_an_entrys_place(check, code_cache, obstacle):
    check()
    (entry,) = code_cache.glob("*.program")
    entry.unlink()
    obstacle(entry)
    check()


def test_a_cache_that_cannot_be_created(check, code_cache):
    code_cache.write_text("a file")
    check()
    assert code_cache.read_text() == "a file"


def test_a_full_disk_leaves_nothing_behind(check, code_cache, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "_checksum", full)
    check()
    assert not [path for path in code_cache.rglob("*") if path.is_file()]


def test_the_entries_used_longest_ago_are_dropped(code_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.store(key, [bytes(1000)])
        os.utime(code_cache / f"{key}.program", (age, age))
    assert cache.load("a")
    cache.store("d", [bytes(1000)])
    assert sorted(path.stem for path in code_cache.iterdir()) == ["a", "c", "d"]


def _python(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True
    )


def test_processes_that_race_to_fill_and_empty_the_cache(tmp_path, code_cache):
    model, (x,) = small_classifier()
    roundel.Model(model).save(tmp_path / "model.circle")
    np.save(tmp_path / "x.npy", x)
    code = """if True:
        import shutil, sys, numpy, roundel
        for turn in range(4):
            print(roundel.Session(sys.argv[1]).run(numpy.load(sys.argv[2]))[0].tolist())
            if turn % 2:
                shutil.rmtree(sys.argv[3], ignore_errors=True)
    """
    racers = [
        _python(code, tmp_path / "model.circle", tmp_path / "x.npy", code_cache) for _ in range(3)
    ]
    for racer in racers:
        assert racer.communicate(timeout=120)[0] == f"{interpret(model, [x])[0].tolist()}\n" * 4
        assert racer.returncode == 0


def test_a_cached_model_opens_without_the_reader_or_the_compiler(check, tmp_path):
    check()
    code = "import sys, roundel; roundel.Session(sys.argv[1]); print(*sys.modules)"
    modules = set(_python(code, tmp_path / "model.tflite").communicate(timeout=60)[0].split())
    assert "roundel.runtime.executable" in modules
    assert not modules & {"circle_schema", "roundel.kernels", "roundel.ops"}


def test_the_source_is_hashed_again_only_when_it_changes(code_cache, tmp_path, monkeypatch):
    (module := tmp_path / "module.py").write_text("a = 1")
    monkeypatch.setattr(cache, "_source_files", lambda _: [str(module)])
    monkeypatch.setattr("roundel.formats.identity.SETTLED_NANOSECONDS", 0)
    digest, opened = cache._source_digest.__wrapped__, []

    def counting_open(path, *arguments, **options):
        opened.append(path)
        return open(path, *arguments, **options)  # noqa: PTH123

    monkeypatch.setattr(cache, "open", counting_open, raising=False)
    assert (first := digest()) == digest()
    assert opened.count(str(module)) == 1
    module.write_text("a = 22")
    assert digest() != first
