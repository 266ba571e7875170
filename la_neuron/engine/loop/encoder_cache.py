"""The encoder cache: the vision encoder's features of recent images, keyed on a hash of their resized pixels."""

from collections import OrderedDict

import numpy as np

from la_neuron.core.images.sizing import ModelImage
from la_neuron.engine.backends.base import Features

MAX_IMAGES = 256  # so that memory settles early with small images too


class EncoderCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._features: OrderedDict[bytes, Features] = OrderedDict()  # the least recently used first
        self._bytes = 0

    def __contains__(self, image: ModelImage) -> bool:
        return self in image.pinned_features or image.key in self._features

    def get(self, image: ModelImage) -> Features:
        features = self._features[image.key] if image.key in self._features else image.pinned_features[self]
        self.put(image, features)
        return features

    def put(self, image: ModelImage, features: Features) -> None:
        """The latest always stays, even over the limit, for the next prompt on the same image."""
        if self._features.pop(image.key, None) is None:
            self._bytes += features.nbytes
        self._features[image.key] = features
        while (self._bytes > self._max_bytes and len(self._features) > 1) or len(self._features) > MAX_IMAGES:
            self._bytes -= self._features.popitem(last=False)[1].nbytes

    def pin(self, image: ModelImage, features: np.ndarray) -> None:
        """They then live as long as the image does, whatever this cache evicts. A device's memory is too scarce."""
        features.flags.writeable = False
        image.pinned_features[self] = features

    def clear(self) -> None:
        self._features.clear()
        self._bytes = 0
