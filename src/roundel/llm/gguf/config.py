"""Translates a GGUF file's hyperparameters into the `config.json` of the same model."""

from collections.abc import Callable, Mapping
from typing import Any

from roundel.errors import ModelError, UnsupportedError
from roundel.llm.architecture import MAX_LAYERS
from roundel.llm.models.family import CONVOLUTION, FULL, SLIDING
from roundel.llm.settings import JsonSettings

Entries = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]

#: The tensors that divide RoPE's frequencies: at any length, or in short and in long contexts.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
#: Keys that would change the arithmetic, each with the one value that is implemented.
_FIXED = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_GEMMA3_27B_LAYERS = 62


def _gemma3(keys: JsonSettings, config: Entries) -> Entries:
    layers, window = config["num_hidden_layers"], keys.count("attention.sliding_window", 0, least=0)
    slides = keys.get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.count("attention.sliding_window_pattern", 6)
        slides = [(number + 1) % period for number in range(layers)]
    # The file does not hold the scale of the scores, so llama.cpp too tells it by the depth.
    share = config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and sliding else FULL for sliding in slides],
        "rope_local_base_freq": keys.positive("rope.freq_base_swa", 10_000),
        "query_pre_attn_scalar": share if layers == _GEMMA3_27B_LAYERS else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _phi3(keys: JsonSettings, config: Entries) -> Entries:
    return {"sliding_window": keys.count("attention.sliding_window", 0, least=0) or None}


def _gpt2(keys: JsonSettings, config: Entries) -> Entries:
    return {
        "n_inner": config["intermediate_size"],
        "layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon"),
    }


def _lfm2(keys: JsonSettings, config: Entries) -> Entries:
    if not isinstance(kv_heads := keys.get("attention.head_count_kv"), list):
        keys.reject("attention.head_count_kv", "a list with a number for each layer")
    keys.refuse_unless({"attention.sliding_window": 0})
    return {
        "layer_types": [FULL if count else CONVOLUTION for count in kv_heads],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


#: For each of llama.cpp's architectures, its own entries. Mistral's files say `llama`.
_ARCHITECTURES: dict[str, Callable[[JsonSettings, Entries], Entries]] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "smollm3"), lambda keys, config: {}),
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
}


def read_config(
    metadata: JsonSettings, shapes: Shapes, vector: Callable[[str], list[float]]
) -> JsonSettings:
    """`shapes` has the file's own names, and `vector` reads a tensor by one of them."""
    architecture = metadata.text("general.architecture")
    if (kind := metadata.text("general.type", "model")) != "model":
        raise UnsupportedError(f"the file's type is {kind!r:.40}, so it is no language model")
    if architecture not in _ARCHITECTURES:
        raise UnsupportedError(
            f"the architecture {architecture!r:.40} is not supported",
            remedy=f"Roundel reads GGUF files of {', '.join(_ARCHITECTURES)}",
        )
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.entries.items() if k.startswith(prefix)}
    keys = JsonSettings(f"{metadata.name} of {architecture}", own)
    keys.refuse_unless(_FIXED)
    if "token_embd.weight" not in shapes:
        raise ModelError("the file has no tensor 'token_embd.weight'")
    if (layers := keys.count("block_count")) > MAX_LAYERS:
        keys.reject("block_count", f"at most {MAX_LAYERS}")
    hidden_size, heads = keys.count("embedding_length"), _shared(keys, "attention.head_count")
    head_size = keys.count("attention.key_length", max(hidden_size // heads, 1))
    keys.refuse_unless({"attention.value_length": head_size})
    config = {
        "model_type": architecture,
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": hidden_size,
        "intermediate_size": _shared(keys, "feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _shared(keys, "attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
    }
    if architecture != "gpt2":
        config["rms_norm_eps"] = keys.positive("attention.layer_norm_rms_epsilon")
        factors = {name: vector(name) for name in ROPE_FACTORS if name in shapes}
        config |= _rope(keys, head_size, factors)
    return JsonSettings(metadata.name, config | _ARCHITECTURES[architecture](keys, config))


def _shared(keys: JsonSettings, key: str, default: int | None = None) -> int:
    """Reads a number that may be listed for each layer, with 0 where a layer lacks the part."""
    if isinstance(listed := keys.get(key), list):
        if len(distinct := set(listed) - {0}) != 1:
            keys.reject(key, "the same for all layers")
        keys = keys.updated({key: distinct.pop()})
    return keys.count(key, default)


def _rope(keys: JsonSettings, head_size: int, factors: Mapping[str, list[float]]) -> Entries:
    original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    is_stretched = kind not in ("none", "longrope") and factor != 1
    if factors and is_stretched:
        raise UnsupportedError(f"RoPE has both {next(iter(factors))} and the scaling {kind!r:.40}")
    scaling: Entries | None = None
    if factors:
        always, short, long = map(factors.get, ROPE_FACTORS)
        scaling = {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "attention_factor": keys.positive("rope.scaling.attn_factor", 1),
        }
    else:
        keys.refuse_unless({"rope.scaling.attn_factor": 1})
    if is_stretched:
        names = ("beta_fast", "beta_slow", "truncate")
        scaling = {name: keys.get(f"rope.scaling.yarn_{name}") for name in names}
        scaling |= {"rope_type": kind, "factor": factor}
        scaling["attention_factor"] = keys.get("rope.scaling.yarn_attn_factor")
    rotated = keys.count("rope.dimension_count", head_size)
    return {
        "rope_theta": keys.positive("rope.freq_base", 10_000),
        "rope_scaling": scaling,
        "original_max_position_embeddings": original,
        # The half keeps the product with the head's size from being rounded down too far.
        "partial_rotary_factor": 1 if rotated == head_size else (rotated + 0.5) / head_size,
    }
