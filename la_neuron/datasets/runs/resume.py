"""Resumes saved results: which file each line is about, and what is left to do. See docs/reference/datasets.md."""

import pickle
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.progress import progress_bar
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import Paging
from la_neuron.core.storage.locations import HEADS_AT_ONCE, common_folder, etag_of, is_gone
from la_neuron.datasets.runs.growth import Run
from la_neuron.datasets.saved.images import hash_or_blank
from la_neuron.datasets.saved.index import (
    IS_FINISHED,
    UNKNOWN,
    LineIndex,
    Question,
    changed_values,
    from_blob,
    to_blob,
)
from la_neuron.datasets.saved.result_file import Change, Changes, Line, Output, Plan, part_number
from la_neuron.datasets.sources.listing import Listed
from la_neuron.datasets.sources.shards import Shard

# `listed` has this run's files, and `owner` says which of them a saved file is. `others` has the other shards' files.
TABLES = """
    CREATE TABLE listed (id INTEGER PRIMARY KEY, input, rank, image, etag, sha256,
                         path, real UNIQUE, folder_and_name, name, is_local, shard, name_hash);
    CREATE TABLE others (path PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE extended (real, part, PRIMARY KEY (real, part)) WITHOUT ROWID;
    CREATE TABLE ends (real, part, parts, PRIMARY KEY (real, part)) WITHOUT ROWID;
    CREATE INDEX lines_of_a_plan ON lines (plan);
    ALTER TABLE saved ADD owner INTEGER;
    ALTER TABLE saved ADD is_orphan DEFAULT 0;
    ALTER TABLE saved ADD may_have_more DEFAULT 0;
    ALTER TABLE lines ADD is_narrower DEFAULT 0;
    CREATE UNIQUE INDEX saved_by_owner ON saved (owner);
    CREATE INDEX listed_by_path ON listed (path);
"""
# An orphan goes to the file with its bytes and the closest name, so identical files each keep their own line. Any
# local file may be it under a new name, but an object in S3 is downloaded only if its name or its ETag suggests that.
LIKENESSES = ("folder_and_name", "name", "etag", "is_local")
ORDER = "input, rank, listed.path"
UNCLAIMED = "FROM listed WHERE NOT EXISTS (SELECT 1 FROM saved WHERE owner = listed.id)"
# The index keeps the lines that lack a class.
GROWING = """EXISTS (
    SELECT max(number), kept FROM lines WHERE lines.saved = saved.id AND NOT failed GROUP BY part HAVING kept NOT NULL
)"""
UNFINISHED = f"FROM listed LEFT JOIN saved ON owner = listed.id WHERE NOT {IS_FINISHED} OR may_have_more OR {GROWING}"
# A line is dropped if its file has changed, if it is an error that will be tried again, or if a later line repeats it.
DROPPED = """
    is_stale
    OR failed AND (owner IS NOT NULL OR saved.real IN (SELECT real FROM listed))
        AND (saved.parts IS NOT 0 OR may_have_more)
    OR owner IS NOT NULL AND lines.number < (
        SELECT max(number) FROM lines AS same WHERE (same.saved, same.part, same.failed) = (lines.saved, lines.part, 0)
    )
"""
CHANGES = f"""
    SELECT number, ({DROPPED}) AS is_dropped, CASE WHEN is_narrower THEN question END, image, listed.path, listed.etag
    FROM lines JOIN saved ON saved.id = lines.saved LEFT JOIN listed ON listed.id = owner
    WHERE is_dropped OR listed.real != saved.real OR is_narrower AND owner NOT NULL ORDER BY number
"""
# How an error ends after which none of its video's lines can be kept.
RENUMBERED = (
    "as an earlier --start passed over damage and so numbered the frames otherwise. "
    "Run the same command again, which searches this video afresh"
)


@dataclass(frozen=True)
class PendingFile:
    file: Listed
    name: str  # its path from the folder that all the run's files share
    done: frozenset[int] = frozenset()  # the pages or frames that have their line
    earlier: Mapping[int, Line] = field(default_factory=dict)  # the lines of those that lack a class
    has_end: bool = False  # a line says how many it has
    seconds: Mapping[int, float] = field(default_factory=dict)  # of the frames that have a line


