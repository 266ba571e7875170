"""Resumes saved results: which run it is, and which file each line is about. See docs/reference/datasets.md.

The index of a run's files is a temporary database, so memory does not grow with them.
"""

import os
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from la_neuron.core.errors import ImageError, InputError, LaNeuronWarning, StorageError
from la_neuron.core.progress import progress_bar
from la_neuron.core.results.record import Variant
from la_neuron.core.storage.locations import common_folder, content_hash, etag_of, is_gone, local_copy
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.saved.result_file import Change, Changes, Line, Output, RunIdentity, part_number
from la_neuron.datasets.sources.listing import Listed

HEADS_AT_ONCE = 16

# `listed` has this run's files, and `saved` the files that the lines are about. `owner` says which one of the first a
# saved file is. `real` is a path with the links among its folders followed. `others` has the other shards' files.
TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -1000;
    CREATE TABLE listed (id INTEGER PRIMARY KEY, input, rank, image, etag, sha256,
                         path, real UNIQUE, folder_and_name, name, is_local, is_wanted);
    CREATE TABLE saved (id INTEGER PRIMARY KEY, parts, owner UNIQUE, is_orphan DEFAULT 0, is_superseded DEFAULT 0,
                        etag, sha256, path, real, folder_and_name, name, is_local, UNIQUE (real, sha256));
    CREATE TABLE others (path PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, saved, part, failed);
    CREATE INDEX lines_of_a_file ON lines (saved, part);
    CREATE INDEX listed_by_path ON listed (path);
"""
# An orphan goes to the file with its bytes and the closest name, so identical files each keep their own line. Any
# local file may be it under a new name, but an object in S3 is downloaded only if its name or its ETag suggests that.
LIKENESSES = ("folder_and_name", "name", "etag", "is_local")
ORDER = "input, rank, listed.path"
UNCLAIMED = "FROM listed WHERE NOT EXISTS (SELECT 1 FROM saved WHERE owner = listed.id)"
UNFINISHED = """
    FROM listed LEFT JOIN saved ON owner = listed.id
    WHERE parts IS NULL OR parts > (SELECT count(DISTINCT part) FROM lines WHERE lines.saved = saved.id AND NOT failed)
"""
# A line is dropped if its file has changed, if it is an error that will be tried again, or if a later line repeats it.
DROPPED = """
    is_superseded
    OR failed AND (owner IS NOT NULL OR saved.real IN (SELECT real FROM listed))
    OR owner IS NOT NULL AND lines.number < (
        SELECT max(number) FROM lines AS same WHERE (same.saved, same.part, same.failed) = (lines.saved, lines.part, 0)
    )
"""
CHANGES = f"""
    SELECT number, ({DROPPED}) AS is_dropped, image, listed.path, listed.etag
    FROM lines JOIN saved ON saved.id = lines.saved LEFT JOIN listed ON listed.id = owner
    WHERE is_dropped OR listed.real != saved.real ORDER BY number
