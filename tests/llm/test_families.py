"""Each family computes what `transformers` does, and is quantized as it is converted."""

import gc
import tracemalloc
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Tensor
from roundel.lang.targets import TARGETS
from roundel.llm import layer_probe, weights
from roundel.llm.conversion import convert_source
from roundel.llm.kv_cache import with_int8_kv_cache
from roundel.llm.sources.hugging_face import HuggingFaceSource
from roundel.ops.core.linking import link
from roundel.quantization.weight_only.ggml import encode_blocks
from roundel.runtime.session import Session
from tests.support.engines import assert_agree
from tests.support.models.families import (
    CASES,
    CONTEXTS,
    LOGIT_INDICES,
    TOKENS,
    recorded,
    write_checkpoint,
)
from tests.support.models.llama import inputs_for


def checkpoint(folder, case, **changes):
    return write_checkpoint(folder, CASES[case] | changes, recorded(case)[0])


def logits_of(session, cuts=(0, 9, 10, 11, 27, 28)):
    runs = (session.run(*inputs_for(TOKENS[a:b], a))[0][0] for a, b in pairwise(cuts))
    return np.concatenate(list(runs))


def assert_matches_record(folder, case):
    model = roundel.convert(folder, context=CONTEXTS.get(case))
    logits = logits_of(roundel.Session(model, engine="reference"))
    np.testing.assert_allclose(logits[LOGIT_INDICES], recorded(case)[1], atol=5e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_prompt_and_cached_decoding_match_transformers(tmp_path, case):
    assert_matches_record(checkpoint(tmp_path, case), case)


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("mistral", "model.", ""),
        ("mistral", "", "_orig_mod."),
        ("gpt2", "transformer.", ""),
        ("gpt2", "transformer.wte.", "lm_head."),
        ("gemma3, with images", "language_model.model.", "model.language_model."),
    ],
)
def test_tensors_are_found_under_other_names(tmp_path, case, old, new):
    original = recorded(case)[0]
    tensors = {name.replace(old, new, 1): value for name, value in original.items()}
    assert tensors.keys() != original.keys()
    tensors["h.0.attn.bias"] = np.ones((1, 1, 2, 2), bool)
    assert_matches_record(write_checkpoint(tmp_path, CASES[case], tensors), case)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3", {"layer_types": ["conv", "conv"]}, "layer_types is .* full_attention or slid"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
        ("gpt2", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("gpt2", {"n_head": 0}, "n_head is 0"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor is .* a list of 4 numbers"),
        ("phi3", {"partial_rotary_factor": 2}, "32 of a head's 16 values"),
        ("smollm3", {"no_rope_layers": [1]}, r"no_rope_layers is \[1]"),
        ("mistral", {"rope_parameters": {"full_attention": {}}}, "no settings for 'full_att"),
        ("mistral", {"architectures": ["BitnetForCausalLM"]}, "BitnetForCausalLM"),
        ("lfm2", {"full_attn_idxs": 1}, "full_attn_idxs is 1"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, case, changes, message):
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.convert(checkpoint(tmp_path, case, **changes))


@pytest.mark.parametrize(("case", "to"), [("phi3", "q4_0"), ("gpt2", "q4_0"), ("lfm2", "q8_0")])
def test_converting_in_bands_gives_the_weights_that_quantizing_does(
    tmp_path, monkeypatch, case, to
):
    def constants(model):
        tensors = model._ir.main.tensors
        return {t.name: (t.dtype, t.data.tobytes()) for t in tensors if t.data is not None}

    options, reported = {"to": to, "kv_cache": "float32"}, []
    expected = constants(roundel.quantize(roundel.convert(checkpoint(tmp_path, case)), **options))
    monkeypatch.setattr(weights, "_BAND_WEIGHTS", 1500)
    monkeypatch.setattr(weights, "_CACHED_BLOCKS", 30)
    assert constants(roundel.convert(tmp_path, progress=reported.append, **options)) == expected
    assert DType.GGML_Q8_0 in {dtype for dtype, _ in expected.values()}
    assert len(set(reported)) > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "bcq4"}, "convert it first"),
        ({"to": "int8"}, "q4_0.*q8_0"),
        ({"kv_cache": "int8"}, "for quantized models"),
        ({"to": "q4_0"}, "'model.layers.0.mlp.up_proj.weight'.*NaN"),
    ],
)
def test_what_cannot_be_quantized_on_the_way_is_refused(tmp_path, options, message):
    tensors, _ = recorded("mistral")
    tensors["model.layers.0.mlp.up_proj.weight"][5, 5] = np.nan
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.convert(write_checkpoint(tmp_path, CASES["mistral"], tensors), **options)


