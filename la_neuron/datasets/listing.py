"""Turns files, folders, globs and manifests into the files that they stand for, without holding them all."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from la_neuron.datasets.manifests import MANIFEST_SUFFIXES, read_manifest
from la_neuron.datasets.naming import DRAWING_SUFFIXES
from la_neuron.datasets.storage import absolute, failing_as, is_file, is_remote, s3_objects
from la_neuron.errors import InputError

IMAGE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .avif .heic .heif .jp2 .ppm .pgm .pbm"
VIDEO_SUFFIXES = ".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .mts .m2ts .wmv .flv .ogv"
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES.split(), ".pdf", *VIDEO_SUFFIXES.split())
WILDCARD = re.compile(r"[*?\[]")


class Listed(NamedTuple):
    image: str  # as the user wrote it
    path: str  # absolute
    etag: str | None = None


def is_manifest(location: str) -> bool:
    return location.lower().endswith(MANIFEST_SUFFIXES) and is_file(absolute(location))


def list_files(location: str) -> Iterator[Listed]:
    """A name that exists is taken literally, even if it looks like a glob."""
    path = absolute(location)
    if is_manifest(location):
        return (Listed(*entry) for entry in read_manifest(path))
    if is_file(path):
        return iter([Listed(location, path)])
    if is_remote(path):
        return _s3_files(path)
    if location and os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return _folder_files(location, path, frozenset())
    if WILDCARD.search(location):
        return _glob_files(location)
    raise InputError(f"there is no file or folder {location}")


def _is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA_SUFFIXES) and not name.endswith(DRAWING_SUFFIXES)


def _folder_files(spelling: str, folder: str, above: frozenset[str]) -> Iterator[Listed]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    with failing_as(f"list {spelling}"), os.scandir(folder) as entries:
        for entry in entries:
            image = f"{spelling.rstrip('/')}/{entry.name}"
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if os.path.isdir(entry.path):  # noqa: PTH112
                yield from _folder_files(image, entry.path, above | {real})
            elif _is_media(entry.name):
                yield Listed(image, entry.path)


def _glob_files(pattern: str) -> Iterator[Listed]:
    for match in glob.iglob(os.path.expanduser(pattern), recursive=True):  # noqa: PTH111, PTH207
        if Path(match).is_dir():
            yield from _folder_files(match, absolute(match), frozenset())
        elif _is_media(match):
            yield Listed(match, absolute(match))


def _s3_files(location: str) -> Iterator[Listed]:
    from fsspec.utils import glob_translate

    prefix, pattern = location.rstrip("/") + "/", ""
    if WILDCARD.search(location) and next(s3_objects(prefix), None) is None:
        prefix, pattern = WILDCARD.split(location)[0], glob_translate(location.replace("s3://", "", 1))
    for path, etag in s3_objects(prefix):
        hidden = "/." in path[prefix.rindex("/") :]
        if _is_media(path) and not hidden and re.match(pattern, path.replace("s3://", "", 1)):
            yield Listed(path, path, etag)
