"""Lists small configurations of architectures from torchvision, timm and transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torchvision import models
from torchvision.models import detection, segmentation, video


@dataclass(frozen=True)
class Input:
    """An argument of `forward`. A pair of sizes is a dynamic axis, which is tried at both."""

    keyword: str | None
    shape: tuple[int | tuple[int, int], ...]
    values: str = "normal"


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], Any]
    inputs: tuple[Input, ...]


BATCH, LENGTH, TARGET_LENGTH = (2, 3), (9, 14), (5, 7)
VOCABULARY = 96

IMAGE = Input(None, (BATCH, 3, 64, 64))
ANY_IMAGE = Input(None, (BATCH, 3, (64, 96), (96, 128)))
ONE_IMAGE = Input(None, (1, 3, 64, 64), "uniform")
CLIP = Input(None, (BATCH, 3, 4, 32, 32))
PIXELS = Input("pixel_values", (BATCH, 3, 32, 32))
LARGE_PIXELS = Input("pixel_values", (BATCH, 3, 64, 64))
TEXT = (
    Input("input_ids", (BATCH, LENGTH), "tokens"),
    Input("attention_mask", (BATCH, LENGTH), "mask"),
)
TARGET = Input("decoder_input_ids", (BATCH, TARGET_LENGTH), "tokens")
TARGET_MASK = Input("decoder_attention_mask", (BATCH, TARGET_LENGTH), "mask")
SOUND = Input("input_values", (BATCH, (800, 1100)))

ARCHITECTURES: dict[str, Architecture] = {}


def add(name: str, build: Callable[[], Any], *inputs: Input) -> None:
    ARCHITECTURES[name] = Architecture(build, inputs)


def from_timm(name: str, image: Input = IMAGE, **settings: Any) -> None:
    add(f"timm.{name}", partial(timm.create_model, name, num_classes=10, **settings), image)


def from_transformers(name: str, *inputs: Input, **settings: Any) -> None:
    def build() -> Any:
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    add(f"transformers.{name}", build, *inputs)


def small_resnet() -> Any:
    """Returns ResNet's stem and first stage, whose 64 channels have a stride of 4."""
    resnet = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    backbone = torch.nn.Sequential(*list(resnet.children())[:5])
    backbone.out_channels = 64
    return backbone


def segmenter(kind: Any, head: Any) -> Any:
    return kind(models._utils.IntermediateLayerGetter(small_resnet(), {"4": "out"}), head(64, 5))


def detector(kind: Any, anchors: str = "anchor_generator", **settings: Any) -> Any:
    ratios = (1.0,) if kind is detection.FCOS else (0.5, 1.0)
    settings[anchors] = detection.anchor_utils.AnchorGenerator(((16,),), (ratios,))
    return kind(small_resnet(), num_classes=3, min_size=64, max_size=64, **settings)


def two_stage_detector(kind: Any) -> Any:
    return detector(
        kind, "rpn_anchor_generator", rpn_post_nms_top_n_test=8, box_detections_per_img=4
    )


def video_resnet(convolution: Any, stem: Any) -> Any:
    return video.VideoResNet(video.resnet.BasicBlock, [convolution] * 4, [1] * 4, stem, 10)


def mobilenet_v3() -> Any:
    block = models.mobilenetv3.InvertedResidualConfig
    blocks = [block(16, 3, 32, 16, True, "RE", 1, 1, 1), block(16, 5, 48, 24, True, "HS", 2, 1, 1)]
    return models.MobileNetV3(blocks, 32, 10)


def efficientnet_v2() -> Any:
    family = models.efficientnet
    blocks = [family.FusedMBConvConfig(2, 3, 1, 16, 16, 1), family.MBConvConfig(4, 3, 2, 16, 24, 2)]
    return models.EfficientNet(blocks, 0.0, num_classes=10)


def regnet_y() -> Any:
    return models.RegNet(models.regnet.BlockParams([1, 1], [16, 32], [8, 8], [1, 1], [2, 2], 0.25))


def convnext() -> Any:
    block = models.convnext.CNBlockConfig
    return models.ConvNeXt([block(16, 32, 1), block(32, None, 1)], num_classes=10)


