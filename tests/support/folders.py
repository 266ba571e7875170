"""Small data sets, a detector whose answer tells its images apart, and saved result files."""

import json
import re
import resource
from contextlib import contextmanager

from PIL import Image

from tests.support.media import greys, write_pages, write_video
from tests.support.scripted import box, scripted

# The lines that `write_mixed_folder` should get: name, page or frame, and grey level.
MIXED_LINES = [
    ("a/1.png", None, 1),
    ("a/2.png", None, 2),
    ("b/1.png", None, 3),
    *(("clip.mp4", frame, frame) for frame in range(4)),
    ("doc.pdf", 1, 0),
    ("doc.pdf", 2, 1),
]


def write_grey(path, level, size=(56, 56)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (20 * level,) * 3).save(path)
    return path


def write_mixed_folder(folder):
    for name, _, level in MIXED_LINES[:3]:
        write_grey(folder / name, level)
    write_video(folder / "clip.mp4", greys(4))
    write_pages(folder / "doc.pdf", greys(2))
    return folder


def grey_reader(before_pass=None):
    """It finds one cat, whose left edge in hundredths is the image's grey level."""

    def answer(_, brightness):
        return "<ref>cat</ref>" + box(10 * round(brightness * 255 / 20), 100, 500, 600)

    return scripted(answer, before_pass, slots=2, cache_length=[1024])


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def summarised(records, folder):
    """In the form of `MIXED_LINES`."""
    return [
        (
            record["image"].removeprefix(f"{folder}/"),
            record.get("page", record.get("frame")),
            round(100 * record["xyxy"][0][0] / record["image_size"][0]),
        )
        for record in records
    ]


@contextmanager
def no_file_past(size):
    """Writes then stop part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def level_of(brightness):
    return round(brightness * 255 / 5)


def write_level(path, level):
    """One of fifty pictures that `class_reader` tells apart, 100 pixels a side."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (100, 100), (5 * level,) * 3).save(path)
    return path


def boxes_of(level, phrase):
    """What `class_reader` finds, in pixels. It differs with the picture and with the phrase, and may be nothing."""
    row = sum(phrase.encode()) % 40
    return [(level, row, level + 20 + 10 * at, row + 30) for at in range((level + row) % 3)]


def class_reader(asked):
    """It answers for each phrase in the prompt, and adds the picture's level and the phrase to the set `asked`."""

    def answer(prompt, brightness):
        level, phrases = level_of(brightness), re.search(r"description: (.*)\.", prompt)[1].split("</c>")
        asked.update((level, phrase) for phrase in phrases)
        found = {each: [box(*(10 * at for at in place)) for place in boxes_of(level, each)] for each in phrases}
        return "".join(f"<ref>{phrase}</ref>{''.join(boxes) or '<box>None</box>'}" for phrase, boxes in found.items())

    detector = scripted(answer, slots=2, cache_length=[1024])
    detector.forget = lambda: (asked.clear(), detector.engine.backend.answer_ids.cache_clear())
    return detector
