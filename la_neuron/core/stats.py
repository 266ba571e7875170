"""How an answer ended, and what it cost. docs/reference/engine.md explains each figure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

StopReason = Literal["end", "loop", "max_new_tokens", "cache_full", "deadline"]  # from the best to the worst


@dataclass
class Stats(Mapping[str, Any]):
    """Of one call, or of everything that a detector has run. It also reads like the JSON object that it is saved as."""

    requests: int = 0
    prompt_tokens: int = 0
    answer_tokens: int = 0
    forward_passes: int = 0
    passes: dict[str, int] = field(default_factory=dict)  # by graph name, vision included
    patches_used: int = 0
    patches_padded: int = 0
    rows_used: int = 0
    rows_padded: int = 0
    cache_used: int = 0
    cache_padded: int = 0
    fallbacks: int = 0
    guesses_made: int = 0
    guesses_kept: int = 0
    prefix_tokens_saved: int = 0
    bytes_fetched: int = 0
    full_logit_fetches: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def passes_of(self, *families: str) -> int:
        return sum(count for graph, count in self.passes.items() if graph.partition("_")[0] in families)

    def add_pass(self, graph: str, phase: str, seconds: float) -> None:
        self.passes[graph] = self.passes.get(graph, 0) + 1
        self.add_time(phase, seconds)

    def add_time(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    def add_request(self, request: "Stats") -> None:
        """Adds what belongs to that request alone. Passes are shared, so they are counted as they run."""
        own = ("requests", "prompt_tokens", "answer_tokens", "fallbacks", "guesses_made", "guesses_kept")
        for name in (*own, "prefix_tokens_saved"):
            setattr(self, name, getattr(self, name) + getattr(request, name))
        self.add_time("queue", request.seconds.get("queue", 0.0))

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(**{name: _sum(value, getattr(other, name), 1) for name, value in vars(self).items()})

    def __sub__(self, earlier: "Stats") -> "Stats":
        return Stats(**{name: _sum(value, getattr(earlier, name), -1) for name, value in vars(self).items()})

    def to_dict(self) -> dict[str, Any]:
        return {name: dict(value) if isinstance(value, dict) else value for name, value in vars(self).items()}


def _sum(first: Any, second: Any, sign: int) -> Any:
    if not isinstance(first, dict):
        return first + sign * second
    totals = {key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second}
    return {key: total for key, total in totals.items() if total}