TORCHVISION: dict[str, tuple[Callable[[], Any], Input]] = {
    "resnext": (
        partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, 10, groups=4, width_per_group=2),
        ANY_IMAGE,
    ),
    "densenet": (partial(models.DenseNet, 8, (2, 2), 16, num_classes=10), ANY_IMAGE),
    "squeezenet": (partial(models.squeezenet1_1, num_classes=10), ANY_IMAGE),
    "shufflenet_v2": (partial(models.ShuffleNetV2, [2, 1, 1], [8, 16, 24, 32, 48], 10), ANY_IMAGE),
    "mobilenet_v2": (partial(models.MobileNetV2, 10, 1, [[1, 16, 1, 1], [4, 24, 2, 2]]), ANY_IMAGE),
    "mobilenet_v3": (mobilenet_v3, ANY_IMAGE),
    "efficientnet_v2": (efficientnet_v2, ANY_IMAGE),
    "regnet_y": (regnet_y, ANY_IMAGE),
    "convnext": (convnext, ANY_IMAGE),
    "vit": (partial(models.VisionTransformer, 64, 16, 1, 2, 32, 64, num_classes=10), IMAGE),
    "swin": (partial(models.SwinTransformer, [4, 4], 16, [2, 1], [2, 2], [5, 5]), IMAGE),
    "fcn": (partial(segmenter, segmentation.FCN, segmentation.fcn.FCNHead), ANY_IMAGE),
    "deeplab_v3": (
        partial(segmenter, segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead),
        ANY_IMAGE,
    ),
    "retinanet": (partial(detector, detection.RetinaNet, detections_per_img=6), ONE_IMAGE),
    "fcos": (partial(detector, detection.FCOS, detections_per_img=6), ONE_IMAGE),
    "faster_rcnn": (partial(two_stage_detector, detection.FasterRCNN), ONE_IMAGE),
    "mask_rcnn": (partial(two_stage_detector, detection.MaskRCNN), ONE_IMAGE),
    "keypoint_rcnn": (partial(two_stage_detector, detection.KeypointRCNN), ONE_IMAGE),
    "r3d": (partial(video_resnet, video.resnet.Conv3DSimple, video.resnet.BasicStem), CLIP),
    "r2plus1d": (partial(video_resnet, video.resnet.Conv2Plus1D, video.resnet.R2Plus1dStem), CLIP),
}
for name, (build, image) in TORCHVISION.items():
    add(f"torchvision.{name}", build, image)

ONE_BLOCK: dict[str, Any] = {"img_size": 64, "embed_dim": 32, "depth": 1, "num_heads": 2}
from_timm("test_nfnet", ANY_IMAGE)
from_timm("test_byobnet", ANY_IMAGE)
from_timm("test_mambaout", ANY_IMAGE, depths=(1, 1, 1, 1))
from_timm("convnextv2_atto", ANY_IMAGE, depths=(1, 1, 1, 1), dims=(8, 16, 24, 32))
from_timm("res2net50_26w_4s", ANY_IMAGE, layers=(1, 1, 1, 1), channels=(16, 16, 32, 32))
from_timm("resnest14d", ANY_IMAGE, channels=(16, 16, 32, 32))
from_timm("ecaresnet26t", ANY_IMAGE, layers=(1, 1, 1, 1), channels=(8, 8, 16, 16))
from_timm("resnetblur18", ANY_IMAGE, layers=(1, 1, 1, 1), channels=(8, 8, 16, 16))
from_timm("test_efficientnet", pad_type="same")
add("timm.poolformer", partial(timm.models.MetaFormer, depths=(1, 1), dims=(16, 32)), ANY_IMAGE)
add("timm.focalnet", partial(timm.models.FocalNet, depths=(1, 1), embed_dim=16), ANY_IMAGE)
from_timm("deit_tiny_distilled_patch16_224", **ONE_BLOCK)
from_timm("beit_base_patch16_224", **ONE_BLOCK)
from_timm("eva02_tiny_patch14_224", patch_size=16, **ONE_BLOCK)
from_timm("cait_xxs24_224", depth_token_only=1, **ONE_BLOCK)
from_timm("xcit_nano_12_p16_224", cls_attn_layers=1, **ONE_BLOCK)
MIXER = partial(timm.models.MlpMixer, img_size=64, embed_dim=32, num_blocks=1)
add("timm.mlp_mixer", MIXER, IMAGE)
add(
    "timm.gmlp",
    partial(
        MIXER,
        block_layer=timm.models.mlp_mixer.SpatialGatingBlock,
        mlp_layer=timm.layers.GatedMlp,
        mlp_ratio=2,
    ),
    IMAGE,
)
from_timm(
    "swinv2_tiny_window8_256",
    img_size=64,
    embed_dim=16,
    depths=(2, 1),
    num_heads=(2, 2),
    window_size=4,
)
from_timm("pvt_v2_b0", ANY_IMAGE, depths=(1, 1, 1, 1), embed_dims=(8, 16, 20, 32))

LAYER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = LAYER | TOKENS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
GPT = TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 4, "use_cache": False}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "use_cache": False,
}
TRANSLATOR = SEQ2SEQ | TOKENS | {"decoder_start_token_id": 1}
SPEECH = ENCODER | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
PATCHES = LAYER | {"image_size": 32, "patch_size": 8}

