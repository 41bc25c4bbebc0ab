"""Reads a decoder's hyperparameters from a `config.json`, by its entry in the table of families."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from roundel.errors import OptionError, UnsupportedError
from roundel.llm.models.family import CONVOLUTION, SLIDING, Family
from roundel.llm.models.rope import Rope, context_lengths, read_rope
from roundel.llm.models.table import family_of
from roundel.llm.settings import JsonSettings
from roundel.options import whole_number

DEFAULT_CONTEXT = 8192
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
#: The activations by their names in `transformers`.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
#: Settings that would change the arithmetic, each with the one value that is implemented.
_FIXED_SETTINGS: dict[str, Any] = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "per_layer_config": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}


class AttentionLayer(NamedTuple):
    #: With a sliding window, how many tokens a token sees, itself included.
    window: int | None
    rope: Rope | None
    #: The factor of the scores.
    scale: float


class ConvolutionLayer(NamedTuple):
    """A layer that mixes tokens by a short causal convolution instead of attention."""

    taps: int


@dataclass(frozen=True, eq=False)
class Architecture:
    family: Family
    vocabulary: int
    hidden_size: int
    mlp_size: int
    layers: tuple[AttentionLayer | ConvolutionLayer, ...]
    heads: int
    kv_heads: int
    head_size: int
    context: int
    #: The model's `max_position_embeddings`.
    declared_context: int
    epsilon: float
    #: One of silu, relu, gelu and gelu_tanh.
    activation: str
    #: The fields of `TensorNames` whose modules have a bias.
    biased: frozenset[str]
    ties_embeddings: bool
    #: If there is one, the logits are cap * tanh(logits / cap).
    logit_cap: float | None


def read_architecture(config: JsonSettings, context: int | None = None) -> Architecture:
    """Refuses whatever would make the graph compute something other than the checkpoint means."""
    family, config = family_of(config)

    def key(usual: str) -> str:
        return family.key(config, usual)

    if config.get("quantization_config"):
        raise UnsupportedError(
            "the checkpoint is already quantized",
            remedy="convert the float one, with --to q4_0 or q8_0",
        )
    config.refuse_unless(_FIXED_SETTINGS)
    hidden_size, heads = config.count(key("hidden_size")), config.count(key("num_attention_heads"))
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if (head_size := config.count("head_dim", max(hidden_size // heads, 1))) > MAX_HEAD_SIZE:
        config.reject("head_dim", f"at most {MAX_HEAD_SIZE}")
    kinds = _layer_kinds(family, config)
    ropes = [_rope_settings(family, config, number, kind) for number, kind in enumerate(kinds)]
    declared = config.count(key("max_position_embeddings"))
    context = _context([rope for rope in ropes if rope], declared, context)

    def layer(number: int) -> AttentionLayer | ConvolutionLayer:
        if kinds[number] == CONVOLUTION:
            return ConvolutionLayer(config.count("conv_L_cache", 3))
        rope = ropes[number]
        return AttentionLayer(
            config.count("sliding_window") if kinds[number] == SLIDING else None,
            read_rope(rope, head_size, declared, context) if rope else None,
            family.attention_scale(config, number, head_size),
        )

    optional_biases = (parts for flag, parts in family.biased_if.items() if config.flag(flag))
    is_capped = family.caps_logits and config.get("final_logit_softcapping") is not None
    return Architecture(
        family=family,
        vocabulary=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=family.mlp_size(config),
        layers=tuple(map(layer, range(len(kinds)))),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        declared_context=declared,
        epsilon=config.positive(key("rms_norm_eps"), 1e-6),
        activation=_activation(config, key("hidden_act")),
        biased=frozenset(family.biased).union(*optional_biases),
        ties_embeddings=config.flag(key("tie_word_embeddings")),
        logit_cap=config.positive("final_logit_softcapping") if is_capped else None,
    )


def _activation(config: JsonSettings, key: str) -> str:
    if (name := config.text(key, "silu")) not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{config.name}: {key} is {name!r:.40}, which is not supported",
            remedy=f"Roundel has {', '.join(_ACTIVATIONS)}",
        )
    return _ACTIVATIONS[name]


def _layer_kinds(family: Family, config: JsonSettings) -> list[str]:
    key, known = family.key(config, "num_hidden_layers"), family.layer_kinds
    if (count := config.count(key)) > MAX_LAYERS:
        config.reject(key, f"at most {MAX_LAYERS}")
    if not known or (kinds := config.get("layer_types")) is None:
        return [family.layer_kind(config, number) for number in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in known for k in kinds):
        config.reject("layer_types", f"a list of {' or '.join(known)} for each layer")
    return kinds


def _rope_settings(
    family: Family, config: JsonSettings, number: int, kind: str
) -> JsonSettings | None:
    settings = family.rope(config, number, kind)
    if settings:
        settings.refuse_unless(_FIXED_SETTINGS)
        if not family.rotates_partially:
            for section in (config, settings):
                section.refuse_unless({"partial_rotary_factor": 1})
    return settings


def _context(ropes: list[JsonSettings], declared: int, requested: int | None) -> int:
    lengths = [context_lengths(rope, declared) for rope in ropes] or [(declared, declared)]
    usual, longest = map(min, zip(*lengths, strict=True))
    if requested is None:
        return int(min(usual, DEFAULT_CONTEXT))
    requested = whole_number("the context", requested, 1)
    if requested > longest:
        raise OptionError(
            f"the context is {requested}, but the model is made for at most {longest} tokens"
        )
    return requested
