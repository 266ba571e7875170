"""Deploy, update, roll back and delete. All that they know is in AWS, so any machine can carry on from another."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from la_neuron.artifact.store import Artifact
from la_neuron.checkpoint.source import LICENCE_NOTICE
from la_neuron.demo import is_demo_model
from la_neuron.errors import SettingsError
from la_neuron.sagemaker import revisions, scaling
from la_neuron.sagemaker.aws import OWNER_TAG, Aws, AwsError, Reply, checked_name, owner_tags
from la_neuron.sagemaker.recipe import Recipe, check_in_aws, check_locally
from la_neuron.sagemaker.revisions import NewRevision, Revision, tags_of

HOURS_PER_MONTH = 730

POLL_SECONDS = 15.0
PATIENCE_SECONDS = 3 * 3600  # beyond SageMaker's own limits on a start and its rollback
SETTLED = ("InService", "Failed", "OutOfService", "UpdateRollbackFailed")
LOG_LINES = 40


def deploy(aws: Aws, artifact: Artifact, recipe: Recipe, least: int, most: int) -> None:
    """A dry run asks AWS nothing, so it needs no credentials."""
    name, began = recipe.name, time.time()
    scaling.check_range(least, most, recipe.asynchronous)
    check_locally(recipe, artifact, aws.region)
    if not aws.dry_run:
        if describe(aws, name):
            raise SettingsError(f"the endpoint {name} already exists. Use update, or choose another name")
        recipe = check_in_aws(aws, recipe, artifact)
    _show_terms(artifact, recipe, most)
    is_uploaded = not aws.dry_run and revisions.is_uploaded(aws, revisions.place_of(artifact, recipe.home))
    revision = NewRevision(aws, recipe, artifact, is_uploaded)

    def undo() -> str:
        endpoint = describe(aws, name)
        if endpoint and endpoint["EndpointConfigName"] != revision.name:
            revision.discard(keep_files=True)
            return "Another deploy took the name meanwhile. Its endpoint, and files that it may share, were left alone."
        if endpoint:
            _delete_endpoint(aws, name, is_scaled=most > least)
        revision.discard()
        return "Everything that this deploy made has been removed."

    with _or_else(undo, f"{name} may still be billing. Run: la-neuron sagemaker delete {name}"):
        revision.create(previous=None)
        tags = owner_tags(name)
        aws.change("sagemaker", "create_endpoint", EndpointName=name, EndpointConfigName=revision.name, Tags=tags)
        _await_revision(aws, name, revision.name, began)
        if most > least:
            slots = recipe.slots(artifact.manifest)
            scaling.apply(aws, name, scaling.planned(name, least, most, recipe.asynchronous, slots))


def update(
    aws: Aws,
    name: str,
    artifact: Artifact,
    image: str | None,
    instance_type: str | None,
    environment: Mapping[str, str],
) -> None:
    """What is not given stays as it is. A variable with an empty value is removed."""
    current = current_revision(aws, name, changing=True)
    old = current.recipe
    variables = {key: value for key, value in {**old.environment, **environment}.items() if value}
    recipe = replace(
        old, image=image or old.image, instance_type=instance_type or old.instance_type, environment=variables
    )
    check_locally(recipe, artifact, aws.region)
    recipe = check_in_aws(aws, recipe, artifact)
    _show_terms(artifact, recipe, recipe.instances)
    revision = NewRevision(aws, recipe, artifact, revisions.is_uploaded(aws, revisions.place_of(artifact, recipe.home)))

    def undo() -> str:
        endpoint = settled(aws, name)
        if endpoint and endpoint["EndpointConfigName"] == revision.name:
            return f"{name} did move to {revision.name}."
        if endpoint and endpoint["EndpointStatus"] != "InService":
            return f"{name} is {endpoint['EndpointStatus']}, so nothing was removed."
        revision.discard()
        return f"{name} still serves {current.name}, and what this update made has been removed." if endpoint else ""

    with _or_else(undo, f"See where it stands: la-neuron sagemaker status {name}"):
        revision.create(previous=current.name)
        _switch(aws, name, revision.name, recipe.instance_type != old.instance_type)


def rollback(aws: Aws, name: str) -> None:
    current = current_revision(aws, name, changing=True)
    if current.previous is None:
        raise SettingsError(f"{name} serves its first revision, so there is nothing to roll back to")
    previous = Revision.read(aws, current.previous)
    aws.say(f"Rolling back from {current.name} to {previous.name}")
    _switch(aws, name, previous.name, previous.recipe.instance_type != current.recipe.instance_type)


def delete(aws: Aws, name: str) -> None:
    """Also finishes an earlier delete, or clears up after a deploy that was killed."""
    endpoint = describe(aws, checked_name(name))
    if endpoint:
        _refuse_foreign(aws, name, endpoint["EndpointArn"])
        _delete_endpoint(aws, name, is_scaled=True)
    if not revisions.remove_all(aws, name) and not endpoint:
        raise SettingsError(f"there is no endpoint {name} in {aws.region}, and nothing left of one")


def current_revision(aws: Aws, name: str, changing: bool = False) -> Revision:
    endpoint = existing(aws, name)
    if changing and endpoint["EndpointStatus"] not in ("InService", "UpdateRollbackFailed"):
        raise SettingsError(f"{name} is {endpoint['EndpointStatus']}. It can be changed only while it is InService")
    revision = Revision.read(aws, endpoint["EndpointConfigName"])
    if revision.tags.get(OWNER_TAG) != name:
        raise SettingsError(
            f"{name} runs the config {revision.name}, which la-neuron did not make, so it is left alone"
        )
    return revision


def existing(aws: Aws, name: str) -> Reply:
    endpoint = describe(aws, checked_name(name))
    if endpoint is None:
        raise SettingsError(f"there is no endpoint {name} in {aws.region}. Check the name and the region")
    return endpoint


def price(recipe: Recipe, instances: int) -> str:
    if recipe.instance.dollars_per_hour is None:
        return f"{instances} × {recipe.instance_type}: see SageMaker's price list, as this release has no price for it"
    hourly = recipe.instance.dollars_per_hour * instances
    return (
        f"{instances} × {recipe.instance_type}: an estimated ${hourly:.2f} an hour, ${hourly * HOURS_PER_MONTH:,.0f} "
        "a month, at EC2's on-demand price. SageMaker's is higher"
    )


def _show_terms(artifact: Artifact, recipe: Recipe, most: int) -> None:
    if not is_demo_model(artifact.config):
        print(f"Licence: {LICENCE_NOTICE}")
    print(f"Price for {'up to ' if most > recipe.instances else ''}{price(recipe, most)}.", flush=True)


def _refuse_foreign(aws: Aws, name: str, arn: str) -> None:
    if tags_of(aws, arn).get(OWNER_TAG) != name:
        raise SettingsError(f"{name} was not made by la-neuron sagemaker deploy, so it is left alone")


def _switch(aws: Aws, name: str, revision: str, changes_instance_type: bool) -> None:
    """Autoscaling stays as it is, except that SageMaker wants it out of the way while the instance type changes."""
    began, set_aside = time.time(), scaling.read(aws, name) if changes_instance_type else None
    try:
        if set_aside:
            scaling.deregister(aws, name)
        keep_count = {"RetainAllVariantProperties": True}
        aws.change("sagemaker", "update_endpoint", EndpointName=name, EndpointConfigName=revision, **keep_count)
        _await_revision(aws, name, revision, began)
    finally:
        if set_aside:
            _restore(aws, name, set_aside)


def _restore(aws: Aws, name: str, set_aside: scaling.Scaling) -> None:
    try:
        if settled(aws, name):
            scaling.apply(aws, name, set_aside)
    except BaseException:
        print("Autoscaling could not be put back. These calls do it:")
        scaling.apply(Aws(aws.region, dry_run=True), name, set_aside)
        raise


def _await_revision(aws: Aws, name: str, revision: str, began: float) -> None:
    """A failed update is InService too, on the old config."""
    if aws.dry_run:
        return
    endpoint = settled(aws, name)
    if not endpoint or (endpoint["EndpointStatus"], endpoint["EndpointConfigName"]) != ("InService", revision):
        raise AwsError(f"{revision} did not come into service.\n{failure_report(aws, name, endpoint, began)}")


def _delete_endpoint(aws: Aws, name: str, is_scaled: bool) -> None:
    """The endpoint is what bills, so it goes even if its autoscaling cannot be reached."""
    settled(aws, name)  # one that is being created cannot be deleted
    try:
        if is_scaled:
            scaling.remove(aws, name)
    except AwsError as error:
        print(f"warning: its autoscaling, if it has any, stays: {error}")
    aws.remove("sagemaker", "delete_endpoint", EndpointName=name)
    settled(aws, name)


@contextmanager
def _or_else(undo: Callable[[], str], advice: str) -> Iterator[None]:
    """On any failure, Ctrl-C included, runs `undo`. `advice` is for when that fails too."""
    try:
        yield
    except BaseException as failure:
        if isinstance(failure, KeyboardInterrupt):
            print("Clearing up, once AWS allows it. Ctrl-C again leaves things as they are.", flush=True)
        try:
            outcome = undo()
        except AwsError as error:
            outcome = f"Clearing up failed too: {error}\n{advice}"
        except KeyboardInterrupt:
            outcome = advice
        if isinstance(failure, AwsError):
            raise AwsError(f"{failure}\n{outcome}") from None
        print(outcome)
        raise


def describe(aws: Aws, name: str) -> Reply | None:
    return aws.find("sagemaker", "describe_endpoint", EndpointName=name)


def settled(aws: Aws, name: str) -> Reply | None:
    """The endpoint once nothing is happening to it, or None if it is gone."""
    give_up, said = time.monotonic() + PATIENCE_SECONDS, None
    while (endpoint := describe(aws, name)) and endpoint["EndpointStatus"] not in SETTLED and not aws.dry_run:
        if time.monotonic() > give_up:
            raise AwsError(f"{name} is still {said} after {PATIENCE_SECONDS // 3600} hours")
        if said != endpoint["EndpointStatus"]:
            said = endpoint["EndpointStatus"]
            aws.say(f"{name} is {said}. Waiting; this can take many minutes")
        time.sleep(POLL_SECONDS)
    return endpoint


def log_tail(aws: Aws, name: str, since: float = 0) -> str:
    """Of the newest instance, which in a failed update is the one that failed."""
    group = f"/aws/sagemaker/Endpoints/{name}"
    try:
        found = aws.find("logs", "describe_log_streams", logGroupName=group, orderBy="LastEventTime", descending=True)
        streams = [each for each in (found or {}).get("logStreams", []) if each["creationTime"] >= int(since) * 1000]
        if not streams:
            return f"The container wrote nothing to {group}: it never started, or its role may not write logs."
        stream = max(streams, key=lambda each: each["creationTime"])["logStreamName"]
        events = aws.call("logs", "get_log_events", logGroupName=group, logStreamName=stream, limit=LOG_LINES)["events"]
    except AwsError as error:
        return f"The container's log could not be read: {error}"
    lines = ["".join(filter(str.isprintable, line)) for event in events for line in event["message"].splitlines()]
    return "\n  ".join([f"The end of the container's log, {group}:", *lines])


def failure_report(aws: Aws, name: str, endpoint: Reply | None, since: float) -> str:
    reason = endpoint.get("FailureReason", "none was given") if endpoint else "someone deleted it"
    return f"AWS's reason: {reason}\n{log_tail(aws, name, since)}"
