"""Finds an installed font that can write a label."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from PIL import ImageFont

from la_neuron.core.errors import LaNeuronWarning

FONT_VARIABLE = "LA_NEURON_FONT"
WIDE_FONTS = (  # Pillow looks for these in the system's font folders
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "Arial Unicode.ttf",
    "Hiragino Sans GB.ttc",
    "msyh.ttc",
    "malgun.ttf",
)
NOT_A_CHARACTER = "\uffff"  # every font draws its "missing" glyph for it

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def font_for(text: str, size: int) -> Font:
    name, complete = _font_name("".join(sorted({letter for letter in text if not letter.isascii()})))
    if not complete:
        warnings.warn(
            "no installed font has every character of a label, so some are drawn as boxes. "
            f"Install one (fonts-noto-cjk on Debian and Ubuntu), or set {FONT_VARIABLE} to a font file",
            LaNeuronWarning,
            stacklevel=4,
        )
    return _load(name, size)


@lru_cache(maxsize=64)
def _load(name: str | None, size: int) -> Font:
    return ImageFont.load_default(size) if name is None else ImageFont.truetype(name, size)


@lru_cache(maxsize=1024)
def _font_name(letters: str) -> tuple[str | None, bool]:
    for name in _candidates(letters):
        with suppress(OSError):
            font = _load(name, 16)
            missing = bytes(font.getmask(NOT_A_CHARACTER))
            if all(bytes(font.getmask(letter)) != missing for letter in letters):
                return name, True
    return None, False


def _candidates(letters: str) -> Iterator[str | None]:
    if FONT_VARIABLE in os.environ:
        yield os.environ[FONT_VARIABLE]
    yield None  # Pillow's own, which has little beyond ASCII
    yield from WIDE_FONTS
    if shutil.which("fc-list"):
        charset = " ".join(f"{ord(letter):x}" for letter in letters)
        listed = subprocess.run(["fc-list", "-f", "%{file}\n", f":charset={charset}"], capture_output=True, text=True)
        yield from sorted(listed.stdout.splitlines())
