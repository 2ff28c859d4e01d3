"""Draws a box around each object in a picture. Usage: run.py FILE PICTURE RESULT.png"""

import json
import sys

import numpy as np
from PIL import Image, ImageDraw

from pjrtctx.onnx import InferenceSession

LEAST_SCORE = 0.8

path, picture, result = sys.argv[1:]
session = InferenceSession(path)
(pixels,) = session.get_inputs()
names = json.loads(session.get_modelmeta().custom_metadata_map["names"])

image = Image.open(picture).convert("RGB")
found = session.run(None, {pixels.name: np.asarray(image.resize(pixels.shape[1::-1]))})

draw = ImageDraw.Draw(image)
for box, kind, score in zip(*found, strict=True):
    if score >= LEAST_SCORE:
        corners, label = (box * np.tile(image.size, 2)).tolist(), f"{names[str(kind)]} {score:.0%}"
        draw.rectangle(corners, outline="red", width=3)
        draw.text((corners[0] + 6, corners[1] + 4), label, "red", font_size=18)
        print(label)
image.save(result)
