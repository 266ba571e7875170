"""The in-memory images of recent results, which `crops` and `draw` need at full size.

A result holds only a small preview, or a list of many results would fill the memory. Its original stays here until the
result is dropped, or newer ones need the room.
"""

import weakref

from PIL import Image

MOST_BYTES = 256 * 2**20
MOST_IMAGES = 1000
BYTES_PER_PIXEL = 4  # Pillow pads RGB

Original = bytes | Image.Image

_kept: dict[int, tuple[Original, int]] = {}  # with its bytes, by the id of its preview, oldest first


def keep_original(preview: Image.Image, original: Original) -> None:
    """It takes no lock, as the garbage collector may run a finalizer at any moment. Each step is atomic."""
    size = len(original) if isinstance(original, bytes) else BYTES_PER_PIXEL * original.width * original.height
    _kept[id(preview)] = original, size
    weakref.finalize(preview, _kept.pop, id(preview), None)
    total = 0
    fits: dict[int, bool] = {}  # by the id of each original, as the results of one image share it
    for newer, (key, (each, size)) in enumerate(reversed(_kept.copy().items())):
        if id(each) not in fits:
            total += size
            fits[id(each)] = not newer or total <= MOST_BYTES
        if newer >= MOST_IMAGES or not fits[id(each)]:
            _kept.pop(key, None)


def original_of(preview: object) -> Original | None:
    return _kept.get(id(preview), (None, 0))[0]
