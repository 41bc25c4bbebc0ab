"""Constants that a FlatBuffer cannot hold go after it, and are not copied on the way in or out."""

import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from circle_schema import circle

import roundel
from roundel.formats.source import ModelFile
from roundel.ir import Graph, Model, Tensor
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.models.networks import small_classifier
from tests.support.recipes import DENSE
from tests.support.sketch import F32


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr("roundel.formats.flatbuffer.buffer_layout.MAX_FLATBUFFER_BYTES", 6000)
    monkeypatch.setattr("roundel.formats.content.MAP_FROM_BYTES", 6000)


def external_places(path):
    buffers = circle.Model.ModelT.InitFromPackedBuf(path.read_bytes(), 0).buffers
    return [buffer.offset for buffer in buffers if buffer.offset]


@pytest.mark.usefixtures("low_limits")
def test_other_engines_run_a_model_with_external_buffers(tmp_path):
    model, inputs = small_classifier(F32)
    model = replace(model, metadata=(("note", b"inside"),), attachments=(("labels", b"cat"),))
    expected = interpret(model, inputs)
    for path in (tmp_path / "m.tflite", tmp_path / "m.circle"):
        roundel.Model(model).save(path)
        places = external_places(path)
        assert len(places) == sum(tensor.data is not None for tensor in model.main.tensors)
        assert not any(place % 16 for place in places)
        assert_agree(roundel.Session(path).run(*inputs), expected)
        loaded = ModelFile(path).model
        assert (loaded.metadata, loaded.attachments) == (model.metadata, model.attachments)
    assert_agree(litert_reference((tmp_path / "m.tflite").read_bytes(), inputs), expected)


def test_ext_offset_asks_for_external_buffers_and_conversion_keeps_them(tmp_path):
    for asked in (False, True):
        (tmp_path / "a.recipe").write_text(f"{DENSE} ext_offset: {asked}")
        for old, new in pairwise(["a.recipe", "b.tflite", "c.recipe", "d.circle"]):
            roundel.load(tmp_path / old).save(tmp_path / new)
        assert len(external_places(tmp_path / "d.circle")) == asked


@pytest.mark.parametrize("external", [False, True])
def test_no_step_copies_the_constants(tmp_path, monkeypatch, external):
    size = 32 << 20
    monkeypatch.setattr("roundel.formats.content.MAP_FROM_BYTES", size)
    if external:
        monkeypatch.setattr("roundel.formats.flatbuffer.buffer_layout.MAX_FLATBUFFER_BYTES", size)
    values = np.arange(size // 4, dtype=np.int32)
    constant = Tensor.constant("large", values)
    model = Model((Graph((), (constant,), ()),), attachments=(("labels", b"cat"),))
    tracemalloc.start()
    try:
        roundel.Model(model).save(tmp_path / "a.circle")
        roundel.load(tmp_path / "a.circle").save(tmp_path / "b.tflite")
        roundel.pack(tmp_path / "b.tflite", tmp_path / "folder")
        roundel.pack(tmp_path / "folder", tmp_path / "c.zip")
        file = ModelFile(tmp_path / "c.zip")
        _, (loaded,) = file.digest, file.model.main.outputs
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4
    assert ModelFile(tmp_path / "b.tflite").external_buffers == external
    assert np.array_equal(loaded.value, values)
    assert (loaded.data.ctypes.data % 16, file.model.attachments) == (0, model.attachments)


@pytest.mark.usefixtures("low_limits")
def test_damage_to_a_mapped_model_in_an_archive_is_noticed(tmp_path):
    constant = Tensor.constant("large", np.full(20_000, 7, np.uint8))
    roundel.pack(roundel.Model(Model((Graph((), (constant,), ()),))), path := tmp_path / "m.zip")
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(b"\7" * 100) + 15_000] = 8
    path.write_bytes(damaged)
    with pytest.raises(roundel.FileError, match="damaged: Bad CRC"):
        roundel.load(path)
