"""Image features, computed at most once while they are remembered."""

import time
from collections import OrderedDict

import numpy as np

from la_neuron.backends.protocol import Backend, Inputs
from la_neuron.checkpoint.tensors import POSITION_TABLE
from la_neuron.engine.trace import TRACE
from la_neuron.errors import NumericalError
from la_neuron.inputs.patches import PatchMaker
from la_neuron.inputs.picture import ModelImage
from la_neuron.records import Stats

MOST_IMAGES = 256  # so that memory settles early with small images too


class FeatureStore:
    def __init__(self, backend: Backend, max_bytes: int) -> None:
        self._backend = backend
        self._patches = PatchMaker(backend.source.config, backend.source.read(POSITION_TABLE).float().numpy().copy())
        self._max_bytes = max_bytes
        self._remembered: OrderedDict[bytes, np.ndarray] = OrderedDict()  # the least recently used first
        self._prepared: tuple[bytes, Inputs] | None = None
        self.bytes = 0

    def features(self, image: ModelImage, accounts: list[Stats]) -> np.ndarray:
        features = image.pinned_features.get(self)
        if features is None:
            features = self._remembered.get(image.key)
        if features is None:
            features = self._encode(image, accounts)
        self._remember(image.key, features)
        return features

    def pin(self, image: ModelImage, accounts: list[Stats]) -> np.ndarray:
        """The features then live as long as the image does, whatever this store forgets."""
        image.pinned_features[self] = features = self.features(image, accounts)
        return features

    def forget_all(self) -> None:
        self._remembered.clear()
        self.bytes = 0

    def prepare(self, image: ModelImage) -> Inputs | None:
        """Cuts the next image into patches ahead of its turn. None if its features are known already."""
        if self in image.pinned_features or image.key in self._remembered:
            return None
        if self._prepared is None or self._prepared[0] != image.key:
            self._prepared = image.key, self._patches.inputs(image, self._backend.plan.vision(image.patches).rows)
        return self._prepared[1]

    def _encode(self, image: ModelImage, accounts: list[Stats]) -> np.ndarray:
        started = time.perf_counter()
        graph = self._backend.plan.vision(image.patches)
        inputs, self._prepared = self.prepare(image), None
        assert inputs is not None
        features = self._backend.encode(graph, inputs)[: image.tokens].copy()
        TRACE.info("%s: %d×%d patches", graph.name, *image.grid)
        for stats in accounts:
            stats.add_pass(graph.name, "vision", time.perf_counter() - started)
            stats.patches_used += image.patches
            stats.patches_padded += graph.rows
        if not np.isfinite(features).all():
            raise NumericalError(
                f"{graph.name} gave non-finite image features (NaN or infinity). The weights may be damaged"
            )
        features.flags.writeable = False
        return features

    def _remember(self, key: bytes, features: np.ndarray) -> None:
        if self._remembered.pop(key, None) is None:
            self.bytes += features.nbytes
        self._remembered[key] = features
        # The latest always stays: the next piece of its prompt needs it.
        while (self.bytes > self._max_bytes and len(self._remembered) > 1) or len(self._remembered) > MOST_IMAGES:
            self.bytes -= self._remembered.popitem(last=False)[1].nbytes
