"""Whatever happens to the files between runs, each ends with one right line, and no other line is lost or altered."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from la_neuron import count_results, detect_dataset, read_results
from tests.support.folders import read_records, summarised, write_grey
from tests.support.media import greys, write_pages

FOLDERS = st.sampled_from(["a", "b", "c"])
NAMES = st.sampled_from(["1.png", "2.png", "3.png", "sub/1.png"])
JUNK, DOCUMENT = 0, 4  # any other content is a picture of that grey level
CONTENTS = st.integers(0, 4)
INDEX = st.integers(0, 99)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def without_place(record):
    return {key: value for key, value in record.items() if key not in ("image", "path")}


class Resuming(RuleBasedStateMachine):
    def __init__(self, reader, contents):
        super().__init__()
        self.reader, self.contents = reader, contents
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.out, self.marks = self.root / "results.jsonl", 0

    def teardown(self):
        try:
            self.run(["a", "b", "c"], None)
        finally:
            shutil.rmtree(self.root)

    def files(self, folders="abc"):
        return sorted(path for folder in folders for path in (self.root / folder).rglob("*.png"))

    def some_file(self, index):
        return (files := self.files()) and files[index % len(files)]

    def place(self, folder, name):
        (path := self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    @initialize(files=st.lists(st.tuples(FOLDERS, NAMES, CONTENTS), min_size=2, max_size=5))
    def begin(self, files):
        for each in files:
            self.add_or_change(*each)
        self.run(["a", "b", "c"], None)

    @rule(folder=FOLDERS, name=NAMES, content=CONTENTS)
    def add_or_change(self, folder, name, content):
        self.place(folder, name).write_bytes(self.contents[content])

    @rule(index=INDEX, folder=FOLDERS, name=NAMES, keep=st.booleans())
    def rename_or_copy(self, index, folder, name, keep):
        if (source := self.some_file(index)) and source != self.root / folder / name:
            (shutil.copyfile if keep else shutil.move)(source, self.place(folder, name))

    @rule(old=FOLDERS, new=FOLDERS, keep=st.booleans())
    def rename_or_copy_a_folder(self, old, new, keep):
        if (self.root / old).exists() and not (self.root / new).exists():
            (shutil.copytree if keep else shutil.move)(self.root / old, self.root / new)

    @rule(index=INDEX)
    def delete(self, index):
        if source := self.some_file(index):
            source.unlink()

    def marked_lines(self):
        """As a user would mark them, in a spelling that is not ours. The mark also tells lines apart."""
        lines = self.out.read_text().split("\n") if self.out.exists() else [""]
        for at, line in enumerate(lines[:-1]):
            if '"reviewed"' not in line:
                self.marks += 1
                lines[at] = f'{line[:-1]},  "reviewed":{self.marks}}}'
        self.out.write_text("\n".join(lines))
        return {json.loads(line)["reviewed"]: line for line in lines[:-1]}

    @rule(folders=st.lists(FOLDERS, min_size=1, unique=True), killed_after=st.none() | st.integers(1, 3))
    def run(self, folders, killed_after):
        if not (listed := self.files(folders)):
            return
        before = self.marked_lines()
        finished = self.detect([self.root / each for each in folders if self.files(each)], killed_after)
        self.check_other_lines(before, listed)
        if finished:
            for path in listed:
                self.check_lines_of(path)
            count_results(self.out, partial=listed != self.files())
        else:
            self.out.write_text(self.out.read_text() + '{"format_version": 1, "image": "torn')

    def detect(self, inputs, killed_after, out=None):
        written = []

        def count(line):
            written.append(line)
            if len(written) == killed_after:
                raise KeyboardInterrupt

        try:
            detect_dataset(self.reader, inputs, "cat", out=out or self.out, on_line=count)
        except KeyboardInterrupt:
            return False
        return True

    def check_lines_of(self, path):
        records = [each for each in read_records(self.out) if each["path"] == str(path)]
        content = self.contents.index(path.read_bytes())
        assert {each["sha256"] for each in records} == {digest(path)}
        if content == JUNK:
            assert ["error" in each for each in records] == [True]
        else:
            expected = [(1, 0), (2, 1)] if content == DOCUMENT else [(None, content)]
            assert sorted(each[1:] for each in summarised(records, "")) == expected

    def check_other_lines(self, before, listed):
        after = {json.loads(line).get("reviewed"): line for line in self.out.read_text().splitlines()}
        for mark in before.keys() & after.keys():  # a run with nothing to do may mark a line, to say that all is done
            old, now = json.loads(before[mark]), json.loads(after[mark])
            if now["run_plan"] != old["run_plan"]:
                assert now["run_plan"]["files"] == 0
                before[mark] = json.dumps(old | {"run_plan": now["run_plan"]})
        adopted = {each["path"] for each in map(json.loads, after.values()) if "reviewed" in each}
        for mark, line in before.items():
            record = json.loads(line)
            path = Path(record["path"])
            is_there, failed = digest(path) == record["sha256"], "error" in record
            if (path.exists() and path not in listed) or (is_there and not failed):
                assert after.get(mark) == line
            elif mark in after:  # it stayed, or it followed its bytes
                now = json.loads(after[mark])
                assert without_place(now) == without_place(record)
                assert after[mark] == line or digest(Path(now["path"])) == record["sha256"]
                waiting = [each for each in listed if digest(each) == record["sha256"] and str(each) not in adopted]
                assert failed or now["path"] != record["path"] or not waiting
            else:  # only if a file of this run has taken its file's place, or has failed in the same way
                has_moved = any(not folder.exists() or not any(folder.iterdir()) for folder in path.parents)
                assert (
                    path in listed
                    or (has_moved and path.name in [each.name for each in listed])
                    or (failed and record["sha256"] in map(digest, listed))
                )


class ResumingAFolder(Resuming):
    """A folder of parts is resumed beside the file, and must always read as that does."""

    def detect(self, inputs, killed_after):
        (parts := self.root / "parts").mkdir(exist_ok=True)
        before = {path: path.read_bytes() for path in parts.iterdir()}
        super().detect(inputs, killed_after, parts)
        finished = super().detect(inputs, killed_after)
        assert all(path.read_bytes() == content for path, content in before.items())
        in_parts, in_file = (
            [line.origin.model_dump(exclude={"run_plan": {"started"}}) for line in read_results(each)]
            for each in (parts, self.out)
        )
        assert in_parts == in_file
        return finished


@pytest.mark.filterwarnings("ignore")
def test_any_history_of_files_and_runs(reader, tmp_path):
    pictures = [write_grey(tmp_path / f"{level}.png", level).read_bytes() for level in range(1, DOCUMENT)]
    contents = [b"junk", *pictures, write_pages(tmp_path / "pages.tiff", greys(2)).read_bytes()]
    seeded = settings(max_examples=40, stateful_step_count=20, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(lambda: ResumingAFolder(reader, contents), settings=seeded)
