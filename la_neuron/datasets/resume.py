"""Resumes a result file. The index of a run's files is a temporary database, so memory does not grow with them."""

import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from la_neuron.datasets.result_file import Line, Origin, ResultFile, RunIdentity, part_number
from la_neuron.datasets.sources import Listed
from la_neuron.datasets.storage import common_folder, content_hash, local_copy
from la_neuron.errors import ImageError, InputError, LaNeuronWarning, StorageError
from la_neuron.progress import progress_bar

# Saved lines go to the file with the same bytes and the closest name, so identical files each keep their own.
NAME_COLUMNS = ("path", "folder_and_name", "name")
TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -1000;
    CREATE TABLE listed (id INTEGER PRIMARY KEY, input, rank, image, etag, sha256, path UNIQUE, folder_and_name, name);
    CREATE TABLE saved (id INTEGER PRIMARY KEY, parts, owner UNIQUE, etag, sha256, path, folder_and_name, name,
                        UNIQUE (path, sha256));
    CREATE TABLE saved_parts (saved, number, PRIMARY KEY (saved, number)) WITHOUT ROWID;
    CREATE INDEX listed_by_name ON listed (name);
"""
UNFINISHED = """
    FROM listed LEFT JOIN saved ON owner = listed.id
    WHERE parts IS NULL OR parts > (SELECT count(*) FROM saved_parts WHERE saved_parts.saved = saved.id)
"""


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
        self._ask = database.execute
        self._inputs = 0

    def add_input(self, files: Iterable[Listed], keep_order: bool) -> int:
        """Returns how many it stands for. A file that was named before is not added again."""
        self._inputs += 1
        count = 0
        for count, file in enumerate(files, 1):
            row = (self._inputs, count if keep_order else 0, _blob(file.image), file.etag, *_names(file.path))
            self._ask("INSERT OR IGNORE INTO listed VALUES (NULL, ?, ?, ?, ?, NULL, ?, ?, ?)", row)
        return count

    def paths(self) -> Iterator[str]:
        return (_text(path) for (path,) in self._ask("SELECT path FROM listed"))

    def add_saved(self, origin: Origin) -> None:
        key = (_blob(origin.path), origin.sha256)
        row = (origin.etag, origin.sha256, *_names(origin.path))
        self._ask("INSERT OR IGNORE INTO saved VALUES (NULL, NULL, NULL, ?, ?, ?, ?, ?)", row)
        (saved,) = self._ask("SELECT id FROM saved WHERE path = ? AND sha256 = ?", key).fetchone()
        self._ask("INSERT OR IGNORE INTO saved_parts VALUES (?, ?)", (saved, part_number(origin.place)))
        if origin.ends_file:
            self._ask("UPDATE saved SET parts = ? WHERE id = ?", (origin.parts or 1, saved))

    def match_saved(self, on_file: Callable[[], object]) -> None:
        """Gives each saved file to the listed one that it is, wherever that now lies."""
        for column in NAME_COLUMNS:
            self._ask(f"CREATE INDEX saved_by_{column} ON saved ({column}, owner, sha256)")
            unowned = f"FROM saved WHERE {column} = ? AND owner IS NULL"
            listed = self._ask(f"SELECT id, {column}, path, etag, sha256 FROM listed ORDER BY id")
            for file, name, path, etag, sha256 in listed:
                if self._one("SELECT 1 FROM saved WHERE owner = ?", file) or not self._one(f"SELECT 1 {unowned}", name):
                    continue
                if sha256 is None:
                    # An unchanged ETag spares the download.
                    known = etag and self._one("SELECT sha256 FROM saved WHERE path = ? AND etag = ?", path, etag)
                    sha256 = known or _sha256_or_blank(_text(path))
                    self._ask("UPDATE listed SET sha256 = ? WHERE id = ?", (sha256, file))
                    on_file()
                if saved := self._one(f"SELECT id {unowned} AND sha256 = ?", name, sha256):
                    self._ask("UPDATE saved SET owner = ? WHERE id = ?", (file, saved))

    def present_home(self, origin: Origin) -> Listed | None:
        """The file that a saved line is now about. None if this run will write a line in its place."""
        path, _, name = _names(origin.path)
        if origin.error is not None:
            superseded = self._one("SELECT 1 FROM listed WHERE name = ?", name)
        else:
            query = (
                "SELECT image, listed.path, listed.etag FROM saved JOIN listed ON owner = listed.id "
                "WHERE saved.path = ? AND saved.sha256 = ?"
            )
            if row := self._ask(query, (path, origin.sha256)).fetchone():
                return _listed(*row) if row[1] != path else Listed(origin.image, origin.path, origin.etag)
            superseded = self._one("SELECT 1 FROM listed WHERE path = ? AND sha256 != ''", path)
        return None if superseded else Listed(origin.image, origin.path, origin.etag)

    def counts(self) -> tuple[int, int]:
        """Of all files, and of those that are not done."""
        return self._one("SELECT count(*) FROM listed"), self._one(f"SELECT count(*) {UNFINISHED}")

    def pending(self) -> Iterator[PendingFile]:
        root = common_folder(*map(_text, self._ask("SELECT min(path), max(path) FROM listed").fetchone()))
        query = f"SELECT saved.id, image, listed.path, listed.etag {UNFINISHED} ORDER BY input, rank, listed.path"
        for saved, *row in self._ask(query):
            file = _listed(*row)
            done = self._ask("SELECT number FROM saved_parts WHERE saved = ?", (saved,))
            yield PendingFile(file, file.path.removeprefix(root), frozenset(number for (number,) in done))

    def _one(self, query: str, *values: object) -> Any:
        row = self._ask(f"{query} LIMIT 1", values).fetchone()
        return row and row[0]


def _sha256_or_blank(path: str) -> str:
    try:
        with local_copy(path) as copy:
            return content_hash(copy)
    except ImageError:
        return ""


def _names(path: str) -> tuple[bytes, bytes, bytes]:
    parts = path.split("/")
    return _blob(path), _blob("/".join(parts[-2:])), _blob(parts[-1])


def _listed(image: bytes, path: bytes, etag: str | None) -> Listed:
    return Listed(_text(image), _text(path), etag)


def _blob(text: str) -> bytes:
    """SQLite's text cannot hold a file name that is not UTF-8."""
    return text.encode(errors="surrogatepass")


