"""The folder of all that is cached on this machine, and its copies of the models in S3."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from la_neuron.core.errors import LaNeuronError, StorageError
from la_neuron.core.storage import s3
from la_neuron.core.storage.files import exclusive, failing_as, replacing, sha256_of

ANNOUNCED_BYTES = 10**8  # a download of this size takes long enough to be mentioned


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "la-neuron"


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class S3Folder:
    """A model's prefix as it is now, and the local folder that its files are fetched into as they are needed.

    The cache holds each version of a file once, in `blobs`, where it appears whole or not at all. `folder` has links
    to those. It is named by the ETags of the prefix's top-level objects, so two versions of a model never share one.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        with failing_as(f"list {address}/"):
            self._objects = {name: each for name, each in s3.listing(f"{address}/", Delimiter="/") if name}
        self.folder = cache_folder() / "s3" / cache_key(address, {n: e["ETag"] for n, e in self._objects.items()})
        _opened[self.folder] = self

    @staticmethod
    def cached_in(folder: Path) -> "S3Folder":
        return _opened[folder]

    @property
    def names(self) -> Collection[str]:
        """Of the top-level objects."""
        return self._objects.keys()

    def fetch_matching(self, patterns: Iterable[str]) -> Path:
        """Fetches those top-level objects, and returns the folder."""
        names = {name for pattern in patterns for name in self.names if fnmatchcase(name, pattern)}
        with failing_as(f"write {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(s3.FILES_AT_ONCE) as pool:
            list(pool.map(self._fetch_listed, sorted(names)))
        return self.folder

    def _fetch_listed(self, name: str) -> None:
        address, etag = f"{self.address}/{name}", self._objects[name]["ETag"]

        def is_as_listed(_: Path) -> bool:  # asked afterwards: the parts of a download could be of two versions
            return bool(s3.head(address)["ETag"] == etag)

        if not self._fetch(name, self._objects[name]["Size"], cache_key(address, etag), is_as_listed):
            raise StorageError(f"{address} was replaced while it was being read. Run the same command again")

    def fetch_hashed(self, name: str, size: int, sha256: str) -> bool:
        """Whether `folder` now has the file with those bytes. If not, S3 has other bytes or no such object."""

        def is_intact(path: Path) -> bool:
            return sha256_of(path) == sha256

        return self._fetch(name, size, cache_key(sha256), is_intact, check_cached=True)

    def _fetch(
        self, name: str, size: int, key: str, is_right: Callable[[Path], bool], check_cached: bool = False
    ) -> bool:
        address, blob, link = f"{self.address}/{name}", cache_folder() / "blobs" / key, self.folder / name

        def is_cached() -> bool:
            return blob.is_file() and blob.stat().st_size == size and (not check_cached or is_right(blob))

        with failing_as(f"download {address} to {cache_folder()} (XDG_CACHE_HOME moves that)"):
            if not is_cached():
                with exclusive(blob, wait=True):  # the replicas of a server download each file once between them
                    if not is_cached() and not _download(address, size, blob, is_right):
                        return False
            if not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    link.symlink_to(os.path.relpath(blob, link.parent))
        return True


_opened: dict[Path, S3Folder] = {}


def _download(address: str, size: int, blob: Path, is_right: Callable[[Path], bool]) -> bool:
    if size >= ANNOUNCED_BYTES:
        print(f"Downloading {address} ({size / 1e9:.1f} GB)\n", end="", file=sys.stderr, flush=True)
    partial = blob.with_suffix(".partial")  # one name, so that what a kill leaves is written over
    try:
        s3.get_file(address, partial)
        if not is_right(partial):
            return False
        with replacing(blob) as whole:
            partial.replace(whole)
        return True
    except FileNotFoundError:
        return False
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming_addresses() -> Iterator[None]:
    """Makes an error about a cached model name its s3:// address, which is what the user gave."""
    try:
        yield
    except LaNeuronError as error:
        for folder, remote in list(_opened.items()):
            error.args = (str(error).replace(str(folder), remote.address),)
        raise
