"""The masks that exports have computed, in one SQLite file that all of them share."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from la_neuron.core.errors import StorageError
from la_neuron.core.results.masks import Corners, Mask
from la_neuron.core.results.sam import sam_identity
from la_neuron.core.results.segmenting import RULES_VERSION
from la_neuron.core.storage.cache import cache_folder
from la_neuron.datasets.saved.items import ImageId

WAIT_SECONDS = 60  # for another export, which holds the lock only while it writes a batch


class MaskCache:
    def __init__(self, model: str | Path) -> None:
        self._path, self._model = cache_folder() / "masks.sqlite", sam_identity(model)
        with self._failing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=WAIT_SECONDS)
            self._database.execute("CREATE TABLE IF NOT EXISTS masks (key BLOB PRIMARY KEY, counts TEXT NOT NULL)")

    def get(self, image: ImageId, size: tuple[int, int], prompts: Iterable[Corners]) -> dict[Corners, Mask]:
        query, database = "SELECT counts FROM masks WHERE key = ?", self._database
        with self._failing():
            return {
                prompt: Mask(size, counts)
                for prompt in prompts
                for (counts,) in database.execute(query, [self._key(image, size, prompt)]).fetchall()
            }

    def add(self, image: ImageId, masks: Mapping[Corners, Mask]) -> None:
        rows = [(self._key(image, mask.size, prompt), mask.counts) for prompt, mask in masks.items()]
        with self._failing(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO masks VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    def _key(self, image: ImageId, size: tuple[int, int], prompt: Corners) -> bytes:
        return hashlib.sha256(ascii((RULES_VERSION, self._model, image, size, prompt)).encode()).digest()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as cause:
            raise StorageError(
                f"cannot keep masks in {self._path}: {cause}. Delete it if it is damaged, or set XDG_CACHE_HOME to "
                "another folder"
            ) from None
