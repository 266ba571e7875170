"""s3:// addresses, through boto3, which is imported only when one is met.

Keys are taken literally. What S3 refuses is an `OSError`, as on a disk, for the caller's `failing_as` to word.
"""

import math
import mimetypes
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from la_neuron.core.aws import RETRIES, Reply
from la_neuron.core.errors import InputError, StorageError, require
from la_neuron.core.storage.files import failing_as, sha256_of_stream

S3 = "s3://"
FILES_AT_ONCE = 8
PART_BYTES, PARTS_AT_ONCE = 16 * 2**20, 4  # of a large file
MOST_PARTS = 10_000
CONNECTIONS = 32 * PARTS_AT_ONCE  # a run reads up to 32 files at once
READ_TRIES = 5  # botocore retries a request, but not a reply that breaks off
PROFILE = "_LA_NEURON_AWS_PROFILE"  # not AWS_PROFILE, which keys in the environment would override
REGION = "AWS_DEFAULT_REGION"
CLIENT_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", PROFILE, REGION)
LEASE_SECONDS, RENEWAL_SECONDS = 60, 10
ANYTHING = "anything"  # as `replaces`, for a write with no condition
WRITE_ID = "la-neuron-write"


class ConflictError(OSError):
    """Another writer made, changed or deleted the object first."""


def is_remote(location: str) -> bool:
    return location.startswith(S3)


def s3_address(location: str | os.PathLike[str]) -> str | None:
    """With no last slash, or None for a local path. It restores the slash that `Path("s3://...")` drops."""
    match = re.fullmatch(r"s3://?(.*?)/*", os.fspath(location), re.DOTALL)
    return match and S3 + match[1]


def refuse_remote(path: str | os.PathLike[str] | None, flag: str) -> None:
    if path and (address := s3_address(path)):
        raise InputError(f"{flag} takes a file on this machine, not an S3 address such as {address}")


@contextmanager
def using_profile(profile: str | None, region: str | None) -> Iterator[None]:
    """For every s3:// address in the block. It goes through the environment, so that child processes follow it."""
    chosen = {name: value for name, value in ((PROFILE, profile), (REGION, region)) if value}
    before = {name: os.environ[name] for name in chosen if name in os.environ}
    os.environ.update(chosen)
    try:
        yield
    finally:
        for name in chosen:
            del os.environ[name]
        os.environ.update(before)


def s3() -> Any:
    """One client for all threads. A forked process makes its own, as it must not share connections or a held lock."""
    boto3 = require("boto3", "s3", "An s3:// address")
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _client(boto3, os.getpid(), *map(os.environ.get, CLIENT_SETTINGS))


_locks: dict[int, threading.Lock] = {}


@lru_cache(1)
def _client(boto3: Any, *_cache_key: object) -> Any:
    from botocore.config import Config
    from botocore.exceptions import ProfileNotFound

    config = Config(max_pool_connections=CONNECTIONS, connect_timeout=5, retries=dict(RETRIES))
    try:
        return boto3.Session(profile_name=os.environ.get(PROFILE)).client("s3", config=config)
    except (ValueError, ProfileNotFound) as cause:
        raise StorageError(f"cannot connect to S3: {cause}. Check AWS_ENDPOINT_URL and the AWS configuration") from None


def _in_parts() -> Any:
    from boto3.s3.transfer import TransferConfig

    # Where awscrt is installed, boto3 might otherwise hand the transfer to it, past this client and its settings.
    sizes = {"multipart_threshold": PART_BYTES, "multipart_chunksize": PART_BYTES}
    return TransferConfig(**sizes, max_concurrency=PARTS_AT_ONCE, preferred_transfer_client="classic")


