"""Exports one network to ONNX with PyTorch, for the benchmarks.

Usage: PEER_PYTHON benchmarks/peers/export_torch.py NAME PATH
Networks with a function of their own here have trained weights, and others seeded random ones.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

OPSET = 17
DETECTORS = "ssdlite", "faster_rcnn", "mask_rcnn"
WHISPER = "openai/whisper-tiny"
#: timm's name for each.
TRAINED_CLASSIFIERS = {
    "convnext_tiny_trained": "convnext_tiny.fb_in1k",
    "efficientnet_b0_trained": "efficientnet_b0.ra_in1k",
    "mobilenet_v2_trained": "mobilenetv2_100.ra_in1k",
    "mobilenet_v3_trained": "mobilenetv3_large_100.ra_in1k",
    "mobilenet_v4_trained": "mobilenetv4_conv_small.e2400_r224_in1k",
    "resnet18_trained": "resnet18.a1_in1k",
    "resnet50_trained": "resnet50.a1_in1k",
}


@dataclass
class Network:
    module: Any
    inputs: dict[str, Any]
    outputs: list[str]
    dynamic_axes: dict[str, dict[int, str]] = field(default_factory=dict)


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Gives a model positional inputs and plain tensors as outputs, which tracing needs."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(*inputs)


def classifier(name: str, *, dynamic: bool = False) -> Network:
    if name == "deit_tiny":
        import timm

        model = timm.create_model("deit_tiny_patch16_224")
    else:
        import torchvision

        model = torchvision.models.get_model(name)
    # Without real batch statistics, random weights shrink the activations to nothing, and
    # comparing outputs would prove little. Equal biases would be stored once.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.02 * torch.randn_like(parameter)
    model.train()(torch.randn(2, 3, 224, 224))
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    return Network(
        model, {"image": torch.randn(1, 3, 224, 224)}, ["logits"], axes if dynamic else {}
    )


def detector(name: str) -> Network:
    """Returns a detector with its post-processing. The R-CNNs are small ones on a ResNet-18."""
    from torchvision.models import detection

    classes = 91 if name == "ssdlite" else 21
    if name == "ssdlite":
        model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, score_thresh=0.05)
        heads = [block[-1] for block in model.head.classification_head.module_list]
    else:
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
        )
        kind = detection.MaskRCNN if name == "mask_rcnn" else detection.FasterRCNN
        sizes = {"rpn_pre_nms_top_n_test": 300, "rpn_post_nms_top_n_test": 100}
        model = kind(backbone, classes, 320, 448, box_detections_per_img=20, **sizes)
        heads = [model.roi_heads.box_predictor.cls_score]
    # The bias keeps most units active. Otherwise a random network magnifies rounding errors.
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum, layer.eps = None, 0.01
            layer.bias += 1.5

    def calibrate(head: Any, _: Any, logits: Any) -> None:
        """Spreads the logits, and favours the background as a trained detector does."""
        head.weight *= 1.2 / logits.std()
        head.bias[::classes] = 7 if name == "ssdlite" else 3.5

    blocks = torch.rand(8 if name == "ssdlite" else 2, 3, 10, 13)
    images = list(torch.nn.functional.interpolate(blocks, scale_factor=32))
    hooks = [head.register_forward_hook(calibrate) for head in heads]
    outputs = list(model(images)[0])
    for hook in hooks:
        hook.remove()
    axes = {"image": {1: "height", 2: "width"}} | {output: {0: "found"} for output in outputs}
    module = Wrapper(model, lambda image: tuple(model([image])[0].values()))
    return Network(module, {"image": images[0]}, outputs, axes)


def distilbert() -> Network:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    module = Wrapper(model, lambda tokens: model(tokens).last_hidden_state)
    return Network(module, {"input_ids": torch.randint(1000, (1, 128))}, ["last_hidden_state"])


def _text_encoder(model: Any, output: str) -> Network:
    module = Wrapper(model, lambda x, mask: model(x, attention_mask=mask)[output])
    tokens = torch.randint(1000, (2, 9))
    mask = torch.ones_like(tokens)
    mask[1, 5:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    return Network(module, inputs, [output], {name: {0: "batch", 1: "length"} for name in inputs})


def minilm() -> Network:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return _text_encoder(model, "last_hidden_state")


def sst2() -> Network:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return _text_encoder(AutoModelForSequenceClassification.from_pretrained(name), "logits")


def dinov2_small() -> Network:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    # The exporter would otherwise interpolate the position embeddings on every run.
    positions = model.embeddings.interpolate_pos_encoding(torch.zeros(1, 257, 384), 224, 224)
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    module = Wrapper(model, lambda image: model(image).last_hidden_state)
    return Network(module, {"image": torch.randn(1, 3, 224, 224)}, ["last_hidden_state"])


def trained_classifier(name: str) -> Network:
    import timm

    model = timm.create_model(TRAINED_CLASSIFIERS[name], pretrained=True)
    return Network(model, {"image": torch.randn(1, 3, 224, 224)}, ["logits"])


def gpt2() -> Network:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    module = Wrapper(model, lambda x, mask: model(x, attention_mask=mask, use_cache=False).logits)
    tokens = torch.randint(1000, (2, 9))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    axes = {name: {0: "batch", 1: "length"} for name in (*inputs, "logits")}
    return Network(module, inputs, ["logits"], axes)


def whisper_encoder() -> Network:
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained(WHISPER).encoder
    module = Wrapper(model, lambda features: model(features).last_hidden_state)
    return Network(module, {"input_features": torch.randn(1, 80, 3000)}, ["last_hidden_state"])


def whisper_decoder() -> Network:
    """Returns one decoding step, with the interface of Optimum's `decoder_with_past_model`."""
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    config = model.config
    heads, layers = config.decoder_attention_heads, range(config.decoder_layers)
    batch, lengths = 2, {"decoder": 5, "encoder": config.max_source_positions}

    def step(tokens: Any, *past: Any) -> tuple[Any, ...]:
        own, cross = DynamicCache(), DynamicCache()
        for layer in layers:
            for cache, first in ((own, 4 * layer), (cross, 4 * layer + 2)):
                # Updating an empty cache would trace a concatenation with an empty tensor.
                cache.update(past[first], past[first + 1], layer)
                cache.layers[layer].keys, cache.layers[layer].values = past[first : first + 2]
        # The decoder reads the cached cross-attention keys, and only checks that this is given.
        encoded = torch.zeros(batch, lengths["encoder"], config.d_model)
        hidden = model.model.decoder(
            tokens, encoder_hidden_states=encoded, past_key_values=EncoderDecoderCache(own, cross)
        ).last_hidden_state
        present = (x for layer in own.layers for x in (layer.keys, layer.values))
        return model.proj_out(hidden), *present

    inputs, outputs = {"input_ids": torch.randint(1000, (batch, 1))}, ["logits"]
    axes = {"input_ids": {0: "batch"}, "logits": {0: "batch"}}
    for layer in layers:
        for side, length in lengths.items():
            for part in ("key", "value"):
                name = f"{layer}.{side}.{part}"
                past = f"past_key_values.{name}"
                inputs[past] = torch.randn(batch, heads, length, config.d_model // heads)
                axes[past] = {0: "batch", 2: f"past_{side}_length"}
                if side == "decoder":
                    outputs.append(f"present.{name}")
                    axes[outputs[-1]] = {0: "batch", 2: "past_decoder_length + 1"}
    return Network(Wrapper(model, step), inputs, outputs, axes)


def network(name: str) -> Network:
    trained = distilbert, minilm, sst2, gpt2, whisper_encoder, whisper_decoder
    makers = {make.__name__: make for make in (*trained, dinov2_small)}
    if name in TRAINED_CLASSIFIERS:
        return trained_classifier(name)
    if name in DETECTORS:
        return detector(name)
    plain = name.removesuffix("_dynamic")
    return makers.get(name, partial(classifier, plain, dynamic=plain != name))()


def main(name: str, path: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        made = network(name)
        torch.onnx.export(
            made.module.eval(),
            tuple(made.inputs.values()),
            path,
            input_names=list(made.inputs),
            output_names=made.outputs,
            dynamic_axes=made.dynamic_axes,
            opset_version=OPSET,
            dynamo=False,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
