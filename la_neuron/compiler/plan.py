"""The graphs that a profile stands for, and which of them serves a pass."""

from bisect import bisect_left
from collections.abc import Sequence

from la_neuron.compiler.profile import Profile
from la_neuron.shapes import STEP_ROWS, CacheShape, Graph


def smallest_holding(buckets: Sequence[int], size: int) -> int:
    """The smallest bucket that holds `size`, or else the largest."""
    return buckets[min(bisect_left(buckets, size), len(buckets) - 1)]


class GraphPlan:
    """`keys` is always the cache length that a pass needs, its window included."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.window_batches = sorted({1, *profile.batch, profile.slots})
        self.token_batches = sorted({1, *profile.token_batch})
        spare = max(profile.context_rows[-1], profile.slots * STEP_ROWS)
        self.cache = CacheShape(profile.slots, profile.cache_length[-1], spare)

    def graphs(self) -> list[Graph]:
        profile, lengths = self.profile, self.profile.cache_length
        graphs = [Graph("vision", patches) for patches in profile.patches]
        graphs += [Graph("context", rows, n) for rows in profile.context_rows for n in lengths if n >= rows]
        if profile.slots > 1:
            graphs.append(self.copy(profile.context_rows[0], lengths[-1]))
        graphs += [Graph("window", STEP_ROWS, n, batch, batch == 1) for batch in self.window_batches for n in lengths]
        return graphs + [Graph("token", 1, n, batch, batch == 1) for batch in self.token_batches for n in lengths]

    def vision(self, patches: int) -> Graph:
        return Graph("vision", smallest_holding(self.profile.patches, patches))

    def piece_rows(self, copying: bool) -> int:
        """The most rows that one piece of a prompt can have."""
        return self.profile.context_rows[0 if copying else -1]

    def context(self, rows: int, keys: int) -> Graph:
        rows = smallest_holding(self.profile.context_rows, rows)
        return Graph("context", rows, smallest_holding(self.profile.cache_length, max(keys, rows)))

    def copy(self, rows: int, keys: int) -> Graph:
        return Graph("copy", self.profile.context_rows[0], self.cache.length)

    def step(self, slots: Sequence[int], rows: int, keys: int) -> Graph:
        """A wide graph reads slot i in row i, so it must reach the highest slot, however few are in use."""
        width = 1 if len(slots) == 1 else max(slots) + 1
        length = smallest_holding(self.profile.cache_length, keys)
        if rows == 1 and width <= self.token_batches[-1]:
            return Graph("token", 1, length, smallest_holding(self.token_batches, width), width == 1)
        return Graph("window", STEP_ROWS, length, smallest_holding(self.window_batches, width), width == 1)


class UnpaddedPlan(GraphPlan):
    """For a back end that takes any shape: the profile gives only the limits."""

    def vision(self, patches: int) -> Graph:
        return Graph("vision", patches)

    def piece_rows(self, copying: bool) -> int:
        return self.profile.context_rows[-1]

    def context(self, rows: int, keys: int) -> Graph:
        return Graph("context", rows, keys)

    def copy(self, rows: int, keys: int) -> Graph:
        return Graph("copy", rows, keys)

    def step(self, slots: Sequence[int], rows: int, keys: int) -> Graph:
        return Graph("token" if rows == 1 else "window", rows, keys, len(slots))
