"""Boxes as a table with a row for each: CSV or Parquet."""

import csv
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from la_neuron.core.errors import require
from la_neuron.core.storage.files import export_file
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.saved.result_file import Line

COLUMNS = (
    *("image", "page", "frame", "seconds", "width", "height"),
    *("label", "class_id", "confidence", "x1", "y1", "x2", "y2", "whole_image", "unanswered", "error"),
    *("stop_reason", "track_id"),
)
CSV_MARK = ",".join(f'"{name}"' for name in COLUMNS[: COLUMNS.index("error") + 1]).encode()  # of every release
FORMULA_STARTS = ("=", "+", "-", "@")
CORNERS = ("x1", "y1", "x2", "y2")
CSV_DECIMALS = {"confidence": 6} | dict.fromkeys(CORNERS, 3)

PARQUET_TYPES = (
    dict.fromkeys((*COLUMNS, "certainty", "path", "sha256"), "string")
    | dict.fromkeys(("page", "frame", "width", "height", "class_id", "track_id"), "int64")
    | dict.fromkeys(("seconds", "confidence", "certainty", *CORNERS), "double")
    | {"whole_image": "bool"}
)
PARQUET_MARK = b"Model-labelled with la-neuron"
ROW_GROUP = 50_000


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
                {name: _csv_cell(name, row[name]) for name in COLUMNS if name in row}
                for row in _rows(line, selection.class_ids)
            )
    return count


def write_parquet(selection: Selection, out: Path) -> int:
    arrow, parquet = (require(module, "parquet", "Writing Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    schema = arrow.schema(PARQUET_TYPES.items(), metadata={"description": PARQUET_MARK})
    rows: list[dict[str, Any]] = []
    with (
        export_file(out, PARQUET_MARK) as temporary,
        temporary.open("wb") as file,
        parquet.ParquetWriter(file, schema) as writer,
    ):
        for count, line in enumerate(selection.lines(), 1):  # noqa: B007
            if len(rows) >= ROW_GROUP:
                writer.write_table(arrow.Table.from_pylist(rows, schema))
                rows.clear()
            rows += ({name: _as_utf8(cell) for name, cell in row.items()} for row in _rows(line, selection.class_ids))
        writer.write_table(arrow.Table.from_pylist(rows, schema))
    return count


def _as_utf8(cell: object) -> object:
    """A file's name need not be."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _rows(line: Line, class_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    shared = {"image": line.origin.image, "path": line.origin.path, "sha256": line.origin.sha256, **line.origin.place}
    if line.result is None:
        yield shared | {"error": line.origin.error}
        return
    width, height = line.result.image_size
    shared |= {"width": width, "height": height, "unanswered": ", ".join(line.result.unanswered)}
    shared["stop_reason"] = line.result.stop_reason
    if not line.result.detections:
        yield shared
    for each in line.result:
        place = dict(zip(CORNERS, each.coordinates, strict=False))
        class_id = None if each.class_id is None else class_ids.get(each.label)
        found = {
            "label": each.label,
            "class_id": class_id,
            "track_id": each.track_id,
            "whole_image": bool(each.whole_image),
            "confidence": each.confidence,
            "certainty": each.certainty,
        }
        yield shared | place | found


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
