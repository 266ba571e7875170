import json

import pytest
from botocore.auth import SigV4Auth
from moto import settings as moto_settings

from la_neuron import InputError, StorageError, detect_dataset, export_results
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.sources.listing import list_files
from tests.support.folders import MIXED_LINES, read_records, summarised, write_grey, write_mixed_folder
from tests.support.recorded import TINY
from tests.support.s3 import count_calls

DATA = "s3://photos/set"


@pytest.fixture(scope="module")
def bucket(s3_server, tmp_path_factory):
    bucket = s3_server.create_bucket(Bucket="photos")
    folder = write_mixed_folder(tmp_path_factory.mktemp("set"))
    for path in folder.rglob("*.*"):
        bucket.put_object(Key=f"set/{path.relative_to(folder)}", Body=path.read_bytes())
    bucket.put_object(Key="set-two/9.png", Body=b"another folder that starts alike")
    return bucket


def stored(bucket, key):
    return [json.loads(line) for line in bucket.Object(key).get()["Body"].read().splitlines()]


def test_a_run_from_s3_to_s3_is_saved_as_it_goes_and_resumes(bucket, reader, monkeypatch, tmp_path):
    def stop_at_the_fifth(line):
        seen.append(len(stored(bucket, "out/r.jsonl")))
        if len(seen) == 5:
            raise KeyboardInterrupt

    seen, out = [], "s3://photos/out/r.jsonl"
    with pytest.raises(KeyboardInterrupt):
        detect_dataset(reader, DATA, "cat", out=out, on_line=stop_at_the_fifth)
    assert seen[0] == 1
    assert detect_dataset(reader, DATA, "cat", out=out).results == 4
    assert summarised(stored(bucket, "out/r.jsonl"), DATA) == MIXED_LINES
    assert export_results(out, tmp_path / "yolo", "yolo") == 9
    downloads = count_calls(monkeypatch, "GetObject")
    assert detect_dataset(reader, DATA, "cat", out=out).already_done == 5
    assert {each["Key"] for each in downloads} == {"out/r.jsonl"}