from_transformers("BertForQuestionAnswering", *TEXT, **ENCODER)
from_transformers("RobertaForMaskedLM", *TEXT, **ENCODER)
from_transformers("AlbertModel", *TEXT, embedding_size=16, **ENCODER)
from_transformers("MPNetModel", *TEXT, **ENCODER)
from_transformers("DebertaV2Model", *TEXT, relative_attention=True, position_buckets=8, **ENCODER)
from_transformers("ConvBertModel", *TEXT, embedding_size=32, **ENCODER)
from_transformers("ModernBertModel", *TEXT, local_attention=4, **ENCODER | {"num_hidden_layers": 2})
from_transformers("LongformerModel", *TEXT, attention_window=4, **ENCODER)
from_transformers("FNetModel", TEXT[0], hidden_size=32, num_hidden_layers=1, **TOKENS)
from_transformers("XLNetModel", *TEXT, d_model=32, n_layer=1, n_head=4, d_inner=48, **TOKENS)
from_transformers("CLIPTextModel", *TEXT, **ENCODER)
from_transformers("GPT2LMHeadModel", *TEXT, **GPT)
from_transformers("GPTJForCausalLM", *TEXT, rotary_dim=4, **GPT)
from_transformers("GPTNeoXForCausalLM", *TEXT, use_cache=False, **ENCODER)
from_transformers("OPTForCausalLM", *TEXT, ffn_dim=48, word_embed_proj_dim=16, **DECODER)
from_transformers("BloomForCausalLM", *TEXT, hidden_size=32, n_layer=1, use_cache=False, **TOKENS)
from_transformers("LlamaForCausalLM", *TEXT, **DECODER)
from_transformers("MistralForCausalLM", *TEXT, sliding_window=4, **DECODER)
from_transformers("Qwen3ForCausalLM", *TEXT, **DECODER)
from_transformers("Gemma2ForCausalLM", *TEXT, **DECODER)
from_transformers("PhiForCausalLM", *TEXT, **DECODER)
from_transformers(
    "MambaForCausalLM",
    Input("input_ids", (BATCH, 4), "tokens"),
    hidden_size=16,
    num_hidden_layers=1,
    use_cache=False,
    **TOKENS,
)
from_transformers(
    "EncodecModel",
    Input("input_values", (1, 1, 400)),
    hidden_size=8,
    num_filters=4,
    upsampling_ratios=[4],
    num_lstm_layers=1,
    codebook_size=16,
    target_bandwidths=[48.0],
)
from_transformers(
    "T5ForConditionalGeneration",
    *TEXT,
    TARGET,
    d_kv=8,
    d_ff=48,
    num_layers=1,
    **TRANSLATOR,
)
from_transformers("BartForConditionalGeneration", *TEXT, TARGET, **TRANSLATOR)
from_transformers("MarianMTModel", *TEXT, TARGET, **TRANSLATOR)
from_transformers(
    "WhisperForConditionalGeneration",
    Input("input_features", (BATCH, 16, 40)),
    TARGET,
    TARGET_MASK,
    num_mel_bins=16,
    max_source_positions=20,
    **TRANSLATOR,
)
from_transformers("Wav2Vec2ForCTC", SOUND, **SPEECH)
from_transformers("WavLMModel", SOUND, **SPEECH)
from_transformers("Wav2Vec2ConformerModel", SOUND, conv_depthwise_kernel_size=5, **SPEECH)
from_transformers(
    "ASTForAudioClassification",
    Input("input_values", (BATCH, 48, 32)),
    max_length=48,
    num_mel_bins=32,
    **LAYER,
)
from_transformers(
    "SpeechT5HifiGan",
    Input("spectrogram", (BATCH, LENGTH, 80)),
    upsample_initial_channel=16,
    upsample_rates=[4, 2],
    upsample_kernel_sizes=[8, 4],
    resblock_kernel_sizes=[3],
    resblock_dilation_sizes=[[1, 3]],
)
from_transformers("Dinov2Model", Input("pixel_values", (BATCH, 3, 48, 40)), **PATCHES)
from_transformers("SiglipVisionModel", PIXELS, **PATCHES)
from_transformers(
    "YolosForObjectDetection",
    PIXELS,
    num_detection_tokens=4,
    **PATCHES | {"image_size": [48, 64]},
)
from_transformers(
    "SegformerForSemanticSegmentation",
    Input("pixel_values", ANY_IMAGE.shape),
    num_encoder_blocks=2,
    depths=[1, 1],
    hidden_sizes=[16, 32],
    decoder_hidden_size=16,
)
from_transformers(
    "TimesformerModel", Input("pixel_values", (BATCH, 2, 3, 32, 32)), num_frames=2, **PATCHES
)
from_transformers(
    "VideoMAEModel", Input("pixel_values", (BATCH, 4, 3, 32, 32)), num_frames=4, **PATCHES
)
RESNET = transformers.ResNetConfig(
    embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
)
DETR = SEQ2SEQ | {"backbone_config": RESNET, "num_queries": 5}
from_transformers("DetrForObjectDetection", LARGE_PIXELS, **DETR)
from_transformers("DeformableDetrModel", LARGE_PIXELS, num_feature_levels=2, **DETR)
