"""Puts the words that `detect_text` found in reading order, by a recursive XY-cut of their boxes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from statistics import median, median_low

import numpy as np

from la_neuron.core.results.boxes import Detection, as_boxes

MAX_SKEW_DEGREES = 5
MIN_COLUMN_LINES = 4  # the spaces of fewer justified lines often line up by chance
MIN_PROSE_LETTERS = 20  # on a line; a CJK character counts as two
FULL_LINE = 0.75  # of its column's width
HEADING_SIZE = 1.3  # times the height of the text around it

# In heights of the text.
GUTTER = 0.6  # a narrower gap is a space between words
CELL_GAP = 1.5  # a wider gap within a line becomes a tab
MARGIN = 0.3  # lines that start this close to their column's edge start at it
MARKER_WIDTH = 2.5  # of a list's bullets or numbers
DOUBLE_SPACING = 1.5  # the widest gap between lines that can be the usual one
PARAGRAPH_GAP = 0.6  # beyond the usual gap between lines
SECTION_GAP = 2.5  # likewise. Columns end at such a gap, if it is right across the page


def one_line(text: str) -> str:
    """Without control characters. Joiners and direction marks stay, as some scripts need them."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


@dataclass(frozen=True)
class _Box:
    """A word or a line, on a page that has been set straight."""

    text: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top


_Boxes = list[_Box]


def reading_order(detections: Iterable[Detection]) -> str:
    """A blank line parts paragraphs and columns, and a tab parts the cells of a row."""
    found = [each for each in detections if one_line(each.label)]
    if not found:
        return ""
    directions = Counter(unicodedata.bidirectional(letter) for each in found for letter in each.label)
    is_mirrored = directions["R"] + directions["AL"] > directions["L"]
    corners = _deskewed(as_boxes(found), is_mirrored).tolist()
    boxes = [_Box(one_line(each.label), *place) for each, place in zip(found, corners, strict=True)]
    return "\n\n".join(
        "\n".join(_line_text(line, separator, is_mirrored) for line in paragraph)
        for block, separator in _blocks(boxes, "\t")
        for paragraph in _split_at_gaps(_lines(block), PARAGRAPH_GAP)
    )


def _deskewed(boxes: np.ndarray, is_mirrored: bool) -> np.ndarray:
    """Turned by the angle at which most boxes share a line or a margin. Right-to-left text is mirrored first."""
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    x = -x if is_mirrored else x
    width, height = np.maximum(abs(boxes[:, 2:] - boxes[:, :2]), 1).T

    def turned(slope: float) -> np.ndarray:
        across, down = x + slope * y, y - slope * x
        own_height = np.maximum(height - abs(slope) * width, height / 5)  # a box around a slanted line is too tall
        return np.stack([across - width / 2, down - own_height / 2, across + width / 2, down + own_height / 2], axis=1)

    def aligned_pairs(slope: float) -> float:
        left, top, _, bottom = turned(slope).T
        reaches = np.median(height) * np.array([[0.05], [0.1], [0.2]])
        edges = np.sort(left), np.sort(top + bottom) / 2
        return sum((np.searchsorted(each, each + reaches) - np.arange(len(each)) - 1).sum() / 3 for each in edges)

    slopes = np.tan(np.radians(np.linspace(-MAX_SKEW_DEGREES, MAX_SKEW_DEGREES, 20 * MAX_SKEW_DEGREES + 1)))
    possible = [slope for slope in sorted(slopes, key=abs) if np.median(height - abs(slope) * width) > 0]
    best = max(possible, key=aligned_pairs)
    return turned(best if aligned_pairs(best) > 1.1 * aligned_pairs(0) + 2 else 0)  # a few line up by chance


def _blocks(boxes: _Boxes, separator: str) -> Iterator[tuple[_Boxes, str]]:
    """The parts that are each read line by line, in order, and what a wide gap in their lines becomes."""
    across: _Boxes = []
    for bands in _split_at_gaps(_bands(boxes), SECTION_GAP):
        for section in _sections(bands):
            if columns := _columns(section):
                yield from [(across, separator)] if across else []
                for column in columns:
                    yield from _blocks(column, " ")  # in a column, such a gap is most likely from justifying
                across = []
            else:
                across += section
    yield from [(across, separator)] if across else []


def _runs(boxes: _Boxes, span: Callable[[_Box], tuple[float, float]]) -> list[_Boxes]:
    """Groups of boxes whose spans overlap, in the order of the spans."""
    runs: list[_Boxes] = []
    reach = -math.inf
    for box in sorted(boxes, key=span):
        start, end = span(box)
        if start > reach:
            runs.append([])
        runs[-1].append(box)
        reach = max(reach, end)
    return runs


def _bands(boxes: _Boxes) -> list[_Boxes]:
    """Cut wherever a gap runs right across. The boxes of tightly set lines overlap a little."""
    return _runs(boxes, lambda box: (box.top + box.height / 4, box.bottom - box.height / 4))


def _strips(boxes: _Boxes) -> list[_Boxes]:
    """Cut wherever a gutter runs right down."""
    return _runs(boxes, lambda box: (box.left - GUTTER * box.height / 2, box.right + GUTTER * box.height / 2))


def _has_gutter(boxes: _Boxes) -> bool:
    return len(_strips(boxes)) > 1