def test_the_profile_and_the_region_sign_every_request_of_a_command(bucket, cli, monkeypatch, tmp_path):
    (tmp_path / "credentials").write_text("[prod]\naws_access_key_id = PROD\naws_secret_access_key = fake\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    scopes, scope = [], SigV4Auth.scope
    monkeypatch.setattr(SigV4Auth, "scope", lambda *given: scopes.append(scope(*given)) or scopes[-1])
    out, flags = "s3://photos/profile.jsonl", ("--profile", "prod", "--aws-region", "eu-west-1")
    assert cli("detect", TINY, f"{DATA}/a/1.png", "--labels", "circle", "--out", out, *flags)[0] == 0
    assert cli("eval", out, *flags)[0] == 0
    assert {tuple(each.split("/")[:3:2]) for each in scopes} == {("PROD", "eu-west-1")}
    assert cli("eval", out)[0] == 0 and "PROD" not in scopes[-1] and "eu-west-1" not in scopes[-1]
    status, _, errors = cli("eval", out, "--profile", "prud")
    assert status == 1 and "(prud) could not be found" in errors


def test_globs_and_listings_of_many_pages(bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    assert len(list(list_files(DATA))) == 5
    assert [each.path for each in list_files(f"{DATA}/*/1.png")] == [f"{DATA}/a/1.png", f"{DATA}/b/1.png"]
    assert [each.path for each in list_files(f"{DATA}/*.p*")] == [f"{DATA}/doc.pdf"]
    assert [each.path for each in list_files(f"{DATA}/**/[!2].png")] == [f"{DATA}/a/1.png", f"{DATA}/b/1.png"]
    assert [each.path for each in list_files(f"{DATA}/**/do?.pdf")] == [f"{DATA}/doc.pdf"]
    assert list(list_files(f"{DATA}/**")) == list(list_files(DATA))


@pytest.mark.parametrize("pattern", ["*", "*/", "[ab]", "a*/", "**/", "**/b", "*/*", "*.pdf", "**/*.png"])
def test_a_glob_finds_what_it_finds_on_a_disk(bucket, tmp_path, pattern):
    folder = write_mixed_folder(tmp_path)
    local = {each.path.removeprefix(str(folder)) for each in list_files(f"{folder}/{pattern}")}
    assert {each.path.removeprefix(DATA) for each in list_files(f"{DATA}/{pattern}")} == local != set()


@pytest.mark.parametrize("name", ["yolo/data.yaml", "yolo", "yolo/"])
def test_a_set_of_many_files_is_not_read_as_truth_from_s3(bucket, name):
    """Its label files would be looked for beside a temporary copy."""
    bucket.put_object(Key="yolo/data.yaml", Body=b"train: images/train\nnames: [cat]\n")
    with pytest.raises(InputError, match="Download the whole folder"):
        read_truth(f"s3://photos/{name}")


def test_an_endpoint_that_is_no_url_is_named(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "no url")
    with pytest.raises(StorageError, match="Invalid endpoint"):
        list(list_files(DATA))


def test_a_missing_object_in_a_manifest_is_a_bad_file(bucket, reader):
    bucket.put_object(Key="list.txt", Body=f"set/a/2.png\nset/absent.png\n{DATA}/b/1.png\n".encode())
    lines = []
    detect_dataset(reader, "s3://photos/list.txt", "cat", out=None, on_line=lines.append)
    assert [line.origin.error for line in lines] == [
        None,
        f"cannot open {DATA}/absent.png: there is no such object",
        None,
    ]


@pytest.mark.parametrize("inputs", ["s3://photos/cold", [f"s3://photos/cold/{name}.png" for name in "1234"]])
def test_an_archived_or_forbidden_object_gets_one_error_line(bucket, reader, tmp_path, inputs):
    image = write_grey(tmp_path / "1.png", 1).read_bytes()
    for name in "1234":
        bucket.put_object(Key=f"cold/{name}.png", Body=image, StorageClass="GLACIER" if name == "2" else "STANDARD")
    deny = {"Effect": "Deny", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::photos/cold/3.png"}
    bucket.Policy().put(Policy=json.dumps({"Version": "2012-10-17", "Statement": [deny]}))
    for _ in range(2):
        detect_dataset(reader, inputs, "cat", out=tmp_path / "r.jsonl")
        errors = {each["image"][-5]: each.get("error") for each in read_records(tmp_path / "r.jsonl")}
        assert len(read_records(tmp_path / "r.jsonl")) == 4 and errors["1"] is errors["4"] is None
        assert "archived" in errors["2"] and "denied" in errors["3"]


def test_a_renamed_object_keeps_its_line(bucket, reader, tmp_path):
    bucket.put_object(Key="old/1.png", Body=write_grey(tmp_path / "1.png", 1).read_bytes())
    detect_dataset(reader, "s3://photos/old", "cat", out=tmp_path / "r.jsonl")
    bucket.Object("new/one.png").copy_from(CopySource="photos/old/1.png")
    bucket.Object("old/1.png").delete()
    assert detect_dataset(reader, "s3://photos/new", "cat", out=tmp_path / "r.jsonl").already_done == 1
    assert [each["path"] for each in read_records(tmp_path / "r.jsonl")] == ["s3://photos/new/one.png"]


def test_missing_places_are_refused(bucket, reader):
    with pytest.raises(InputError, match="found no image"):
        detect_dataset(reader, "s3://photos/nothing", "cat", out=None)
    with pytest.raises(StorageError, match="bucket does not exist"):
        detect_dataset(reader, DATA, "cat", out="s3://no-such-bucket/r.jsonl")


def test_credentials_that_lapse_stop_the_run_and_mark_nothing(bucket, reader, monkeypatch, tmp_path):
    out = tmp_path / "r.jsonl"
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="AWS credentials"):
        # From then on moto checks keys, and knows none.
        lapse = lambda _: patch.setattr(moto_settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)  # noqa: E731
        detect_dataset(reader, DATA, "cat", out=out, on_line=lapse)
    assert b'"error"' not in out.read_bytes()
    assert 0 < detect_dataset(reader, DATA, "cat", out=out).results < len(MIXED_LINES)
    assert summarised(map(json.loads, out.read_bytes().splitlines()), DATA) == MIXED_LINES
