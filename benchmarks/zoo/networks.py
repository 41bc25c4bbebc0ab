"""Lists the zoo's networks, and opens each in Roundel and in its peers."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantized.rivals import RIVALS, quantized_by
from quantized.samples import Inputs, Samples, samples_for
from shapes.models import model_path

import roundel
from roundel.analysis.peers import Run, open_peer
from roundel.formats.source import ModelFile

PEERS = {"onnxruntime": "onnxruntime", "OpenVINO": "openvino", "LiteRT": "litert"}


class Network(NamedTuple):
    title: str
    is_transformer: bool = False
    #: With none, `quantize` chooses a mix of types, as a network that plain int8 ruins needs.
    to: str | None = "int8"


NETWORKS = {
    "mobilenet_v2_trained": Network("MobileNetV2"),
    "mobilenet_v3_trained": Network("MobileNetV3-Large", to=None),
    "mobilenet_v4_trained": Network("MobileNetV4-Conv-S"),
    "efficientnet_b0_trained": Network("EfficientNet-B0", to=None),
    "shufflenet_v2_x1_0": Network("ShuffleNetV2"),
    "regnet_y_400mf": Network("RegNetY-400MF"),
    "resnet18_trained": Network("ResNet-18"),
    "resnet50_trained": Network("ResNet-50"),
    "convnext_tiny_trained": Network("ConvNeXt-T", to=None),
    "yolov8_head": Network("YOLOv8n"),
    "ppocr_rec": Network("PP-OCRv4's recognizer", to=None),
    "deit_tiny": Network("DeiT-Ti", True, None),
    "swin_t": Network("Swin-T", True, None),
    "dinov2_small": Network("DINOv2-S", True, None),
    "minilm": Network("MiniLM", True, None),
    "distilbert": Network("DistilBERT", True, None),
    "whisper_encoder": Network("Whisper-tiny's encoder", True, None),
}


class Workload(NamedTuple):
    name: str
    path: Path
    samples: Samples

    @classmethod
    def of(cls, name: str, corpus: Path, folder: Path) -> "Workload":
        path = model_path(name, folder, sys.executable)
        return cls(name, path, samples_for(name, corpus, folder))

    @property
    def inputs(self) -> Inputs:
        return self.samples.held_out[0]

    def quantized_path(self) -> Path:
        """Returns Roundel's quantized model, which is kept beside the original."""
        path = self.path.parent / "Roundel" / f"{self.name}.circle"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            data, to = self.samples.calibration, NETWORKS[self.name].to
            ends = "float32"
            roundel.quantize(self.path, data, to, input_type=ends, output_type=ends).save(path)
        return path

    def float_peers(self) -> dict[str, Run]:
        return self._peers_of(self.path, PEERS)

    def int8_peers(self) -> dict[str, Run]:
        """Returns each peer's own int8 model. LiteRT quantizes no ONNX, so it runs Roundel's."""
        options = {"is_transformer": NETWORKS[self.name].is_transformer, "has_one_shape": True}
        return {
            rival: quantized_by(rival, self.path, self.samples.calibration, **options).run
            for rival in RIVALS
        } | self._peers_of(self.quantized_path(), {"LiteRT": "litert"})

    def _peers_of(self, path: Path, peers: dict[str, str]) -> dict[str, Run]:
        file, runs = ModelFile(path), {}
        for title, peer in peers.items():
            with suppress(roundel.UnsupportedError):
                runs[title] = open_peer(peer, file, self.inputs)
        return runs