class ResumeIndex(LineIndex):
    def __init__(self, database: sqlite3.Connection, shard: Shard, limit: int | None) -> None:
        super().__init__(database)
        database.executescript(TABLES)
        self.shard, self.limit = shard, limit
        self._inputs = 0
        self.root = ""

    def add_input(self, files: Iterable[tuple[Listed, int]], keep_order: bool, is_sorted: bool) -> int:
        """Takes each file with its `name_hash`, and returns how many it saw. A trial stops early if they are sorted.

        A file that was named before is not added again, so each shard sees it under the same name.
        """
        self._inputs += 1
        count = wanted = 0
        for count, (file, name_hash) in enumerate(files, 1):
            order = {"input": self._inputs, "rank": count if keep_order else 0}
            share = {"shard": name_hash % self.shard.total, "name_hash": name_hash >> 32}
            row = {"image": to_blob(file.image), "etag": file.etag} | order | share | self.names(file.path)
            wanted += self.insert("listed", row) and share["shard"] == self.shard.number
            if is_sorted and wanted == self.limit:
                break
        return count

    def keep_wanted(self) -> None:
        """Ends the listing. Names start from the folder that all the files share, so that shards agree on them."""
        totals = "SELECT min(path), max(path), count(*), count(DISTINCT shard), sum(name_hash) FROM listed"
        first, last, self.listed, self.shards, names = self.execute(totals).fetchone()
        # Shards cannot tell two folders with the same names apart by their paths, so they read one file.
        sample = self.shard.total > 1 and self.one("SELECT path FROM listed WHERE is_local ORDER BY name_hash, path")
        self.fingerprint = names, sample and hash_or_blank(from_blob(sample))
        self.root = common_folder(from_blob(first), from_blob(last))
        self.execute("INSERT OR IGNORE INTO others SELECT path FROM listed WHERE shard != ?", (self.shard.number,))
        self.execute("DELETE FROM listed WHERE shard != ?", (self.shard.number,))
        if self.limit is not None:
            trial = f"SELECT id FROM listed ORDER BY {ORDER} LIMIT ?"
            self.execute(f"DELETE FROM listed WHERE id NOT IN ({trial})", (self.limit,))

    def paths(self) -> Iterator[str]:
        return (from_blob(path) for (path,) in self.execute("SELECT path FROM listed"))

    def match_saved(self, on_file: Callable[[], object]) -> None:
        """Gives each saved file to the listed one that it is, wherever that now lies."""
        self._on_file = on_file
        self._fetch_etags()
        for (file,) in self.execute("SELECT id FROM listed WHERE real IN (SELECT real FROM saved)"):
            in_its_place = "real = (SELECT real FROM listed WHERE id = :file)"
            values = {"file": file, "sha256": self._sha256(file)}
            self.execute(f"UPDATE saved SET owner = :file WHERE {in_its_place} AND sha256 = :sha256", values)
            if values["sha256"]:  # a file that cannot be read may yet be the same
                changed = f"{in_its_place} AND sha256 != :sha256"
                self.execute(f"UPDATE saved SET is_orphan = 1, is_stale = 1 WHERE {changed}", values)
        self._find_orphans()
        for likeness in LIKENESSES:
            self._adopt_orphans(likeness)
        self._follow_moved_folders()

    def _fetch_etags(self) -> None:
        """A manifest gives none, and without them every finished object would be downloaded again."""
        untagged = self.execute(
            "SELECT id, path FROM listed WHERE etag IS NULL AND is_local IS NULL "
            "AND EXISTS (SELECT 1 FROM saved WHERE saved.real = listed.real AND saved.etag NOT NULL)"
        )
        with ThreadPoolExecutor(HEADS_AT_ONCE) as pool:
            while rows := untagged.fetchmany(32 * HEADS_AT_ONCE):
                for (file, _), etag in zip(rows, pool.map(etag_of, (from_blob(path) for _, path in rows)), strict=True):
                    self.execute("UPDATE listed SET etag = ? WHERE id = ?", (etag, file))

    def _sha256(self, file: int) -> str:
        """Empty if it cannot be read."""
        path, etag, sha256 = self.execute("SELECT path, etag, sha256 FROM listed WHERE id = ?", (file,)).fetchone()
        if sha256 is None:
            # An unchanged ETag spares the download.
            unchanged = f"SELECT sha256 FROM saved WHERE real = ? AND etag = ? AND sha256 != '{UNKNOWN}'"
            sha256 = self.one(unchanged, path, etag) or hash_or_blank(from_blob(path))
            self.execute("UPDATE listed SET sha256 = ? WHERE id = ?", (sha256, file))
            self._on_file()
        return sha256

    def _find_orphans(self) -> None:
        """An orphan's file is no longer at its path. S3 is asked only about those that some file might adopt."""
        is_wanted = " OR ".join(f"{each} IN (SELECT {each} {UNCLAIMED})" for each in LIKENESSES)
        for saved, path in self.execute(f"SELECT id, path FROM saved WHERE owner IS NULL AND ({is_wanted})"):
            if not self.is_another_shards(from_blob(path)) and is_gone(from_blob(path)):
                self.execute("UPDATE saved SET is_orphan = 1 WHERE id = ?", (saved,))

    def is_another_shards(self, saved_path: str) -> bool:
        """Shards may mount the folder at different places, so paths are compared by their ends, longest first."""
        names = saved_path.split("/")
        for start in range(len(names)):
            path = to_blob(self.root + "/".join(names[start:]))
            if self.one("SELECT 1 FROM listed WHERE path = ?", path):
                return False
            if self.one("SELECT 1 FROM others WHERE path = ?", path):
                return True
        return False

    def _adopt_orphans(self, likeness: str) -> None:
        self.execute(f"CREATE INDEX orphans_by_{likeness} ON saved ({likeness}, sha256) WHERE is_orphan")
        orphans = f"SELECT id FROM saved WHERE is_orphan AND {likeness} = ?"
        for file, value in self.execute(f"SELECT id, {likeness} {UNCLAIMED} ORDER BY id"):
            saved = self.one(orphans, value) and self.one(f"{orphans} AND sha256 = ?", value, self._sha256(file))
            if saved:
                self.execute("UPDATE saved SET owner = ?, is_orphan = 0, is_stale = 0 WHERE id = ?", (file, saved))

    def _follow_moved_folders(self) -> None:
        """A file that moved with its folder and also changed is known by where its neighbours went."""
        self.execute("CREATE INDEX unowned_by_path ON saved (path) WHERE owner IS NULL")
        pairs = self.execute("SELECT saved.path, listed.path FROM saved JOIN listed ON owner = listed.id")
        for old, new in {_moved_folder(from_blob(before), from_blob(now)) for before, now in pairs if before != now}:
            if not old or not is_gone(old):
                continue
            within = (
                "SELECT id, path FROM saved INDEXED BY unowned_by_path WHERE owner IS NULL AND path > ? AND path < ?"
            )
            for saved, path in self.execute(within, (to_blob(old), to_blob(old) + b"\xff")):
                file = self.one(f"SELECT id {UNCLAIMED} AND path = ?", to_blob(new + from_blob(path).removeprefix(old)))
                if file and (self._sha256(file) or self.one("SELECT min(failed) FROM lines WHERE saved = ?", saved)):
                    self.execute("UPDATE saved SET is_stale = 1 WHERE id = ?", (saved,))

    def mark_narrower(self, number: int, line: Line) -> None:
        """The line's range is only a part of this run's."""
        self.execute("UPDATE lines SET is_narrower = 1 WHERE number = ?", (number,))
        if line.origin.place or line.origin.is_out_of_range:
            its_file = "id = (SELECT saved FROM lines WHERE number = ?)"
            self.execute(f"UPDATE saved SET may_have_more = 1 WHERE {its_file}", (number,))

    def mark_renumbered(self, number: int) -> None:
        its_file = "id = (SELECT saved FROM lines WHERE number = ?)"
        self.execute(f"UPDATE saved SET is_stale = 1 WHERE owner NOT NULL AND {its_file}", (number,))

    def changes(self, paging: Paging) -> Iterator[Change]:
        """In the order of the lines. One of a narrower range joins this run's, in which it no longer ends its file."""
        for number, is_dropped, narrower, *home in self.execute(CHANGES):
            keys = None if is_dropped else _listed(*home)._asdict()
            if keys and narrower is not None and (identity := self.questions[narrower].identity):
                keys |= {"run": identity.model_copy(update={"paging": paging}).model_dump(), "parts": None}
            yield Change(number, keys)

    def changed_file(self) -> str | None:
        """One whose result is dropped because it now has other bytes."""
        path = self.one("SELECT path FROM saved JOIN lines ON saved.id = lines.saved WHERE is_stale AND NOT failed")
        return path and from_blob(path)

    def counts(self) -> tuple[int, int]:
        """Of all files, and of those that are not done."""
        return self.one("SELECT count(*) FROM listed"), self.one(f"SELECT count(*) {UNFINISHED}")

    def name_of(self, path: str) -> str | None:
        """As `PendingFile.name`. None if it is not one of this run's files."""
        listed = self.one("SELECT path FROM listed WHERE real = ?", self.names(path)["real"])
        return listed and from_blob(listed).removeprefix(self.root)

    def pending(self) -> Iterator[PendingFile]:
        has_end = "saved.parts NOT NULL AND NOT may_have_more"
        query = f"SELECT saved.id, {has_end}, image, listed.path, listed.etag {UNFINISHED} ORDER BY {ORDER}"
        answered = "SELECT part, kept FROM lines WHERE saved = ? AND NOT failed"
        timed = "SELECT part, seconds FROM lines WHERE saved = ? AND NOT failed AND seconds NOT NULL"
        for saved, ends, *row in self.execute(query):
            file, lines = _listed(*row), dict(self.execute(answered, (saved,)))
            earlier = {part: pickle.loads(kept) for part, kept in lines.items() if kept}
            done, seconds = frozenset(lines.keys() - earlier), dict(self.execute(timed, (saved,)))
            yield PendingFile(file, file.path.removeprefix(self.root), done, earlier, bool(ends), seconds)

    def add_end(self, line: Line) -> None:
        self.execute("INSERT OR REPLACE INTO ends VALUES (?, ?, ?)", (*self._place_of(line), line.origin.parts))

    def parts_ending_at(self, line: Line) -> int | None:
        return self.one("SELECT parts FROM ends WHERE (real, part) = (?, ?)", *self._place_of(line))

    def add_extended(self, line: Line) -> None:
        self.execute("INSERT OR IGNORE INTO extended VALUES (?, ?)", self._place_of(line))

    def is_extended(self, line: Line) -> bool:
        return bool(self.one("SELECT 1 FROM extended WHERE (real, part) = (?, ?)", *self._place_of(line)))

    def _place_of(self, line: Line) -> tuple[bytes, int]:
        return self.names(line.origin.path)["real"], part_number(line.origin.place)