"""


@dataclass(frozen=True)
class Run:
    """All that decides the answers, so all that the lines of one file must share."""

    identity: RunIdentity
    variant: Variant
    category_ids: list[int]

    def stamped(self, line: Line) -> Line:
        stamp = {"run": self.identity, "model_variant": self.variant}
        return replace(line, origin=line.origin.model_copy(update=stamp))

    def differences(self, saved: RunIdentity, line: Line) -> list[str]:
        wanted = self.identity
        changes = [f"another task ({saved.task})"] if saved.task != wanted.task else []
        changes += ["other labels or another prompt"] if saved.query != wanted.query else []
        changes += ["other weights"] if saved.weights != wanted.weights else []
        if (saved.settings, saved.paging) != (wanted.settings, wanted.paging):
            before, now = ({**each.settings, **each.paging.model_dump()} for each in (saved, wanted))
            changes.append(f"other settings ({_changed(before, now)})")
        if (variant := line.origin.model_variant) is None:  # version 0.1 recorded neither it nor the ids
            return changes
        if variant != self.variant:
            changes.append(f"another variant of the model ({_changed(dict(variant), dict(self.variant))})")
        if saved.query == wanted.query and line.result is not None and line.result.category_ids != self.category_ids:
            changes.append("other ids for the classes")
        return changes


def _changed(before: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in before | now if before.get(key, ...) != now.get(key, ...)]
    default = "the default"
    return ", ".join(f"{key} was {before.get(key, default)} and is now {now.get(key, default)}" for key in keys)[:300]


@dataclass(frozen=True)
class PendingFile:
    file: Listed
    name: str  # its path from the folder that all the run's files share
    done: frozenset[int] = frozenset()  # the pages or frames that have their line


@contextmanager
def open_index() -> Iterator["ResumeIndex"]:
    try:
        with closing(sqlite3.connect("")) as database:  # with no name, it goes when the process does
            yield ResumeIndex(database)
    except sqlite3.OperationalError as cause:
        raise StorageError(f"cannot keep the list of files: {cause}. Make room, or set TMPDIR elsewhere") from None


class ResumeIndex:
    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(TABLES)
        self._execute = database.execute
        self._inputs = 0
        self._root = ""
        self._real_folder = lru_cache(1024)(os.path.realpath)

    def add_input(self, files: Iterable[tuple[Listed, bool]], keep_order: bool, enough: int | None = None) -> int:
        """Takes each file with whether it is this shard's, and returns how many it saw. It stops at `enough` of ours.

        A file that was named before is not added again, so each shard sees it under the same name.
        """
        self._inputs += 1
        count = wanted = 0
        for count, (file, is_wanted) in enumerate(files, 1):
            order = {"input": self._inputs, "rank": count if keep_order else 0}
            row = {"image": _blob(file.image), "etag": file.etag, "is_wanted": is_wanted}
            wanted += self._add("listed", order | row | self._names(file.path)) and is_wanted
            if wanted == enough:
                break
        return count

    def keep_wanted(self, limit: int | None) -> None:
        """Ends the listing. Names start from the folder that all the files share, so that shards agree on them."""
        self._root = common_folder(*map(_text, self._execute("SELECT min(path), max(path) FROM listed").fetchone()))
        self._execute("INSERT OR IGNORE INTO others SELECT path FROM listed WHERE NOT is_wanted")
        self._execute("DELETE FROM listed WHERE NOT is_wanted")
        if limit is not None:
            self._execute(
                f"DELETE FROM listed WHERE id NOT IN (SELECT id FROM listed ORDER BY {ORDER} LIMIT ?)", (limit,)
            )

    def _names(self, path: str) -> dict[str, Any]:
        folder, _, name = path.rpartition("/")
        is_local = not is_remote(path)
        with suppress(ValueError):  # a saved line may hold anything
            folder = self._real_folder(folder) if is_local and folder else folder
        return {
            "path": _blob(path),
            "real": _blob(f"{folder}/{name}"),
            "folder_and_name": _blob("/".join(path.split("/")[-2:])),
            "name": _blob(name),
            "is_local": is_local or None,  # NULL is like nothing
        }

    def paths(self) -> Iterator[str]:
        return (_text(path) for (path,) in self._execute("SELECT path FROM listed"))

    def add_saved(self, number: int, line: Line) -> None:
        origin, failed = line.origin, line.result is None
        names, sha256 = self._names(origin.path), origin.sha256 or "unknown"
        self._add("saved", names | {"etag": origin.etag, "sha256": sha256})
        saved = self._one("SELECT id FROM saved WHERE real = ? AND sha256 = ?", names["real"], sha256)
        self._add("lines", {"number": number, "saved": saved, "part": part_number(origin.place), "failed": failed})
        if origin.ends_file and not failed:
            self._execute("UPDATE saved SET parts = ? WHERE id = ?", (origin.parts or 1, saved))

    def match_saved(self, on_file: Callable[[], object]) -> None:
        """Gives each saved file to the listed one that it is, wherever that now lies."""
        self._on_file = on_file
        self._fetch_etags()
        for (file,) in self._execute("SELECT id FROM listed WHERE real IN (SELECT real FROM saved)"):
            in_its_place = "real = (SELECT real FROM listed WHERE id = :file)"
            values = {"file": file, "sha256": self._sha256(file)}
            self._execute(f"UPDATE saved SET owner = :file WHERE {in_its_place} AND sha256 = :sha256", values)
            if values["sha256"]:  # a file that cannot be read may yet be the same
                changed = f"{in_its_place} AND sha256 != :sha256"
                self._execute(f"UPDATE saved SET is_orphan = 1, is_superseded = 1 WHERE {changed}", values)
        self._find_orphans()
        for likeness in LIKENESSES:
            self._adopt_orphans(likeness)
        self._follow_moved_folders()

    def _fetch_etags(self) -> None:
        """A manifest gives none, and without them every finished object would be downloaded again."""
        untagged = self._execute(
            "SELECT id, path FROM listed WHERE etag IS NULL AND is_local IS NULL "
            "AND EXISTS (SELECT 1 FROM saved WHERE saved.real = listed.real AND saved.etag NOT NULL)"
        )
        with ThreadPoolExecutor(HEADS_AT_ONCE) as pool:
            while rows := untagged.fetchmany(32 * HEADS_AT_ONCE):
                for (file, _), etag in zip(rows, pool.map(etag_of, (_text(path) for _, path in rows)), strict=True):
                    self._execute("UPDATE listed SET etag = ? WHERE id = ?", (etag, file))

    def _sha256(self, file: int) -> str:
        """Empty if it cannot be read."""
        path, etag, sha256 = self._execute("SELECT path, etag, sha256 FROM listed WHERE id = ?", (file,)).fetchone()
        if sha256 is None:
            # An unchanged ETag spares the download.
            unchanged = "SELECT sha256 FROM saved WHERE real = ? AND etag = ? AND sha256 != 'unknown'"
            sha256 = self._one(unchanged, path, etag) or _sha256_or_blank(_text(path))
            self._execute("UPDATE listed SET sha256 = ? WHERE id = ?", (sha256, file))
            self._on_file()
        return sha256

    def _find_orphans(self) -> None:
        """An orphan's file is no longer at its path. S3 is asked only about those that some file might adopt."""
        is_wanted = " OR ".join(f"{each} IN (SELECT {each} {UNCLAIMED})" for each in LIKENESSES)
        for saved, path in self._execute(f"SELECT id, path FROM saved WHERE owner IS NULL AND ({is_wanted})"):
            if not self._is_another_shards(_text(path)) and is_gone(_text(path)):
                self._execute("UPDATE saved SET is_orphan = 1 WHERE id = ?", (saved,))

    def _is_another_shards(self, saved_path: str) -> bool:
        """Shards may mount the folder at different places, so paths are compared by their ends, longest first."""
        names = saved_path.split("/")
        for start in range(len(names)):
            path = _blob(self._root + "/".join(names[start:]))
            if self._one("SELECT 1 FROM listed WHERE path = ?", path):
                return False
            if self._one("SELECT 1 FROM others WHERE path = ?", path):
                return True
        return False

    def _adopt_orphans(self, likeness: str) -> None:
        self._execute(f"CREATE INDEX orphans_by_{likeness} ON saved ({likeness}, sha256) WHERE is_orphan")
        orphans = f"SELECT id FROM saved WHERE is_orphan AND {likeness} = ?"
        for file, value in self._execute(f"SELECT id, {likeness} {UNCLAIMED} ORDER BY id"):
            saved = self._one(orphans, value) and self._one(f"{orphans} AND sha256 = ?", value, self._sha256(file))
            if saved:
                self._execute(
                    "UPDATE saved SET owner = ?, is_orphan = 0, is_superseded = 0 WHERE id = ?", (file, saved)
                )

    def _follow_moved_folders(self) -> None:
        """A file that moved with its folder and also changed is known by where its neighbours went."""
        pairs = self._execute("SELECT saved.path, listed.path FROM saved JOIN listed ON owner = listed.id")
        for old, new in {_moved_folder(_text(before), _text(now)) for before, now in pairs if before != now}:
            if not old or not is_gone(old):
                continue
            within = "SELECT id, path FROM saved WHERE owner IS NULL AND substr(path, 1, ?) = ?"
            for saved, path in self._execute(within, (len(_blob(old)), _blob(old))):
                file = self._one(f"SELECT id {UNCLAIMED} AND path = ?", _blob(new + _text(path).removeprefix(old)))
                if file and (self._sha256(file) or self._one("SELECT min(failed) FROM lines WHERE saved = ?", saved)):
                    self._execute("UPDATE saved SET is_superseded = 1 WHERE id = ?", (saved,))

    def changes(self) -> Iterator[Change]:
        """In the order of the lines."""
        for number, is_dropped, *home in self._execute(CHANGES):
            yield Change(number, None if is_dropped else _listed(*home))

    def changed_file(self) -> str | None:
        """One whose result is dropped because it now has other bytes."""
        path = self._one(
            "SELECT path FROM saved JOIN lines ON saved.id = lines.saved WHERE is_superseded AND NOT failed"
        )
        return path and _text(path)

    def counts(self) -> tuple[int, int]:
        """Of all files, and of those that are not done."""
        return self._one("SELECT count(*) FROM listed"), self._one(f"SELECT count(*) {UNFINISHED}")

    def name_of(self, path: str) -> str | None:
        """As `PendingFile.name`. None if it is not one of this run's files."""
        listed = self._one("SELECT path FROM listed WHERE real = ?", self._names(path)["real"])
        return listed and _text(listed).removeprefix(self._root)

    def pending(self) -> Iterator[PendingFile]:
        query = f"SELECT saved.id, image, listed.path, listed.etag {UNFINISHED} ORDER BY {ORDER}"
        for saved, *row in self._execute(query):
            file = _listed(*row)
            done = self._execute("SELECT part FROM lines WHERE saved = ? AND NOT failed", (saved,))
            yield PendingFile(file, file.path.removeprefix(self._root), frozenset(number for (number,) in done))

    def _add(self, table: str, row: dict[str, Any]) -> int:
        """Returns 1, or 0 if the table already has the row."""
        insert = f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        return self._execute(insert, row).rowcount

    def _one(self, query: str, *values: object) -> Any:
        row = self._execute(f"{query} LIMIT 1", values).fetchone()
        return row and row[0]


