"""The plan that a command puts on its lines, from which `saved/plans.py` tells whether the run is whole."""

import time
from itertools import chain, islice

from la_neuron.core.storage.locations import absolute, is_gone
from la_neuron.datasets.runs.growth import Run
from la_neuron.datasets.runs.resume import ResumeIndex
from la_neuron.datasets.saved.index import from_blob
from la_neuron.datasets.saved.plans import live_plans, short_of_shards
from la_neuron.datasets.saved.result_file import Change, Changes, Output, Plan, short_hash

OF_PLAN = "FROM saved WHERE id IN (SELECT saved FROM lines WHERE plan = ?)"
IS_LISTED = "(owner NOT NULL OR is_stale OR real IN (SELECT real FROM listed))"


def new_plan(index: ResumeIndex, run: Run, locations: list[str]) -> Plan:
    """Made before any line is dropped, as that would make a finished job look unfinished."""
    inputs = absolute(locations[0]).rstrip("/") if len(locations) == 1 else index.root
    is_shard = index.shard.total > 1 and index.limit is None
    share = index.shard.total if is_shard else (index.root, index.shard, index.limit)
    job = short_hash([index.fingerprint, share, run.identity.model_dump(), run.variant.model_dump()])
    started = max([time.time(), *(plan.started + 0.001 for _, plan in index.plans)])  # machines' clocks differ
    own_files, files_left = index.counts()
    return Plan(
        started=round(started, 3),
        inputs=inputs,
        listed=index.listed,
        files=files_left,
        job=job,
        series=tuple(sorted(_continued(index, inputs))) or (job,),
        shard=index.shard,
        shards=index.shards + (not own_files) if is_shard else 1,
    )


def _continued(index: ResumeIndex, inputs: str) -> set[str]:
    """The series of the earlier jobs whose place this command takes."""

    def covers(plan: Plan) -> bool:
        """All its files that are known and not gone, and as many as it had."""
        others = index.execute(f"SELECT path {OF_PLAN} AND NOT {IS_LISTED}", (index.plans[0, plan],))
        is_as_large = index.listed >= plan.listed or is_gone(plan.inputs.rstrip("/") + "/")
        return is_as_large and all(
            index.is_another_shards(from_blob(each)) or is_gone(from_blob(each)) for (each,) in others
        )

    live = live_plans(index)
    # A job that is over must stay so, even if the lines that ended it are now replaced.
    series = {each for _, plan in index.plans for each in plan.series}.difference(*(each.plan.series for each in live))
    unfinished = {each.plan.job for each in live if each.left} | {own[0].plan.job for own in short_of_shards(live)}
    for _, plan, _ in live:
        goes_on = plan.job not in unfinished and index.one(f"SELECT 1 {OF_PLAN} AND {IS_LISTED}", index.plans[0, plan])
        if goes_on or (index.limit is None and (plan.inputs == inputs or covers(plan))):  # a trial finishes nothing
            series.update(plan.series)
    return series


def mark_done(output: Output, index: ResumeIndex, plan: Plan) -> None:
    """A command with nothing to do writes no line. If readers need its plan, it goes on a line that is there."""
    live = [each for each in live_plans(index) if each.plan.job == plan.job or {*each.plan.series} & {*plan.series}]
    if plan.shard[1] > 1 and index.limit is None:
        is_shown = any((each.plan.job, each.plan.shard, each.left) == (plan.job, plan.shard, 0) for each in live)
    else:
        is_shown = not any(each.left for each in live) and not short_of_shards(live)
    if not is_shown:
        own = (number for number, line in output.saved_lines() if index.name_of(line.origin.path))
        earlier = {each.plan for each in live if each.plan.shard == plan.shard}
        once_own = (number for number, line in output.saved_lines() if line.origin.run_plan in earlier)
        numbers = list(islice(chain(own, once_own), 1))
        output.amend(Changes(Change(number, {"run_plan": plan.model_dump()}) for number in numbers))
