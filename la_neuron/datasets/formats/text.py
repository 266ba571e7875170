"""What `detect_text` read, page by page in reading order."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from la_neuron.core.errors import InputError
from la_neuron.core.results.reading_order import one_line, reading_order
from la_neuron.core.storage.files import export_file
from la_neuron.datasets.formats.selection import FAILED, Selection
from la_neuron.datasets.saved.result_file import Line, part_number
from la_neuron.datasets.saved.saved_run import reads_text

TEXT_MARK = b"Model-read with la-neuron\n"
OTHER_TASKS = "results of tasks other than detect_text"
CUT_OFF = "pages whose answer was cut off"
EMPTY = "pages with no text"
MISSING = "places where pages have no result"


def write_text(selection: Selection, out: Path) -> int:
    files: dict[object, dict[int, _Page]] = defaultdict(dict)  # a resumed run leaves a file's pages out of order
    for line in selection.lines():
        origin = line.origin
        if line.result is not None and not reads_text(origin):
            selection.left_out[OTHER_TASKS] += 1
            continue
        pages, number = files[origin.path, origin.sha256], part_number(origin.place)
        if line.result is not None or number not in pages:  # in joined runs, a page may have failed in only one
            pages[number] = _page(line, selection)
    pages_in_order = [page for pages in files.values() for page in _with_missing(pages)]
    if selection.options.picks_images:
        pages_in_order = [page for page in pages_in_order if page.fault != MISSING]
    count = sum(page.fault not in (FAILED, MISSING) for page in pages_in_order)
    if not count and selection.left_out[OTHER_TASKS]:
        raise InputError(f"{selection.run.name} holds no text. To read text, run `la-neuron detect --task detect_text`")
    if not count and (failed := next((page for page in pages_in_order if page.fault == FAILED), None)):
        raise InputError(f"{selection.run.name} has no page that was read. {failed.title}: {failed.text}")
    selection.refuse_empty(count)
    with export_file(out, TEXT_MARK) as temporary, temporary.open("wb") as file:
        file.write(TEXT_MARK)
        for page in pages_in_order:
            file.write(f"\n==> {page.title} <==\n{page.text}\n".encode(errors="backslashreplace"))
    for fault in (FAILED, CUT_OFF, EMPTY, MISSING):
        if titles := [page.title for page in pages_in_order if page.fault == fault]:
            selection.notes.append(f"{fault}: {len(titles):,}, marked in the text (the first: {titles[0]})")
    return count


@dataclass(frozen=True)
class _Page:
    title: str
    text: str
    fault: str | None = None
    file: str = ""
    is_numbered: bool = False  # a page of a document, and not an image or a frame
    ends_file: bool = True


def _page(line: Line, selection: Selection) -> _Page:
    origin, result = line.origin, line.result
    if result is None:
        text, fault = f"[failed: {one_line(origin.error or '')}]", FAILED
    else:
        selection.left_out["boxes with no label"] += sum(not one_line(each.label) for each in result)
        text, fault = reading_order(result), None
        if result.cut_off:
            text, fault = f"{text}\n[cut off ({result.stop_reason}), so text may be missing]".lstrip(), CUT_OFF
        elif not text:
            text, fault = "[no text found]", EMPTY
    return _Page(one_line(origin.title), text, fault, one_line(origin.image), bool(origin.page), origin.ends_file)


def _with_missing(pages: dict[int, _Page]) -> Iterator[_Page]:
    """One file's pages in order, with a note wherever an unfinished run has left some out."""
    expected = 1
    for number, page in sorted(pages.items()):
        if page.is_numbered and number > expected:
            span = f"page {expected}" if number == expected + 1 else f"pages {expected} to {number - 1}"
            yield _Page(f"{page.file}, {span}", "[not in the results]", MISSING)
        yield page
        expected = number + 1
    if page.is_numbered and not page.ends_file:
        yield _Page(f"{page.file}, after page {number}", "[not in the results]", MISSING)
