"""Writes tiny GGUF files, by the conventions of llama.cpp's converter."""

import gguf
import numpy as np

from tests.support.models.families import CASES, random_tensor, recorded
from tests.support.models.llama import END, TEMPLATE, byte_tokenizer

_WINDOWLESS = {"use_sliding_window": False}
#: For each case: the architecture, one of `families.CASES`, the changes that make that fit GGUF,
#: and the keys that are particular to it.
GGUF_CASES = {
    "llama": ("llama", "mistral", {"model_type": "llama"}, {}),
    "llama 3": ("llama", "llama, with a top-level original length", {}, {}),
    "qwen2": (
        "qwen2",
        "qwen2, with yarn",
        {},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
        | {"rope.scaling.original_context_length": 32},
    ),
    "qwen3": (
        "qwen3",
        "qwen3",
        _WINDOWLESS,
        {"attention.key_length": 24, "attention.value_length": 24},
    ),
    "gemma3": (
        "gemma3",
        "gemma3",
        {"query_pre_attn_scalar": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"attention.key_length": 32, "attention.value_length": 32, "rope.freq_base": 1e6}
        | {"attention.sliding_window": 6, "attention.sliding_window_pattern": 2}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        | {"final_logit_softcapping": 2.0},
    ),
    "phi3": (
        "phi3",
        "phi3",
        {"sliding_window": None},
        {"attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 0}
        | {"rope.dimension_count": 12, "rope.scaling.original_context_length": 32}
        | {"rope.scaling.attn_factor": (1 + np.log(4) / np.log(32)).item() ** 0.5},
    ),
    "smollm3": (
        "smollm3",
        "smollm3",
        _WINDOWLESS | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
        {"block_count": 4, "rope.freq_base": 2e6},
    ),
    "gpt2": (
        "gpt2",
        "gpt2",
        {},
        {"context_length": 48, "feed_forward_length": 256, "attention.head_count_kv": 4}
        | {"attention.layer_norm_epsilon": 1e-5},
    ),
    "lfm2": (
        "lfm2",
        "lfm2",
        {},
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "rope.freq_base": 1e6}
        | {"attention.layer_norm_rms_epsilon": 1e-5},
    ),
}


def checkpoint_of(case):
    """Returns the `config.json` and the tensors of the checkpoint that a case comes from."""
    _, original, changes, _ = GGUF_CASES[case]
    tensors = recorded(original)[0]
    for layer in range(2, changes.get("num_hidden_layers", 0)):
        names = {old: old.replace(".0.", f".{layer}.") for old in tensors if ".0." in old}
        tensors |= {new: random_tensor(new, tensors[old].shape) for old, new in names.items()}
    return CASES[original] | changes, tensors


def byte_vocabulary():
    definition = byte_tokenizer()
    tokens = definition["model"]["vocab"] | {
        t["content"]: t["id"] for t in definition["added_tokens"]
    }
    pieces = [*sorted(tokens, key=tokens.get), *(f"[PAD{n}]" for n in range(len(tokens), 263))]
    types = [1] * 256 + [3] * (len(tokens) - 256) + [5] * (263 - len(tokens))
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": [*pieces, "qx"], "token_type": [*types, 1]}
    keys |= {"merges": ["q x"], "bos_token_id": 256, "eos_token_id": END, "add_bos_token": True}
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return own | {"tokenizer.chat_template": TEMPLATE}


def gguf_contents(case):
    """Returns a case's architecture, its metadata, and its tensors under llama.cpp's names."""
    architecture, _, _, particular = GGUF_CASES[case]
    config, stored = checkpoint_of(case)
    layers = config.get("num_hidden_layers", 1)
    keys = {"context_length": 128, "embedding_length": 64, "feed_forward_length": 96}
    keys |= {"block_count": layers, "attention.head_count": 4, "attention.head_count_kv": 2}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6} | particular
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    tensors = {}
    for name, value in stored.items():
        own = names.get_name(name, (".weight", ".bias"))
        tensors[own] = np.ascontiguousarray(_converted(architecture, own, value))
    if case == "llama 3":
        turns = 16 * 10_000 ** -(np.arange(8) / 8) / (2 * np.pi)
        tensors["rope_freqs.weight"] = np.float32(1 / np.interp(turns, [1, 4], [1 / 4, 1]))
    for length in ("short", "long") if case == "phi3" else ():
        factors = config["rope_scaling"][f"{length}_factor"]
        tensors[f"rope_factors_{length}.weight"] = np.float32(factors)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return architecture, metadata | byte_vocabulary(), tensors


def _converted(architecture, name, value):
    if architecture in ("llama", "smollm3") and (".attn_q." in name or ".attn_k." in name):
        return value.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(value.shape)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return value + 1
    if architecture == "gpt2" and name.startswith("blk."):
        return value.T
    return value.squeeze()


def write_gguf(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or a pair of its bytes and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
