"""Text tables for the terminal."""

import sys
from collections.abc import Sequence

from la_neuron.core.results.drawing import confidence_text, label_text
from la_neuron.core.results.result import Result
from la_neuron.datasets.saved.account import Account


def printable(text: object) -> str:
    """A label or a file's name must not move the cursor or colour the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    first, *widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in cells)


def result_table(result: Result) -> str:
    if not result.detections:
        return "nothing found"
    confidences = ["" if each.confidence is None else confidence_text(each.confidence) for each in result]
    width, has_tracks = max(map(len, confidences)), any(each.track_id for each in result)
    rows = [
        [
            label_text(each, result.classes),
            confidence.ljust(width),  # the decimal points line up
            *[*(f"{value:.0f}" for value in each.coordinates), "", ""][:4],
            *([f"#{each.track_id}" if each.track_id else ""] if has_tracks else []),
        ]
        for each, confidence in zip(result, confidences, strict=True)
    ]
    return table(["label", "confidence", "x1", "y1", "x2", "y2", *["track"] * has_tracks], rows)


def print_account(account: Account) -> None:
    sys.stdout.flush()
    for line in (*account.went_in(), *(f"warning: {each}" for each in account.warnings())):
        print(printable(line), file=sys.stderr)