def _text(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")


def resume(output: ResultFile, index: ResumeIndex, identity: RunIdentity, progress: bool) -> None:
    """Tells the index what is done. The file then has no torn line, and none that this run will write again."""
    lines = 0
    for line in output.saved_lines():
        _refuse_other_run(line.origin.run, identity, output.name)
        if line.result is not None and line.origin.sha256:
            index.add_saved(line.origin)
        lines += 1
    with progress_bar(None, "Checking finished files", progress and lines > 0) as bar:
        index.match_saved(bar.update)
    if not output.can_append or any(_updated(line, index) is not line for line in output.saved_lines()):
        output.rewrite(_kept_lines(output, index))


def _refuse_other_run(saved: RunIdentity | None, wanted: RunIdentity, name: str) -> None:
    if saved == wanted:
        return
    if saved is None:
        raise InputError(f"{name} does not say how it was made, so it cannot be resumed. Choose another output file")
    changes = [f"another task ({saved.task})"] if saved.task != wanted.task else []
    changes += ["other labels or another prompt"] if saved.query != wanted.query else []
    changes += ["other weights"] if saved.weights != wanted.weights else []
    before, now = ({**each.settings, **each.paging.model_dump()} for each in (saved, wanted))
    settings = [
        f"{key} was {before.get(key, 'the default')}" for key in before | now if before.get(key) != now.get(key)
    ]
    changes += [f"other settings ({', '.join(settings):.300})"] if settings else []
    raise InputError(
        f"{name} was made with {' and '.join(changes)}. "
        "Resume it as it was begun, choose another output file, or delete it to start again"
    )


def _kept_lines(output: ResultFile, index: ResumeIndex) -> Iterator[Line]:
    changed = None
    for line in output.saved_lines():
        if updated := _updated(line, index):
            yield updated
        elif line.result is not None:
            changed = line.origin.image
    if changed:
        message = f"files that have changed since their lines were written, such as {changed!r}, are done again"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)


def _updated(line: Line, index: ResumeIndex) -> Line | None:
    home = index.present_home(line.origin)
    if home is None:
        return None
    return (
        line if home.path == line.origin.path else replace(line, origin=line.origin.model_copy(update=home._asdict()))
    )
