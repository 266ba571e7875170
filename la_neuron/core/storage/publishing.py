"""Writes a file or a folder, on disk or in S3, replacing only what we wrote and nobody has changed.

A hidden ledger holds the hash of each file that we wrote. Before anything is moved it is saved with the new hashes
beside the old, so after a kill every file matches one of the two, and any later export can finish the job.
"""

import json
import os
import re
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.storage import s3
from la_neuron.core.storage.cache import cache_folder, cache_key
from la_neuron.core.storage.files import NOT_THE_USERS, failing_as, flush, is_claimed, move_over, sha256_of, staging
from la_neuron.core.storage.locations import Location, absolute, is_file, safe_path

FORMAT_VERSION = 1
LEDGER, LEASE = ".la-neuron.json", ".la-neuron.lease"
BOOKKEEPING = re.compile(r"(\.[^/]*)?\.la-neuron\.(json|lease)|\.[0-9a-f]{12}\.(lock|stage)")
EMPTY_SHA256 = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
EDITED = (
    "has been edited since it was exported. Choose another name, or move the export away, "
    "after which --corrections can read its labels"
)
NOT_OURS = "is not an earlier export, or is one of la-neuron 0.2, which cannot show that it is unedited"


@dataclass
class Draft:
    path: Path  # the local file to write, or the empty folder to fill
    scratch: Path  # an empty folder for the writer's temporary files, on the same disk
    memory: dict[str, Any]  # JSON that the last publication here left. Change it in place, and it is saved
    earlier: set[str]  # the files of ours that are there now
    deleted: set[str]  # those that someone has deleted since


class _Ledger(BaseModel):
    """Its names are only ever looked up in a listing of the output, so they cannot lead out of it."""

    format_version: int
    files: dict[str, str]
    pending: dict[str, str] = {}  # the new hashes of an update that may not have finished
    etags: dict[str, str] = {}  # of the objects that had the hashes in `files`
    memory: dict[str, Any] = {}


@contextmanager
def publishing(
    out: Location, *, is_folder: bool = False, adds: bool = False, caches: Collection[str] = ()
) -> Iterator[Draft]:
    """A draft to write, which `out` is then made to match, or an `InputError` before anything is changed.

    `adds` keeps our earlier files that the draft lacks, and accepts a folder of other people's files. Files that match
    the globs in `caches` are deleted if anything changes.
    """
    with failing_as(f"write {out}"), ExitStack() as stack:
        place = _place(out, is_folder)
        stage = place.claim(stack)
        ledger = place.read_ledger()
        others = (name for name, _ in place.listing() if name.partition("/")[0] not in NOT_THE_USERS)
        if is_folder and not adds and not place.ledger_version and any(others):
            raise InputError(f"{out} {NOT_OURS}: delete it or choose another name")
        if not (earlier := {name for name, _ in place.listing() if name in ledger.files or name in ledger.pending}):
            ledger.memory = {}
        new, deleted = stage / "new", ledger.files.keys() - earlier if earlier and not ledger.pending else set()
        draft = Draft(
            new if is_folder else new / safe_path(place.file).name, stage / "scratch", ledger.memory, earlier, deleted
        )
        new.mkdir()
        draft.scratch.mkdir()
        try:
            yield draft
            ledger.memory = draft.memory
            made = {name: new / name for name, _ in _walk(new)} if is_folder else {place.file: draft.path}
            place.publish(stage, made, ledger, adds, caches)
        except s3.ConflictError as conflict:
            raise InputError(f"{conflict} during this export, which stopped there. Run it again") from None
        except LaNeuronError as error:
            error.args = (str(error).replace(str(draft.path), place.name).replace(str(stage), place.name),)
            raise


def check_replaceable(out: Location) -> None:
    """Refuses now, before long work, a file that `publishing` would refuse to change. It writes nothing."""
    with failing_as(f"write {out}"):
        place = _place(out, is_folder=False)
        ledger = place.read_ledger()
        place.checked_hashes(dict(place.listing()), {}, ledger)


