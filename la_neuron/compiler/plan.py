"""The graphs that a profile stands for, and which of them serves a pass."""

from bisect import bisect_left
from collections.abc import Sequence

from la_neuron.compiler.profile import Profile
from la_neuron.shapes import STEP_ROWS, CacheShape, Family, Graph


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
        spare = max(-(-profile.context_rows[-1] // profile.slots), STEP_ROWS)
        self.cache = CacheShape(profile.slots, profile.cache_length[-1], spare)

    def graphs(self) -> list[Graph]:
        profile, lengths = self.profile, self.profile.cache_length
        graphs = [Graph("vision", patches) for patches in profile.patches]
        graphs += [self._decoder("context", rows, n) for rows in profile.context_rows for n in lengths if n >= rows]
        if self.slot_copy:
            graphs.append(self.copy(lengths[-1]))
        graphs += [self._decoder("window", STEP_ROWS, n, batch) for batch in self.window_batches for n in lengths]
        return graphs + [self._decoder("token", 1, n, batch) for batch in self.token_batches for n in lengths]

    def _decoder(self, family: Family, rows: int, cached: int, batch: int = 1) -> Graph:
        length = smallest_holding(self.profile.cache_length, cached)
        return Graph(family, rows, length, batch, takes_slots=batch == 1 and self.cache.slots > 1)

    def vision(self, patches: int) -> Graph:
        return Graph("vision", smallest_holding(self.profile.patches, patches))

    def context(self, rows: int, cached: int) -> Graph:
        rows = smallest_holding(self.profile.context_rows, rows)
        return self._decoder("context", rows, max(cached, rows))

    def copy(self, cached: int) -> Graph:
        return Graph("copy", 0, self.cache.length)

    def step(self, slots: Sequence[int], rows: int, cached: int) -> Graph:
        """A wide graph reads slot i in row i, so it must reach the highest slot, however few are in use."""
        width = 1 if len(slots) == 1 else max(slots) + 1
        if rows == 1 and width <= self.token_batches[-1]:
            return self._decoder("token", 1, cached, smallest_holding(self.token_batches, width))
        return self._decoder("window", STEP_ROWS, cached, smallest_holding(self.window_batches, width))


class UnpaddedPlan(GraphPlan):
    """For a back end that takes any shape: the profile gives only the limits."""

    def vision(self, patches: int) -> Graph:
        return Graph("vision", patches)

    def context(self, rows: int, cached: int) -> Graph:
        return Graph("context", rows, cached)

    def copy(self, cached: int) -> Graph:
        return Graph("copy", 0, cached)

    def step(self, slots: Sequence[int], rows: int, cached: int) -> Graph:
        return Graph("token" if rows == 1 else "window", rows, cached, len(slots))
