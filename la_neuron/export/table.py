"""Boxes as a CSV table."""

import csv
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from la_neuron.datasets.result_file import Line
from la_neuron.export.selection import Selection
from la_neuron.files import export_file

COLUMNS = (
    *("image", "page", "frame", "seconds", "width", "height"),
    *("label", "class_id", "confidence", "x1", "y1", "x2", "y2", "whole_image", "unanswered", "error"),
    *("stop_reason", "track_id"),
)
CSV_MARK = ",".join(f'"{name}"' for name in COLUMNS[: COLUMNS.index("error") + 1]).encode()  # of every release
FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(selection: Selection, out: Path) -> int:
    encoding = "utf-8" if selection.is_ascii else "utf-8-sig"  # without the mark, Excel guesses a legacy encoding
    with (
        export_file(out, CSV_MARK) as temporary,
        temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        # All text is quoted, or a spreadsheet that splits on semicolons would start a cell in the middle of it.
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for count, line in enumerate(selection.lines(), 1):  # noqa: B007
            writer.writerows(
                {name: _inert(cell) for name, cell in row.items()} for row in _rows(line, selection.class_ids)
            )
    return count


def _rows(line: Line, class_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    shared = {"image": line.origin.image, **line.origin.place}
    if line.result is None:
        yield shared | {"error": line.origin.error}
        return
    width, height = line.result.image_size
    shared |= {"width": width, "height": height, "unanswered": ", ".join(line.result.unanswered)}
    shared["stop_reason"] = line.result.stop_reason
    if not line.result.detections:
        yield shared
    for each in line.result:
        place = {name: round(at, 3) for name, at in zip(("x1", "y1", "x2", "y2"), each.coordinates, strict=False)}
        class_id = None if each.class_id is None else class_ids.get(each.label)
        found = {
            "label": each.label,
            "class_id": class_id,
            "track_id": each.track_id,
            "whole_image": int(each.whole_image),
        }
        yield shared | place | found | {"confidence": each.confidence and round(each.confidence, 6)}


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "")
    is_live = cell.startswith(("\t", "\r")) or unicodedata.normalize("NFKC", cell).lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_live else cell
