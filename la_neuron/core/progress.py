"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm.auto import tqdm

LOG_INTERVAL_SECONDS = 15


def is_interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress_bar(items: Iterable[Any] | None, description: str, shown: bool, total: int | None = None) -> "tqdm":
    from tqdm.auto import tqdm

    interval = 0.2 if is_interactive() else LOG_INTERVAL_SECONDS
    return tqdm(
        items,
        desc=description,
        total=total,
        disable=not shown,
        mininterval=interval,
        maxinterval=2 * interval,
        bar_format=None if is_interactive() else "{desc}: {n_fmt}/{total_fmt} in {elapsed}\n",
    )