@pytest.mark.parametrize("case", ["gemma3", "phi3", "smollm3", "gpt2", "lfm2"])
def test_a_family_in_q4_0_has_fused_attention_to_an_int8_cache(tmp_path, case):
    model = roundel.convert(checkpoint(tmp_path, case), to="q4_0", kv_cache="float32")._ir
    layers = sum(node.op == "SOFTMAX" for node in model.main.nodes)
    manifest = compile_declared(link(with_int8_kv_cache(model)), TARGETS["avx2"]).manifest
    steps = [name for step in manifest.steps for name in step.operators]
    assert steps.count("UPDATE_INT8_CACHE") == 2 * steps.count("FUSED_ATTENTION") == 2 * layers
    assert not {"TRANSPOSE", "DYNAMIC_UPDATE_SLICE"} & set(steps)


def test_recurrent_state_is_restored_for_a_common_prefix_and_cleared_for_a_new_text(tmp_path):
    roundel.convert(checkpoint(tmp_path, "lfm2"), tmp_path / "lfm2.circle")
    predictor = roundel.LanguageModel(tmp_path / "lfm2.circle")._predictor
    (positions, tokens), expected = LOGIT_INDICES, recorded("lfm2")[1]
    expected = dict(zip(positions.ravel(), expected, strict=True))
    predictor.next_logits(TOKENS[:10])
    predictor.next_logits([*TOKENS[:12], 1, 2, 3])
    assert 0 < predictor.reusable(TOKENS[:20]) <= 12
    for position in (19, 27, 11, 1, 0):
        logits = predictor.next_logits(TOKENS[: position + 1])
        np.testing.assert_allclose(logits[tokens[0]], expected[position], atol=1e-4)


def test_a_model_is_probed_a_layer_at_a_time_with_the_same_result(tmp_path, monkeypatch):
    model = roundel.convert(
        checkpoint(tmp_path, "lfm2, with biases"), to="q8_0", kv_cache="float32"
    )
    graph, inputs = model._ir.main, inputs_for(TOKENS)
    monkeypatch.setattr(layer_probe, "_STAGE_BYTES", 1)
    monkeypatch.setattr(layer_probe, "ProbeSession", partial(Session, engine="reference"))
    *earlier, last = layer_probe.probe_layers(graph, inputs, graph.outputs)
    assert earlier == [{}, {}]
    assert_agree(list(last.values()), roundel.Session(model, engine="reference").run(*inputs))


def test_a_conversion_never_holds_a_whole_float_matrix(tmp_path, monkeypatch):
    table = np.ones((1 << 15, 64), np.float32)
    tensors = recorded("smollm3")[0] | {"model.embed_tokens.weight": table}
    write_checkpoint(tmp_path, CASES["smollm3"] | {"vocab_size": len(table)}, tensors)
    monkeypatch.setattr(weights, "_BAND_WEIGHTS", 1 << 15)
    convert = partial(roundel.convert, tmp_path, to="q4_0", kv_cache="float32")
    # The first call imports modules.
    convert()
    gc.disable()
    tracemalloc.start()
    try:
        convert()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < table.nbytes / 2


class QuantizedSource(HuggingFaceSource):
    """Gives each matrix in blocks, as a file of quantized weights does."""

    def read(self, name, start, stop):
        rows = super().read(name, start, stop)
        if rows.rank != 2:
            return rows
        data = encode_blocks(rows.value, DType.GGML_Q8_0).ravel()
        return Tensor(name, DType.GGML_Q8_0, rows.shape, data=data)


def test_a_source_may_give_matrices_that_are_quantized_already(tmp_path):
    def logits(model):
        return logits_of(Session(model, engine="reference"), (0, 28))

    source = QuantizedSource(str(checkpoint(tmp_path, "phi3")))
    expected = logits(roundel.convert(tmp_path, to="q8_0", kv_cache="float32")._ir)
    np.testing.assert_array_equal(logits(convert_source(source, kv_cache="float32")), expected)
    smaller = convert_source(source, to="q4_0", kv_cache="float32")
    assert DType.GGML_Q4_0 in {tensor.dtype for tensor in smaller.main.tensors}
    assert np.corrcoef(logits(smaller).ravel(), expected.ravel())[0, 1] > 0.95
