"""Checkpoints become models that compute what an independent Llama does, or are refused."""

import json
import sys
import zlib
from dataclasses import replace
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import roundel
from roundel.llm import hub, metadata
from roundel.llm.metadata import LanguageMetadata
from tests.support.models.llama import END, TEMPLATE, inputs_for, tiny_llama

TOKENS = list(b"Rotary positions")
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "untied, with biases": {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    "bfloat16 in shards, llama3": {
        "dtype": ml_dtypes.bfloat16,
        "shards": 3,
        "rope_scaling": LLAMA3,
    },
    "mistral, float16, linear": {
        "model_type": "mistral",
        "sliding_window": 5,
        "dtype": np.float16,
        "rope_scaling": {"rope_type": "linear", "factor": 4},
    },
    "qwen2, odd sizes": {"model_type": "qwen2", "hidden_size": 40, "num_key_value_heads": 4},
    "qwen3, with a window in its second layer": {
        "model_type": "qwen3",
        "head_dim": 24,
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
}


def small(folder, **changes):
    return tiny_llama(folder, **{"num_hidden_layers": 1, **changes})


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_computes(session, llama, cuts=(0, 9, 10, 16)):
    pieces = [session.run(*inputs_for(TOKENS[a:b], a))[0][0] for a, b in pairwise(cuts)]
    np.testing.assert_allclose(np.concatenate(pieces), llama.logits(TOKENS), atol=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return small(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(llama):
    return roundel.convert(llama.folder, context=16)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_computes_its_logits(tmp_path, variant):
    llama = small(tmp_path, **VARIANTS[variant])
    assert_computes(roundel.Session(roundel.convert(tmp_path), engine="reference"), llama, (0, 16))


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_saved_model_carries_its_cache_from_run_to_run(tmp_path, llama, model, engine):
    model.save(tmp_path / "llama.circle")
    session = roundel.Session(tmp_path / "llama.circle", engine=engine)
    assert [port.name for port in session.inputs] == ["tokens", "positions", "wanted"]
    assert_computes(session, llama)
    (logits,) = session.run(*inputs_for(TOKENS[:9], wanted=[8, 2]))
    np.testing.assert_allclose(logits[0], llama.logits(TOKENS)[[8, 2]], atol=1e-4)
    with pytest.raises(roundel.InputError, match="checked_positions"):
        session.run(*inputs_for([1], 16))


def test_rotary_settings_are_read_in_their_newer_form(tmp_path):
    llama = small(tmp_path, rope_scaling=LLAMA3)
    newer = LLAMA3 | {"rope_theta": llama.config["rope_theta"]}
    edit(tmp_path / "config.json", rope_scaling=None, rope_theta=None, rope_parameters=newer)
    assert_computes(roundel.Session(roundel.convert(tmp_path), engine="reference"), llama, (0, 16))


@pytest.mark.parametrize(("factor", "shared"), [(None, True), (1, True), (2, False)])
def test_tied_embeddings_are_one_tensor_unless_the_stored_head_differs(tmp_path, factor, shared):
    weights = small(tmp_path).weights
    if factor:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * factor
        save_file(weights, tmp_path / "model.safetensors")
    nodes = {n.outputs[0].name: n for n in roundel.convert(tmp_path)._ir.main.nodes if n.outputs}
    assert (nodes["logits"].inputs[1] is nodes["embedded"].inputs[0]) == shared


def test_the_tokenizer_survives_every_rewrite(tmp_path, model):
    language = LanguageMetadata.read(model._ir.metadata)
    assert language.context == 16
    assert (language.stop_tokens, language.chat_template) == ((END,), TEMPLATE)
    assert language.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    roundel.optimize(model).save(tmp_path / "optimized.tflite")
    roundel.quantize(model, to="q8_0").save(tmp_path / "quantized.circle")
    for path in tmp_path.iterdir():
        assert LanguageMetadata.read(roundel.load(path)._ir.metadata) == language


def test_settings_are_found_wherever_checkpoints_keep_them(tmp_path):
    def language():
        return LanguageMetadata.read(roundel.convert(tmp_path)._ir.metadata)

    listed = [{"name": "tools", "template": "no"}, {"name": "default", "template": "listed"}]
    small(tmp_path, template=listed, model_type="mistral", sliding_window=24)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}', "utf-8-sig")
    found = language()
    assert (found.chat_template, found.stop_tokens, found.context) == ("listed", (3, 4, END), 160)
    (tmp_path / "chat_template.jinja").write_text("its own file")
    assert language().chat_template == "its own file"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported.*llama, mistral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "axial"}}, "scaling 'axial' is not supported"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": "64"}, "hidden_size is '64', but must be a whole number"),
        ({"num_key_value_heads": 3}, "a divisor of the 4"),
        ({"head_dim": 15}, "even number"),
        ({"num_hidden_layers": 10**6}, "at most 1024"),
        ({"vocab_size": 2**30}, "over the limit"),
        ({"intermediate_size": 128}, r"shape \[96, 64\], but config.json implies \[128, 64\]"),
        ({"tie_word_embeddings": False}, "no tensor 'lm_head.weight'"),
        ({"mlp_bias": False}, "no place for tensor 'model.layers.0.mlp.*bias' and 2 more"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, changes, message):
    small(tmp_path, mlp_bias=True)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.convert(tmp_path, tmp_path / "out.circle")
    assert not (tmp_path / "out.circle").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json: it is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "tokenizer cannot be read"),
        ("model-1.safetensors", None, "has no model-1.safetensors"),
        ("model-1.safetensors", b"version https://git-lfs", "cannot read model-1.safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b.safetensors"}}', "beside"),
        ("tokenizer_config.json", rb'{"eos_token": "\ud800"}', "config.json: .* no character"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 2147483647}}}', "passes the limit"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    small(tmp_path, shards=2)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.convert(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    small(tmp_path, dtype=np.int8)
    with pytest.raises(roundel.UnsupportedError, match="is I8"):
        roundel.convert(tmp_path)


