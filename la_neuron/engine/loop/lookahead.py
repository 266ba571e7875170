"""Shares a pass's rows among its requests: each drafts as far ahead as is expected to save time on this back end."""

from collections.abc import Iterator

from la_neuron.engine.backends.base import Backend, Entry
from la_neuron.engine.checkpoint.config import STEP_ROWS, WINDOW
from la_neuron.engine.decoding.sequence import Sequence, Step

BUDGETS = (STEP_ROWS, 24, 32, 64)  # rows for each request that are tried, beside the profile's own buckets
FULL_BATCH = 16  # with this many requests a pass has no rows to spare, so a draft costs as much as the step it may save


class Lookahead:
    """With `draft_rows`, each request gets that many, if a graph has them."""

    def __init__(self, backend: Backend, draft_rows: int | None = None) -> None:
        self._backend = backend
        self._is_forced = draft_rows is not None
        budgets = {*BUDGETS, *backend.profile.window_rows}
        if draft_rows is not None:
            budgets = {min(each, draft_rows) for each in (*budgets, draft_rows)}
        self._budgets = sorted(budgets)

    def extend(self, sequences: list[Sequence], plain: list[Entry]) -> list[Entry]:
        """At the budget whose drafts are worth most over their cost. A right draft saves its request one plain step."""
        if len(plain) >= FULL_BATCH and not self._is_forced:
            return plain
        plain_cost = self._backend.cost(plain)
        assert plain_cost is not None
        step_rows = len(plain) * STEP_ROWS
        step_cost = self._backend.pass_cost(step_rows, step_rows) if plain[0].is_prefill else plain_cost
        best, best_profit, tried = plain, -plain_cost, [entry.step for entry in plain]
        for steps in zip(*map(self._longest_steps, sequences, tried), strict=True):
            if list(steps) == tried:
                continue
            entries, tried = [Entry(e.slot, step, *e[2:]) for e, step in zip(plain, steps, strict=True)], list(steps)
            if (cost := self._backend.cost(entries)) is None:
                break
            profit = step_cost * sum(step.steps_saved for step in steps) / len(steps) - cost
            if self._is_forced or profit > best_profit:
                best, best_profit = entries, profit
        return best

    def _longest_steps(self, sequence: Sequence, step: Step) -> Iterator[Step]:
        """One for each budget, from that plain step on. A prompt's own rows are outside the budget."""
        pending = len(sequence.tokens) - sequence.cached
        outside = pending - 1 if pending > WINDOW else 0
        chain = sequence.look_ahead(step)
        longer = next(chain, None)
        for budget in self._budgets:
            while longer and longer.rows - outside <= budget:
                step, longer = longer, next(chain, None)
            yield step