def memory_of(location: Location) -> dict[str, Any]:
    """What the last publication left with a local file or folder, wherever that has been moved."""
    path = Path(absolute(location))
    with failing_as(f"read {location}"):
        return _place(location, path.is_dir()).read_ledger().memory if path.is_dir() or path.is_file() else {}


def _place(out: Location, is_folder: bool) -> "_Place":
    address = s3.s3_address(out)
    place = (_Bucket if address else _Disk)(address or os.path.realpath(absolute(out)), os.fspath(out), is_folder)
    if place.is_other_kind():
        raise InputError(f"{out} exists and is not a {'folder' if is_folder else 'file'}. Choose another name")
    return place


class _Place(ABC):
    """Names are relative to `root`: the folder itself, or the one that holds the single `file`.

    A file's version is its ETag, or the like on disk. A change names the version that it replaces, or None.
    """

    def __init__(self, address: str, name: str, is_folder: bool) -> None:
        self.address, self.name, self.is_folder = address, name, is_folder
        self.root, _, self.file = (address, "", "") if is_folder else address.rpartition("/")
        self.hidden = "" if is_folder else f".{safe_path(self.file).name}"
        self.ledger_name = self.hidden + LEDGER
        self.ledger_version: str | None = None

    @abstractmethod
    def is_other_kind(self) -> bool: ...

    @abstractmethod
    def claim(self, stack: ExitStack) -> Path:
        """Keeps other writers out while the stack lasts, and returns an empty local folder."""

    @abstractmethod
    def version(self, name: str) -> str | None: ...

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, str]]:
        """Each name and its version, lazily. A folder's name ends with a slash."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def sha256(self, name: str, version: str, ledger: _Ledger) -> str: ...

    @abstractmethod
    def put(self, name: str, path: Path, replaces: str | None) -> str: ...

    @abstractmethod
    def delete(self, name: str, version: str) -> None: ...

    @abstractmethod
    def set_folders(self, wanted: Iterable[str], dropped: Iterable[str]) -> None: ...

    def each(self, action: Callable[[str], Any], names: Collection[str]) -> dict[str, Any]:
        return {name: action(name) for name in names}

    def listing(self) -> Iterator[tuple[str, str]]:
        if self.is_folder:
            yield from self.walk()
        elif version := self.version(self.file):
            yield self.file, version

    def read_ledger(self) -> _Ledger:
        self.ledger_version = self.version(self.ledger_name)
        if not self.ledger_version:
            return _Ledger(format_version=FORMAT_VERSION, files={})
        where = f"{self.root}/{self.ledger_name}"
        try:
            record = json.loads(self.read(self.ledger_name))
            is_newer = record["format_version"] > FORMAT_VERSION
            ledger = None if is_newer else _Ledger.model_validate(record)
        except (ValueError, LookupError, TypeError, RecursionError):
            advice = f"Delete it and {self.name}, or choose another name"
            raise InputError(f"{where}, the record of what was exported, is damaged. {advice}") from None
        if ledger is None:
            raise InputError(f"{self.name} was exported by a newer la-neuron. Upgrade, or choose another name")
        return ledger

    def save_ledger(self, stage: Path, ledger: _Ledger) -> None:
        (path := stage / LEDGER).write_text(json.dumps(dict(ledger)))
        self.ledger_version = self.put(self.ledger_name, path, self.ledger_version)

    def checked_hashes(self, found: dict[str, str], new: dict[str, str], ledger: _Ledger) -> dict[str, str]:
        """Of files that are about to be replaced or deleted. It refuses those that hold someone's work."""
        hashes = self.each(lambda name: self.sha256(name, found[name], ledger), found)
        edited: list[str] = []
        foreign: list[str] = []
        for name, digest in hashes.items():
            is_ours = name in ledger.files or name in ledger.pending
            # Emptying a label file is how a person says that its image has no objects.
            is_blank = digest == EMPTY_SHA256 and not (self.is_folder and is_ours)
            if not is_blank and digest not in (new.get(name), ledger.files.get(name), ledger.pending.get(name)):
                (edited if is_ours else foreign).append(name)
        self.refuse(edited, EDITED)
        self.refuse(foreign, f"{NOT_OURS}: delete it or choose another name")
        return hashes

    def refuse(self, names: Collection[str], reason: str) -> None:
        if names:
            first, *rest = sorted(names)
            more = f" and {len(rest) - 4} more" if len(rest) > 4 else ""
            others = f". The same goes for {', '.join(rest[:4])}{more}" if rest else ""
            raise InputError(f"{self.shown(first)} {reason}{others}")

    def shown(self, name: str) -> str:
        return f"{self.name.rstrip('/')}/{name}" if self.is_folder else self.name

    def publish(self, stage: Path, made: dict[str, Path], ledger: _Ledger, adds: bool, caches: Collection[str]) -> None:
        new, folders = _hashes(made), {name for name in made if name.endswith("/")}
        found = dict(self.listing())
        files = {name for name in found if not name.endswith("/")}
        dropped = set() if adds else {*ledger.files, *ledger.pending} - new.keys()
        old = self.checked_hashes({name: found[name] for name in files & {*new, *dropped}}, new, ledger)
        changed, gone = {name for name in new if old.get(name) != new[name]}, dropped & files
        kept = files - gone
        self.refuse([name for name in kept if f"{name}/" in folders], "is a file or a link, not a folder: move it away")
        absent = {name.rpartition("/")[2] for name in (ledger.files.keys() & new) - files}
        moved = [name for name in kept - {*new, *ledger.files, *ledger.pending} if name.rpartition("/")[2] in absent]
        self.refuse(moved, "has been moved there since it was exported, and would be in the folder twice: move it back")
        self.refuse(changed & {name[:-1] for name in _parents(kept)}, "is a folder, not a file: move it away")

        for name in (ledger.pending.keys() & files) - old.keys():  # a killed export's, which `adds` keeps
            if self.sha256(name, found[name], ledger) == ledger.pending[name]:
                old[name] = ledger.pending[name]
        ledger.files = ledger.pending | ledger.files | old
        ledger.etags |= {name: found[name] for name in old}
        if changed or gone:
            ledger.pending = {name: new[name] for name in changed}
            self.save_ledger(stage, ledger)
            stale = {name for name in kept - {*new, *ledger.files} if any(_matches(name, glob) for glob in caches)}
            for names in (stale, gone):
                self.each(lambda name: self.delete(name, found[name]), names)
        self.set_folders(folders, (_parents(dropped) & found.keys()) - folders)
        nested = {name for name in changed if "/" in name}
        for names in (nested, changed - nested):  # the files at the top describe the rest
            ledger.etags |= self.each(lambda name: self.put(name, made[name], found.get(name)), names)
        ledger.files = {name: digest for name, digest in (ledger.files | new).items() if name not in dropped}
        ledger.pending, ledger.etags = {}, {name: tag for name, tag in ledger.etags.items() if name not in dropped}
        self.save_ledger(stage, ledger)


