"""The graphs that a profile stands for, which of them serves a pass, and what the host and the graphs agree on."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from la_neuron.engine.checkpoint.config import STEP_ROWS, WINDOW, ModelConfig
from la_neuron.engine.profiles import MAX_WINDOW_ROWS, Profile

TILE = 128  # a NeuronCore works on this many rows at a time
MAX_SCORE_BYTES = 256 * 2**20  # of attention. Neuron refuses a tensor of 4 GB; a smaller one also spares the host
VOCABULARY_MULTIPLE = 8 * TILE  # so that each of up to eight ranks holds whole tiles of the head
DTYPE_BYTES = {"float32": 4, "bfloat16": 2}

# A row of the logit summary holds, as float32:
#   the logits of `SpecialTokens.ids`; the logits of the text candidates; those candidates' ids;
#   the best omitted logit m; the sum of exp((logit - m) / temperature) over the omitted; the whole row's log-sum-exp.
CANDIDATE_GROUPS = 128
BEST_PER_GROUP = 2
CANDIDATES = CANDIDATE_GROUPS * BEST_PER_GROUP
ABSENT_LOGIT = -1e20  # stands where a group has no token left; finite after any penalty and temperature

Family = Literal["vision", "context", "copy", "window", "token"]
# What the time of each family counts as in `Stats.seconds`.
PHASES = {"vision": "vision", "context": "context", "copy": "context", "window": "decode", "token": "decode"}
Part = Literal["vision", "text"]
PARTS: tuple[Part, ...] = ("vision", "text")
InputSpecs = dict[str, tuple[tuple[int, ...], str]]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_token_ids(vocabulary: int) -> np.ndarray:
    """The token of each of the head's outputs, as [groups, tokens a group]. Ids past the vocabulary are padding.

    Tokens with neighbouring ids, such as digits, go to different groups, so that they do not crowd each other out of
    the summary. The head's rows are arranged in this order, which puts each group along the last axis for free.
    """
    return np.arange(round_up(vocabulary, VOCABULARY_MULTIPLE)).reshape(-1, CANDIDATE_GROUPS).T


def in_token_order(logits: np.ndarray, vocabulary: int) -> np.ndarray:
    """The head's outputs [rows, padded vocabulary] to [rows, vocabulary]."""
    return logits.reshape(len(logits), CANDIDATE_GROUPS, -1).swapaxes(1, 2).reshape(len(logits), -1)[:, :vocabulary]


