"""Shares a pass's rows among its requests: each drafts as far ahead as is expected to save time on this back end."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from la_neuron.checkpoint.config import STEP_ROWS, WINDOW
from la_neuron.decoding.sequence import Sequence, Step
from la_neuron.graphs import Graph, GraphPlan

BUDGETS = (STEP_ROWS, 24, 32, 64)  # rows for each request that are tried, beside the profile's own buckets
HEAD_SHARE = 0.11  # a row's logits cost this much of the row itself


class Lookahead:
    """`pass_cost` takes a number of rows. With `draft_rows`, each request gets that many, if a graph has them."""

    def __init__(self, plan: GraphPlan, pass_cost: Callable[[float], float], draft_rows: int | None = None) -> None:
        self._plan = plan
        self._pass_cost = pass_cost
        self._is_forced = draft_rows is not None
        budgets = {*BUDGETS, *plan.profile.window_rows}
        if draft_rows is not None:
            budgets = {min(each, draft_rows) for each in (*budgets, draft_rows)}
        self._budgets = sorted(budgets)

    def decode(self, sequences: list[Sequence], slots: list[int]) -> list[Step]:
        widest = self._plan.widest_window(slots)

        def graph_of(steps: list[Step]) -> Graph | None:
            rows = max(step.rows for step in steps)
            return self._plan.decode(slots, rows, 0, max(step.logit_rows for step in steps)) if rows <= widest else None

        return self._best(sequences, graph_of, widest)

    def prefill(self, sequences: list[Sequence]) -> list[Step]:
        """For the last chunks of prompts that share one pass."""

        def graph_of(steps: list[Step]) -> Graph | None:
            rows, logit_rows = sum(step.rows for step in steps), sum(step.logit_rows for step in steps)
            return self._plan.prefill(rows, 0, logit_rows) if self._plan.prefill_holds(rows, logit_rows) else None

        return self._best(sequences, graph_of, self._budgets[-1])

    def _best(self, sequences: list[Sequence], graph_of: Callable[[list[Step]], Graph | None], most: int) -> list[Step]:
        """The budget whose drafts are worth most over their cost. A right draft saves its request one plain step."""
        options = [list(_within(sequence, min(most, self._budgets[-1]))) for sequence in sequences]
        best = tried = [each[0][1] for each in options]
        plain = graph_of(best)
        if plain is None or all(len(each) == 1 for each in options):
            return best
        step_cost = self._pass_cost(len(sequences) * STEP_ROWS) if plain.family == "context" else self._cost(plain)
        best_profit = -self._cost(plain)
        for budget in self._budgets:
            steps = [next((step for rows, step in each[::-1] if rows <= budget), each[0][1]) for each in options]
            if steps != tried and (graph := graph_of(steps)):
                profit = step_cost * sum(step.steps_saved for step in steps) / len(steps) - self._cost(graph)
                if self._is_forced or profit > best_profit:
                    best, best_profit = steps, profit
            tried = steps
        return best

    def _cost(self, graph: Graph) -> float:
        return self._pass_cost(graph.batch * (graph.rows + HEAD_SHARE * graph.logit_rows))


def _within(sequence: Sequence, budget: int) -> Iterator[tuple[int, Step]]:
    """The plain step, and the longer ones that fit, each with its rows. A prompt's own are outside the budget."""
    pending = len(sequence.tokens) - sequence.cached
    outside = pending - 1 if pending > WINDOW else 0
    plain = sequence.next_step()
    yield plain.rows - outside, plain
    yield from takewhile(lambda each: each[0] <= budget, ((s.rows - outside, s) for s in sequence.look_ahead(plain)))