@contextmanager
def _request(address: str) -> Iterator[tuple[Any, str, str]]:
    """The client, the bucket and the key. Only what is surely missing raises `FileNotFoundError`."""
    client, (bucket, _, key) = s3(), address.removeprefix(S3).partition("/")
    from botocore.exceptions import ClientError

    try:
        yield client, bucket, key
    except ClientError as refusal:
        if refusal.response.get("ResponseMetadata", {}).get("HTTPStatusCode") in (409, 412):
            raise ConflictError(f"another writer has changed {address}") from refusal
        said = refusal.response.get("Error", {})
        kind = FileNotFoundError if said.get("Code") in ("404", "NoSuchKey", "NoSuchBucket") else OSError
        raise kind(said.get("Message") or str(refusal)) from refusal


def head(address: str) -> Reply:
    with _request(address) as (client, bucket, key):
        if not key or key.endswith("/"):  # the console makes a folder as an empty object with such a key
            raise FileNotFoundError(f"{address} is a folder")
        return dict(client.head_object(Bucket=bucket, Key=key))


def get_bytes(address: str, span: range | None = None) -> bytes:
    """All of a small object, or a span of one."""
    if span is None:
        return _get(address) or b""
    return (_get(address, Range=f"bytes={span[0]}-{span[-1]}") if span else None) or b""


def _get(address: str, most_bytes: float = math.inf, **options: Any) -> bytes | None:
    """None if there are more bytes than that."""
    with _request(address) as (client, bucket, key):
        from botocore.exceptions import IncompleteReadError, ReadTimeoutError, ResponseStreamingError
        from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

        def read() -> bytes | None:
            reply = client.get_object(Bucket=bucket, Key=key, **options)
            with closing(reply["Body"]) as body:
                return body.read() if reply["ContentLength"] <= most_bytes else None

        broke_off = retry_if_exception_type((IncompleteReadError, ReadTimeoutError, ResponseStreamingError))
        return Retrying(retry=broke_off, stop=stop_after_attempt(READ_TRIES), reraise=True)(read)


def get_file(address: str, path: Path) -> None:
    """It starts with a GET, whose refusal has a code. That of a HEAD, which boto3 would start with, has none."""
    if (data := _get(address, PART_BYTES)) is not None:
        path.write_bytes(data)
        return
    with _request(address) as (client, bucket, key), path.open("wb") as file:
        client.download_fileobj(bucket, key, file, Config=_in_parts())


def sha256_of_object(address: str) -> str:
    with _request(address) as (client, bucket, key), closing(client.get_object(Bucket=bucket, Key=key)["Body"]) as body:
        return sha256_of_stream(body)


def put_bytes(address: str, data: bytes, replaces: str | None = ANYTHING) -> str:
    """Returns the new ETag. `replaces` is the ETag that the object must have, or None if it must not exist."""
    return _put(address, data, replaces)


def put_file(address: str, path: Path, replaces: str | None = ANYTHING) -> str:
    """As `put_bytes`."""
    kind = mimetypes.guess_type(path)[0]
    body = path if path.stat().st_size >= PART_BYTES else path.read_bytes()
    return _put(address, body, replaces, **({"ContentType": kind} if kind else {}))


def _put(address: str, body: bytes | Path, replaces: str | None, **headers: Any) -> str:
    condition = {} if replaces == ANYTHING else {"IfNoneMatch": "*"} if replaces is None else {"IfMatch": replaces}
    if condition:
        headers["Metadata"] = {WRITE_ID: uuid4().hex}
    try:
        with _request(address) as (client, bucket, key):
            if isinstance(body, Path):
                return _put_in_parts(client, {"Bucket": bucket, "Key": key}, body, headers, condition)
            return str(client.put_object(Bucket=bucket, Key=key, Body=body, **headers, **condition)["ETag"])
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if not condition or not (isinstance(error, ConflictError) or code in ("NoSuchKey", "NoSuchUpload")):
            raise
        # botocore repeats a request whose reply was lost, and the repeat then runs into the first one's object.
        with suppress(FileNotFoundError):
            if (found := head(address))["Metadata"].get(WRITE_ID) == headers["Metadata"][WRITE_ID]:
                return str(found["ETag"])
        if code == "NoSuchKey":
            raise ConflictError(f"another writer has deleted {address}") from error.__cause__
        raise