def _moved_folder(before: str, now: str) -> tuple[str, str]:
    """What two paths have in front of their common end. Empty if even the names differ."""
    old, new = before.split("/"), now.split("/")
    if old[-1] != new[-1]:
        return "", ""
    while min(len(old), len(new)) > 2 and old[-1] == new[-1]:
        del old[-1], new[-1]
    return "/".join(old) + "/", "/".join(new) + "/"


def _listed(image: bytes, path: bytes, etag: str | None) -> Listed:
    return Listed(from_blob(image), from_blob(path), etag)


def recorded_variant(output: object) -> Variant | None:
    """Of the run that the output's lines belong to, if it has any that say so."""
    if not isinstance(output, Output):
        return None
    lines = chain([output.line_of_another_shard()], (line for _, line in output.saved_lines()))
    return next((line.origin.model_variant for line in lines if line and line.origin.model_variant), None)


def resume(output: Output, index: ResumeIndex, run: Run, progress: bool) -> list[str]:
    """Tells the index what is done. Returns the classes that lines lack."""
    if line := output.line_of_another_shard():
        run.lacking(Question.of(line), output.name)
    _follow_copied_project(output, index, run)
    lacking: dict[int, list[str]] = {}  # by question
    number, renumbered = 0, []
    for number, line in output.saved_lines():
        if line.origin.live_source:
            raise InputError(f"{output.name} holds the results of a stream. Give the files an output of their own")
        if (question := index.question_of(line)) not in lacking:
            _refuse_mixed_variants(index.questions, output.name)
            lacking[question] = run.lacking(index.questions[question], output.name)
        index.add_line(line, question, line if lacking[question] else None, number=number)
        if line.origin.paging != run.identity.paging:
            index.mark_narrower(number, line)
        if (line.origin.error or "").endswith(RENUMBERED):
            renumbered.append(number)
    with progress_bar(None, "Checking finished files", progress and number > 0) as bar:
        index.match_saved(bar.update)
    if changed := index.changed_file():
        message = f"files that have changed since their lines were written, such as {changed!r}, are done again"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    for number in renumbered:
        index.mark_renumbered(number)
    asked = f"SELECT DISTINCT question FROM lines JOIN saved ON saved.id = lines.saved WHERE owner AND NOT ({DROPPED})"
    return list(dict.fromkeys(name for (question,) in index.execute(asked) for name in lacking[question]))


