"""Exports to S3, and as Parquet."""

import csv
import json

import pyarrow.parquet
import pytest
from botocore.exceptions import ClientError, EndpointConnectionError, NoCredentialsError

from la_neuron import InputError, StorageError, count_results, detect_dataset, export_results, read_results
from la_neuron.datasets.formats import table
from la_neuron.datasets.saved import objects
from tests.support.folders import write_grey, write_mixed_folder
from tests.support.s3 import before_requests, count_calls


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


@pytest.fixture(scope="module")
def outdated(reader, bucket, tmp_path_factory):
    """A run of forty objects, of which 07 has since changed and 11 and 39 have gone."""
    folder = tmp_path_factory.mktemp("outdated")
    image = write_grey(folder / "1.png", 1).read_bytes()
    for number in range(40):
        bucket.put_object(Key=f"aged/{number:02}.png", Body=image + bytes(number))
    detect_dataset(reader, "s3://exports/aged", "cat", out=folder / "r.jsonl")
    bucket.put_object(Key="aged/07.png", Body=image + b"edited")
    bucket.Object("aged/11.png").delete(), bucket.Object("aged/39.png").delete()
    return folder / "r.jsonl"


def tabled(results, out, **options):
    """The numbers of the images that have no row, and the account's warnings."""
    accounts = []
    export_results(results, out, on_account=accounts.append, **options)
    with out.open() as file:
        numbers = {int(row["image"][-6:-4]) for row in csv.DictReader(file)}
    return set(range(40)) - numbers, "; ".join(accounts[0].warnings())


def refuse(monkeypatch, operation, error=None):
    def fail(_):
        raise error or ClientError({"Error": {"Code": "AccessDenied"}}, operation)

    before_requests(monkeypatch, operation, fail)


def test_a_table_leaves_out_a_changed_object_at_the_cost_of_a_listing(outdated, tmp_path, monkeypatch):
    lists, heads, gets = (count_calls(monkeypatch, each) for each in ("ListObjectsV2", "HeadObject", "GetObject"))
    assert tabled(outdated, tmp_path / "t.csv", keep_missing=True) == (set(), "") and not lists
    lacking, said = tabled(outdated, tmp_path / "t.csv")
    assert lacking == {7} and "07.png has changed" in said and "gone keep their rows: 2" in said
    assert len(lists) == 1 and {each["Key"] for each in heads + gets} == {"aged/07.png"}
    assert count_results(outdated, on_account=lambda _: None).images == 39


@pytest.mark.parametrize("denied", ["ListObjectsV2", "GetObject"])
def test_either_listing_or_reading_is_enough_to_tell(outdated, tmp_path, monkeypatch, denied):
    refuse(monkeypatch, denied)
    assert tabled(outdated, tmp_path / "t.csv")[0] == {7}


@pytest.mark.parametrize("error", [None, NoCredentialsError(), EndpointConnectionError(endpoint_url="")])
def test_a_table_needs_no_access_to_the_images(outdated, tmp_path, monkeypatch, error):
    monkeypatch.setattr(objects, "PAGE", 20)
    refuse(monkeypatch, "ListObjectsV2", error), refuse(monkeypatch, "HeadObject", error)
    lists, heads = count_calls(monkeypatch, "ListObjectsV2"), count_calls(monkeypatch, "HeadObject")
    lacking, said = tabled(outdated, tmp_path / "t.csv")
    assert not lacking and "could not be checked are taken to be unchanged: 40" in said
    assert (len(lists), len(heads)) == (1, 0 if error else objects.HEADS_AT_ONCE)


def test_a_few_objects_among_many_do_not_cost_a_listing_of_them_all(outdated, bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "4")
    monkeypatch.setattr(objects, "PAGE", 4), monkeypatch.setattr(objects, "KEYS_PER_HEAD", 2)
    etags = {f"s3://exports/{key}": bucket.Object(key).e_tag for key in ("aged/02.png", "aged/20.png", "aged/38.png")}
    etags |= {"s3://exports/aged/39.png": objects.GONE, "s3://no-such-bucket/1.png": objects.GONE}
    lists = count_calls(monkeypatch, "ListObjectsV2")
    assert dict(objects.current_etags(etags)) == etags and len(lists) == 2
