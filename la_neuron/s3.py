"""s3:// addresses, through s3fs, which is imported only when one is met."""

from collections.abc import Iterator
from typing import Any

from la_neuron.errors import require
from la_neuron.files import failing_as

S3 = "s3://"


def is_remote(location: str) -> bool:
    return location.startswith(S3)


def s3() -> Any:
    return require("s3fs", "s3", "An s3:// address").S3FileSystem(use_listings_cache=False)


def s3_objects(prefix: str) -> Iterator[tuple[str, str]]:
    """The address and ETag of each object under a prefix, a page at a time: fsspec's `find` holds them all."""
    bucket, _, key = prefix.removeprefix(S3).partition("/")
    token: dict[str, str] = {}
    while True:
        with failing_as(f"list {prefix}"):
            page = s3().call_s3("list_objects_v2", Bucket=bucket, Prefix=key, **token)
        yield from ((f"{S3}{bucket}/{each['Key']}", each["ETag"]) for each in page.get("Contents", []))
        if not page.get("IsTruncated"):
            return
        token = {"ContinuationToken": page["NextContinuationToken"]}
