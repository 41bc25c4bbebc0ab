"""Trains a network of YOLOv8n's shape to find coloured shapes, and exports it with two heads.

Usage: python benchmarks/peers/export_detectors.py FOLDER
It needs PyTorch. A minute's training on small scenes gives it a real detector's sparse scores.
It writes yolov8_head.onnx, yolov5_head.onnx and detector_scenes.npy.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES, BINS, ANCHORS = 80, 16, 3
STRIDES, WIDTHS = (8, 16, 32), (64, 128, 256)
COLOURS = np.array(list(product((0.1, 0.9), repeat=3)))
SIDE, SCENES = 640, 48
TRAINING_SIDE, BATCH, STEPS = 128, 6, 320

#: A class, the centre's x and y, the width and the height.
Shape = tuple[int, float, float, float, float]


def scene(random: np.random.Generator, side: int, count: int) -> tuple[np.ndarray, list[Shape]]:
    """Draws ellipses on a mottled ground. Each one's class is its colour."""
    coarse = torch.from_numpy(random.uniform(0.3, 0.7, (1, 3, side // 32, side // 32)))
    image = functional.interpolate(coarse, size=side, mode="bilinear")[0].numpy()
    rows, columns = np.ogrid[:side, :side]
    shapes = []
    for _ in range(count):
        label, (x, y) = random.integers(len(COLOURS)), random.uniform(8, side - 8, 2)
        width, height = 2 ** random.uniform(4, 6.3) * random.uniform(0.8, 1.2, 2)
        inside = ((columns - x) / width) ** 2 + ((rows - y) / height) ** 2 < 0.25
        image[:, inside] = (COLOURS[label] + random.normal(0, 0.05, 3))[:, None]
        shapes.append((int(label), x, y, width, height))
    return (image + random.normal(0, 0.03, image.shape)).clip(0, 1).astype(np.float32), shapes


def convolution(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs, eps=1e-3), nn.SiLU())


class CrossStage(nn.Module):  # type: ignore[misc]
    """YOLOv8's C2f block, which concatenates both halves and every bottleneck's result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first = convolution(inputs, outputs)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(convolution(half, half, 3), convolution(half, half, 3))
            for _ in range(depth)
        )
        self.last = convolution((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        pieces = list(self.first(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            y = bottleneck(pieces[-1])
            pieces.append(pieces[-1] + y if self.residual else y)
        return self.last(torch.cat(pieces, 1))


class Features(nn.Module):  # type: ignore[misc]
    """The backbone, the pooling pyramid and the neck."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            halving = convolution(width // 2, width, 3, 2)
            return nn.Sequential(halving, CrossStage(width, width, depth, residual=True))

        stem = nn.Sequential(convolution(3, 16, 3, 2), stage(32, 1), stage(64, 2))
        self.stages = nn.ModuleList([stem, stage(128, 2), stage(256, 1)])
        self.pyramid = nn.ModuleList([convolution(256, 128), convolution(512, 256)])
        self.up = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.halve = nn.ModuleList([convolution(64, 64, 3, 2), convolution(128, 128, 3, 2)])
        self.down = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])

    def forward(self, x: Tensor) -> list[Tensor]:
        fine, middle, coarse = (x := stage(x) for stage in self.stages)
        pooled = [self.pyramid[0](coarse)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid[1](torch.cat(pooled, 1))
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.down[0](torch.cat([self.halve[0](fine), middle], 1))
        return [fine, middle, self.down[1](torch.cat([self.halve[1](middle), coarse], 1))]


def cell_centres(rows: int, columns: int) -> Tensor:
    return torch.from_numpy(np.mgrid[:rows, :columns][::-1].astype(np.float32) + 0.5)


class AnchorFreeHead(nn.Module):  # type: ignore[misc]
    """YOLOv8's head. Each side of a box is the mean of a distribution over bins (DFL)."""

    def __init__(self) -> None:
        super().__init__()

        def branch(inputs: int, width: int, bias: float) -> nn.Module:
            last = nn.Conv2d(width, width, 1)
            nn.init.constant_(last.bias, bias)
            return nn.Sequential(convolution(inputs, width, 3), convolution(width, width, 3), last)

        self.boxes = nn.ModuleList(branch(width, 4 * BINS, 1) for width in WIDTHS)
        self.classes = nn.ModuleList(branch(width, CLASSES, -8) for width in WIDTHS)
        self.register_buffer("bins", torch.arange(BINS, dtype=torch.float32).view(1, BINS, 1, 1))

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Returns [batch, 4 + classes, cells]."""
        branches = zip(levels, self.boxes, self.classes, strict=True)
        raw = [torch.cat([box(x), label(x)], 1).flatten(2) for x, box, label in branches]
        sides, logits = torch.cat(raw, 2).split([4 * BINS, CLASSES], 1)
        centres = [cell_centres(*map(int, x.shape[2:])).flatten(1) for x in levels]
        strides = torch.cat(
            [torch.full_like(c[0], s) for c, s in zip(centres, STRIDES, strict=True)]
        )
        sides = sides.view(-1, 4, BINS, len(strides)).transpose(2, 1).softmax(1)
        before, after = functional.conv2d(sides, self.bins).view(-1, 4, len(strides)).chunk(2, 1)
        low, high = torch.cat(centres, 1) - before, torch.cat(centres, 1) + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return torch.cat([boxes, logits.sigmoid()], 1)


class AnchorHead(nn.Module):  # type: ignore[misc]
    """YOLOv5's head, which decodes its boxes by slice assignment."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(w, ANCHORS * (5 + CLASSES), 1) for w in WIDTHS)
        for layer in self.layers:
            layer.bias.data.view(ANCHORS, -1)[:, 4:] = -5

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Returns [batch, anchors × cells, 4 + objectness + classes]."""
        decoded = []
        for x, layer, stride in zip(levels, self.layers, STRIDES, strict=True):
            rows, columns = map(int, x.shape[2:])
            y = layer(x).view(-1, ANCHORS, 5 + CLASSES, rows, columns).permute(0, 1, 3, 4, 2)
            y = y.contiguous().sigmoid().clone()
            sizes = torch.tensor([[2.0, 3], [3, 3], [3, 2]]).view(ANCHORS, 1, 1, 2) * stride
            centres = cell_centres(rows, columns).permute(1, 2, 0)
            y[..., 0:2] = (y[..., 0:2] * 2 - 1 + centres) * stride
            y[..., 2:4] = (y[..., 2:4].clone() * 2) ** 2 * sizes
            decoded.append(y.view(-1, ANCHORS * rows * columns, 5 + CLASSES))
        return torch.cat(decoded, 1)


def targets(shapes: list[Shape]) -> list[Tensor]:
    """Returns each level's [cells, 4 + classes]. A score falls off from its shape's centre."""
    levels = []
    for stride in STRIDES:
        centres = cell_centres(*[TRAINING_SIDE // stride] * 2).flatten(1).T * stride
        level = torch.zeros(len(centres), 4 + CLASSES)
        for label, *box in shapes:
            if 2 * stride <= max(box[2:]) < 6 * stride:
                place = torch.tensor(box, dtype=torch.float32)
                distance = (((centres - place[:2]) / place[2:]) ** 2).sum(1)
                near = distance < 0.15
                level[near, :4], level[near, 4 + label] = place, 0.95 - 3 * distance[near]
        levels.append(level)
    return levels


def loss(boxes: Tensor, scores: Tensor, wanted: Tensor) -> Tensor:
    found = wanted[..., 2] > 0
    misplaced = (boxes - wanted[..., :4])[found].abs() / wanted[found][:, 2:3]
    entropy = functional.binary_cross_entropy(scores, wanted[..., 4:], reduction="sum")
    return (entropy + misplaced.sum()) / found.sum().clamp(min=1)


def train(network: nn.ModuleList, random: np.random.Generator) -> None:
    features, anchor_free, anchored = network
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEPS)
    for _ in range(STEPS):
        images, shapes = zip(*(scene(random, TRAINING_SIDE, 3) for _ in range(BATCH)), strict=True)
        wanted = [torch.stack(level) for level in zip(*map(targets, shapes), strict=True)]
        levels = features(torch.from_numpy(np.stack(images)))
        y = anchor_free(levels).transpose(1, 2)
        total = loss(y[..., :4], y[..., 4:], torch.cat(wanted, 1))
        each = torch.cat([level.repeat(1, ANCHORS, 1) for level in wanted], 1)
        objectness = each[..., 4:].amax(-1, keepdim=True)
        y = anchored(levels)
        total += loss(
            y[..., :4], y[..., 4:], torch.cat([each[..., :4], objectness, each[..., 4:]], -1)
        )
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        schedule.step()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    network = nn.ModuleList([Features(), AnchorFreeHead(), AnchorHead()])
    train(network, random)
    folder.mkdir(parents=True, exist_ok=True)
    scenes = np.stack([scene(random, SIDE, 12)[0] for _ in range(SCENES)])
    np.save(folder / "detector_scenes.npy", np.rint(scenes * 255).astype(np.uint8))
    for name, head in (("yolov8_head", network[1]), ("yolov5_head", network[2])):
        model, example = nn.Sequential(network[0], head).eval(), (torch.from_numpy(scenes[:1]),)
        names = {"input_names": ["image"], "output_names": ["detections"]}
        torch.onnx.export(model, example, folder / f"{name}.onnx", dynamo=False, **names)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
