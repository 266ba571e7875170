"""A stand-in for SAM that takes whatever is dark, and pictures for it."""

import numpy as np
from PIL import Image

SIZE = (128, 64)
ELL = np.zeros(SIZE[::-1], bool)
ELL[10:50, 20:30] = ELL[40:50, 30:60] = True
TIGHT, LOOSE, BLANK = (20, 10, 60, 50), (17.0, 8.0, 62.0, 53.0), (90.0, 10.0, 120.0, 30.0)


def picture(pixels=ELL, ground=255):
    return Image.fromarray(np.where(pixels, 0, ground).astype(np.uint8)).convert("RGB")


class DarkSam:
    def __init__(self):
        self.models, self.views, self.batches, self.dies_after = [], [], [], None

    @property
    def prompts(self):
        return sum(self.batches)

    def load(self, model):
        self.models.append(model)
        return self

    def encode(self, image):
        self.views.append(image.size)
        return np.where(np.asarray(image.convert("L").resize((256, 256), Image.Resampling.NEAREST)) < 100, 1.0, -1.0)

    def decode(self, logits, prompts):
        if len(self.batches) == self.dies_after:
            raise KeyboardInterrupt
        self.batches.append(len(prompts))
        return [logits] * len(prompts)
