"""Writes torchvision's detectors, with post-processing and seeded weights, to a folder."""

import sys
from pathlib import Path

import torch
from torchvision.models import detection

torch.manual_seed(0)
untrained = {"weights_backbone": None, "num_classes": 5}
models = {
    "faster_rcnn": detection.fasterrcnn_mobilenet_v3_large_320_fpn(**untrained),
    "ssd": detection.ssdlite320_mobilenet_v3_large(**untrained, score_thresh=0.3),
}
for name, model in models.items():
    # Without statistics of its own, a deep network's activations vanish, and all scores tie.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    features = model.train().backbone(torch.randn(4, 3, 320, 320))
    if name == "ssd":
        model.head(list(features.values()))
    torch.onnx.export(
        model.eval(),
        ([torch.rand(3, 300, 400)],),
        Path(sys.argv[1], f"{name}.onnx"),
        input_names=["image"],
        dynamic_axes={"image": {1: "height", 2: "width"}},
        dynamo=False,
    )
