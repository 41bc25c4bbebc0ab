"""Tiny checkpoints of each family, whose weights follow from their names, and logits to expect.

`record_families.py` records what `transformers` loads and computes for each.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.models.llama import END, byte_tokenizer

RECORD = Path(__file__).with_name("families.json")
TOKENS = list(b"Each family, past its window")
#: The record has the logits of these tokens, at these positions.
LOGIT_INDICES = np.ix_([0, 1, 8, 9, 10, 11, 19, 27], [7, 100, 263])
_COMMON = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": END, "pad_token_id": None}
_SIZES = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_ONE_LAYER = _SIZES | {"num_hidden_layers": 1}
_GEMMA = _SIZES | {
    "head_dim": 32,
    "sliding_window": 6,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 20,
}
_GPT2 = _COMMON | {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_positions": 48}
_LONGROPE = _ONE_LAYER | {
    "model_type": "phi3",
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1, 1.1, 1.2, 1.5, 2, 3],
        "long_factor": [1.5, 2, 4, 6, 9, 12],
    },
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
#: For each case, a `config.json`.
CASES = {
    "llama, with a top-level original length": _ONE_LAYER
    | {
        "model_type": "llama",
        "original_max_position_embeddings": 16,
        "rope_scaling": _YARN
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "llama, with every setting of yarn": _ONE_LAYER
    | {
        "model_type": "llama",
        "hidden_act": "gelu",
        "rope_parameters": _YARN
        | {"beta_fast": 3.0, "beta_slow": 0.2, "truncate": False, "rope_theta": 500.0}
        | {"mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "mistral": _ONE_LAYER | {"model_type": "mistral", "sliding_window": 5},
    "qwen2, with yarn": _ONE_LAYER | {"model_type": "qwen2", "rope_scaling": _YARN},
    "qwen3": _SIZES
    | {"model_type": "qwen3", "head_dim": 24}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "gemma3": _GEMMA | {"model_type": "gemma3_text", "final_logit_softcapping": 2.0},
    "gemma3, with images": {
        "model_type": "gemma3",
        "text_config": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        | {"num_hidden_layers": 0, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "phi3": _LONGROPE | {"original_max_position_embeddings": 32, "sliding_window": 9},
    "phi3, with its long factors": _LONGROPE | {"original_max_position_embeddings": 8},
    "smollm3": _SIZES
    | {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 6},
    "gpt2": _GPT2 | {"n_layer": 1},
    "gpt2, with other settings": _GPT2
    | {"n_layer": 2, "n_inner": 96, "activation_function": "relu", "tie_word_embeddings": False}
    | {"scale_attn_by_inverse_layer_idx": True},
    "lfm2": _SIZES
    | {"model_type": "lfm2", "full_attn_idxs": [1], "block_ff_dim": 130, "block_multiple_of": 32},
    "lfm2, with biases": _SIZES
    | {"model_type": "lfm2", "layer_types": ["full_attention", "conv"]}
    | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
}
#: The cases that need another context than the default.
CONTEXTS = {"phi3, with its long factors": 64}


def random_tensor(name, shape):
    # The legacy generator's stream is the same in every release of NumPy.
    uniform = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith(".bias"):
        return np.float32(0.3 * uniform)
    return np.float32(1 + uniform / 2 if len(shape) == 1 else uniform * (3 / shape[-1]) ** 0.5)


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return folder


def recorded(case):
    """Returns a case's tensors, and the logits that `transformers` gives at `LOGIT_INDICES`."""
    record = json.loads(RECORD.read_text())[case]
    tensors = {name: random_tensor(name, shape) for name, shape in record["shapes"].items()}
    return tensors, np.array(record["logits"])
