"""Lists the families of language models, each by how it differs from Llama."""

import re

from roundel.errors import UnsupportedError
from roundel.ir.dims import ceil_div
from roundel.llm.models.family import CONVOLUTION, FULL, SLIDING, Family, TensorNames
from roundel.llm.models.rope import rope_settings, scaling_of
from roundel.llm.settings import JsonSettings

_QKV = ("query", "key", "value")
_ATTENTION_BIAS = {"attention_bias": (*_QKV, "attention_output")}
_MLP_BIAS = {"mlp_bias": ("gate", "up", "down")}


def _slides_if_windowed(config: JsonSettings, number: int) -> str:
    return SLIDING if config.get("sliding_window") else FULL


def _qwen_layer(config: JsonSettings, number: int) -> str:
    full_layers = config.count("max_window_layers", 28, least=0)
    slides = config.flag("use_sliding_window") and number >= full_layers
    return _slides_if_windowed(config, number) if slides else FULL


def _gemma3_layer(config: JsonSettings, number: int) -> str:
    return SLIDING if (number + 1) % config.count("sliding_window_pattern", 6) else FULL


def _gemma3_rope(config: JsonSettings, number: int, kind: str) -> JsonSettings:
    settings = config.section("rope_parameters").section(kind)
    base = config.positive("rope_local_base_freq", 10_000)
    if kind == FULL:
        settings = settings.updated(config.section("rope_scaling").entries)
        base = config.positive("rope_theta", 1_000_000)
    length = config.count("max_position_embeddings")
    return settings.with_defaults({"rope_theta": base, "original_max_position_embeddings": length})


def _phi3_rope(config: JsonSettings, number: int, kind: str) -> JsonSettings:
    settings = rope_settings(config)
    has_old_name = scaling_of(settings) in ("su", "yarn")
    return settings.updated({"rope_type": "longrope"}) if has_old_name else settings


def _smollm3_rotates(config: JsonSettings, number: int) -> bool:
    if (listed := config.get("no_rope_layers")) is None:
        return (number + 1) % config.count("no_rope_layer_interval", 4) != 0
    if not isinstance(listed, list) or len(listed) <= number or listed[number] not in (0, 1):
        config.reject("no_rope_layers", "a list of 0 or 1 for each layer")
    # Despite the setting's name, a 1 stands for a layer with RoPE.
    return bool(listed[number])


def _smollm3_layer(config: JsonSettings, number: int) -> str:
    slides = config.flag("use_sliding_window") and not _smollm3_rotates(config, number)
    return _slides_if_windowed(config, number) if slides else FULL