class _Disk(_Place):
    def path(self, name: str) -> Path:
        return Path(f"{self.root}/{name}")

    def is_other_kind(self) -> bool:
        out = Path(self.address)
        return os.path.lexists(out) and not (out.is_dir() if self.is_folder else out.is_file())

    def claim(self, stack: ExitStack) -> Path:
        out = Path(self.address)
        if not out.is_dir() or (out.name and is_claimed(out)):
            stage = stack.enter_context(staging(out, self.name))
            if not out.is_dir():
                return stage
        return stack.enter_context(staging(out / ".la-neuron", self.name))  # it may be a mount point

    def version(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return _version(self.path(name).lstat())
        return None

    def walk(self) -> Iterator[tuple[str, str]]:
        return _walk(Path(self.root))

    def read(self, name: str) -> bytes:
        return self.path(name).read_bytes() if self.path(name).is_file() else b""

    def sha256(self, name: str, version: str, ledger: _Ledger) -> str:
        path = self.path(name)
        return sha256_of(path) if stat.S_ISREG(path.lstat().st_mode) else "a link, which may lead out of the folder"

    def put(self, name: str, path: Path, replaces: str | None) -> str:
        target = self.path(name)
        if "/" not in name:
            flush(path)
        if replaces is None and target.is_dir():
            target.rmdir()
        self._expect(name, replaces)
        if name == self.ledger_name and self.path(self.file).is_file():
            shutil.copymode(self.path(self.file), path)
            path.replace(target)
        else:
            move_over(path, target)
        return _version(target.lstat())

    def delete(self, name: str, version: str) -> None:
        self._expect(name, version)
        self.path(name).unlink()

    def _expect(self, name: str, version: str | None) -> None:
        if self.version(name) != version:
            raise s3.ConflictError(f"another writer has changed {self.shown(name)}")

    def set_folders(self, wanted: Iterable[str], dropped: Iterable[str]) -> None:
        for name in sorted(dropped, reverse=True):
            with suppress(OSError):  # it holds someone's files
                self.path(name).rmdir()
        for name in sorted(wanted):
            self.path(name).mkdir(exist_ok=True)

    def save_ledger(self, stage: Path, ledger: _Ledger) -> None:
        super().save_ledger(stage, ledger.model_copy(update={"etags": {}}))

    def publish(self, stage: Path, made: dict[str, Path], ledger: _Ledger, adds: bool, caches: Collection[str]) -> None:
        if stage.parent == self.path(""):
            super().publish(stage, made, ledger, adds, caches)
        else:  # a new folder
            ledger.files = _hashes(made)
            _Disk(str(stage / "new"), self.name, is_folder=True).save_ledger(stage, ledger)
            (stage / "new").rename(self.root)


class _Bucket(_Place):
    def is_other_kind(self) -> bool:
        if self.is_folder:
            return is_file(self.address)
        return self.root == "s3:/" or any(s3.s3_objects(f"{self.address}/"))

    def claim(self, stack: ExitStack) -> Path:
        self.hold = stack.enter_context(s3.leased(f"{self.root}/{self.hidden}{LEASE}", self.name))
        key = cache_key(self.address, s3.s3().meta.endpoint_url, str(cache_folder()))  # users share /tmp
        return stack.enter_context(staging(Path(tempfile.gettempdir(), key), self.name))

    def version(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return str(s3.head(f"{self.root}/{name}")["ETag"])
        return None

    def walk(self) -> Iterator[tuple[str, str]]:
        objects = s3.listing(f"{self.root}/")
        return ((name, each["ETag"]) for name, each in objects if name and not BOOKKEEPING.fullmatch(name))

    def read(self, name: str) -> bytes:
        return s3.get_bytes(f"{self.root}/{name}")

    def sha256(self, name: str, version: str, ledger: _Ledger) -> str:
        known = ledger.etags.get(name) == version and ledger.files.get(name)
        return known or s3.sha256_of_object(f"{self.root}/{name}")

    def put(self, name: str, path: Path, replaces: str | None) -> str:
        self.hold()
        return s3.put_file(f"{self.root}/{name}", path, replaces)

    def delete(self, name: str, version: str) -> None:
        self.hold()
        s3.delete_unchanged(f"{self.root}/{name}", version)

    def set_folders(self, wanted: Iterable[str], dropped: Iterable[str]) -> None:
        """S3 has none."""

    def each(self, action: Callable[[str], Any], names: Collection[str]) -> dict[str, Any]:
        with ThreadPoolExecutor(s3.FILES_AT_ONCE) as pool:
            return dict(zip(names, pool.map(action, names), strict=True))


def _walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    """It enters neither a link nor a stage, and passes over what it may not read, such as lost+found."""
    with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            if BOOKKEEPING.fullmatch(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield f"{prefix}{entry.name}/", ""
                yield from _walk(Path(entry), f"{prefix}{entry.name}/")
            else:
                with suppress(FileNotFoundError):
                    yield prefix + entry.name, _version(entry.stat(follow_symlinks=False))


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _hashes(made: dict[str, Path]) -> dict[str, str]:
    return {name: sha256_of(path) for name, path in made.items() if not name.endswith("/")}


def _parents(names: Iterable[str]) -> set[str]:
    return {name[: slash.end()] for name in names for slash in re.finditer("/", name)}


def _matches(name: str, glob: str) -> bool:
    return name.count("/") == glob.count("/") and fnmatchcase(name, glob)
