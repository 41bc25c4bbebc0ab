"""Quantized language models get an int8 KV cache, which is filled and read in place."""

from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import save_file

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.lang.targets import TARGETS
from roundel.llm.kv_cache import cached_attentions, with_int8_kv_cache
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import assert_agree
from tests.support.models.llama import inputs_for, tiny_llama

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
#: Three key heads, a context that fills no whole panel, and a window longer than a block of keys.
CHANGES = {
    "model_type": "mistral",
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 20,
    "max_position_embeddings": 300,
    "sliding_window": 150,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), **CHANGES)


@pytest.fixture(scope="module")
def model(llama):
    return with_int8_kv_cache(llama.model())


def logits(session, cuts, tokens=TOKENS):
    return np.concatenate(
        [session.run(*inputs_for(tokens[a:b], a))[0][0] for a, b in pairwise(cuts)]
    )


@pytest.mark.parametrize("target", ["host", "portable"])
def test_it_matches_the_reference_and_stays_near_float(llama, model, target):
    cuts = 0, 1, 2, 71, 72, 299, 300
    result = logits(Session(model, target=target), cuts)
    assert_agree([result], [logits(Session(model, engine="reference"), cuts)], tolerance=0.015)
    assert_agree([result], [llama.logits(TOKENS).astype(np.float32)], tolerance=0.03)


def test_a_saved_cache_is_a_third_of_the_size_and_is_never_unpacked(llama, model, tmp_path):
    roundel.Model(model).save(tmp_path / "int8.circle")
    small, large = (
        compile_declared(link(each), TARGETS["avx2"]).manifest
        for each in (roundel.load(tmp_path / "int8.circle")._ir, llama.model())
    )
    steps = [name for step in small.steps for name in step.operators]
    assert (steps.count("UPDATE_INT8_CACHE"), steps.count("FUSED_ATTENTION")) == (2, 1)
    assert not {"TRANSPOSE", "ROUND", "DYNAMIC_UPDATE_SLICE"} & set(steps)
    assert 3 * sum(v.size for v in small.variables) < sum(v.size for v in large.variables)


def test_a_prefix_is_reused_to_the_bit_whatever_followed_it_and_on_any_threads(model):
    fresh = logits(Session(model, threads=1), (0, 141, 142, 200))
    session = Session(model, threads=2)
    logits(session, (0, 141, 300), TOKENS[:141] + TOKENS[:159])
    np.testing.assert_array_equal(logits(session, (141, 142, 200)), fresh[141:])


def test_it_is_the_default_except_in_a_layer_that_it_would_harm(tmp_path):
    llama = tiny_llama(tmp_path, model_type="qwen2")
    for letter in "qk":
        llama.weights[f"model.layers.1.self_attn.{letter}_proj.bias"][7] = 100
    save_file(llama.weights, tmp_path / "model.safetensors")
    model = roundel.Model(llama.model())

    def float_layers(quantized):
        return [
            x.scores.outputs[0].name.split(".")[2] for x in cached_attentions(quantized._ir.main)
        ]

    quantized = roundel.quantize(model, to="q8_0")
    assert float_layers(quantized) == ["1"]
    assert float_layers(roundel.quantize(quantized, to="q4_0")) == ["1"]
    assert float_layers(roundel.quantize(model, to="q8_0", kv_cache="float32")) == ["0", "1"]
    for source, to, kv_cache, message in [
        (quantized, "q4_0", "float32", "already int8"),
        (model, "q4_0", "int4", "int8.*float32"),
        (model, "w8", "int8", "only for a language model in q4_0"),
    ]:
        with pytest.raises(roundel.OptionError, match=message):
            roundel.quantize(source, to=to, kv_cache=kv_cache)