@dataclass(frozen=True)
class CacheShape:
    slots: int
    length: int
    spare: int  # positions after each slot's last, which nothing reads. Rows that are not kept are written there

    @property
    def positions(self) -> int:
        return self.length + self.spare

    def spare_places(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A slot and a position for each of that many rows. No two are the same, as their writes would race."""
        positions, slots = np.divmod(np.arange(rows, dtype=np.int32), self.slots)
        return slots, self.length + positions


@dataclass(frozen=True)
class Graph:
    """One fixed shape of the model. `copy` runs no layer: it copies one slot of the KV cache to another."""

    family: Family
    rows: int  # patches, for vision
    length: int = 0  # the cached positions that it reads
    batch: int = 1
    takes_slots: bool = True  # otherwise row i of the batch is slot i
    head_rows: int | None = None  # how many of each batch entry's rows the host may pick for logits; None is all

    @property
    def part(self) -> Part:
        return "vision" if self.family == "vision" else "text"

    @property
    def has_logits(self) -> bool:
        return self.family not in ("vision", "copy")

    @property
    def logit_rows(self) -> int:
        return min(self.rows, self.head_rows or self.rows)

    def batch_index(self, number: int, slot: int) -> int:
        """Where a pass's step of that number lies. A prefill has one batch entry, which takes all its steps."""
        if self.family == "context":
            return 0
        return number if self.takes_slots else slot

    @cached_property
    def name(self) -> str:
        if self.family == "vision":
            return f"vision_p{self.rows}"
        if self.family == "copy":
            return f"copy_l{self.length}"
        size = f"r{self.rows}" if self.family == "context" else f"b{self.batch}"
        if self.family == "window" and self.rows > STEP_ROWS:
            size += f"_r{self.rows}"
        return f"{self.family}_{size}_l{self.length}"

    def inputs(self, config: ModelConfig, dtype: str = "float32", logit_summary: bool = True) -> InputSpecs:
        """The shape and dtype of each argument of `forward`, in a model of that dtype. Neuron has no 64-bit numbers."""
        vision, text = config.vision_config, config.text_config
        if self.family == "vision":
            return {
                "patches": ((self.rows, vision.patch_values), dtype),
                "positions": ((self.rows, vision.hidden_size), dtype),
                **dict.fromkeys(("cos", "sin"), ((self.rows, vision.head_size // 2), "float32")),
                "is_patch": ((self.rows,), "int32"),
            }
        if self.family == "copy":
            return dict.fromkeys(("slot", "source"), ((1,), "int32"))
        rows, logit_rows = (self.batch, self.rows), (self.batch, self.logit_rows)
        inputs: InputSpecs = {
            **dict.fromkeys(("tokens", "write_slot", "write_position"), (rows, "int32")),
            **dict.fromkeys(("cos", "sin"), ((*rows, text.head_size // 2), "float32")),
            "cache_mask": ((self.batch, self.length), "int32"),
            "row_mask": ((*rows, self.rows), "int32"),
        }
        if logit_summary:
            inputs["temperature"] = (logit_rows, "float32")
        if self.takes_slots:
            inputs["slot"] = ((self.batch,), "int32")
        if self.logit_rows < self.rows:
            inputs["logit_rows"] = (logit_rows, "int32")
        if self.family == "context":
            inputs |= {"features": ((*rows, text.hidden_size), dtype), "is_image": (rows, "int32")}
        return inputs


def smallest_holding(buckets: Sequence[int], size: int) -> int:
    """The smallest bucket that holds `size`, or else the largest."""
    return buckets[min(bisect_left(buckets, size), len(buckets) - 1)]


class GraphPlan:
    """`cached` is always the number of cached positions that a pass reads. Its own rows need no room in a bucket."""

    def __init__(self, profile: Profile, slot_copy: bool = True) -> None:
        self.profile = profile
        self.slot_copy = slot_copy and profile.slots > 1
        self.window_batches = sorted({1, *profile.batch, profile.slots})
        self.token_batches = sorted({1, *profile.token_batch})
        # A prefill pass gives logits for one chain of windows, or for a short one of each slot's prompt.
        self._prefill_logit_rows = max(profile.window_rows[-1], min(STEP_ROWS * profile.slots, TILE))
        spare = max(-(-profile.context_rows[-1] // profile.slots), profile.window_rows[-1])
        self.cache = CacheShape(profile.slots, profile.cache_length[-1], spare)

    def graphs(self) -> list[Graph]:
        profile, lengths = self.profile, self.profile.cache_length
        graphs = [Graph("vision", patches) for patches in profile.patches]
        graphs += [self._decoder("context", rows, n) for rows in profile.context_rows for n in lengths if n >= rows]
        if self.slot_copy:
            graphs.append(self.copy(lengths[-1]))
        windows = [(batch, rows) for batch in self.window_batches for rows in self._window_rows(batch)]
        graphs += [self._decoder("window", rows, n, batch) for batch, rows in windows for n in lengths]
        return graphs + [self._decoder("token", 1, n, batch) for batch in self.token_batches for n in lengths]

    def _decoder(self, family: Family, rows: int, cached: int, batch: int = 1) -> Graph:
        length = smallest_holding(self.profile.cache_length, cached)
        head_rows = self._prefill_logit_rows if family == "context" else None
        return Graph(family, rows, length, batch, batch == 1 and self.cache.slots > 1, head_rows)

    def _window_rows(self, batch: int) -> list[int]:
        """Lookahead is compiled only where its rows come nearly free."""
        return sorted({STEP_ROWS, *(rows for rows in self.profile.window_rows if batch * rows <= MAX_WINDOW_ROWS)})

    def vision(self, patches: int) -> Graph:
        return Graph("vision", smallest_holding(self.profile.patches, patches))

    def prefill_holds(self, rows: int, logit_rows: int) -> bool:
        return rows <= self.profile.context_rows[-1] and logit_rows <= self._prefill_logit_rows

    def prefill(self, rows: int, cached: int, logit_rows: int = WINDOW) -> Graph:
        rows = smallest_holding(self.profile.context_rows, rows)
        return self._decoder("context", rows, max(cached, rows))

    def copy(self, cached: int) -> Graph:
        return Graph("copy", 0, self.cache.length)

    def widest_window(self, slots: Sequence[int]) -> int:
        """The most rows that a decode step of these slots has for each."""
        return self._window_rows(smallest_holding(self.window_batches, _width(slots)))[-1]

    def decode(self, slots: Sequence[int], rows: int, cached: int, logit_rows: int | None = None) -> Graph:
        if rows == 1 and _width(slots) <= self.token_batches[-1]:
            return self._decoder("token", 1, cached, smallest_holding(self.token_batches, _width(slots)))
        batch = smallest_holding(self.window_batches, _width(slots))
        return self._decoder("window", smallest_holding(self._window_rows(batch), rows), cached, batch)


def _width(slots: Sequence[int]) -> int:
    """A wide graph reads slot i in row i, so it must reach the highest slot, however few are in use."""
    return 1 if len(slots) == 1 else max(slots) + 1


class UnpaddedPlan(GraphPlan):
    """For a back end that takes any shape: the profile gives only the limits."""

    def vision(self, patches: int) -> Graph:
        return Graph("vision", patches)

    def prefill(self, rows: int, cached: int, logit_rows: int = WINDOW) -> Graph:
        return Graph("context", rows, cached, head_rows=max(1, logit_rows))

    def copy(self, cached: int) -> Graph:
        return Graph("copy", 0, cached)

    def widest_window(self, slots: Sequence[int]) -> int:
        return self.profile.window_rows[-1]

    def decode(self, slots: Sequence[int], rows: int, cached: int, logit_rows: int | None = None) -> Graph:
        return Graph("token" if rows == 1 else "window", rows, cached, len(slots), head_rows=logit_rows)
