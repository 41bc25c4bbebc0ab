"""Reads the inputs and outputs that are stored beside each model of the corpus."""

import numpy as np

HYBRID_TOLERANCE = 1e-2
#: The ONNX models of the corpus that were exported from PyTorch.
EXPORTED = "bert_like dynamic_seq llama_like llama_like_rmsnorm mobilenet_like resnet_like vit_like"


def stored_sets(path):
    """Returns the (inputs, outputs) of each set that is stored beside a model."""
    with np.load(path.with_suffix(".npz")) as arrays:

        def numbered(prefix):
            count = sum(key.startswith(prefix) for key in arrays)
            return [arrays[f"{prefix}{number}"] for number in range(count)]

        count = sum(key.startswith("out") and key.endswith("_0") for key in arrays)
        return [(numbered(f"in{n}_"), numbered(f"out{n}_")) for n in range(count)]


def is_hybrid(model):
    weighted = (n for n in model.main.nodes if n.op in ("CONV_2D", "FULLY_CONNECTED"))
    return any(
        n.inputs[0].dtype == "float32" and n.inputs[1].dtype in ("int8", "uint8") for n in weighted
    )
