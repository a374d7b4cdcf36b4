"""Writes FOLDER/CLASS/N.jpg: noise, with a tint for each class."""

import sys
from pathlib import Path

import numpy
from PIL import Image

generator = numpy.random.default_rng(0)
for number in range(32):
    pixels = generator.integers(0, 128, (60 + number, 80, 3), numpy.uint8)
    pixels[..., number % 3] += 127
    (path := Path(sys.argv[1], f"class {number % 3}", f"{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
