"""What `detect_text` read, page by page in reading order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from la_neuron.core.errors import InputError
from la_neuron.core.ranges import page_spans
from la_neuron.core.results.reading_order import one_line, reading_order
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.saved.account import FAILED
from la_neuron.datasets.saved.items import Item, Verdicts
from la_neuron.datasets.saved.result_file import Origin, part_number

HEADING = "Model-read with la-neuron\n"
CUT_OFF = "pages whose answer was cut off"
EMPTY = "pages with no text"
MISSING = "places where pages have no result"


def write_text(selection: Selection, out: Path) -> None:
    name, account = selection.dataset.name, selection.account
    if not (text_class := next(filter(selection.reads_text, selection.classes.ids), None)):
        raise InputError(f"{name} holds no text. To read text, run `la-neuron detect --task detect_text`")
    pages: list[_Page] = []
    for _, items in groupby(selection.items(account), lambda each: (each.origin.path, each.origin.sha256)):
        of_file = {}
        ranges: dict[str, Origin] = {}
        for item in items:
            if item.failed or text_class in item.verdicts.by_class:
                of_file[part_number(item.origin.place)] = _page(item, text_class, selection)
                ranges[item.origin.range_in_words] = item.origin
            else:
                account.leave_out("results of tasks other than detect_text")
        if ranges and "" not in ranges:
            pages += [_Page(one_line(each.image), f"[only a part was read: {words}]") for words, each in ranges.items()]
        pages += of_file.values() if selection.options.picks_images or not of_file else _with_missing(of_file)
    if not account.images and (failed := next((page for page in pages if page.fault == FAILED), None)):
        raise InputError(f"{name} has no page that was read. {failed.title}: {failed.text}")
    with out.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(HEADING)
        file.writelines(f"\n==> {page.title} <==\n{page.text}\n" for page in pages)
    for fault in (FAILED, CUT_OFF, EMPTY, MISSING):
        if titles := [page.title for page in pages if page.fault == fault]:
            account.notes.append(f"{fault}: {len(titles):,}, marked in the text (the first: {titles[0]})")


@dataclass(frozen=True)
class _Page:
    title: str
    text: str
    fault: str | None = None
    file: str = ""
    is_numbered: bool = False  # a page of a document, and not an image or a frame
    ends_file: bool = True
    chosen: str | None = None  # the pages that its run took


def _page(item: Item, text_class: str, selection: Selection) -> _Page:
    origin = item.origin
    if item.failed:
        text, fault = f"[failed: {one_line(origin.error or '')}]", FAILED
    else:
        found = [(name, each) for name, each in item.found if name == text_class]
        item = replace(
            item, verdicts=Verdicts([text_class], {text_class: item.verdicts.by_class[text_class]}), found=found
        )
        selection.account.add(item.keeping([each for each in found if one_line(each[1].label)], "boxes with no label"))
        result = item.result
        text, fault = reading_order(result), None
        if result.cut_off:
            text, fault = f"{text}\n[cut off ({result.stop_reason}), so text may be missing]".lstrip(), CUT_OFF
        elif not text:
            text, fault = "[no text found]", EMPTY
    title, file = one_line(origin.title), one_line(origin.image)
    return _Page(title, text, fault, file, bool(origin.page), origin.ends_file, origin.paging.pages)


def _with_missing(pages: dict[int, _Page]) -> Iterator[_Page]:
    """One file's pages in order, with a note wherever an unfinished run has left some out."""
    expected = 1
    for number, page in sorted(pages.items()):
        for first, last in page_spans(page.chosen) if page.is_numbered else ():
            first, last = max(first, expected), min(last, number - 1)
            if first <= last:
                span = f"page {first}" if first == last else f"pages {first} to {last}"
                yield _Page(f"{page.file}, {span}", "[not in the results]", MISSING)
        yield page
        expected = number + 1
    if page.is_numbered and not page.ends_file:
        yield _Page(f"{page.file}, after page {number}", "[not in the results]", MISSING)
