"""Labels as they come, and the model's spelling of them."""

import random

import numpy as np
import pytest

from la_neuron import LaNeuronError, PromptError
from la_neuron.inputs.labels import MAX_LABELS, SUFFIXES, read_labels
from la_neuron.results.parsing import match_label

WANTED = ["cat", "man, standing", ("tv_monitor", "a television"), "垃圾桶"]


def read(labels):
    return [each.name if each.name == each.phrase else (each.name, each.phrase) for each in read_labels(labels)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (' cat ,, "man, standing",tv_monitor = a television\uff0c垃圾桶, cat,', WANTED),
        ("cat</c>\u201cman, standing\u201d\ntv_monitor\u00a0= a  television\u3001垃圾桶", WANTED),
        (["\ufeffcat", "", "man,  standing", ("tv_monitor", "a television"), "垃圾桶", "cat "], WANTED),
        ({"cat": None, "man, standing": "", "tv_monitor": "a television", "垃圾桶": "垃圾桶"}, WANTED),
        (
            'tall = "a man, standing", "x = y", 12" ruler, a=b',
            [("tall", "a man, standing"), "x = y", '12" ruler', "a=b"],
        ),
        (["a = b", "c</c>d", "notes.txt"], ["a = b", "c</c>d", "notes.txt"]),
        (["cafe\u0301", "café", "Café"], ["café", "Café"]),
        ({1: "dog", 0: "cat"}, ["cat", "dog"]),
        (set("fedcba"), list("abcdef")),
        (np.array(["cat", "dog"]), ["cat", "dog"]),
    ],
)
def test_labels_in_memory(labels, expected):
    assert read(labels) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "# Classes\r\ncat\r\n\r\nman, standing\r\ntv_monitor = a television\r\n垃圾桶", WANTED),
        ("a.txt", '```\ncat,\n"man, standing",\n```\n', WANTED[:2]),
        ("a.names", "cat, dog\n", ["cat", "dog"]),
        ("a.txt", "#1 jersey\nname\n", ["#1 jersey", "name"]),
        ("a.csv", "Classes\n\nID;Name;Phrase\n1;cat\n2;man, standing;\n3;tv_monitor;a television\n4;垃圾桶;", WANTED),
        ("a.csv", 'label\ncat\n"man, standing"\n', WANTED[:2]),
        ("a.csv", "cat,\nlabel,\ndog,\n", ["cat", "label", "dog"]),
        ("a.tsv", "cat\tlabel\tdog", ["cat", "label", "dog"]),
        ("a.json", '["cat", "man, standing"]', WANTED[:2]),
        ("a.json", '{"tv_monitor": "a television"}', WANTED[2:3]),
        ("a.json", '{"10": "dog", "9": "cat"}', ["cat", "dog"]),
        ("a.json", '{"images": [], "categories": [{"id": 1, "name": "cat"}]}', ["cat"]),
        ("data.yaml", "path: .\nnames:\n  0: cat\n  1: no\n  2: 007\n", ["cat", "no", "007"]),
    ],
)
def test_labels_in_a_file(tmp_path, name, text, expected, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (" , ,", "no labels"),
        (None, "no labels"),
        (7, "not int"),
        (["cat", 7], "should be text"),
        (["\udcff"], "not text"),
        ("classes.txt", "give a Path"),
        ("a = cat, b = cat", "one phrase of its own"),
        ("a = cat, a = dog", "one phrase of its own"),
        (map(str, range(MAX_LABELS + 1)), "more than 10,000"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(PromptError, match=message):
        read_labels(labels)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "cat\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", b"0,cat\n1,dog\n", "several columns"),
        ("a.csv", b"id,name\n", "no labels"),
        ("a.json", b'["cat",]', "not valid JSON"),
        ("a.yaml", b"names: [cat", "not valid YAML"),
        ("a.json", b"3", "list of labels"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PromptError, match=message):
        read_labels(tmp_path / name)


def test_mangled_labels_raise_only_our_errors(tmp_path):
    rng, outcomes = random.Random(0), set()
    pieces = [*',;\t\n"[]{}:-#= &*?!\0', "name", "names", "cat", "0", "²", "null", " = ", "[" * 1200, "9" * 5000]
    for _ in range(1000):
        text = "".join(rng.choices(pieces, [9] * (len(pieces) - 2) + [0.1, 1], k=rng.randrange(12)))
        path = tmp_path / f"labels{rng.choice(SUFFIXES)}"
        path.write_text(text, encoding="utf-8")
        for labels in (text, path):
            try:
                outcomes.add(all(each.name and each.phrase for each in read_labels(labels)))
            except LaNeuronError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("spelling", "asked", "expected"),
    [
        ("tv monitor", ["cat", "tv_monitor"], 1),
        (" Traffic-Light.", ["traffic light", "traffic sign"], 0),
        ("垃圾桶。", ["电脑", "垃圾桶"], 1),
        ("Cat", ["cat", "Cat"], 1),
        ("C++", ["C", "C++", "C#"], 1),
        ("fraccturture", ["fracture"], 0),
        ("bicycel", ["bicycle", "person"], 0),
        ("the helmet", ["helmet", "vest"], 0),
        ("", ["cat"], 0),
        ("", ["cat", "dog"], None),
        ("cat", ["caterpillar"], None),
        ("caterpillar", ["cat"], None),
        ("cat", ["caterpillar", "dog"], None),
        ("car", ["carpet"], None),
        ("car", ["cat", "dog"], None),
        ("gate 13", ["gate 12"], None),
        ("red car", ["blue car", "dog"], None),
        ("woman", ["man"], None),
        ("female", ["male", "dog"], None),
        ("unripe apple", ["ripe apple", "leaf"], None),
        ("no helmet", ["helmet"], None),
        ("assistant", ["rectangle"], None),
    ],
)
def test_the_models_spelling_maps_back_only_when_it_is_clear(spelling, asked, expected):
    assert match_label(spelling, asked) == expected
