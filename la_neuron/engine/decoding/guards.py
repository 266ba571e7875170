"""Notices when an answer has begun to loop. docs/reference/engine.md says what counts as a loop."""

from la_neuron.engine.checkpoint.config import SpecialTokens

REPEATS_IN_A_ROW = 2  # one repeat can be a stutter that real boxes follow
SLIVERS_IN_A_ROW = 4
THIN = 20  # thousandths, as are the next two
HAIRLINE = 6
SAME_EDGE = 2
TEXT_LOOP_TOKENS = 48
TEXT_LOOP_REPEATS = 4
LONGEST_TEXT_PERIOD = 64


class LoopGuard:
    """Reads an answer token by token, so that its verdict does not depend on how the tokens were grouped in passes."""

    def __init__(self, markup: SpecialTokens) -> None:
        self._markup = markup
        self._count = 0
        self._stretch: list[int] = []  # the tokens since the last box closed
        self._label: tuple[int, ...] = ()
        self._said: set[tuple[tuple[int, ...], tuple[int, ...]]] = set()
        self._repeats: list[int] = []  # where each of the latest boxes starts, while all of them are repeats
        self._slivers: list[int] = []
        self._previous: tuple[int, ...] = ()  # the last box of this label
        self._thickest = 0  # among the aligned boxes that lead up to it

    @property
    def settled(self) -> int:
        """How many of the tokens so far come before any loop that could yet be found."""
        return min([self._count - len(self._stretch), *self._repeats[:1], *self._slivers[:1]])

    def loop_start(self, tokens: list[int]) -> int | None:
        """Takes the next tokens. If the answer now loops, returns how many of its tokens come before the loop."""
        for token in tokens:
            self._count += 1
            self._stretch.append(token)
            if token == self._markup.box_end:
                start = self._box_loop_start()
            elif len(self._stretch) >= TEXT_LOOP_TOKENS:
                start = self._text_loop_start()
            else:
                continue
            if start is not None:
                return start
        return None

    def _box_loop_start(self) -> int | None:
        stretch, self._stretch = self._stretch, []
        opened = stretch.index(self._markup.box) if self._markup.box in stretch else 0
        if opened and tuple(stretch[:opened]) != self._label:
            self._label, self._previous = tuple(stretch[:opened]), ()
        box, start = tuple(stretch[opened + 1 : -1]), self._count - len(stretch)

        self._repeats = [*self._repeats, start] if (self._label, box) in self._said else []
        self._said.add((self._label, box))
        self._slivers = [*self._slivers, start] if self._marches(box) else []
        if len(self._slivers) >= SLIVERS_IN_A_ROW:
            return self._slivers[0]
        if len(self._repeats) >= REPEATS_IN_A_ROW:
            return min(self._repeats[:1] + self._slivers[:1])
        return None

    def _marches(self, box: tuple[int, ...]) -> bool:
        """Whether this box slides along the last one's row or column, touching it, and has dwindled to a sliver.

        Lines of text and books on a shelf are aligned and thin too, but they keep their thickness and their distance.
        """
        coordinates = self._markup.coordinates
        is_box = len(box) == 4 and min(box) in coordinates and max(box) in coordinates
        previous, self._previous = self._previous, box if is_box else ()
        for along, across in ((0, 1), (1, 0)) if previous and is_box else ():
            if max(abs(box[across] - previous[across]), abs(box[across + 2] - previous[across + 2])) > SAME_EDGE:
                continue
            low, high = sorted(box[along::2])
            previous_low, previous_high = sorted(previous[along::2])
            overlap = min(high, previous_high) - max(low, previous_low)
            if overlap >= -SAME_EDGE:
                self._thickest = max(self._thickest, previous_high - previous_low)
                thickness = high - low
                dwindled = thickness <= HAIRLINE or 2 * thickness <= self._thickest or 2 * overlap > thickness
                return thickness < THIN and dwindled
        self._thickest = 0
        return False

    def _text_loop_start(self) -> int | None:
        stretch = self._stretch
        for period in range(1, min(LONGEST_TEXT_PERIOD, len(stretch) // TEXT_LOOP_REPEATS) + 1):
            span = max(TEXT_LOOP_TOKENS, TEXT_LOOP_REPEATS * period)
            if stretch[-1] == stretch[-1 - period] and stretch[period - span :] == stretch[-span:-period]:
                return self._count - span + period
        return None
