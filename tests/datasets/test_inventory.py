"""S3 Inventory reports, laid out as AWS documents them, as manifests."""

import gzip
import io
import json
from urllib.parse import quote_plus

import pyarrow
import pyarrow.orc
import pyarrow.parquet
import pytest

from la_neuron import InputError, detect_dataset
from la_neuron.datasets.sources.listing import list_files
from tests.support.folders import write_grey

WANTED = ["a b.png", "a+b.png", '100%25/猫, "x".png']
# The key, whether this is its latest version, and whether that is a delete marker.
OTHERS = [("notes.txt", 1, 0), ("folder/", 1, 0), (".hidden/1.png", 1, 0), ("gone.png", 1, 1), ("gone.png", 0, 0)]
SCHEMA = "Bucket, Key, VersionId, IsLatest, IsDeleteMarker, Size, ETag"
COLUMNS = ("bucket", "key", "version_id", "is_latest", "is_delete_marker", "size", "e_tag")


@pytest.fixture(scope="module")
def bucket(s3_server, tmp_path_factory):
    bucket = s3_server.create_bucket(Bucket="stock")
    for level, key in enumerate(WANTED):
        bucket.put_object(Key=key, Body=write_grey(tmp_path_factory.mktemp("grey") / "1.png", level).read_bytes())
    s3_server.create_bucket(Bucket="reports")
    return bucket


def listing(rows, suffix):
    if suffix == "csv.gz":
        cells = [[quote_plus(cell, "/") if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in rows]
        return gzip.compress("".join('"' + '","'.join(row) + '"\n' for row in cells).encode())
    table = pyarrow.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in rows])
    getattr(pyarrow, suffix).write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(("kind", "suffix"), [("CSV", "csv.gz"), ("Parquet", "parquet"), ("ORC", "orc")])
def test_a_report_stands_for_what_a_listing_would(s3_server, bucket, reader, kind, suffix):
    rows = [("stock", key, "v", True, False, 9, bucket.Object(key).e_tag.strip('"')) for key in WANTED]
    rows += [("stock", key, "v", bool(latest), bool(deleted), 0, "") for key, latest, deleted in OTHERS]
    lists = {f"stock/daily/data/{at}.{suffix}": listing(rows[at::2], suffix) for at in range(2)}
    manifest = {"destinationBucket": "arn:aws:s3:::reports", "fileFormat": kind}
    manifest["fileSchema"] = SCHEMA if kind == "CSV" else "struct<bucket:string,key:string>"
    manifest["files"] = [{"key": key, "size": len(body)} for key, body in lists.items()]
    for key, body in (lists | {f"stock/daily/{kind}/manifest.json": json.dumps(manifest, indent=2)}).items():
        s3_server.Object("reports", key).put(Body=body)
    report = f"s3://reports/stock/daily/{kind}/manifest.json"
    assert sorted(list_files(report)) == sorted(list_files("s3://stock"))
    alone = [file.path for key in lists for file in list_files(f"s3://reports/{key}")]
    assert sorted(alone) == sorted(f"s3://stock/{key}" for key in WANTED)
    assert detect_dataset(reader, report, "cat", out=None).results == len(WANTED)


def test_a_list_of_current_versions_has_no_flags(tmp_path):
    (path := tmp_path / "list.csv.gz").write_bytes(listing([("stock", "1.png", 9, "etag", False)], "csv.gz"))
    assert [file.path for file in list_files(str(path))] == ["s3://stock/1.png"]


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("own.csv.gz", gzip.compress(b"image,label\n1.png,cat\n"), "unzip it"),
        ("cut.csv.gz", listing([("stock", f"{at}.png") for at in range(999)], "csv.gz")[:-40], "is damaged"),
        ("junk.parquet", b"junk", "is damaged"),
        ("unzipped.csv", b'"stock","1.png"\n', "give the report's manifest.json"),
        ("manifest.json", b'{"fileSchema": "Bucket, Key"}', "lacks the destinationBucket"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_report_is_refused(tmp_path, name, body, message):
    (tmp_path / name).write_bytes(body)
    with pytest.raises(InputError, match=message):
        list(list_files(str(tmp_path / name)))
