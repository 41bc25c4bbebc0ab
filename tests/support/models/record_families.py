"""Records the tensors' shapes and the logits that `transformers` has for the tiny checkpoints.

Run it from the repository's root, with a Python that has Roundel, torch and transformers:
`python -m tests.support.models.record_families`. It also prints Roundel's largest error.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import roundel
from tests.support.models import families
from tests.support.models.llama import inputs_for


def saved_shapes(folder, config):
    families.write_checkpoint(folder, config, {})
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return {name: value.shape for name, value in load_file(folder / "model.safetensors").items()}


def record(folder, case):
    config, tokens = families.CASES[case], families.TOKENS
    shapes = saved_shapes(folder, config)
    resaved = folder / "resaved"
    tensors = {name: families.random_tensor(name, shape) for name, shape in shapes.items()}
    families.write_checkpoint(folder, config, tensors)
    peer = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        logits = peer(torch.tensor([tokens])).logits[0].numpy()
    # Saving it again rewrites the settings in their newest form.
    peer.save_pretrained(resaved)
    (resaved / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    for path in (folder, resaved):
        model = roundel.convert(path, context=families.CONTEXTS.get(case))
        session = roundel.Session(model, engine="reference")
        runs = [(tokens[:9], 0), *(([token], at) for at, token in enumerate(tokens) if at >= 9)]
        ours = np.concatenate([session.run(*inputs_for(*run))[0][0] for run in runs])
        print(f"{np.abs(ours - logits).max():.1e}", end=" ")
    print(case)
    kept = logits[families.LOGIT_INDICES].astype(float).round(5)
    return {"shapes": shapes, "logits": kept.tolist()}


def main():
    lines = []
    for case in families.CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(case)}: {json.dumps(record(Path(folder), case))}")
    families.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
