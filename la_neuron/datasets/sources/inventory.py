"""S3 Inventory reports: a manifest.json with its lists, or one list in CSV, Parquet or ORC."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus

from la_neuron.core.errors import InputError, require
from la_neuron.core.storage.locations import first_text, local_copy
from la_neuron.core.storage.s3 import S3
from la_neuron.core.storage.text import json_object, text_lines

LIST_SUFFIXES = (".csv.gz", ".parquet", ".orc")
# The fields that matter, as a CSV report's schema names them and as the other formats do.
FIELDS = {"Bucket": "bucket", "Key": "key", "IsLatest": "is_latest", "IsDeleteMarker": "is_delete_marker"}
FIELDS |= {"ETag": "e_tag"}
VERSIONED = ["bucket", "key", "version_id", "is_latest", "is_delete_marker"]
CSV_START = re.compile(r'"[\w.-]{3,}","[^"\s]+"')  # every field is quoted, and a key is URL-encoded


def is_inventory(path: str) -> bool:
    return path.lower().endswith(LIST_SUFFIXES) or (
        path.lower().endswith(".json") and '"fileSchema"' in first_text(path)
    )


def inventory_objects(path: str) -> Iterator[tuple[str, str | None]]:
    """The address of each current object, and its ETag if the report has that field."""
    lists, columns = ([path], None) if path.lower().endswith(LIST_SUFFIXES) else _read_manifest(path)
    for each in lists:
        with local_copy(each, InputError) as copy:
            rows = _csv_rows(copy, each, columns) if each.lower().endswith(".gz") else _arrow_rows(copy, each)
            for row in rows:
                if row.get("is_latest") not in (False, "false") and row.get("is_delete_marker") not in (True, "true"):
                    yield f"{S3}{row['bucket']}/{row['key']}", f'"{row["e_tag"]}"' if row.get("e_tag") else None


def _read_manifest(path: str) -> tuple[list[str], list[str]]:
    with local_copy(path, InputError) as copy:
        manifest = json_object("".join(text_lines(copy, path)), path)
    try:
        bucket = manifest["destinationBucket"].rpartition(":")[2]  # of an ARN
        columns = [FIELDS.get(name.strip(), "") for name in manifest["fileSchema"].split(",")]
        return [f"{S3}{bucket}/{each['key']}" for each in manifest["files"]], columns
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} lacks the destinationBucket or the files of an S3 Inventory manifest") from None


def _csv_rows(copy: Path, name: str, columns: list[str] | None) -> Iterator[dict[str, Any]]:
    try:
        with gzip.open(copy, "rt", encoding="utf-8", newline="") as file:
            if (first := file.readline()) and not CSV_START.match(first):
                raise InputError(f"{name} is not an S3 Inventory list. If it is a manifest of your own, unzip it")
            file.seek(0)
            for cells in filter(None, csv.reader(file)):
                # A list has no header. Only one that holds every version has two flags in these places.
                is_versioned = len(cells) >= len(VERSIONED) and set(cells[3:5]) <= {"true", "false"}
                row = dict(zip(columns or (VERSIONED if is_versioned else VERSIONED[:2]), cells, strict=False))
                yield row | {"key": unquote_plus(row["key"])}
    except (gzip.BadGzipFile, zlib.error, EOFError, UnicodeError, csv.Error, KeyError) as cause:
        raise InputError(f"{name} is damaged, or is not an S3 Inventory list: {cause}") from None


def _arrow_rows(copy: Path, name: str) -> Iterator[dict[str, Any]]:
    """Here keys are not URL-encoded."""
    kind = name.lower().rpartition(".")[2]
    datasets = require("pyarrow.dataset", "parquet", "An S3 Inventory list in Parquet or ORC")
    try:
        table = datasets.dataset(copy, format=kind)
        columns = [column for column in FIELDS.values() if column in table.schema.names]
        if columns[:2] != VERSIONED[:2]:
            raise ValueError("it has no columns named bucket and key")
        for batch in table.to_batches(columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (ValueError, OSError) as cause:
        raise InputError(f"{name} is damaged, or is not an S3 Inventory list: {cause}") from None
