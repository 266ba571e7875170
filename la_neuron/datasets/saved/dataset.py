"""Saved runs and people's corrections as one data set. docs/reference/datasets.md states its rules.

An image is known by its contents. Each of its classes has one verdict: a person's, or else that of the last run given
that answered for it. Otherwise the class is unknown there.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from la_neuron.core.errors import ImageError, InputError
from la_neuron.core.results.boxes import without_repeats
from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import Location, common_folder, is_gone
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.saved.account import REPLACED, Account
from la_neuron.datasets.saved.images import ChangedImageError, file_of, hash_or_blank
from la_neuron.datasets.saved.index import UNKNOWN, LineIndex, Question, from_blob, temporary_database, to_blob
from la_neuron.datasets.saved.items import (
    TEXT_CLASS,
    Answer,
    ImageId,
    Item,
    Named,
    Verdict,
    Verdicts,
    image_id,
)
from la_neuron.datasets.saved.objects import GONE, current_etags
from la_neuron.datasets.saved.plans import gaps, missing_shards
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.saved.result_folder import Part, Results, fetched, parts_by_run
from la_neuron.datasets.sources.shards import Shard

MISSING = "images that are missing or have changed"
UNCHECKED = "images in S3 that could not be checked are taken to be unchanged"
KINDS_OF_ANSWER = 256  # whose verdicts are kept to be shared
RESUME = "Run the same `la-neuron detect` command again"

# The saved files that have the same bytes are one file of the data set, which the first of their ids stands for.
BY_CONTENTS = f"""
    CREATE TABLE contents AS SELECT
        id AS saved, min(id) OVER (PARTITION BY CASE sha256 WHEN '{UNKNOWN}' THEN real ELSE sha256 END) AS first
    FROM saved
