"""A tiny random Llama as a checkpoint's folder, and an independent NumPy version to judge by."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from roundel.llm.conversion import convert_checkpoint

SPECIAL = ["<s>", "</s>", "<|user|>", "<|reply|>"]
START, END, USER, REPLY = range(256, 260)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|user|>' if message.role == 'user' else message.role + ':' }}{{ message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|reply|>{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}


def byte_tokenizer():
    """Token n is the byte n. The special tokens follow, and a text starts with the first."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    pieces = {chr(byte): byte for byte in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": START + n, "content": piece, "special": True, **flags}
            for n, piece in enumerate(SPECIAL)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": pieces, "merges": []},
    }


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def random_weights(config, seed=0):
    rng, weights = np.random.default_rng(seed), {}
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], _head_size(config)
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    family, biased = config["model_type"], config.get("attention_bias")

    def linear(name, rows, columns, bias=False):
        weights[f"{name}.weight"] = rng.normal(0, columns**-0.5, (rows, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    def norm(name, length):
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, length)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for letter, rows in zip("qkv", (queries, keys, keys), strict=True):
            linear(f"{layer}.self_attn.{letter}_proj", rows, hidden, biased or family == "qwen2")
        linear(f"{layer}.self_attn.o_proj", hidden, queries, biased)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", hidden, inner, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", size)
            norm(f"{layer}.self_attn.k_norm", size)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    return weights


@dataclass
class TinyLlama:
    folder: Path
    config: dict
    weights: dict

    def model(self, context=None):
        """The converted IR model."""
        return convert_checkpoint(str(self.folder), context)

    def logits(self, tokens):
        """[len(tokens), vocabulary] in float64, with no cache."""
        x = self._weight("model.embed_tokens.weight")[np.asarray(tokens)]
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            y = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(y, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self._linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        return self._linear(self._norm(x, "model.norm"), head)

    def _weight(self, name):
        return self.weights[name].astype(np.float64)

    def _linear(self, x, name):
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self.weights else 0
        return x @ self._weight(f"{name}.weight").T + bias

    def _norm(self, x, name):
        squares = np.mean(x * x, axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(squares) * self._weight(f"{name}.weight")

    def _frequency(self, pair):
        scaling = self.config.get("rope_scaling") or {"rope_type": "default"}
        frequency = self.config["rope_theta"] ** (-2 * pair / _head_size(self.config))
        if scaling["rope_type"] == "default":
            return frequency
        slowed = frequency / scaling["factor"]
        if scaling["rope_type"] == "linear":
            return slowed
        wavelength, length = 2 * np.pi / frequency, scaling["original_max_position_embeddings"]
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return np.interp(length / wavelength, [low, high], [slowed, frequency])

    def _heads(self, x, stem, rotate):
        size = _head_size(self.config)
        heads = self._linear(x, f"{stem}_proj").reshape(len(x), -1, size)
        if not rotate:
            return heads
        if f"{stem}_norm.weight" in self.weights:
            heads = self._norm(heads, f"{stem}_norm")
        angles = np.outer(range(len(x)), [self._frequency(pair) for pair in range(size // 2)])
        pairs = heads[..., : size // 2] + 1j * heads[..., size // 2 :]
        turned = pairs * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _window(self, layer, tokens):
        slides = self.config["model_type"] == "mistral" or (
            self.config.get("use_sliding_window") and layer >= self.config["max_window_layers"]
        )
        return self.config.get("sliding_window", tokens) if slides else tokens

    def _attention(self, x, name):
        q, k, v = (self._heads(x, f"{name}.{letter}", letter != "v") for letter in "qkv")
        group, mixed = q.shape[1] // k.shape[1], []
        for head in range(q.shape[1]):
            shares = np.tril(np.exp(q[:, head] @ k[:, head // group].T / np.sqrt(q.shape[2])))
            shares = np.triu(shares, 1 - self._window(int(name.split(".")[2]), len(x)))
            mixed.append(shares / shares.sum(axis=1, keepdims=True) @ v[:, head // group])
        return self._linear(np.concatenate(mixed, axis=1), f"{name}.o_proj")


def tiny_llama(folder, *, seed=0, dtype=np.float32, shards=1, template=TEMPLATE, **changes):
    """Writes a checkpoint into the folder. `changes` replace entries of its config.json."""
    folder, config = Path(folder), CONFIG | changes
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: value.astype(dtype) for name, value in random_weights(config, seed).items()}
    options = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    documents = {"config": config, "tokenizer": byte_tokenizer(), "tokenizer_config": options}
    places = dict.fromkeys(weights, "model.safetensors")
    if shards > 1:
        places = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(weights)}
        documents["model.safetensors.index"] = {"weight_map": places}
    for file in set(places.values()):
        save_file({n: weights[n] for n in weights if places[n] == file}, folder / file)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return TinyLlama(folder, config, weights)


def inputs_for(tokens, start=0, wanted=None):
    """The model's three inputs. By default every row is wanted."""
    rows = np.arange(len(tokens), dtype=np.int32)
    chosen = rows if wanted is None else np.array(wanted, np.int32)
    return [np.array([tokens], np.int32), start + rows[None], chosen]
