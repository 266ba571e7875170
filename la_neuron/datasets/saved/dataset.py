"""Saved runs and people's corrections as one data set. docs/reference/datasets.md states its rules.

An image is known by its contents. Each of its classes has one verdict: a person's, or else that of the last run given
that answered for it. Otherwise the class is unknown there.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from la_neuron.core.errors import ImageError, InputError
from la_neuron.core.results.boxes import without_repeats
from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import Location, common_folder, is_file, is_gone
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.saved.account import REPLACED, Account
from la_neuron.datasets.saved.images import file_of, hash_or_blank
from la_neuron.datasets.saved.index import UNKNOWN, LineIndex, Question, from_blob, missing_shards, temporary_database
from la_neuron.datasets.saved.items import (
    IN_REGION,
    TEXT_CLASS,
    UNANSWERED,
    Answer,
    ImageId,
    Item,
    Named,
    Verdict,
    image_id,
)
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.saved.result_folder import Part, Results, fetched, parts_by_run
from la_neuron.datasets.sources.shards import Shard

MISSING = "images that are missing or have changed"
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

    @property
    def questions(self) -> list[Question]:
        return self._index.questions

    def add_run(self, name: str, parts: list[Part]) -> None:
        index, asked = self._index, dict[int, None]()
        of_shards: dict[int, Shard] = {}
        with fetched(parts) as saved:
            for _, part, line in saved.lines(warn=True):
                question = index.question_of(line)
                asked.setdefault(question)
                if part.shard:
                    of_shards.setdefault(question, part.shard)
                index.add_line(line, question, _lean(line), len(self._runs))
                self._survey(line, question)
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

    def finish(self, parts: list[Part], partial: bool) -> None:
        """After the last run."""
        index = self._index
        if not self.questions:
            raise InputError(f"{self.name} holds no results. Give a file that `la-neuron detect --out` wrote")
        gaps = index.gaps(self._runs) or ([] if index.has_plans else _absent_shards(self.name, parts))
        if gaps and not partial:
            raise InputError(f"{'; '.join(gaps[:3])}. {RESUME} to finish it, or give --partial to take what there is")
        self.notes += gaps
        for placeholder in {
            name for each in self.questions for name in set(each.spare_categories.values()) - {*each.ids}
        }:
            self.classes.pop(placeholder, None)  # version 0.1 asked for these too
        index.execute(BY_CONTENTS)
        index.execute("CREATE INDEX contents_in_order ON contents (first)")
        index.execute("ALTER TABLE saved ADD found")
        self._mark_stale()
        ends = index.execute("SELECT min(path), max(path) FROM saved").fetchone()
        self.root = common_folder(*map(from_blob, ends))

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

    def add_checked(self, answers: Mapping[ImageId, Answer], new_classes: list[str]) -> None:
        """A person's, which count before the runs' and those that were added earlier."""
        self.classes |= dict.fromkeys(new_classes, "detect")
        for image, answer in answers.items():
            self._checked[image].append(answer)
            self.is_ascii &= all(each.label.isascii() for _, each in answer.found)

    @cached_property
    def has_images(self) -> bool:
        """Whether any is where its line says. If none is, the results have come to another machine without them."""
        paths = (from_blob(path) for (path,) in self._index.execute("SELECT path FROM saved"))
        return self.images is not None or any(is_remote(path) or not is_gone(path) for path in paths)

    def sizes(self) -> Iterator[tuple[Origin, tuple[int, int]]]:
        """Each image under every name that a run knew it by."""
        rows = "SELECT kept FROM lines JOIN saved ON saved.id = lines.saved WHERE NOT failed AND NOT is_stale"
        for line in (pickle.loads(kept) for (kept,) in self._index.execute(f"{rows} ORDER BY number")):
            yield line.origin, line.result.image_size

    def items(self, account: Account, each_copy: bool = False, only: Container[str] | None = None) -> Iterator[Item]:
        """File by file, with pages and frames in order. `only` holds the hashes of the files that are wanted."""
        classes = list(self.classes)
        firsts = f"SELECT first, sha256, path {OF_CONTENTS} WHERE first = saved.id ORDER BY first"
        for first, sha256, path in self._index.execute(firsts):
            if only is not None and sha256 not in only and from_blob(path) not in only:
                continue
            files = self._files(first)
            for item in () if files else self._items_in(first, None, classes):
                account.leave_out(MISSING, f"the first: {item.origin.path} has changed. {RESUME}")
            for number, file in enumerate(files):
                for item in self._items_in(first, file, classes):
                    if number and not each_copy:
                        account.leave_out("copies of another image")
                    else:
                        yield item

    def _files(self, first: int) -> list[_File]:
        """Those that still have these bytes, or failing any, those that may only be elsewhere."""
        rows = self._index.execute(
            "SELECT saved.id, run, found, (SELECT kept FROM lines WHERE lines.saved = saved.id) "
            f"{OF_CONTENTS} WHERE first = ? AND NOT is_stale ORDER BY run DESC, saved.id",
            (first,),
        ).fetchall()
        files = []
        for saved, run, looked, kept in rows:
            origin = pickle.loads(kept).origin
            found, has_changed = pickle.loads(looked) if looked else self._look(origin, has_rivals=len(rows) > 1)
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

    def _look(self, origin: Origin, has_rivals: bool) -> tuple[str | None, bool]:
        """Where the file is, and whether it has changed. S3 is asked only to tell a copy from a move."""
        if is_remote(origin.path) or not self._looks or origin.sha256 is None:
            return None if has_rivals and is_gone(origin.path) else origin.path, False
        try:
            with file_of(origin, self.images) as (found, _):
                return found, False
        except ImageError:
            return None, is_file(origin.path)

    def _items_in(self, first: int, file: _File | None, classes: list[str]) -> Iterator[Item]:
        rows = self._index.execute(
            f"SELECT part, failed, run, question, kept {OF_CONTENTS} JOIN lines ON lines.saved = saved.id "
            "WHERE first = ? ORDER BY part, failed, number",
            (first,),
        )
        names, found = ({"image": file.origin.image, "path": file.origin.path}, file.found) if file else ({}, None)
        failures: dict[str, Origin] = {}
        for _, same_part in groupby(rows, lambda row: row[0]):
            answers, origin = [], None
            for *_, run, question, kept in same_part:
                line = pickle.loads(kept)
                if line.result is not None:
                    answers.append(self._answer(line.result, self._runs[run], question))
                    origin = line.origin.model_copy(update=names)
                elif origin is None or image_id(line.origin) != image_id(origin):
                    failures[image_id(line.origin)[1]] = line.origin.model_copy(update=names)
            if origin:
                yield _decided(Item(origin, classes, answers[-1].size, file=found), answers, self._checked)
        yield from (Item(origin, classes) for origin in failures.values())

    def _answer(self, result: Result, source: str, number: int) -> Answer:
        question = self.questions[number]
        in_region = question.identity is not None and "region" in question.identity.settings
        verdict = Verdict(source, fault=result.stop_reason if result.cut_off else IN_REGION if in_region else None)
        verdicts = dict.fromkeys(self._classes_of(number), verdict)
        verdicts |= dict.fromkeys(result.unanswered, verdict if result.cut_off else Verdict(source, fault=UNANSWERED))
        found: list[Named] = []
        for each in result:
            has_class = each.class_id is not None or not result.classes
            name = TEXT_CLASS if question.task == "detect_text" else each.label if has_class else None
            found.append((name if name in verdicts and name in self.classes else None, each))
        return Answer(result.image_size, {name: each for name, each in verdicts.items() if name in self.classes}, found)


def _lean(line: Line) -> Line:
    """Without the answer's text and tokens, which are most of it."""
    if (result := line.result) is None:
        return Line(line.origin, None)
    kept = {name: getattr(result, name) for name in ("stop_reason", "classes", "unanswered")}
    return Line(line.origin, Result(result.detections, result.image_size, **kept))