"""
OF_CONTENTS = "FROM contents JOIN saved ON saved.id = contents.saved"


class _File(NamedTuple):
    run: int
    origin: Origin  # of one of its lines
    found: str | None


class Dataset:
    def __init__(self, index: LineIndex, name: str, images: Location | None, looks: bool) -> None:
        """`images` is the images' folder, if they have moved. Unless it `looks`, no file is checked."""
        self.name, self.images, self._looks = name, images, looks
        self.classes: dict[str, str] = {}  # in order, each with the task that last asked for it
        self.unmatched: set[str] = set()  # the model's labels that are none of the classes
        self.notes: list[str] = []
        self.is_ascii = True
        self.boxes = self.points = 0
        self._index = index
        self._runs: list[str] = []
        self._own_words: dict[int, set[str]] = defaultdict(set)  # by question, where it names no classes
        self._checked: dict[ImageId, list[Answer]] = defaultdict(list)
        self._shared_verdicts = lru_cache(KINDS_OF_ANSWER)(self._verdicts)

    @property
    def questions(self) -> list[Question]:
        return self._index.questions

    def add_run(self, name: str, parts: list[Part]) -> None:
        index, asked = self._index, dict[int, None]()
        of_shards: dict[int, Shard] = {}
        ranges: dict[str, None] = {}
        out_of_range, first = 0, ""
        with fetched(parts) as saved:
            for _, part, line in saved.lines(warn=self.notes.append):
                question = index.question_of(line)
                asked.setdefault(question)
                if part.shard:
                    of_shards.setdefault(question, part.shard)
                index.add_line(line, question, _lean(line), len(self._runs))
                self._survey(line, question)
                ranges.setdefault(line.origin.range_in_words)
                if line.origin.is_out_of_range:
                    out_of_range, first = out_of_range + 1, first or line.origin.image
        self.notes += [f"{name} covers only a part of its files: {each}" for each in ranges if each]
        if out_of_range:
            self.notes.append(f"files with nothing in the range of {name}: {out_of_range:,} (the first: {first})")
        shards = [part.shard for part in parts if part.shard]
        present = {each.number for each in shards if each.total == shards[-1].total}
        if shards and len(present) < shards[-1].total and not index.has_plan(len(self._runs)):
            gap = missing_shards(name, present, shards[-1].total)
            self.notes.append(f"{gap}, unless they had nothing to do: results of version 0.2 do not say")
        self._runs.append(name)
        _refuse_mixed_shards(name, {shard: index.questions[number] for number, shard in of_shards.items()})
        every = {each for number in asked for each in self._classes_of(number)}
        complete = [number for number in asked if len(self._classes_of(number)) == len(every)]
        for number in (*complete[-1:], *asked):  # a run that has grown has the order of its latest labels
            self.classes |= dict.fromkeys(self._classes_of(number), index.questions[number].task)

    def _survey(self, line: Line, question: int) -> None:
        texts = [line.origin.image, line.origin.error or ""]
        if (result := line.result) is not None:
            own_words = (each.label for each in result if each.class_id is None and each.label)
            (self.unmatched if result.classes else self._own_words[question]).update(own_words)
            points = sum(each.is_point for each in result)
            self.boxes, self.points = self.boxes + len(result) - points, self.points + points
            texts += (each.label for each in result)
        self.is_ascii &= all(map(str.isascii, texts))

    def _classes_of(self, number: int) -> list[str]:
        question = self.questions[number]
        if question.task == "detect_text":
            return [TEXT_CLASS]
        return question.classes or sorted(self._own_words[number])

    def finish(self, partial: bool) -> None:
        """After the last run."""
        index = self._index
        if not self.questions:
            raise InputError(f"{self.name} holds no results. Give a file that `la-neuron detect --out` wrote")
        if (lacks := gaps(index, self._runs)) and not partial:
            raise InputError(f"{'; '.join(lacks[:3])}. {RESUME} to finish it, or give --partial to take what there is")
        self.notes += lacks
        for question in self.questions:
            for placeholder in set(question.spare_categories.values()) - question.ids.keys():
                self.classes.pop(placeholder, None)  # version 0.1 asked for these too
        index.execute(BY_CONTENTS)
        index.execute("CREATE INDEX contents_in_order ON contents (first)")
        index.execute("ALTER TABLE saved ADD found")
        index.execute("CREATE TABLE objects (path PRIMARY KEY, etag) WITHOUT ROWID")  # as S3 has them now
        self._mark_stale()
        ends: list[str] = []  # the first and the last of the paths at which a file still is
        for path in (from_blob(each) for (each,) in index.execute("SELECT path FROM saved")):
            ends = [min([*ends, path]), max([*ends, path])] if is_remote(path) or not is_gone(path) else ends
        # Without any, the results have come to another machine alone.
        self.has_images = bool(ends) or self.images is not None
        self.root = common_folder(
            *ends or map(from_blob, index.execute("SELECT min(path), max(path) FROM saved").fetchone())
        )

    def _mark_stale(self) -> None:
        """Where runs saw one path with different bytes, the file itself decides, or else the latest of them."""
        index, known = self._index, f"sha256 != '{UNKNOWN}'"
        clashes = f"SELECT real FROM saved WHERE {known} GROUP BY real HAVING count(DISTINCT sha256) > 1"
        for (real,) in index.execute(clashes).fetchall():
            now = "" if is_remote(from_blob(real)) else hash_or_blank(from_blob(real))
            now = now or index.one(
                f"SELECT sha256 FROM saved WHERE real = ? AND {known} ORDER BY started DESC, id DESC", real
            )
            index.execute(f"UPDATE saved SET is_stale = 1 WHERE real = ? AND {known} AND sha256 != ?", (real, now))

    def add_checked(self, answers: Mapping[ImageId, Answer]) -> None:
        """A person's, which count before the runs' and those that were added earlier."""
        for image, answer in answers.items():
            self._checked[image].append(answer)
            self.is_ascii &= all(each.label.isascii() for _, each in answer.found)

    def sizes(self) -> Iterator[tuple[Origin, tuple[int, int]]]:
        """Each image under every name that a run knew it by."""
        rows = "SELECT kept FROM lines JOIN saved ON saved.id = lines.saved WHERE NOT failed AND NOT is_stale"
        for line in (pickle.loads(kept) for (kept,) in self._index.execute(f"{rows} ORDER BY number")):
            yield line.origin, line.result.image_size

    def items(self, account: Account, each_copy: bool = False, only: Container[str] | None = None) -> Iterator[Item]:
        """File by file, with pages and frames in order. `only` holds the hashes of the files that are wanted."""
        if self._looks:
            self._check_objects(only)
        firsts = f"SELECT first, sha256, path {OF_CONTENTS} WHERE first = saved.id ORDER BY first"
        for first, sha256, path in self._index.execute(firsts):
            if only is not None and sha256 not in only and from_blob(path) not in only:
                continue
            files = self._files(first)
            items: Iterable[Item] = self._items_in(first)
            items = list(items) if len(files) > 1 else items
            for item in () if files else items:
                account.leave_out(MISSING, f"the first: {item.origin.image} has changed. {RESUME}")
            for number, file in enumerate(files):
                for item in items:
                    if number and not each_copy:
                        account.leave_out("copies of another image")
                    else:
                        names = {"image": file.origin.image, "path": file.origin.path}
                        yield replace(item, origin=item.origin.model_copy(update=names), file=file.found)

    def _files(self, first: int) -> list[_File]:
        """Those that still have these bytes, or failing any, those that may only be elsewhere."""
        rows = self._index.execute(
            "SELECT saved.id, run, found, etag, (SELECT kept FROM lines WHERE lines.saved = saved.id) "
            f"{OF_CONTENTS} WHERE first = ? AND NOT is_stale ORDER BY run DESC, saved.id",
            (first,),
        ).fetchall()
        files = []
        for saved, run, looked, etag, kept in rows:
            origin = pickle.loads(kept).origin
            found, has_changed = pickle.loads(looked) if looked else self._look(origin, etag, has_rivals=len(rows) > 1)
            self._index.execute("UPDATE saved SET found = ? WHERE id = ?", (pickle.dumps((found, has_changed)), saved))
            files += [] if has_changed else [_File(run, origin, found)]
        files = [each for each in files if each.found] or [each for each in files if each.run == files[0].run]
        # Under one name in two runs, it is one file that has moved or is mounted twice.
        last_runs: dict[str, int] = {}
        files = [
            each for each in files if last_runs.setdefault(each.origin.path.rpartition("/")[2], each.run) == each.run
        ]
        places: dict[str, _File] = {}
        return [each for each in files if places.setdefault(each.found or each.origin.path, each) is each]

    def _check_objects(self, only: Container[str] | None) -> None:
        rows = self._index.execute(
            "SELECT path, sha256 FROM saved WHERE is_local IS NULL AND sha256 != ? "
            "AND path NOT IN (SELECT path FROM objects) ORDER BY path",
            (UNKNOWN,),
        )
        paths = groupby(from_blob(path) for path, sha256 in rows if only is None or sha256 in only)
        unchecked, first = 0, ""
        for path, etag in current_etags(path for path, _ in paths):
            self._index.execute("INSERT INTO objects VALUES (?, ?)", (to_blob(path), etag))
            if etag is None:
                unchecked, first = unchecked + 1, first or path
        if unchecked:
            self.notes.append(f"{UNCHECKED}: {unchecked:,} (the first: {first})")

    def _look(self, origin: Origin, etag: str | None, has_rivals: bool) -> tuple[str | None, bool]:
        """Where the file is, and whether it has changed."""
        if not self._looks or origin.sha256 is None:
            return None if has_rivals and is_gone(origin.path) else origin.path, False
        now = None
        if is_remote(origin.path):
            now = self._index.one("SELECT etag FROM objects WHERE path = ?", to_blob(origin.path))
            if now in (None, etag):
                return origin.path, False
            if now == GONE and self.images is None:
                return None, False
        try:  # the same bytes can have another ETag
            with file_of(origin, self.images) as (found, _):
                return found, False
        except ImageError as error:
            return None, isinstance(error, ChangedImageError) or bool(now and etag)

    def _items_in(self, first: int) -> Iterator[Item]:
        rows = self._index.execute(
            f"SELECT part, run, question, kept {OF_CONTENTS} JOIN lines ON lines.saved = saved.id "
            "WHERE first = ? ORDER BY part, failed, number",
            (first,),
        )
        failures: dict[ImageId, Origin] = {}
        for _, same_part in groupby(rows, lambda row: row[0]):
            lines: dict[tuple[int, int], tuple[Result, Origin]] = {}  # of copies and repeats, each run's latest
            origin = None
            for _, run, question, kept in same_part:
                line = pickle.loads(kept)
                if line.result is not None:
                    lines.pop((run, question), None)
                    lines[run, question], origin = (line.result, line.origin), line.origin
                elif line.origin.is_out_of_range:
                    continue
                elif origin is None or image_id(line.origin) != image_id(origin):
                    failures[image_id(line.origin)] = line.origin
            if origin:
                answers = [self._answer(*line, self._runs[run], question) for (run, question), line in lines.items()]
                yield _decided(origin, answers, self._checked.get(image_id(origin), []))
        yield from (Item(origin, Verdicts([])) for origin in failures.values())

    def _answer(self, result: Result, origin: Origin, source: str, number: int) -> Answer:
        question = self.questions[number]
        in_region = question.identity is not None and "region" in question.identity.settings
        verdict = Verdict(source, stop_reason=result.stop_reason, in_region=in_region)
        verdicts = self._shared_verdicts(number, verdict, frozenset(result.unanswered), frozenset(origin.uncut or ()))
        found: list[Named] = []
        for each in result:
            has_class = each.class_id is not None or not question.classes
            name = TEXT_CLASS if question.task == "detect_text" else each.label
            found.append((name if has_class and name in verdicts.by_class else None, each))
        return Answer(result.image_size, verdicts, found)

    def _verdicts(self, question: int, usual: Verdict, unanswered: frozenset[str], uncut: frozenset[str]) -> Verdicts:
        by_class = {name: usual for name in self._classes_of(question) if name in self.classes}
        by_class |= dict.fromkeys(uncut & by_class.keys(), usual._replace(stop_reason="end"))
        by_class |= {name: by_class[name]._replace(is_answered=False) for name in unanswered & by_class.keys()}
        return Verdicts(list(self.classes), by_class)