def test_a_context_that_cannot_be_honoured_is_refused(tmp_path, llama, model):
    model.save(tmp_path / "llama.circle")
    for source, context, message in [
        (llama.folder, 161, "made for at most 160"),
        (llama.folder, 0, "from 1 up"),
        (tmp_path / "llama.circle", 8, "when a checkpoint is converted"),
    ]:
        with pytest.raises(roundel.OptionError, match=message):
            roundel.convert(source, context=context)


def test_weights_are_only_fetched_for_a_supported_architecture(tmp_path, monkeypatch):
    import huggingface_hub

    fetched = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **_: fetched.append(a))
    small(tmp_path, model_type="gemma")
    with pytest.raises(roundel.UnsupportedError, match=r"^owner/model: the architecture 'gemma'"):
        roundel.convert("owner/model")
    assert not fetched
    small(tmp_path)
    roundel.convert("owner/model")
    assert fetched == [("owner/model", "model.safetensors")]

    def offline(*_, **__):
        raise ConnectionError("no\nnetwork")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(roundel.FileError, match=r"no such file or folder.*no network"):
        roundel.convert("owner/model")


def test_a_mistyped_path_is_no_name_on_the_hub():
    assert hub.is_name("Qwen/Qwen2.5-0.5B")
    assert not any(map(hub.is_name, ["models/kws.tflite", "./a", "/a/b", "a/b/c", "kws"]))


def test_a_missing_package_names_its_extra(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(roundel.UnsupportedError, match=r"safetensors.*\[llm].*pip install"):
        roundel.convert(llama.folder)


@pytest.mark.parametrize(
    ("entry", "content", "message"),
    [
        ("roundel.language", b'{"version": 3}', "version 3.*upgrade"),
        ("roundel.language", b'{"version": 1}', "context is missing"),
        ("roundel.language", b"\xff", "not valid JSON"),
        ("roundel.tokenizer", b"plain", "tokenizer is damaged"),
        ("roundel.tokenizer", zlib.compress(b" " * 100_000), "over the limit"),
    ],
    ids=range(5),
)
def test_damaged_metadata_is_refused(model, monkeypatch, entry, content, message):
    monkeypatch.setattr(metadata, "MAX_TOKENIZER_BYTES", 50_000)
    entries = tuple((dict(model._ir.metadata) | {entry: content}).items())
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.LanguageModel(roundel.Model(replace(model._ir, metadata=entries)))
