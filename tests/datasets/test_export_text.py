import math
import random
import textwrap
from itertools import accumulate

import pytest

from la_neuron import Detection, InputError, LaNeuronWarning, Result, detect_dataset, export_results
from la_neuron.core.results.reading_order import reading_order
from la_neuron.core.settings import Paging
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.saved.result_file import Line, Origin, RunIdentity
from tests.support.media import greys, write_pages
from tests.support.scripted import box, scripted

WORDS = "a of the and with from page every column reading between document paragraph".split()  # noqa: SIM905


def prose(seed, count, width=36):
    rng = random.Random(seed)
    return textwrap.wrap(" ".join(rng.choices(WORDS, k=20 * count)), width)[:count]


def block(lines, x, y, size=20):
    """Text, left, top and height of each line. A letter is half as wide as it is high."""
    return [(text, x, y + 1.25 * size * row, size) for row, text in enumerate(lines) if text]


def rows(cells, xs, y):
    return [(text, x, y + 25 * n, 20) for n, row in enumerate(cells) for text, x in zip(row, xs, strict=True) if text]


def scanned(lines, by_word=False, degrees=0, seed=0):
    """Upright boxes around the turned text, a pixel or so out, and in no order."""
    rng, found = random.Random(seed), []
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    for text, left, top, size in lines:
        for word in text.split() if by_word else [text]:
            right = left + len(word) * size / 2
            corners = [(x * cos - y * sin, x * sin + y * cos) for x in (left, right) for y in (top, top + size)]
            place = [pick(axis) + rng.uniform(-1, 1) for pick in (min, max) for axis in zip(*corners, strict=True)]
            found.append(Detection(word, tuple(place)))
            left = right + size * 0.3
    rng.shuffle(found)
    return found


A, B, C, D = (prose(seed, 8) for seed in range(4))
WIDE = prose(4, 3, 74)
# Each lists its lines in the order in which they are read.
LAYOUTS = {
    "one column": block(WIDE, 0, 0) + block(prose(5, 5, 74), 0, 100),
    "two columns": block(A, 0, 0) + block(B, 390, 0),
    "lines not level": block(A, 0, 0) + block(B, 390, 12),
    "short last column": block(A, 0, 0) + block(B[:2], 390, 0),
    "a figure first": block(A[:4], 0, 100) + block(B, 390, 0),
    "level paragraphs": block([*A, "", *B], 0, 0) + block([*C, "", *D], 390, 0),
    "title over three": block(["News"], 520, 0, 36) + block(A, 0, 50) + block(B, 390, 50) + block(C, 780, 50),
    "small title": block(["News"], 520, 0) + block(A, 0, 50) + block(B, 390, 50) + block(C, 780, 50),
    "heading over two of three": (
        block(WIDE[:1], 0, 0) + block(A, 0, 25) + block(B, 390, 25) + block(prose(6, 9), 780, 0)
    ),
    "text between columns": (
        block(A, 0, 0) + block(B, 390, 0) + block(WIDE[:2], 0, 200) + block(C, 0, 250) + block(D, 390, 250)
    ),
    "short heading between columns": (
        block(A, 0, 0) + block(B, 390, 0) + block(["Sport"], 0, 210, 32) + block(C, 0, 255) + block(D, 390, 255)
    ),
    "header and footer": block(["Annual report"], 600, 0) + block(A, 0, 90) + block(B, 390, 90) + block(["7"], 0, 380),
}
RECEIPT = [
    ("Sourdough loaf, sliced thick", "1", "4.20"),
    ("Oat milk, one litre carton", "2", "3.80"),
    ("from the cold shelf", "", ""),
    ("Free range eggs, a dozen", "1", "5.10"),
    ("Total", "", "13.10"),
]
TABLE = [
    ("Name", "Office", "Notes"),
    ("Alexandra Montgomery-Smith", "Leeds", "Away until the end of March"),
    ("Bo Li", "Rio de Janeiro", "New"),
    ("Sam Okafor", "Oslo", "Part time"),
]
scans = pytest.mark.parametrize(("by_word", "degrees"), [(w, d) for w in (False, True) for d in (0, 1, -3)])


@scans
@pytest.mark.parametrize("name", LAYOUTS)
def test_reading_order(name, by_word, degrees):
    text = reading_order(scanned(LAYOUTS[name], by_word, degrees))
    assert [line for line in text.splitlines() if line] == [line[0] for line in LAYOUTS[name]]


@scans
@pytest.mark.parametrize(("cells", "xs"), [(RECEIPT, (0, 340, 420)), (TABLE, (0, 320, 520))])
def test_receipts_and_tables_read_across(cells, xs, by_word, degrees):
    text = reading_order(scanned(rows(cells, xs, 0), by_word, degrees))
    assert text.splitlines() == ["\t".join(filter(None, row)) for row in cells]


def test_a_table_under_columns_and_blank_lines_between_paragraphs():
    page = block([*A[:3], "", *A[3:6]], 0, 0) + block(B[:7], 390, 0) + rows(RECEIPT[:2], (0, 390, 500), 260)
    parts = A[:3], A[3:6], B[:7], map("\t".join, RECEIPT[:2])
    assert reading_order(scanned(page)) == "\n\n".join(map("\n".join, parts))


