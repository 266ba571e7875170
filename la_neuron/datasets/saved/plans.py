"""Whether saved runs are whole, by the plans on their lines. `runs/planning.py` makes the plans."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from la_neuron.datasets.saved.index import ANSWERED_PARTS, IS_FINISHED, LineIndex, from_blob
from la_neuron.datasets.saved.result_file import Plan

SHARDS_NAMED = 8

# A plan has done a file that failed under it, or whose parts all have the plan's classes.
FILES_DONE = f"""
    SELECT plan, sum(has_failed OR coalesce(saved.parts <= ({ANSWERED_PARTS} AND classes >= wanted), 0))
    FROM (SELECT plan, saved AS id, max(failed) AS has_failed, max(classes) AS wanted FROM lines GROUP BY plan, saved)
    JOIN saved USING (id) GROUP BY plan
"""
CUT_SHORT = f"""
    SELECT path FROM saved WHERE run = ? AND NOT {IS_FINISHED}
    AND (SELECT max(failed) FROM lines WHERE lines.saved = saved.id) = 0
"""


class LivePlan(NamedTuple):
    run: int
    plan: Plan
    left: int  # of its files


def live_plans(index: LineIndex) -> list[LivePlan]:
    """In each run, each shard's last plan for the jobs that no later job has taken over."""
    done = dict(index.execute(FILES_DONE))
    plans = sorted((key for key, number in index.plans.items() if number in done), key=lambda key: key[1].started)
    last_jobs = {(run, series): plan.job for run, plan in plans for series in plan.series}
    over = {(run, plan.job) for run, plan in plans for series in plan.series if last_jobs[run, series] != plan.job}
    last = {(run, plan.job, plan.shard): (run, plan) for run, plan in plans if (run, plan.job) not in over}
    return [LivePlan(run, plan, max(0, plan.files - done[index.plans[run, plan]])) for run, plan in last.values()]


def short_of_shards(live: list[LivePlan]) -> list[list[LivePlan]]:
    """The plans of each job that lacks a shard. One job's shards may be in several runs."""
    jobs: dict[str, dict[int, LivePlan]] = defaultdict(dict)
    for each in live:
        jobs[each.plan.job][each.plan.shard[0]] = each
    return [[*own.values()] for own in jobs.values() if len(own) < max(each.plan.shards for each in own.values())]


def gaps(index: LineIndex, names: Sequence[str]) -> list[str]:
    """What the runs of these names still lack, in words."""
    live, found = live_plans(index), []
    for run, name in enumerate(names):
        if not index.has_plan(run) and (path := index.one(CUT_SHORT, run)):
            found.append(f"{name} lacks pages or frames, such as the rest of {from_blob(path)}")
    for run, plan, left in (each for each in live if each.left):
        whose = f"shard {plan.shard[0]}/{plan.shard[1]} of {names[run]}" if plan.shard[1] > 1 else names[run]
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(plan.started))
        found.append(f"{whose} lacks {left:,} of the {plan.files:,} files from {plan.inputs} that it began on {began}")
    for shards in short_of_shards(live):
        run, plan, _ = shards[0]
        gap = missing_shards(names[run], {each.plan.shard[0] for each in shards}, plan.shard[1])
        found.append(f"{gap} of {plan.inputs}, with the same files, labels and settings as the others")
    return found


def missing_shards(name: str, present: Collection[int], total: int) -> str:
    absent = islice((f"{number}/{total}" for number in range(total) if number not in present), SHARDS_NAMED)
    return f"{name} lacks shard {', '.join(absent)}{', ...' if total - len(present) > SHARDS_NAMED else ''}"