def _lean(line: Line) -> Line:
    """Without the answer's text and tokens, which are most of it."""
    if (result := line.result) is None:
        return Line(line.origin, None)
    lean = Result(result.detections, result.image_size, stop_reason=result.stop_reason, unanswered=result.unanswered)
    return Line(line.origin, lean)


@lru_cache(KINDS_OF_ANSWER)
def _winners(rivals: tuple[Verdicts, ...]) -> tuple[dict[str, int], set[int], Verdicts]:
    """Each class goes to the last of the answers that rank highest for it. With the answers that won any."""
    winners: dict[str, int] = {}
    by_class: dict[str, Verdict] = {}
    for number, verdicts in enumerate(rivals):
        for name, verdict in verdicts.by_class.items():
            if name not in by_class or verdict.rank >= by_class[name].rank:
                winners[name], by_class[name] = number, verdict
    return winners, set(winners.values()), Verdicts(rivals[0].classes, by_class)


def _decided(origin: Origin, of_runs: list[Answer], of_people: list[Answer]) -> Item:
    answers, size = of_runs + of_people, of_runs[-1].size
    winners, heard, verdicts = _winners(tuple(each.verdicts for each in answers))
    # Boxes of no class stay with their answer, until a person has seen the image or another answer has their label.
    heard = {len(answers) - 1} if of_people or not heard else heard
    found, replaced = [], Counter[str]()
    for number, answer in enumerate(answers):
        for name, each in answer.scaled_to(size):
            if winners[name] == number if name else number in heard and winners.get(each.label, number) == number:
                found.append((name, each))
            elif name and answer.verdicts.by_class[name].source != verdicts.by_class[name].source:
                replaced[REPLACED] += 1
    groups = (without_repeats(each for name, each in found if bool(name) == has_class) for has_class in (True, False))
    best = {id(each) for group in groups for each in group}
    once = [(name, each) for name, each in found if id(each) in best]
    return Item(origin, verdicts, size, found, left_out=replaced).keeping(once, "boxes given twice")


def _refuse_mixed_shards(name: str, questions: dict[Shard, Question]) -> None:
    """Shards that start together cannot see each other's settings."""
    for (shard, question), (other, own) in zip(questions.items(), list(questions.items())[1:], strict=False):
        if changes := question.differences(own):
            raise InputError(
                f"in {name}, shard {shard} ran with {' and '.join(changes)} than shard {other}. "
                "Delete the parts of the shard that is wrong, and run it again"
            )


@contextmanager
def open_dataset(
    results: Results, images: Location | None, partial: bool, looks: bool = True, name: str | None = None
) -> Iterator[Dataset]:
    runs = parts_by_run(results)
    others = f" (and {len(runs) - 1:,} more)" if len(runs) > 1 else ""
    with temporary_database() as database:
        dataset = Dataset(LineIndex(database), name or next(iter(runs)) + others, images, looks)
        for location, parts in runs.items():
            dataset.add_run(name or location, parts)
        dataset.finish(partial)
        yield dataset
