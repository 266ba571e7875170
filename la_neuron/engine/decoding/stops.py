"""Ends an answer at a string or a token that its caller names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stops:
    strings: Sequence[str] = ()
    token_ids: Sequence[int] = ()

    def end_in(self, decode: Callable[[list[int]], str], answer: list[int], known: int) -> int | None:
        """The answer's length up to the token that completes a stop. Its first `known` tokens complete none."""
        span = max((len(each.encode()) for each in self.strings), default=0)  # no token is shorter than a byte
        for end in range(known + 1, len(answer) + 1):
            tail = decode(answer[max(0, end - span) : end]) if span else ""
            if answer[end - 1] in self.token_ids or any(each in tail for each in self.strings):
                return end
        return None
