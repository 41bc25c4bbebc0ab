"""Reads a decoder's hyperparameters from a checkpoint's `config.json`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roundel.errors import ModelError, OptionError, UnsupportedError
from roundel.ir import Array
from roundel.llm.settings import JsonSettings
from roundel.options import whole_number

DEFAULT_CONTEXT = 8192
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
#: Unless a Qwen says otherwise, its first layers have no sliding window.
_QWEN_FULL_LAYERS = 28
#: The model types, each with what `transformers` assumes for entries that a file leaves out.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}


@dataclass(frozen=True, eq=False)
class Architecture:
    vocabulary: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    #: For each layer with a sliding window, how many tokens a token sees, itself included.
    windows: tuple[int | None, ...]
    epsilon: float
    #: The RoPE frequencies in radians per position, one for each pair of values in a head.
    frequencies: Array
    #: The projections that have a bias, such as `q_proj`.
    biased: frozenset[str]
    #: Whether each head's queries and keys pass through an RMS norm (QK norm).
    normalizes_heads: bool
    ties_embeddings: bool


def read_architecture(config: JsonSettings, context: int | None = None) -> Architecture:
    """Refuses whatever would make the graph compute something other than the checkpoint means."""
    family = _family(config)
    config = JsonSettings(config.name, FAMILIES[family] | dict(config.entries))
    _refuse_options(config)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = config.count("head_dim", max(hidden_size // heads, 1))
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise ModelError(
            f"{config.name}: a head has {head_size} values, "
            f"but rotary positions need an even number up to {MAX_HEAD_SIZE}"
        )
    if config.count("num_hidden_layers") > MAX_LAYERS:
        config.reject("num_hidden_layers", f"at most {MAX_LAYERS}")
    return Architecture(
        vocabulary=config.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=_context(config, context),
        windows=_windows(config, family),
        epsilon=config.positive("rms_norm_eps", 1e-6),
        frequencies=_frequencies(config, head_size),
        biased=_biased(config, family),
        normalizes_heads=family == "qwen3",
        ties_embeddings=config.flag("tie_word_embeddings"),
    )


def _family(config: JsonSettings) -> str:
    family = config.text("model_type")
    classes = config.get("architectures", [])
    if not isinstance(classes, list):
        config.reject("architectures", "a list")
    causal = all(str(name).lower() == f"{family}forcausallm" for name in classes)
    if family not in FAMILIES or not causal:
        named = f" ({classes[0]!s:.60})" if classes else ""
        raise UnsupportedError(
            f"the architecture {family!r:.40}{named} is not supported",
            remedy=f"Roundel converts causal language models of the types {', '.join(FAMILIES)}, "
            "and reads other networks from ONNX",
        )
    return family


def _refuse_options(config: JsonSettings) -> None:
    if config.get("quantization_config"):
        raise UnsupportedError(
            "the checkpoint is already quantized",
            remedy="convert the float one, then use roundel quantize",
        )
    allowed = {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
    }
    for section in (config, _rope(config)):
        for key, values in allowed.items():
            if (value := section.get(key, values[0])) not in values:
                raise UnsupportedError(
                    f"{section.name}: {key} is {value!r:.40}, but only {values[0]!r} is supported"
                )


def _context(config: JsonSettings, requested: int | None) -> int:
    longest = config.count("max_position_embeddings")
    if requested is None:
        return min(longest, DEFAULT_CONTEXT)
    requested = whole_number("the context", requested, 1)
    if requested > longest:
        raise OptionError(
            f"the context is {requested}, but the model is made for at most {longest} tokens"
        )
    return requested


def _windows(config: JsonSettings, family: str) -> tuple[int | None, ...]:
    layers = config.count("num_hidden_layers")
    slides = family == "mistral" or (family != "llama" and config.flag("use_sliding_window"))
    if not (slides and config.get("sliding_window")):
        return (None,) * layers
    window = config.count("sliding_window")
    if family == "mistral":
        return (window,) * layers
    if (kinds := config.get("layer_types")) is None:
        is_zero = config.get("max_window_layers") == 0
        full_layers = 0 if is_zero else config.count("max_window_layers", _QWEN_FULL_LAYERS)
        return tuple(None if number < full_layers else window for number in range(layers))
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        config.reject("layer_types", f"a list of {' or '.join(known)} for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _biased(config: JsonSettings, family: str) -> frozenset[str]:
    names = []
    if family == "qwen2":
        names += ["q_proj", "k_proj", "v_proj"]
    if family in ("llama", "qwen3") and config.flag("attention_bias"):
        names += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if family == "llama" and config.flag("mlp_bias"):
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)


def _rope(config: JsonSettings) -> JsonSettings:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _frequencies(config: JsonSettings, head_size: int) -> Array:
    rope = _rope(config)
    base = rope.positive("rope_theta", config.positive("rope_theta", 10_000))
    frequencies: Array = base ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if high <= low:
            rope.reject("high_freq_factor", "above low_freq_factor")
        rotations = rope.count("original_max_position_embeddings") * frequencies / (2 * np.pi)
        unscaled_fraction = np.clip((rotations - low) / (high - low), 0, 1)
        frequencies *= unscaled_fraction + (1 - unscaled_fraction) / rope.positive("factor")
    # Dynamic scaling only sets in past the model's own length, which no context exceeds.
    elif kind not in ("default", "dynamic"):
        raise UnsupportedError(
            f"{rope.name}: the scaling {kind!r:.40} is not supported",
            remedy="Roundel has linear, llama3 and dynamic",
        )
    return frequencies.astype(np.float32)
