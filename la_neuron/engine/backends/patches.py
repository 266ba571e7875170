"""The vision graph's inputs. Whatever depends on the grid's shape is made here, so the graph need not know it."""

from functools import lru_cache

import numpy as np

from la_neuron.core.images.sizing import MERGE, ModelImage
from la_neuron.engine.checkpoint.config import ModelConfig, VisionConfig

ROTARY_BASE = 10_000
CUBIC_SHARPNESS = -0.75  # torch's kernel, which the model was trained with; Pillow's differs
GRIDS_REMEMBERED = 4


def pixel_scaling(config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """A byte is multiplied by the first, and the second is taken off. Each is [channel, 1, 1]."""
    deviation = np.array(config.preprocessor.image_std, np.float32)[:, None, None]
    return 1 / (255 * deviation), np.array(config.preprocessor.image_mean, np.float32)[:, None, None] / deviation


def rotary_frequencies(vision: VisionConfig) -> np.ndarray:
    return (ROTARY_BASE ** (-np.arange(0, vision.head_size, 4) / vision.head_size)).astype(np.float32)


class PatchMaker:
    def __init__(self, config: ModelConfig, position_table: np.ndarray) -> None:
        self._vision = config.vision_config
        self._table = position_table
        self._scale, self._offset = pixel_scaling(config)
        self._placement = lru_cache(GRIDS_REMEMBERED)(self._make_placement)

    def inputs(self, image: ModelImage, bucket: int) -> dict[str, np.ndarray]:
        side, (rows, columns) = self._vision.patch_size, image.grid
        cut = image.pixels.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3)
        patches = np.zeros((bucket, 3, side, side), np.float32)
        real = patches[: image.patches]
        np.multiply(_by_block(cut), self._scale, out=real)
        real -= self._offset
        return {"patches": patches.reshape(bucket, -1), **self._placement(image.grid, bucket)}

    def _make_placement(self, grid: tuple[int, int], bucket: int) -> dict[str, np.ndarray]:
        rows, columns = grid
        height, width, channels = self._table.shape
        by_row = _cubic_weights(height, rows) @ self._table.reshape(height, -1)
        positions = _cubic_weights(width, columns) @ by_row.reshape(rows, width, channels)
        row, column = np.indices(grid, np.float32)[..., None] * rotary_frequencies(self._vision)
        angles = _by_block(np.stack([column, row], axis=-1).reshape(rows, columns, -1))
        tables = {
            "positions": _by_block(positions),
            "cos": np.cos(angles),
            "sin": np.sin(angles),
            "is_patch": np.ones(rows * columns, np.int32),
        }
        return {name: _padded(table, bucket) for name, table in tables.items()}


def _by_block(grid: np.ndarray) -> np.ndarray:
    """[rows, columns, ...] to [patches, ...], with the patches of each 2×2 block together."""
    rows, columns, *rest = grid.shape
    blocks = grid.reshape(rows // MERGE, MERGE, columns // MERGE, MERGE, *rest)
    return blocks.swapaxes(1, 2).reshape(rows * columns, *rest)


def _padded(table: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(table, [(0, rows - len(table))] + [(0, 0)] * (table.ndim - 1))


def _cubic_weights(old: int, new: int) -> np.ndarray:
    """The [new, old] matrix of bicubic resizing along one axis, with no antialiasing and with edges repeated."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), CUBIC_SHARPNESS
    kernel = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1)), kernel)
    return weights.astype(np.float32)
