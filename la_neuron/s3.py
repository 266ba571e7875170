"""s3:// addresses, through s3fs, which is imported only when one is met."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from la_neuron.errors import require
from la_neuron.files import failing_as

S3 = "s3://"
FILES_AT_ONCE = 8
PART_BYTES, PARTS_AT_ONCE = 16 * 2**20, 4  # of a large file. Each part is held in memory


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


def upload_folder(folder: Path, prefix: str, last: Collection[str] = ()) -> None:
    """Uploads every file, over any object of its name. The paths in `last` go in their order, after all the others."""
    filesystem = s3()

    def upload(name: str) -> None:
        address = f"{prefix.rstrip('/')}/{name}"
        with failing_as(f"write {address}"):
            filesystem.put_file(str(folder / name), address, chunksize=PART_BYTES, max_concurrency=PARTS_AT_ONCE)

    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(upload, sorted(names.difference(last))))
    for name in last:
        if name in names:
            upload(name)