def drop_outdated(output: Output, index: ResumeIndex, paging: Paging) -> None:
    """The output then has no line that this run will write again, and its lines say where their files now are."""
    output.amend(Changes(index.changes(paging)))
    index.execute(f"DELETE FROM lines WHERE number IN (SELECT number FROM ({CHANGES}) WHERE is_dropped)")


def _follow_copied_project(output: Output, index: ResumeIndex, run: Run) -> None:
    """Results that were copied along with their images are about those copies, even while the originals exist."""

    def copies() -> Iterator[tuple[int, Line, str]]:
        for number, line in output.saved_lines():
            old, new = _moved_folder(f"{line.origin.saved_in or output.place}/", f"{output.place}/")
            path = new + line.origin.path.removeprefix(old)
            is_copied = old != new and line.origin.path.startswith(old) and not is_gone(path.rpartition("/")[0] + "/")
            if is_copied and not index.name_of(line.origin.path):
                run.lacking(Question.of(line), output.name)
                yield number, line, path

    has_moved = any(line.origin.saved_in not in (None, output.place) for _, line in islice(output.saved_lines(), 1))
    if has_moved and any(
        index.name_of(path) and hash_or_blank(path) == line.origin.sha256 for _, line, path in copies()
    ):
        output.amend(Changes(Change(number, {"path": path, "saved_in": output.place}) for number, _, path in copies()))


def _refuse_mixed_variants(questions: list[Question], name: str) -> None:
    variants = [each.variant for each in questions if each.variant]
    if variants and (change := changed_values(dict(variants[0]), dict(variants[-1]))):
        raise InputError(
            f"{name} has lines from two variants of the model ({change}), as shards began at the same time on "
            "different devices. Finish each with the --shard that it began with"
        )


def mark_ends(output: Output, index: ResumeIndex, plan: Plan) -> None:
    """Where a narrower range had already done a file's last page or frame, that line now ends it, under this plan."""
    if index.one("SELECT 1 FROM ends"):
        ends = ((number, index.parts_ending_at(line)) for number, line in output.saved_lines())
        stamp = {"run_plan": plan.model_dump()}
        output.amend(Changes(Change(number, {"parts": parts} | stamp) for number, parts in ends if parts))


def drop_extended(output: Output, index: ResumeIndex, run: Run) -> None:
    """Once the run has written lines with all its classes, those that they were made from can go."""
    output.save()
    old = (each for each in output.saved_lines() if run.lacking(Question.of(each[1]), output.name))
    output.amend(Changes(Change(number, None) for number, line in old if index.is_extended(line)))