def _sha256_or_blank(path: str) -> str:
    try:
        with local_copy(path) as copy:
            return content_hash(copy)
    except ImageError:
        return ""


def _moved_folder(before: str, now: str) -> tuple[str, str]:
    """What two paths have in front of their common end. Empty if even the names differ."""
    old, new = before.split("/"), now.split("/")
    if old[-1] != new[-1]:
        return "", ""
    while min(len(old), len(new)) > 2 and old[-1] == new[-1]:
        del old[-1], new[-1]
    return "/".join(old) + "/", "/".join(new) + "/"


def _listed(image: bytes, path: bytes, etag: str | None) -> Listed:
    return Listed(_text(image), _text(path), etag)


def _blob(text: str) -> bytes:
    """SQLite's text cannot hold a file name that is not UTF-8."""
    return text.encode(errors="surrogatepass")


def _text(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")


def recorded_variant(output: object) -> Variant | None:
    """Of the run that the output's lines belong to, if it has any that say so."""
    if not isinstance(output, Output):
        return None
    lines = chain([output.line_of_another_shard()], (line for _, line in output.saved_lines()))
    return next((line.origin.model_variant for line in lines if line and line.origin.model_variant), None)


def resume(output: Output, index: ResumeIndex, run: Run, progress: bool) -> None:
    """Tells the index what is done. The output then has no line that this run will write again."""
    if line := output.line_of_another_shard():
        _refuse_other_run(line, run, output.name)
    number, variant = 0, None
    for number, line in output.saved_lines():
        variant, own = variant or line.origin.model_variant, line.origin.model_variant
        if variant and own and own != variant:
            raise InputError(
                f"{output.name} has lines from two variants of the model ({_changed(dict(variant), dict(own))}), as "
                "shards began at the same time on different devices. Finish each with the --shard that it began with"
            )
        _refuse_other_run(line, run, output.name)
        index.add_saved(number, line)
    with progress_bar(None, "Checking finished files", progress and number > 0) as bar:
        index.match_saved(bar.update)
    if changed := index.changed_file():
        message = f"files that have changed since their lines were written, such as {changed!r}, are done again"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    output.amend(Changes(index.changes()))


def _refuse_other_run(line: Line, run: Run, name: str) -> None:
    if line.origin.run is None:
        raise InputError(f"{name} does not say how it was made, so it cannot be resumed. Choose another output file")
    if changes := run.differences(line.origin.run, line):
        raise InputError(
            f"{name} was made with {' and '.join(changes)}. "
            "Resume it with what it was made with, choose another output file, or delete it to start again"
        )