def _gpt2_scale(config: JsonSettings, number: int, size: int) -> float:
    scale: float = size**-0.5 if config.flag("scale_attn_weights", default=True) else 1
    return scale / (number + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale


def _gpt2_mlp_size(config: JsonSettings) -> int:
    return config.count("n_inner", 4 * config.count("hidden_size", config.count("n_embd")))


def _lfm2_layer(config: JsonSettings, number: int) -> str:
    if not isinstance(listed := config.get("full_attn_idxs", [number]), list):
        config.reject("full_attn_idxs", "a list of layers")
    return FULL if number in listed else CONVOLUTION


def _lfm2_mlp_size(config: JsonSettings) -> int:
    size = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", default=True):
        return size
    size = 2 * size // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return size
    multiple = config.count("block_multiple_of", 256)
    return multiple * ceil_div(int(config.positive("block_ffn_dim_multiplier") * size), multiple)


FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, biased_if=_ATTENTION_BIAS | _MLP_BIAS),
    "mistral": Family(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        layer_kinds=(FULL, SLIDING),
        layer_kind=_slides_if_windowed,
    ),
    "qwen2": Family(
        {"max_position_embeddings": 32768, "sliding_window": 4096},
        biased=_QKV,
        layer_kinds=(FULL, SLIDING),
        layer_kind=_qwen_layer,
    ),
    "qwen3": Family(
        {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
        TensorNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
        biased_if=_ATTENTION_BIAS,
        layer_kinds=(FULL, SLIDING),
        layer_kind=_qwen_layer,
    ),
    "gemma3_text": Family(
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        TensorNames(
            query_norm="self_attn.q_norm",
            key_norm="self_attn.k_norm",
            attention_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        ),
        keys={"hidden_act": ("hidden_activation",)},
        biased_if=_ATTENTION_BIAS,
        layer_kinds=(FULL, SLIDING),
        layer_kind=_gemma3_layer,
        rope=_gemma3_rope,
        attention_scale=lambda config, *_: config.positive("query_pre_attn_scalar", 256) ** -0.5,
        scales_embeddings=True,
        caps_logits=True,
        stores_norms_minus_one=True,
    ),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        TensorNames(
            query="self_attn.qkv_proj",
            key="self_attn.qkv_proj",
            value="self_attn.qkv_proj",
            gate="mlp.gate_up_proj",
            up="mlp.gate_up_proj",
        ),
        layer_kind=_slides_if_windowed,
        rope=_phi3_rope,
        rotates_partially=True,
    ),
    "smollm3": Family(
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2_000_000,
            "tie_word_embeddings": True,
        },
        biased_if=_ATTENTION_BIAS | _MLP_BIAS,
        layer_kinds=(FULL, SLIDING),
        layer_kind=_smollm3_layer,
        rope=lambda config, number, _: (
            rope_settings(config) if _smollm3_rotates(config, number) else None
        ),
    ),
    "gpt2": Family(
        {
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        TensorNames(
            prefix="transformer.",
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers="h",
            input_norm="ln_1",
            query="attn.c_attn",
            key="attn.c_attn",
            value="attn.c_attn",
            attention_output="attn.c_proj",
            mlp_norm="ln_2",
            gate="",
            up="mlp.c_fc",
            down="mlp.c_proj",
        ),
        keys={
            "hidden_size": ("hidden_size", "n_embd"),
            "max_position_embeddings": ("max_position_embeddings", "n_positions"),
            "num_attention_heads": ("num_attention_heads", "n_head"),
            "num_hidden_layers": ("num_hidden_layers", "n_layer"),
            "hidden_act": ("activation_function",),
            "rms_norm_eps": ("layer_norm_epsilon",),
        },
        biased=(*_QKV, "attention_output", "up", "down"),
        rope=lambda *_: None,
        attention_scale=_gpt2_scale,
        mlp_size=_gpt2_mlp_size,
        has_layer_norms=True,
        stores_transposed=True,
    ),
    "lfm2": Family(
        {
            "max_position_embeddings": 128_000,
            "num_key_value_heads": 8,
            "block_ffn_dim_multiplier": 1,
            "norm_eps": 1e-5,
            "rope_theta": 1_000_000,
            "tie_word_embeddings": True,
        },
        TensorNames(
            final_norm="embedding_norm",
            input_norm="operator_norm",
            query_norm="self_attn.q_layernorm",
            key_norm="self_attn.k_layernorm",
            attention_output="self_attn.out_proj",
            convolution_input="conv.in_proj",
            convolution="conv.conv",
            convolution_output="conv.out_proj",
            mlp_norm="ffn_norm",
            gate="feed_forward.w1",
            up="feed_forward.w3",
            down="feed_forward.w2",
        ),
        keys={
            "rms_norm_eps": ("norm_eps",),
            "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
        },
        biased_if={"conv_bias": ("convolution_input", "convolution", "convolution_output")},
        layer_kinds=(FULL, CONVOLUTION),
        layer_kind=_lfm2_layer,
        mlp_size=_lfm2_mlp_size,
    ),
}
#: Types that also read images, each with the family of the decoder in its `text_config`.
_MULTIMODAL = {"gemma3": "gemma3_text"}
#: The classes of `transformers` itself. Any other may come with code that computes something else.
_CLASS = re.compile(
    f"({'|'.join([*FAMILIES, *_MULTIMODAL])})"
    "(ForCausalLM|ForConditionalGeneration|LMHeadModel|TextModel|Model)",
    re.IGNORECASE,
)


def family_of(config: JsonSettings) -> tuple[Family, JsonSettings]:
    """Returns a model's family, and its decoder's settings with the family's defaults."""
    model_type, classes = config.text("model_type"), config.get("architectures", [])
    if not isinstance(classes, list):
        config.reject("architectures", "a list")
    family = FAMILIES.get(_MULTIMODAL.get(model_type, model_type))
    if family is None or not all(_CLASS.fullmatch(str(name)) for name in classes):
        named = f" ({classes[0]!s:.60})" if classes else ""
        raise UnsupportedError(
            f"the architecture {model_type!r:.40}{named} is not supported",
            remedy="Roundel converts causal language models of the types "
            f"{', '.join([*FAMILIES, *_MULTIMODAL])}, and reads other networks from ONNX",
        )
    if model_type in _MULTIMODAL:
        outer = {
            "quantization_config": config.get("quantization_config"),
            "tie_word_embeddings": config.flag("tie_word_embeddings", default=True),
        }
        config = config.section("text_config").updated(outer)
    # A null stays, since it turns off such things as a sliding window.
    return family, JsonSettings(config.name, {**family.defaults, **config.entries})
