"""Defines what an entry in the table of families may say. The defaults describe Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from roundel.llm.models.rope import rope_settings
from roundel.llm.settings import JsonSettings

HEAD = "lm_head.weight"
#: The kinds of layer, as `layer_types` names them.
FULL, SLIDING, CONVOLUTION = "full_attention", "sliding_attention", "conv"


@dataclass(frozen=True)
class TensorNames:
    """The names of a model's modules, whose tensors add `.weight` and `.bias`.

    An empty name is a part that the family lacks. Projections that share a name are stored as one
    matrix, with their rows in the order below.
    """

    #: It comes before each name but the head's.
    prefix: str = "model."
    embedding: str = "embed_tokens"
    #: A table of learned position embeddings.
    positions: str = ""
    final_norm: str = "norm"
    #: The names below follow this and the layer's number.
    layers: str = "layers"
    input_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = ""
    key_norm: str = ""
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str = ""
    convolution_input: str = ""
    convolution: str = ""
    convolution_output: str = ""
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str = ""


@dataclass(frozen=True)
class Family:
    """How a model type differs from Llama. The functions get its settings, with the defaults."""

    #: What `transformers` assumes for entries that a `config.json` leaves out.
    defaults: Mapping[str, Any]
    names: TensorNames = field(default_factory=TensorNames)
    #: The family's own keys for some of Llama's. Of several, the first that is there counts.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Fields of `TensorNames` that have a bias: always, or if the setting that is their key is on.
    biased: tuple[str, ...] = ()
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The kinds that `layer_types` may list. With none, that setting is not read.
    layer_kinds: tuple[str, ...] = ()
    #: The kind of a layer, by its number, if there is no such list.
    layer_kind: Callable[[JsonSettings, int], str] = lambda config, number: FULL
    #: The RoPE settings of a layer, by its number and kind, or None if it rotates nothing.
    rope: Callable[[JsonSettings, int, str], JsonSettings | None] = lambda config, number, kind: (
        rope_settings(config)
    )
    rotates_partially: bool = False
    #: The factor of a layer's attention scores, by its number and the size of a head.
    attention_scale: Callable[[JsonSettings, int, int], float] = lambda config, number, size: (
        size**-0.5
    )
    mlp_size: Callable[[JsonSettings], int] = lambda config: config.count("intermediate_size")
    #: Whether its norms are layer norms, which subtract the mean and have a bias, or RMS norms.
    has_layer_norms: bool = False
    #: Whether embeddings are multiplied by the square root of their length.
    scales_embeddings: bool = False
    #: Whether it reads `final_logit_softcapping`.
    caps_logits: bool = False
    #: Whether safetensors files hold its layers' matrices as [inputs, outputs].
    stores_transposed: bool = False
    #: Whether they hold each norm's factors less one.
    stores_norms_minus_one: bool = False

    def key(self, config: JsonSettings, usual: str) -> str:
        """Returns the key under which a `config.json` has one of Llama's settings."""
        own = self.keys.get(usual, (usual,))
        return next((key for key in own if config.get(key) is not None), own[-1])
