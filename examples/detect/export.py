"""Exports the DETR object detector from PyTorch to ONNX. Usage: export.py FILE

It needs `pip install torch transformers onnxscript`.
"""

import json
import sys

import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

REPOSITORY, SIZE = "facebook/detr-resnet-50", 512
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def load_detr() -> DetrForObjectDetection:
    """The checkpoint's backbone is from the timm library. This loads it into transformers' own."""
    names = {r"model\.conv1\.": "model.embedder.embedder.convolution."}
    names[r"model\.bn1\."] = "model.embedder.embedder.normalization."
    for stage in range(4):
        old, new = rf"layer{stage + 1}\.(\d)", rf"encoder.stages.{stage}.layers.\1"
        for index, (short, long) in enumerate(
            {"conv": "convolution", "bn": "normalization"}.items()
        ):
            names[rf"{old}\.downsample\.{index}"] = f"{new}.shortcut.{long}"
            names |= {rf"{old}\.{short}{n + 1}": f"{new}.layer.{n}.{long}" for n in range(3)}
    config = DetrConfig.from_pretrained(REPOSITORY, attn_implementation="eager")
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    return DetrForObjectDetection.from_pretrained(REPOSITORY, config=config, key_mapping=names)


class Detector(torch.nn.Module):
    """Takes the bytes of an RGB image, and gives each candidate's corners, class and score."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = load_detr()

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.detr(((image / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None])
        scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "nothing"
        centres, sizes = found.pred_boxes[0].split(2, -1)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], -1), classes, scores


if __name__ == "__main__":
    detector, image = Detector().eval(), torch.zeros(SIZE, SIZE, 3, dtype=torch.uint8)
    program = torch.onnx.export(detector, (image,), output_names=["boxes", "classes", "scores"])
    program.model.metadata_props["names"] = json.dumps(detector.detr.config.id2label)
    program.save(sys.argv[1])
