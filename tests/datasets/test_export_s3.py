"""Exports to S3, and as Parquet."""

import csv
import json

import pyarrow.parquet
import pytest

from la_neuron import InputError, StorageError, detect_dataset, export_results, read_results
from la_neuron.datasets.formats import table
from tests.support.folders import write_grey, write_mixed_folder
from tests.support.s3 import before_requests


@pytest.fixture(scope="module")
def results(reader, tmp_path_factory):
    data = write_mixed_folder(tmp_path_factory.mktemp("data"))
    (data / "bad.png").write_bytes(b"junk")
    write_grey(data / "caf\udce9.png", 4)
    detect_dataset(reader, data, "cat", out=data.parent / "exported.jsonl")
    return data.parent / "exported.jsonl"


@pytest.fixture(scope="module")
def bucket(s3_server):
    return s3_server.create_bucket(Bucket="exports")


def stored(bucket, prefix):
    return {each.key.removeprefix(prefix): each.get()["Body"].read() for each in bucket.objects.filter(Prefix=prefix)}


def test_parquet_has_the_rows_of_the_csv_with_their_types(results, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "ROW_GROUP", 4)
    for name in ("boxes.csv", "boxes.parquet", "boxes.parquet"):
        assert export_results(results, tmp_path / name) == 10  # and a row for the file that failed
    assert pyarrow.parquet.ParquetFile(tmp_path / "boxes.parquet").num_row_groups == 3
    rows = pyarrow.parquet.read_table(tmp_path / "boxes.parquet").to_pylist()
    written = csv.DictReader((tmp_path / "boxes.csv").read_text("utf-8-sig").splitlines())
    for row, cells, line in zip(rows, written, read_results(results), strict=True):
        assert (row["image"], row["sha256"], row["error"]) == (cells["image"], line.origin.sha256, line.origin.error)
        assert (row["page"], row["frame"]) == (line.origin.page, line.origin.frame)
        for box in line.result or ():
            assert [row[name] for name in table.CORNERS] == list(box.coordinates)
            assert (row["label"], row["class_id"], row["confidence"]) == ("cat", 0, box.confidence)
            assert row["whole_image"] is False


@pytest.mark.parametrize("name", ["boxes.csv", "boxes.parquet", "coco.json"])
def test_a_file_replaces_only_an_earlier_export(results, bucket, tmp_path, name):
    export_results(results, tmp_path / name)
    for _ in range(2):
        export_results(results, f"s3://exports/files/{name}")
    assert stored(bucket, "files/")[name] == (tmp_path / name).read_bytes()
    bucket.put_object(Key=f"theirs/{name}", Body=b"someone's work" * 20_000)
    with pytest.raises(InputError, match=f"^s3://exports/theirs/{name} is not an earlier export"):
        export_results(results, f"s3://exports/theirs/{name}")


def test_a_folder_that_broke_off_is_finished_and_an_edited_one_is_kept(results, bucket, tmp_path, monkeypatch):
    def failing(request):
        if request["Key"].endswith(".txt"):
            raise ConnectionResetError("the network is down")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="network is down"):
        before_requests(patch, "PutObject", failing)
        export_results(results, "s3://exports/yolo/", "yolo", val_share=0.9)
    assert "data.yaml" not in stored(bucket, "yolo/") and len(stored(bucket, "yolo/")) > 1
    export_results(results, "s3://exports/yolo/", "yolo", val_share=0.2)
    export_results(results, out := tmp_path / "yolo", "yolo")
    local = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    ledger = {".la-neuron.json": None}
    assert stored(bucket, "yolo/") | ledger == local | ledger
    bucket.put_object(Key="yolo/data.yaml", Body=b"names: [mine]")
    with pytest.raises(InputError, match=r"s3://exports/yolo/data\.yaml has been edited"):
        export_results(results, "s3://exports/yolo", "yolo")


def test_what_names_its_own_files_names_no_temporary_folder(results, bucket):
    export_results(results, "s3://exports/review", "label-studio")
    files = stored(bucket, "review/")
    assert {task["data"]["image"] for task in json.loads(files["tasks.json"])} == {
        f"s3://exports/review/{name}" for name in files if name.startswith("images/")
    }
    with pytest.warns(match="the trainer cannot read S3"):
        export_results(results, "s3://exports/sets/cats", "locateanything")
    assert json.loads(stored(bucket, "sets/cats/")["recipe.json"])["cats"]["root"] == "cats"


def test_a_coco_file_leaves_out_objects_that_have_gone_or_changed(reader, bucket, tmp_path):
    def put(name, level):
        bucket.put_object(Key=f"photos/{name}", Body=write_grey(tmp_path / "1.png", level).read_bytes())

    def names():
        export_results(out, tmp_path / "set.json")
        return [each["file_name"] for each in json.loads((tmp_path / "set.json").read_text())["images"]]

    for level in range(3):
        put(f"jan/{level}.png", level)
    detect_dataset(reader, "s3://exports/photos", "cat", out=(out := tmp_path / "r.jsonl"))
    export_results(out, "s3://exports/photos/yolo", "yolo")
    put("jan/1.png", 7), put("feb/3.png", 3), bucket.Object("photos/jan/2.png").delete()
    assert names() == ["0.png"]
    assert detect_dataset(reader, "s3://exports/photos", "cat", out=out).files == 3  # and none of the export's
    assert sorted(names()) == ["../feb/3.png", "0.png", "1.png"]
