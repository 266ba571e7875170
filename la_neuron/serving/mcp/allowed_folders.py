"""Reads a file that an agent names, if it lies under a folder that the user named. Nothing else opens that path."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from la_neuron.core.errors import InputError
from la_neuron.core.settings import MIB
from la_neuron.core.validation import listed

MAX_FILE_MIB = 256

_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:", re.IGNORECASE)


class Folders:
    def __init__(self, names: Iterable[str]) -> None:
        self._roots = list(dict.fromkeys(map(_root, names)))

    def __str__(self) -> str:
        return ", ".join(map(str, self._roots))

    def read(self, name: str) -> bytes:
        """`name` is a path or a file:// URI. A relative path is looked for in each folder in turn."""
        try:
            for root, path in self._places(name):
                with suppress(FileNotFoundError):
                    return _read_beneath(root, path)
        except InputError:
            raise
        except (OSError, ValueError) as cause:
            raise InputError(f"cannot read {name!r:.300}: {getattr(cause, 'strerror', cause)}") from None
        raise InputError(f"there is no file {name!r:.300} under {self}. Check its name, or give its absolute path")

    def _places(self, name: str) -> list[tuple[Path, Path]]:
        """Each real path that the name may mean, after the folder that holds it."""
        if uri := _FILE_URI.fullmatch(name):
            name = unquote(uri[1])
        elif _URL.match(name):
            raise InputError(f"this server opens no URL. Save the image under {self}, and give its path")
        named = os.path.expanduser(name)  # noqa: PTH111  (Path's raises for a file that is called ~draft.png)
        paths = [Path(os.path.realpath(root / named)) for root in self._roots]
        places = [(root, path) for path in paths for root in self._roots if path.is_relative_to(root)]
        if not places:  # in the same words whether or not there is such a file
            raise InputError(
                f"{name!r:.300} leads outside the folders that this server may read: {self}. "
                "Ask the user to put the file there, or to add its folder with --folder"
            )
        return places


def _root(name: str) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
    if not name or not path.is_dir():  # an unset variable must not open up the working directory
        raise InputError(f"--folder {name!r} is not a folder. Give the absolute path of one that holds images")
    return path


def _read_beneath(root: Path, path: Path) -> bytes:
    descriptor = _open_beneath(root, path)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(name for name in os.listdir(descriptor) if not name.startswith("."))  # noqa: PTH208
            raise InputError(f"{path} is a folder. Name one file in it: {listed(names) or 'it has none'}")
        if status.st_size > MAX_FILE_MIB * MIB:
            raise InputError(f"{path} is larger than {MAX_FILE_MIB} MiB. Save the page or part that you need as a file")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)


def _open_beneath(root: Path, path: Path) -> int:
    """Step by step and through no link, as one may have been put in the way since the path was checked."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for part in path.relative_to(root).parts:
        parent = descriptor
        try:
            if stat.S_IFMT(os.lstat(part, dir_fd=parent).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
                raise InputError(f"{path} is a pipe, a device or a broken link. Save the image as a regular file")
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