def test_wide_spaces_that_line_up_in_justified_text_are_no_gutter():
    odd, even = ["of", "paragraph", "document", "page"] * 2, ["paragraph", "document", "page", "of"] * 2
    page = []
    for row, words in enumerate([odd, even] * 3):
        lefts = accumulate((10 * len(word) + (17 if n == 3 else 24) for n, word in enumerate(words[:-1])), initial=0)
        page += rows([words], list(lefts), 25 * row)
    assert reading_order(scanned(page)).splitlines() == [" ".join(odd), " ".join(even)] * 3


def test_the_numbers_of_a_list_stay_with_their_column():
    page = rows([(f"{n}.", A[n], f"{n + 4}.", B[n]) for n in range(4)], (0, 40, 430, 470), 0)
    lines = [f"{n}. {text}" for n, text in enumerate(A[:4] + B[:4])]
    assert [line for line in reading_order(scanned(page)).splitlines() if line] == lines


@pytest.mark.parametrize(
    ("from_the_left", "text"),
    [
        ("東京 は 2024 年 。", "東京は2024年。"),
        ("안녕 세상 🙂 ok", "안녕 세상 🙂 ok"),
        ("New York ברוכים שלום", "שלום ברוכים New York"),
    ],
)
def test_scripts(from_the_left, text):
    assert reading_order(scanned(block([from_the_left], 0, 0), by_word=True)) == text


def test_every_word_comes_out_once_wherever_it_is():
    for seed in range(30):
        rng = random.Random(seed)
        places = [tuple(rng.uniform(0, 999) for _ in range(rng.choice([2, 4]))) for _ in range(seed + 1)]
        found = [Detection(f"{'word' * rng.randint(1, 9)}{n}", place) for n, place in enumerate(places)]
        assert sorted(reading_order(found).split()) == sorted(each.label for each in found)


def page(number, *labels, task="detect_text", error=None, parts=None, **fields):
    run = RunIdentity(task=task, query="", weights="", settings={}, paging=Paging())
    origin = Origin(image="a.pdf", path="/data/a.pdf", page=number, parts=parts, error=error, run=run)
    found = tuple(Detection(label, (0, 25 * row, 90, 25 * row + 20)) for row, label in enumerate(labels))
    return Line(origin, None if error else Result(found, (99, 99), **fields))


def save(folder, *lines):
    (folder / "r.jsonl").write_bytes(b"".join(json_line(each.to_dict()) for each in lines))
    return folder / "r.jsonl"


def test_pages_come_in_order_and_none_is_silent(tmp_path):
    saved = save(
        tmp_path,
        page(7, "seven\n\x1b", "", stop_reason="loop"),
        page(2),
        page(3, error="it is damaged"),
        page(1, "one", "猫"),
        page(1, error="in another run"),
        page(1, "cat", task="detect"),
    )
    with pytest.warns(LaNeuronWarning) as notes:
        assert export_results(saved, tmp_path / "a.txt", partial=True) == 3
    assert (tmp_path / "a.txt").read_text(encoding="utf-8").split("\n\n==> a.pdf, ")[1:] == [
        "page 1 <==\none\n猫",
        "page 2 <==\n[no text found]",
        "page 3 <==\n[failed: it is damaged]",
        "pages 4 to 6 <==\n[not in the results]",
        "page 7 <==\nseven\n[cut off (loop), so text may be missing]",
        "after page 7 <==\n[not in the results]\n",
    ]
    assert {str(note.message) for note in notes} == {
        "left out boxes with no label: 1",
        "files or pages that failed: 1, marked in the text (the first: a.pdf, page 3)",
        "pages whose answer was cut off: 1, marked in the text (the first: a.pdf, page 7)",
        "pages with no text: 1, marked in the text (the first: a.pdf, page 2)",
        "places where pages have no result: 2, marked in the text (the first: a.pdf, pages 4 to 6)",
    }


@pytest.mark.parametrize(
    ("line", "message"), [(page(1, "cat", task="detect"), "--task detect_text"), (page(2, error="locked"), "locked")]
)
def test_a_run_with_no_text_is_refused(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        export_results(save(tmp_path, line), tmp_path / "a.txt", partial=True)
    assert not (tmp_path / "a.txt").exists()


def test_from_a_pdf_to_its_text_and_only_an_earlier_export_is_replaced(tmp_path, cli):
    answer = f"<ref>world</ref>{box(420, 100, 800, 300)}<ref>Hello</ref>{box(100, 100, 400, 300)}"
    pdf, saved, out = write_pages(tmp_path / "a.pdf", greys(2)), tmp_path / "r.jsonl", tmp_path / "a.txt"
    with scripted(lambda *_: answer, cache_length=[1024]) as detector:
        detect_dataset(detector, pdf, task="detect_text", out=saved)
    for _ in range(2):
        assert cli("export", saved, "--out", out)[::2] == (0, f"From {saved}: 2 images, 4 boxes\n")
    assert out.read_text().endswith(f"==> {pdf}, page 1 <==\nHello world\n\n==> {pdf}, page 2 <==\nHello world\n")
    out.write_text("my notes")
    assert "has been edited" in cli("export", saved, "--format", "text", "--out", out)[2]
    assert out.read_text() == "my notes"
