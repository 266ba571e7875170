"""Whatever is done to a data set, in any order, each export holds what a plain dictionary of verdicts says."""

import csv
import json
import random
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path
from unittest.mock import patch

import datumaro
import pytest
import yaml
from label_studio_sdk.converter import Converter
from PIL import Image

from la_neuron import InputError, detect_dataset, export_results
from la_neuron.core.storage import publishing
from tests.support.folders import boxes_of, class_reader, read_records, write_level

CLASSES = ["cat", "dog", "owl", "elk"]
# The two runs ask in other words, so their boxes differ. The second is a folder, and may be done in shards.
PHRASES = {"a.jsonl": dict(zip(CLASSES, CLASSES, strict=True)), "b/": {name: f"big {name}" for name in CLASSES}}
OUTS = {"yolo": "yolo", "coco": "coco", "coco.json": None, "boxes.csv": None}
LABEL_STUDIO, CVAT = ["JSON", "JSON_MIN", "COCO", "YOLO"], ["cvat", "coco_instances", "yolo", "voc"]
TOOLS = [("label-studio", each) for each in LABEL_STUDIO] + [("cvat", each) for each in CVAT]


def level_in(path):
    return Image.open(path).getpixel((0, 0))[0] // 5


def corners(x, y, width, height):
    return tuple(round(at) for at in (x, y, x + width, y + height))


def read_yolo(out):
    names = yaml.safe_load((out / "data.yaml").read_text())["names"]
    assert {each.stem for each in out.glob("images/*/*")} == {each.stem for each in out.glob("labels/*/*")}
    for image in out.glob("images/*/*"):
        lines = (out / "labels" / image.parent.name / f"{image.stem}.txt").read_text().splitlines()
        rows = [[int(line.split()[0]), *(100 * float(at) for at in line.split()[1:])] for line in lines]
        boxes = [(names[id_], corners(x - w / 2, y - h / 2, w, h)) for id_, x, y, w, h in rows]
        yield level_in(image), boxes, {"name and split": image}, {name: at for at, name in enumerate(names)}


def read_coco(file, images):
    document = json.loads(file.read_text())
    names = {each["id"]: each["name"] for each in document["categories"]}
    for image in document["images"]:
        own = [each for each in document["annotations"] if each["image_id"] == image["id"]]
        boxes = [(names[each["category_id"]], corners(*each["bbox"])) for each in own]
        kept = {"id": image["id"]} | ({"name": image["file_name"]} if images.name == "images" else {})
        yield level_in(images / image["file_name"]), boxes, kept, {name: id_ for id_, name in names.items()}


