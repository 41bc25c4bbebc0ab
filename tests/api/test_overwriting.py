"""A model does not change when its file does, and the code cache holds only what its keys say."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import roundel
from roundel.formats import content
from roundel.formats.content import read_content
from roundel.runtime.code_cache import cache
from tests.support.models.llama import tiny_llama
from tests.support.models.onnx_models import with_external_data
from tests.support.recipes import DENSE

X = np.float32([[0, 1, 0]])


@pytest.fixture(autouse=True)
def _map_every_file(monkeypatch):
    monkeypatch.setattr(content, "MAP_FROM_BYTES", 1)


def dense(path, weight):
    path.with_suffix(".recipe").write_text(DENSE.replace('"2"', f'"{weight}"'))
    roundel.load(path.with_suffix(".recipe")).save(path)
    return path


def overwrite(path, data):
    """In place, as cp does."""
    with path.open("r+b") as file:
        file.truncate()
        file.write(data)


@pytest.mark.usefixtures("code_cache")
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_sessions_and_models_outlive_their_file(tmp_path, truncated, packed):
    old, new = dense(tmp_path / "old.circle", 2), dense(tmp_path / "new.circle", 7)
    if packed:
        for path in (old, new):
            roundel.pack(path, path.with_suffix(".zip"))
        old, new = old.with_suffix(".zip"), new.with_suffix(".zip")
    live = shutil.copy(old, tmp_path / f"live{old.suffix}")
    model, reference = roundel.load(live), roundel.Session(live, engine="reference")
    overwrite(live, b"" if truncated else new.read_bytes())
    model.save(tmp_path / "saved.circle")
    # The second of these fills the cache entry that the third reads.
    for source in (tmp_path / "saved.circle", model, old):
        assert roundel.Session(source).run(X)[0][0, 0] == 2
    assert reference.run(X)[0][0, 0] == 2


@pytest.mark.usefixtures("code_cache")
@pytest.mark.parametrize("data", [b"", bytes(20)])
def test_a_model_outlives_its_external_data(tmp_path, data):
    path = with_external_data(tmp_path, "w.bin")
    np.arange(5, dtype=np.float32).tofile(tmp_path / "w.bin")
    model = roundel.load(path)
    overwrite(tmp_path / "w.bin", data)
    assert roundel.Session(model).run(np.ones(4, np.float32))[0].tolist() == [1, 2, 3, 4]


def test_a_language_model_outlives_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "MAP_FROM_BYTES", 1 << 30)
    path = tmp_path / "llama.circle"
    roundel.convert(tiny_llama(tmp_path, tie_word_embeddings=False).folder, path)
    model = roundel.LanguageModel(path, engine="reference")
    expected = model.generate("Once", raw=True, max_tokens=4).text
    overwrite(path, b"")
    assert expected
    assert model.generate("Once", raw=True, max_tokens=4).text == expected


@pytest.mark.parametrize("lacking", [None, "copy_file_range", "SEEK_DATA", "room"])
def test_a_sparse_file_is_read_whole_by_any_means(tmp_path, monkeypatch, lacking, rng):
    with (path := tmp_path / "sparse").open("wb") as file:
        for start in (70_000, 1 << 20):
            file.seek(start)
            file.write(rng.bytes(1_500_000 if start > 70_000 else 99))
        file.truncate(3 << 20)
    if lacking == "room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    elif lacking:
        monkeypatch.delattr(os, lacking, raising=False)
    read = read_content(path)
    assert isinstance(read, bytes) == (lacking == "room")
    assert bytes(read) == path.read_bytes()


def test_a_file_that_changes_as_it_is_read_is_refused(tmp_path, monkeypatch):
    path, snapshot = dense(tmp_path / "m.circle", 2), content.mapped_snapshot

    def truncated_meanwhile(file, size):
        os.truncate(path, size // 2)
        return snapshot(file, size)

    monkeypatch.setattr(content, "mapped_snapshot", truncated_meanwhile)
    with pytest.raises(roundel.FileError, match=r"m\.circle changed while it was being read"):
        roundel.Session(path)


def test_nothing_is_cached_once_roundel_has_been_upgraded(code_cache, monkeypatch):
    before, after = cache.make_key("before"), cache.make_key("after")
    cache.store(before, [b"code"])
    monkeypatch.setattr(cache, "_installation", lambda: "another")
    cache.store(after, [b"code"])
    assert (cache.load(before), cache.load(after)) == ([b"code"], None)
