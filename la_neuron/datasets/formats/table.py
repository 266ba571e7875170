"""Boxes as a table with a row for each: CSV or Parquet."""

import csv
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from la_neuron.core.errors import require
from la_neuron.datasets.formats.selection import DESCRIPTION, Selection
from la_neuron.datasets.saved.account import FAILED
from la_neuron.datasets.saved.items import Item

COLUMNS = (
    *("image", "page", "frame", "seconds", "width", "height"),
    *("label", "class_id", "confidence", "x1", "y1", "x2", "y2", "whole_image", "unanswered", "error"),
    *("stop_reason", "track_id"),
)
FORMULA_STARTS = ("=", "+", "-", "@")
CORNERS = ("x1", "y1", "x2", "y2")
CSV_DECIMALS = {"confidence": 6} | dict.fromkeys(CORNERS, 3)

PARQUET_TYPES = (
    dict.fromkeys((*COLUMNS, "certainty", "path", "sha256"), "string")
    | dict.fromkeys(("page", "frame", "width", "height", "class_id", "track_id"), "int64")
    | dict.fromkeys(("seconds", "confidence", "certainty", *CORNERS), "double")
    | dict.fromkeys(("whole_image", "guessed"), "bool")
)
ROW_GROUP = 50_000


def write_csv(selection: Selection, out: Path) -> None:
    is_ascii = selection.dataset.is_ascii and all(map(str.isascii, selection.classes.ids))
    encoding = "utf-8" if is_ascii else "utf-8-sig"  # without the mark, Excel guesses a legacy encoding
    with out.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        # All text is quoted, or a spreadsheet that splits on semicolons would start a cell in the middle of it.
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(
            {name: _csv_cell(name, row[name]) for name in COLUMNS if name in row} for row in _all_rows(selection)
        )


def write_parquet(selection: Selection, out: Path) -> None:
    arrow, parquet = (require(module, "parquet", "Writing Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    schema = arrow.schema(PARQUET_TYPES.items(), metadata={"description": DESCRIPTION})
    rows = ({name: _as_utf8(cell) for name, cell in row.items()} for row in _all_rows(selection))
    with out.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, ROW_GROUP)):
            writer.write_table(arrow.Table.from_pylist(group, schema))


def _as_utf8(cell: object) -> object:
    """A file's name need not be."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _all_rows(selection: Selection) -> Iterator[dict[str, Any]]:
    gone = []
    for item in selection.items(selection.account):
        if item.failed:
            selection.account.leave_out(FAILED, "each has a row with its error")
        else:
            selection.account.add(item)
            gone += [item.origin.image] if item.file is None and selection.dataset.has_images else []
        yield from _rows(item, selection.classes.ids)
    if gone:
        selection.account.notes.append(f"images that are gone keep their rows: {len(gone):,} (the first: {gone[0]})")


def _rows(item: Item, class_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    shared = {"image": item.origin.image, "path": item.origin.path, "sha256": item.origin.sha256, **item.origin.place}
    if item.failed:
        yield shared | {"error": item.origin.error}
        return
    width, height = item.size
    shared |= {"width": width, "height": height, "unanswered": ", ".join(item.result.unanswered)}
    shared["stop_reason"] = item.result.stop_reason
    if not item.found:
        yield shared
    for name, each in item.found:
        found = {
            "label": each.label,
            "class_id": None if name is None else class_ids[name],
            "track_id": each.track_id,
            "whole_image": bool(each.whole_image),
            "confidence": each.confidence,
            "certainty": each.certainty,
            "guessed": each.guessed,
        }
        yield shared | dict(zip(CORNERS, each.coordinates, strict=False)) | found


def _csv_cell(column: str, cell: Any) -> object:
    if isinstance(cell, bool):
        return int(cell)
    if column in CSV_DECIMALS and cell is not None:
        return round(cell, CSV_DECIMALS[column])
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "")
    is_live = cell.startswith(("\t", "\r")) or unicodedata.normalize("NFKC", cell).lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_live else cell
