"""Objects in S3, against moto."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ResponseStreamingError
from botocore.response import StreamingBody
from moto import settings as moto_settings

from la_neuron import ImageError, StorageError
from la_neuron.core.storage import s3
from la_neuron.core.storage.locations import first_line, is_file, is_gone, local_copy, names_in
from tests.support.s3 import count_calls


@pytest.fixture(scope="module")
def bucket(s3_server):
    return s3_server.create_bucket(Bucket="things", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})


def read(address):
    with local_copy(address) as copy:
        return copy.read_bytes()


@pytest.mark.parametrize("name", ["a::c.png", "*", "a.png?versionId=1", "a//b.png", "a b+c%20é#.png"])
def test_a_key_is_taken_literally(bucket, name):
    s3.put_bytes(address := f"s3://things/odd/{name}", name.encode())
    assert [each.key for each in bucket.objects.filter(Prefix="odd/")] == [f"odd/{name}"]
    assert list(s3.names_under("s3://things/odd")) == [name]
    assert is_file(address) and read(address) == name.encode() and first_line(address) == name
    s3.delete(address)
    assert is_gone(address)


def test_folders_and_empty_objects(bucket):
    for key in ("made/", "made/empty", "made/deep/er"):
        bucket.put_object(Key=key, Body=b"")
    assert not any(map(is_file, ["s3://things", "s3://things/made", "s3://things/made/", "s3://absent/a"]))
    assert read("s3://things/made/empty") == b"" and first_line("s3://things/made/empty") == ""
    assert names_in("s3://things/made") == ["", "empty"] and names_in("s3://absent/a") == []


def test_a_large_file_goes_in_parts_and_a_small_one_in_one_request(bucket, tmp_path, monkeypatch):
    (tmp_path / "large.bin").write_bytes(data := os.urandom(s3.PART_BYTES + 9))
    (tmp_path / "small.png").write_bytes(b"1")
    parts, heads, gets = (count_calls(monkeypatch, each) for each in ("UploadPart", "HeadObject", "GetObject"))
    s3.upload_folder(tmp_path, "s3://things/up")
    assert read("s3://things/up/small.png") == b"1" and (len(parts), len(heads), len(gets)) == (2, 0, 1)
    assert read("s3://things/up/large.bin") == data and sum("Range" in each for each in gets) == 2
    assert bucket.Object("up/small.png").content_type == "image/png"


def test_what_is_missing_is_told_from_what_is_refused(bucket, tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    with pytest.raises(StorageError, match=r"^cannot write s3://absent/a: The specified bucket does not exist\. Check"):
        s3.upload_folder(tmp_path, "s3://absent")
    with pytest.raises(ImageError, match="there is no such object"):
        read("s3://things/none")
    monkeypatch.setattr(moto_settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)  # moto then checks keys, and knows none
    for ask in (is_file, read, names_in):
        with pytest.raises(StorageError, match="AWS credentials"):
            ask("s3://things/none")
    assert not is_gone("s3://things/none")


def test_a_reply_that_breaks_off_is_asked_for_again(bucket, monkeypatch):
    def breaking(body, amt=None):
        if breaks:
            raise breaks.pop()
        return whole(body, amt)

    bucket.put_object(Key="fragile", Body=b"whole")
    whole, breaks = StreamingBody.read, [ResponseStreamingError(error="reset")] * (2 * s3.READ_TRIES - 1)
    monkeypatch.setattr(StreamingBody, "read", breaking)
    with pytest.raises(StorageError, match="reset"):
        read("s3://things/fragile")
    assert read("s3://things/fragile") == b"whole"


def test_threads_share_a_client_but_a_fork_or_another_endpoint_does_not(bucket, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        [client] = set(pool.map(lambda _: s3.s3(), range(8)))
    assert client.meta.config.max_pool_connections >= 32
    with s3._locks[os.getpid()]:
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(s3.s3() is client), daemon=True)
        child.start()
    child.join(60)
    assert child.exitcode == 0
    monkeypatch.setenv("AWS_ENDPOINT_URL", elsewhere := os.environ["AWS_ENDPOINT_URL"] + "/elsewhere")
    assert s3.s3().meta.endpoint_url == elsewhere
