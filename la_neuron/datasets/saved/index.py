"""An index of saved lines: which image each is about, what it was asked, and under which plan.

Resuming and `Dataset` both build on it. It is a temporary database, so memory does not grow with the lines.
"""

import os
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from la_neuron.core.errors import StorageError
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import RANGE_FIELDS
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.saved.result_file import Line, Plan, RunIdentity, part_number

UNKNOWN = "unknown"  # the hash of a file that could not be read

# `saved` has the files that each run's lines are about. `real` is a path with the links among its folders followed.
# A column that is compared with an id has that id's type, or SQLite cannot use its index.
TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -1000;
    CREATE TABLE saved (id INTEGER PRIMARY KEY, run, sha256, etag, parts, path, real, folder_and_name, name, is_local,
                        started, is_stale DEFAULT 0, UNIQUE (real, sha256, run));
    CREATE TABLE lines (number INTEGER PRIMARY KEY, saved INTEGER, part, seconds, failed, question, classes, plan,
                        kept);
    CREATE INDEX lines_of_a_file ON lines (saved, part);
"""
ANSWERED_PARTS = "SELECT count(DISTINCT part) FROM lines WHERE lines.saved = saved.id AND NOT failed"
IS_FINISHED = f"coalesce(saved.parts <= ({ANSWERED_PARTS}), 0)"


@dataclass(frozen=True)
class Question:
    """What a line was asked, and of which model. A line that failed does not name its classes."""

    identity: RunIdentity | None
    variant: Variant | None  # version 0.1 recorded neither it nor the ids
    classes: list[str] = field(default_factory=list)
    category_ids: list[int] = field(default_factory=list)
    spare_categories: dict[int, str] = field(default_factory=dict)

    @property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.classes, self.category_ids, strict=False))

    @property
    def task(self) -> str:
        return self.identity.task if self.identity else "detect"

    def differences(self, later: "Question") -> list[str]:
        """In all that decides an answer, but for the query."""
        before, now, changes = self.identity, later.identity, []
        if before and now:
            changes += [f"another task ({before.task})"] if before.task != now.task else []
            changes += ["other weights"] if before.weights != now.weights else []
            values = (each.settings | each.paging.model_dump(exclude={*RANGE_FIELDS}) for each in (before, now))
            if settings := changed_values(*values):
                changes.append(f"other settings ({settings})")
        if self.variant and later.variant and self.variant != later.variant:
            changes.append(f"another variant of the model ({changed_values(dict(self.variant), dict(later.variant))})")
        return changes

    @classmethod
    def of(cls, line: Line) -> "Question":
        run, variant, result = line.origin.run, line.origin.model_variant, line.result
        if result is None:
            return cls(run, variant)
        return cls(run, variant, result.classes, result.category_ids, result.spare_categories)


def changed_values(before: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in before | now if before.get(key, ...) != now.get(key, ...)]
    default = "the default"
    return ", ".join(f"{key} was {before.get(key, default)} and is now {now.get(key, default)}" for key in keys)[:300]


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as database:  # with no name, it goes when the process does
            yield database
    except sqlite3.OperationalError as cause:
        raise StorageError(f"cannot keep the list of files: {cause}. Make room, or set TMPDIR elsewhere") from None


class LineIndex:
    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(TABLES)
        self.execute = database.execute
        self.questions: list[Question] = []  # a line has the number of its own
        self._question_numbers: dict[str, int] = {}
        self.plans: dict[tuple[int, Plan], int] = {}  # each one's number, by its run
        self._real_folder = lru_cache(1024)(os.path.realpath)

    def question_of(self, line: Line) -> int:
        question = Question.of(line)
        if self.questions and question == self.questions[-1]:
            return len(self.questions) - 1
        number = self._question_numbers.setdefault(repr(question), len(self.questions))
        self.questions += [question] * (number == len(self.questions))
        return number

    def add_line(self, line: Line, question: int, kept: Line | None, run: int = 0, number: int | None = None) -> None:
        """`kept` is the line as it will be needed again, if at all."""
        origin, failed = line.origin, line.result is None
        file = self.names(origin.path) | {"sha256": origin.sha256 or UNKNOWN, "run": run, "etag": origin.etag}
        self.insert("saved", file | {"started": origin.run_plan and origin.run_plan.started})
        saved = self.one(
            "SELECT id FROM saved WHERE (real, sha256, run) = (?, ?, ?)", file["real"], file["sha256"], run
        )
        plan = origin.run_plan and self.plans.setdefault((run, origin.run_plan), len(self.plans))
        row = {"number": number, "saved": saved, "part": part_number(origin.place), "failed": failed}
        self.insert(
            "lines",
            row
            | {
                "seconds": origin.seconds if origin.run_plan else None,  # older lines may be timed otherwise
                "question": question,
                "classes": len(self.questions[question].classes),
                "plan": plan,
                "kept": kept and pickle.dumps(kept),
            },
        )
        if ((origin.ends_file or origin.live_source) and not failed) or origin.is_out_of_range:
            self.execute("UPDATE saved SET parts = ? WHERE id = ?", (0 if failed else origin.parts or 1, saved))

    def names(self, path: str) -> dict[str, Any]:
        folder, _, name = path.rpartition("/")
        is_local = not is_remote(path)
        with suppress(ValueError):  # a saved line may hold anything
            folder = self._real_folder(folder) if is_local and folder else folder
        return {
            "path": to_blob(path),
            "real": to_blob(f"{folder}/{name}"),
            "folder_and_name": to_blob("/".join(path.split("/")[-2:])),
            "name": to_blob(name),
            "is_local": is_local or None,  # NULL is like nothing
        }

    def has_plan(self, run: int) -> bool:
        return any(own == run for own, _ in self.plans)

    def insert(self, table: str, row: dict[str, Any]) -> int:
        """Returns 1, or 0 if the table already has the row."""
        insert = f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        return self.execute(insert, row).rowcount

    def one(self, query: str, *values: object) -> Any:
        row = self.execute(f"{query} LIMIT 1", values).fetchone()
        return row and row[0]


def to_blob(text: str) -> bytes:
    """SQLite's text cannot hold a file name that is not UTF-8."""
    return text.encode(errors="surrogatepass")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")