def _put_in_parts(client: Any, place: Reply, path: Path, headers: Reply, condition: Reply) -> str:
    """Not boto3's `upload_file`, which takes no condition and does not return the ETag."""
    size = path.stat().st_size
    step = max(PART_BYTES, math.ceil(size / MOST_PARTS))
    upload = place | {"UploadId": client.create_multipart_upload(**place, **headers)["UploadId"]}

    def send(start: int) -> Reply:
        part = {"PartNumber": start // step + 1}
        with path.open("rb") as file:
            file.seek(start)
            return part | {"ETag": client.upload_part(**upload, **part, Body=file.read(step))["ETag"]}

    try:
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            parts = list(pool.map(send, range(0, size, step)))
        return str(client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **condition)["ETag"])
    except BaseException:
        with suppress(Exception):
            client.abort_multipart_upload(**upload)
        raise


def delete(address: str) -> None:
    with failing_as(f"delete {address}"), _request(address) as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key)


def delete_unchanged(address: str, etag: str) -> None:
    """Raises `ConflictError` if the object has another ETag."""
    with suppress(FileNotFoundError), _request(address) as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key, IfMatch=etag)


@contextmanager
def leased(address: str, name: str) -> Iterator[Callable[[], None]]:
    """Keeps other writers of `name` out, by an object at `address` that expires unless it is renewed.

    Call what it yields before each write: it raises if this process was paused for so long that another took over.
    """
    busy = (
        f"another run is writing {name}. Wait for it, or choose another output. "
        "If that run was killed, its lease expires about a minute later"
    )
    etag, renewed_at, lock, ended = None, 0.0, threading.Lock(), threading.Event()
    with suppress(FileNotFoundError):
        found = head(address)
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])  # our own clock may be wrong
        if (now - found["LastModified"]).total_seconds() < LEASE_SECONDS:
            raise InputError(busy)
        etag = found["ETag"]

    def hold() -> None:
        nonlocal etag, renewed_at
        with lock:
            # Not the monotonic clock, which stands still while a laptop sleeps.
            if abs((started := time.time()) - renewed_at) >= RENEWAL_SECONDS:
                try:
                    etag, renewed_at = put_bytes(address, uuid4().hex.encode(), etag), started
                except ConflictError:
                    raise InputError(busy) from None

    def keep() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # the writer's own call meets the same fault, and reports it
                hold()

    hold()
    (keeper := threading.Thread(target=keep, daemon=True)).start()
    try:
        yield hold
    finally:
        ended.set()
        keeper.join()
        with suppress(Exception):  # it is another's by now, or it will expire
            delete_unchanged(address, str(etag))


def listing(prefix: str, **options: str) -> Iterator[tuple[str, Reply]]:
    """Each object whose address starts so, after the rest of that address. It holds one page at a time."""
    with _request(prefix) as (client, bucket, key):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key, **options):
            yield from ((each["Key"].removeprefix(key), each) for each in page.get("Contents", []))


def s3_objects(prefix: str) -> Iterator[tuple[str, str]]:
    """The address and ETag of each object under a prefix."""
    bucket = prefix.removeprefix(S3).partition("/")[0]
    with failing_as(f"list {prefix}"):
        yield from ((f"{S3}{bucket}/{each['Key']}", each["ETag"]) for _, each in listing(prefix))


def names_under(folder: str) -> Iterator[str]:
    """At any depth, without the markers that the console makes for folders."""
    return (found.removeprefix(f"{folder}/") for found, _ in s3_objects(f"{folder}/") if not found.endswith("/"))


def is_object(address: str) -> bool:
    return next(s3_objects(address), ("", ""))[0] == address  # it would be the first of the keys that start so


def upload_folder(folder: Path, prefix: str, last: Collection[str] = ()) -> None:
    """Uploads every file, over any object of its name. The paths in `last` go in their order, after all the others."""

    def upload(name: str) -> None:
        address = f"{prefix.rstrip('/')}/{name}"
        with failing_as(f"write {address}"):
            put_file(address, folder / name)

    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(upload, sorted(names.difference(last))))
    for name in last:
        if name in names:
            upload(name)