def _decided(item: Item, answers: list[Answer], checked: Mapping[ImageId, list[Answer]]) -> Item:
    """Each class goes to the last of the answers that rank highest for it."""
    answers = answers + checked.get(image_id(item.origin), [])
    winners: dict[str | None, int] = {}
    verdicts: dict[str, Verdict] = {}
    for number, answer in enumerate(answers):
        for name, verdict in answer.verdicts.items():
            if name not in verdicts or verdict.rank >= verdicts[name].rank:
                winners[name], verdicts[name] = number, verdict
    # Boxes of no class stay with their answer, until a person has seen the image.
    heard = set(winners.values()) if winners and image_id(item.origin) not in checked else {len(answers) - 1}
    found = [
        (name, each)
        for number, answer in enumerate(answers)
        for name, each in answer.scaled_to(item.size)
        if (number in heard if name is None else winners[name] == number)
    ]
    replaced = Counter(
        REPLACED
        for answer in answers
        for name, _ in answer.found
        if name and answer.verdicts[name].source != verdicts[name].source
    )
    names = {id(each): name for name, each in found}
    once = [(names[id(each)], each) for each in without_repeats(each for _, each in found)]
    return replace(item, verdicts=verdicts, found=found, left_out=replaced).keeping(once, "boxes given twice")


def _refuse_mixed_shards(name: str, questions: dict[Shard, Question]) -> None:
    """Shards that start together cannot see each other's settings."""
    for (shard, question), (other, own) in zip(questions.items(), list(questions.items())[1:], strict=False):
        if changes := question.differences(own):
            raise InputError(
                f"in {name}, shard {shard} ran with {' and '.join(changes)} than shard {other}. "
                "Delete the parts of the shard that is wrong, and run it again"
            )


def _absent_shards(name: str, parts: list[Part]) -> list[str]:
    """Trials and the folders of version 0.2 have no plans, but their parts' names tell."""
    shards = [part.shard for part in parts if part.shard]
    present = {each.number for each in shards if each.total == shards[-1].total}
    return [missing_shards(name, present, shards[-1].total)] if shards and len(present) < shards[-1].total else []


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
        dataset.finish([part for parts in runs.values() for part in parts], partial)
        yield dataset