class Labelling:
    def __init__(self, reader, asked, root):
        self.reader, self.asked, self.root, self.seen = reader, asked, root, Counter()
        self.data, self.numbers, self.levels = self.root / "data", count(), count(1)
        self.files = {}  # by level, which stands for a picture's contents
        self.labels = {"a.jsonl": ["cat"], "b/": ["cat", "dog"]}
        self.said = {run: {} for run in PHRASES}  # the oracle: boxes by level and class
        self.checked, self.corrections = {}, []
        self.state = dict.fromkeys(PHRASES)  # whole, unfinished, or None where it could be either
        self.located = {run: set() for run in PHRASES}  # the levels whose present names it surely has
        self.kept = {}  # the names, ids and splits of earlier exports

    def step(self, rng, tools):
        run, folder, index = rng.choice(list(PHRASES)), rng.choice(["jan", "feb"]), rng.randrange(99)
        killed_after = rng.choice([None, None, 1, 2, 3])
        runs = rng.sample(list(PHRASES), rng.choice([1, 2, 2]))
        steps = {
            lambda: self.add_picture(folder): 2,
            lambda: self.change_picture(index): 1,
            lambda: self.rename(index, folder): 1,
            lambda: self.add_class(run, rng.choice(CLASSES), index): 1,
            lambda: self.run(run, killed_after, None): 3,
            lambda: self.run_shards(rng.sample(range(3), rng.randint(1, 3)), rng.randint(2, 3)): 1,
            lambda: self.review(next(tools), rng.choice(["doubtful", "sample"]), index): 2,
            lambda: self.export(rng.choice(list(OUTS)), runs, killed_after): 5,
        }
        rng.choices(list(steps), list(steps.values()))[0]()

    def some_level(self, index):
        return sorted(self.files)[index % len(self.files)]

    def add_picture(self, folder):
        level = next(self.levels)
        self.files[level] = write_level(self.data / folder / f"{next(self.numbers)}.png", level)

    def change_picture(self, index):
        level = next(self.levels)
        self.files[level] = write_level(self.files.pop(self.some_level(index)), level)

    def rename(self, index, folder):
        (self.data / folder).mkdir(exist_ok=True)
        level = self.some_level(index)
        for levels in self.located.values():
            levels.discard(level)
        self.files[level] = self.files[level].rename(self.data / folder / f"new name {next(self.numbers)}.png")

    def add_class(self, run, name, place):
        if name not in self.labels[run]:
            self.labels[run].insert(place % 3, name)

    def run_shards(self, shards, total):
        for number in shards:
            self.run("b/", None, (number % total, total))
        if {number % total for number in shards} == set(range(total)):
            self.state["b/"], self.located["b/"] = "whole", set(self.files)

    def run(self, run, killed_after, shard):
        said, phrases, written = self.said[run], {name: PHRASES[run][name] for name in self.labels[run]}, []
        wanted = {(level, name) for level in self.files for name in phrases}
        before = {(level, phrases[name]) for level, name in said}

        def note(line):
            level = level_in(line.origin.path)
            said.update({(level, name): boxes_of(level, phrase) for name, phrase in phrases.items()})
            written.append(level)
            self.located[run].add(level)
            if len(written) == killed_after:
                raise KeyboardInterrupt

        self.reader.forget()
        try:
            detect_dataset(self.reader, self.data, phrases, out=f"{self.root}/{run}", shard=shard, on_line=note)
        except KeyboardInterrupt:
            self.state[run] = None if wanted <= said.keys() else "unfinished"
            self.seen["kills"] += 1
            return
        self.state[run] = None if shard else "whole"
        if not shard:
            assert wanted <= said.keys()
            self.located[run] = set(self.files)
        if run == "a.jsonl":
            assert not before & {each for each in self.asked if each[0] in written}
            assert len(records := read_records(self.root / run)) == len({each["sha256"] for each in records})

    def verdicts(self, runs):
        """A person's, or else the last run's."""
        merged = {key: boxes for run in runs for key, boxes in self.said[run].items()}
        return merged | {key: boxes for key, boxes in self.checked.items() if key[0] in {each for each, _ in merged}}

    def located_by(self, runs):
        return {level for run in runs for level in self.located[run]} & self.files.keys()

    def options(self, runs):
        """A file of corrections is refused if the runs have none of its images."""
        self.corrections = [(file, levels) for file, levels in self.corrections if levels & self.files.keys()]
        if not all(levels & self.located_by(runs) for _, levels in self.corrections) or not self.located_by(runs):
            return None
        return {"corrections": [file for file, _ in self.corrections]}

    def review(self, tool, pick, seed):
        runs, review = [run for run in PHRASES if self.said[run]], self.root / f"review-{next(self.numbers)}"
        if (options := self.options(runs)) is None:
            return
        try:
            export_results(
                [f"{self.root}/{run}" for run in runs], review, tool[0], partial=True, **{pick: 3}, **options
            )
        except InputError as error:
            known, classes = self.located_by(runs), {name for run in runs for _, name in self.said[run]}
            assert "no image left" in str(error) and all((at, name) in self.checked for at in known for name in classes)
            return
        names = sorted({name for run in runs for _, name in self.said[run]})
        images = {level_in(path): path for path in sorted(review.rglob("*.png"))}
        drawn = {
            (level, name): [(seed % 50, 60 + at, 70 + level // 2, 90)]
            * bool((level + at + seed) % 3 or level == min(images))
            for level in images
            for at, name in enumerate(names)
        }
        hand_back = self.through_label_studio if tool[0] == "label-studio" else self.through_cvat
        file, levels = hand_back(review, tool[1], images, names, drawn)
        self.checked |= {key: boxes for key, boxes in drawn.items() if key[0] in levels}
        self.corrections.append((file, levels))
        self.seen[tool] += 1

    def through_label_studio(self, review, format, images, names, drawn):
        """Nobody opens the last task of several. Only JSON tells that from a task that was emptied."""
        tasks, levels = [], set()
        for id_, task in enumerate(json.loads((review / "tasks.json").read_text()), 1):
            [level] = [level for level, path in images.items() if task["data"]["image"].endswith(path.name)]
            regions = [
                {"id": name, "type": "rectanglelabels", "from_name": "label", "to_name": "image", "image_rotation": 0}
                | {"original_width": 100, "original_height": 100}
                | {"value": {"x": x, "y": y, "width": x2 - x, "height": y2 - y, "rectanglelabels": [name]}}
                for name in names
                for x, y, x2, y2 in drawn[level, name]
            ]
            is_opened = level != max(images) or len(images) == 1
            tasks.append({"id": id_, "data": task["data"], "annotations": [{"id": id_, "result": regions}] * is_opened})
            levels |= {level} if is_opened and (regions or "JSON" in format) else set()
        (file := review.with_suffix(".json")).write_text(json.dumps(tasks))
        if format != "JSON":
            converter = Converter((review / "label_config.xml").read_text(), None, download_resources=False)
            converter.convert(str(file), str(file := review.with_suffix(".back")), format, is_dir=False)
        return file, levels

    def through_cvat(self, review, format, images, names, drawn):
        items = [
            datumaro.DatasetItem(
                path.stem,
                subset="train",
                media=datumaro.Image.from_file(str(path), size=(100, 100)),
                annotations=[
                    datumaro.Bbox(x, y, x2 - x, y2 - y, label=at)
                    for at, name in enumerate(names)
                    for x, y, x2, y2 in drawn[level, name]
                ],
            )
            for level, path in images.items()
        ]
        file = review.with_suffix(".back")
        datumaro.Dataset.from_iterable(items, categories=names).export(str(file), format, save_media=True)
        return file, set(images)

    def export(self, out, runs, killed_after):
        runs = [run for run in runs if self.said[run]]
        if not runs or (options := self.options(runs)) is None:
            return
        verdicts = self.verdicts(runs)
        classes = {name for run in runs for _, name in self.said[run]}
        classes |= {name for (level, name), boxes in verdicts.items() if boxes and level in self.files}
        if any(boxes and name not in classes for (_, name), boxes in verdicts.items()):
            return  # whether a class that only a vanished picture has is in the set depends on whether its line is
        expected = {
            level: sorted((name, place) for name in classes for place in verdicts.get((level, name), []))
            for level in {level for level, _ in verdicts}
            if out == "boxes.csv" or all((level, name) in verdicts for name in classes)
        }
        if not (needed := expected.keys() & self.located_by(runs)):
            return
        options |= {"images": self.data} if out == "coco.json" else {}
        options |= {"val_share": 0.4} if out == "yolo" else {}
        arguments = [f"{self.root}/{run}" for run in runs], self.root / out, OUTS[out]
        states = {self.state[run] for run in runs}
        if "unfinished" in states:
            with pytest.raises(InputError, match="--partial"):
                export_results(*arguments, **options)
            self.seen["refusals"] += 1
        options["partial"] = states != {"whole"}
        if killed_after:
            self.kill_export(arguments, options, killed_after)
        written, exported = export_results(*arguments, **options), list(self.read(out, classes, verdicts))
        assert written == len(exported)
        assert needed <= {level for level, *_ in exported}
        assert out == "boxes.csv" or {level for level, *_ in exported} <= self.files.keys()
        assert len({level for level, *_ in exported}) == len(exported)
        for level, boxes, kept, ids in (each for each in exported if each[0] in self.files):
            assert sorted(boxes) == expected[level]
            for key, value in [*(((level, key), each) for key, each in kept.items()), *ids.items()]:
                assert key == "unused" or self.kept.setdefault((out, key), value) == value
        self.seen["exports"] += 1

    def kill_export(self, arguments, options, killed_after):
        moves, move_over = count(1), publishing.move_over

        def dying(*paths):
            if next(moves) == killed_after:
                raise KeyboardInterrupt
            move_over(*paths)

        with patch.object(publishing, "move_over", dying), suppress(KeyboardInterrupt):
            export_results(*arguments, **options)

    def read(self, out, classes, verdicts):
        path = self.root / out
        if out == "yolo":
            yield from read_yolo(path)
        elif out != "boxes.csv":
            yield from (
                read_coco(path, self.data) if path.is_file() else read_coco(path / "annotations.json", path / "images")
            )
        else:
            rows = list(csv.DictReader(path.read_text().splitlines()))
            for image in dict.fromkeys(row["image"] for row in rows):
                own = [row for row in rows if row["image"] == image]
                if not Path(image).exists():
                    yield -next(self.numbers), [], {}, {}  # a table keeps the rows of a file that is gone
                    continue
                level = level_in(image)
                boxed = [row for row in own if row["label"]]
                boxes = [
                    (row["label"], tuple(round(float(row[at])) for at in ("x1", "y1", "x2", "y2"))) for row in boxed
                ]
                unknown = {name for name in classes if (level, name) not in verdicts}
                assert set(filter(None, own[0]["unanswered"].split(", "))) == unknown
                yield level, boxes, {}, {row["label"]: row["class_id"] for row in boxed}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_any_history_of_runs_reviews_and_exports(tmp_path, seed):
    rng, tools = random.Random(seed), cycle(TOOLS[seed % 8 :] + TOOLS[: seed % 8])
    with class_reader(asked := set()) as reader:
        labelling = Labelling(reader, asked, tmp_path)
        for _ in range(5):
            labelling.add_picture("jan")
        labelling.run("a.jsonl", None, None)
        for _ in range(80):
            labelling.step(rng, tools)
        for run in PHRASES:
            labelling.run(run, None, None)
        for out in OUTS:
            labelling.export(out, list(PHRASES), None)
    assert labelling.seen["exports"] > 10 and labelling.seen.keys() & set(TOOLS)
