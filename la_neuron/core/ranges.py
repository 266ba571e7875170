"""Page ranges such as 1-3,7,10- and times such as 1:30, as people write them."""

import math
import re
from collections.abc import Iterable
from typing import Any

PageSpan = tuple[int, float]  # its first and last page. An open one ends at infinity


def page_spans(text: str | None) -> list[PageSpan]:
    """In order, and joined where they touch. None stands for every page."""
    spans: list[PageSpan] = []
    for first, last in sorted(map(_span, ("1-" if text is None else text).split(","))):
        if spans and first <= spans[-1][1] + 1:
            spans[-1] = spans[-1][0], max(last, spans[-1][1])
        else:
            spans.append((first, last))
    return spans


def _span(text: str) -> PageSpan:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?", text)):
        raise ValueError(f"give page numbers and ranges, such as 1-3,7,10-, not {text!r:.60}")
    first = int(match[1])
    last = int(match[3]) if match[3] else math.inf if match[2] else first
    if not 1 <= first <= last:
        raise ValueError(f"pages count from 1, and a range goes upwards, unlike {text.strip()!r}")
    return first, last


def spelt_pages(given: Any) -> str | None:
    """One spelling for each choice, of text, a number or several numbers."""
    if given is None:
        return None
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    spans = page_spans(",".join(map(str, given)) if is_several else str(given))
    text = ",".join(f"{a}" if a == b else f"{a}-" if b == math.inf else f"{a}-{b}" for a, b in spans)
    return None if text == "1-" else text


def as_seconds(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if not re.fullmatch(r"[0-9]{1,9}(:[0-5]?[0-9]){0,2}(\.[0-9]+)?|\.[0-9]+", given.strip()):
        raise ValueError(f"give seconds, or a time such as 1:30 or 0:01:30.5, not {given!r:.60}")
    return round(sum(float(each) * 60**place for place, each in enumerate(reversed(given.split(":")))), 6)