def _height(boxes: Iterable[_Box]) -> float:
    """Of a word with tall letters: the box of one without them is much lower."""
    heights = sorted(box.height for box in boxes)
    return heights[3 * len(heights) // 4]


def _width(boxes: _Boxes) -> float:
    return max(box.right for box in boxes) - min(box.left for box in boxes)


def _split_at_gaps(rows: list[_Boxes], extra: float) -> list[list[_Boxes]]:
    gaps = [min(box.top for box in lower) - max(box.bottom for box in upper) for upper, lower in pairwise(rows)]
    height = _height(chain(*rows))
    usual = min(max(median_low(gaps or [0]), 0), DOUBLE_SPACING * height)
    cuts = [index for index, gap in enumerate(gaps, 1) if gap > usual + extra * height]
    return [rows[start:end] for start, end in pairwise([0, *cuts, len(rows)])]


def _sections(bands: list[_Boxes]) -> list[_Boxes]:
    """Neighbouring bands are joined for as long as a gutter runs through them all."""
    height = _height(chain(*bands))
    # Where the columns' lines are not level, it takes two bands to show the gutter.
    starts_gutter = [_has_gutter(band) or _has_gutter(band + below) for band, below in pairwise([*bands, []])]
    # A short heading may leave the gutter open. It shows by its size, or by standing first and apart.
    is_apart = len(_split_at_gaps(bands, PARAGRAPH_GAP)[0]) == 1
    headings = {
        index
        for index, band in enumerate(bands[:-1])
        if not _has_gutter(band)
        and starts_gutter[index + 1]
        and (_height(band) > HEADING_SIZE * height or (index == 0 and is_apart))
    }
    sections: list[_Boxes] = []
    start = 0
    for index in range(len(bands)):
        if index >= start and starts_gutter[index] and index not in headings:
            first, end, section = index, index + 1, bands[index]
            while end < len(bands) and end not in headings and _has_gutter(section + bands[end]):
                section, end = section + bands[end], end + 1
            while first > start and first - 1 not in headings and _has_gutter(section + bands[first - 1]):
                section, first = section + bands[first - 1], first - 1
            sections += [*bands[start:first], section]
            start = end
    return sections + bands[start:]


def _columns(section: _Boxes) -> list[_Boxes]:
    """Its columns of prose. A table, a receipt or a form has none, and is read across."""
    strips, height = _strips(section), _height(section)
    columns: list[_Boxes] = []
    markers: _Boxes = []
    for strip in strips if len(strips) > 1 else ():
        if _is_prose(strip):
            columns.append(markers + strip)
            markers = []
        elif _width(strip) < MARKER_WIDTH * height and not markers:
            markers = strip
        else:
            return []
    if markers or len(columns) < 2 or max(len(_lines(column)) for column in columns) < MIN_COLUMN_LINES:
        return []
    gutters = [_width(first + second) - _width(first) - _width(second) for first, second in pairwise(columns)]
    is_gutter = min(map(_word_space, columns)) < min(gutters) and max(gutters) < max(map(_width, columns)) / 2
    return columns if is_gutter else []


def _word_space(boxes: _Boxes) -> float:
    return median([after.left - before.right for line in _lines(boxes) for before, after in pairwise(line)] or [0])


def _is_prose(strip: _Boxes) -> bool:
    """Most of its lines are long, start at its margin, and end only where it does."""
    lines, width = _lines(strip), _width(strip)
    margin = median_low(line[0].left for line in lines)
    flush = (line for line in lines if abs(line[0].left - margin) < MARGIN * _height(line))
    full = [" ".join(box.text for box in line) for line in flush if _width(line) >= FULL_LINE * width]
    return 2 * sum(len(text) + sum(map(_is_cjk, text)) >= MIN_PROSE_LETTERS for text in full) >= len(lines)


def _lines(boxes: _Boxes) -> list[_Boxes]:
    lines: list[_Boxes] = []
    for box in sorted(boxes, key=lambda box: box.top + box.bottom):
        if lines and _is_on(box, lines[-1]):
            lines[-1].append(box)
        else:
            lines.append([box])
    return [sorted(line, key=lambda box: box.left) for line in lines]


def _is_on(box: _Box, line: _Boxes) -> bool:
    top, bottom = median(each.top for each in line), median(each.bottom for each in line)
    return min(bottom, box.bottom) - max(top, box.top) > min(box.height, bottom - top) / 2


def _line_text(line: _Boxes, separator: str, is_mirrored: bool) -> str:
    height = _height(line)
    cells = _runs(line, lambda box: (box.left, box.right + CELL_GAP * height))
    return separator.join(_joined([box.text for box in cell], is_mirrored) for cell in cells)


def _joined(words: list[str], is_mirrored: bool) -> str:
    if is_mirrored:  # a Latin phrase in it still reads from the left
        runs = groupby(words, lambda word: "L" in map(unicodedata.bidirectional, word))
        words = [word for is_latin, run in runs for word in list(run)[:: -1 if is_latin else 1]]
    spaced = (word if _is_cjk(before[-1]) or _is_cjk(word[0]) else f" {word}" for before, word in pairwise(words))
    return words[0] + "".join(spaced)


def _is_cjk(letter: str) -> bool:
    """Korean is as wide, but has spaces between its words. So have emoji."""
    is_wide = unicodedata.east_asian_width(letter) in ("W", "F", "H")
    return is_wide and unicodedata.category(letter) != "So" and "HANGUL" not in unicodedata.name(letter, "")
