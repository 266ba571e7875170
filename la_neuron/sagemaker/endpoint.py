"""Deploy, update, roll back, scale and delete. All that they know is in AWS, so any machine can carry on."""

import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from la_neuron.core.aws import AwsError, Reply, checked_name
from la_neuron.core.errors import LaNeuronError, LaNeuronWarning, SettingsError
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.checkpoint.source import LICENCE_NOTICE, PathLike
from la_neuron.engine.hardware import HOURS_PER_MONTH
from la_neuron.sagemaker import images, revisions, scaling
from la_neuron.sagemaker.artifacts import Deployable, artifact_sdk, open_or_assume
from la_neuron.sagemaker.aws import OWNER_TAG, Aws, tag_list
from la_neuron.sagemaker.controls import users_tags
from la_neuron.sagemaker.logs import log_tail
from la_neuron.sagemaker.recipe import Recipe, check_in_aws, check_locally
from la_neuron.sagemaker.revisions import NewRevision, Revision, tags_of
from la_neuron.sagemaker.waiting import UnknownOutcomeError, or_else, polled

POLL_SECONDS = 15.0
PATIENCE_SECONDS = 3 * 3600  # beyond SageMaker's own limits on a start and its rollback
SETTLED = ("InService", "Failed", "OutOfService", "UpdateRollbackFailed")

WHERE_IT_STANDS = "See where it stands: la-neuron sagemaker status {}"


def deploy(aws: Aws, artifact: Deployable | PathLike, recipe: Recipe, least: int, most: int) -> None:
    """A dry run needs no credentials: all that it asks AWS for is the manifest of an artifact in S3."""
    name, began = recipe.name, time.time()
    scaling.check_range(least, most, recipe.asynchronous)
    artifact = open_or_assume(aws, artifact, recipe.instance.chip, images.likely_sdk(recipe.image))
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
            return (
                "Another deploy took the name meanwhile. Its endpoint was left alone, and so were the files in S3, "
                "which it may be using."
            )
        if endpoint:
            _delete_endpoint(aws, name, is_scaled=False)
        revision.discard()
        return "Everything that this deploy made has been removed."

    with or_else(
        undo,
        f"{name} may still be billing. Check with `la-neuron sagemaker status {name}`, or remove it with `la-neuron "
        f"sagemaker delete {name}`",
    ):
        revision.create(previous=None)
        request = {"EndpointName": name, "EndpointConfigName": revision.name, "Tags": tag_list(recipe.tags)}
        aws.change_when_visible("sagemaker", "create_endpoint", **request)
        _await_revision(aws, name, revision.name, began)
    if most > least:
        slots = recipe.slots(artifact.manifest)
        _start_scaling(aws, recipe, scaling.planned(name, least, most, recipe.asynchronous, slots))


def update(
    aws: Aws,
    name: str,
    artifact: Deployable | PathLike,
    image: str | None,
    instance_type: str | None,
    environment: Mapping[str, str],
) -> None:
    """What is not given stays as it is, and so do the controls. A variable with an empty value is removed."""
    current = current_revision(aws, name, changing=True)
    old, served = _with_live_tags(aws, current.recipe), revisions.place_in(current.model)
    variables = {key: value for key, value in {**old.environment, **environment}.items() if value}
    recipe = replace(
        old,
        image=image or old.image,
        instance_type=instance_type or old.instance_type,
        instances=max(1, _desired_count(aws, name, old.instances)),
        environment=variables,
    )
    artifact = open_or_assume(aws, artifact, recipe.instance.chip, images.likely_sdk(image))
    check_locally(recipe, artifact, aws.region)
    recipe = check_in_aws(aws, recipe, artifact, served if recipe.image == old.image else None)
    _show_terms(artifact, recipe, recipe.instances)
    revision = NewRevision(aws, recipe, artifact, revisions.is_uploaded(aws, revisions.place_of(artifact, recipe.home)))

    def undo() -> str:
        endpoint = settled(aws, name)
        if endpoint and endpoint["EndpointConfigName"] == revision.name:
            _follow_slots(aws, current, recipe, artifact)
            return f"{name} was updated all the same, and now serves {revision.name}."
        if endpoint and endpoint["EndpointStatus"] != "InService":
            return f"{name} is {endpoint['EndpointStatus']}, so nothing was removed."
        revision.discard()
        return f"{name} still serves {current.name}, and what this update made has been removed." if endpoint else ""

    with or_else(undo, WHERE_IT_STANDS.format(name)):
        revision.create(previous=current.name)
        _switch(aws, old, revision.name, recipe.instance_type)
    _follow_slots(aws, current, recipe, artifact)


def rollback(aws: Aws, name: str) -> None:
    current = current_revision(aws, name, changing=True)
    if current.previous is None:
        raise SettingsError(f"{name} serves its first revision, so there is nothing to roll back to")
    previous = Revision.read(aws, current.previous)
    restored = previous.artifact(aws)
    aws.say(f"Rolling back from {current.name} to {previous.name}")

    def finish() -> str:
        """SageMaker goes on with a switch that it has begun."""
        endpoint = settled(aws, name)
        if not endpoint or endpoint["EndpointConfigName"] != previous.name:
            return f"{name} was not rolled back."
        _follow_slots(aws, current, previous.recipe, restored)
        return f"{name} was rolled back all the same, and now serves {previous.name}."

    with or_else(finish, WHERE_IT_STANDS.format(name)):
        _switch(aws, _with_live_tags(aws, current.recipe), previous.name, previous.recipe.instance_type)
    _follow_slots(aws, current, previous.recipe, restored)


def scale(aws: Aws, name: str, least: int | None = None, most: int | None = None) -> tuple[int, int]:
    """Sets the range of instances, and returns it. An end that is not given moves only if the other passes it."""
    if least is None and most is None:
        raise SettingsError("give --min-instances, --max-instances or both")
    revision, current = current_revision(aws, name, changing=True), scaling.read(aws, name)
    recipe = _with_live_tags(aws, revision.recipe)
    count = _desired_count(aws, name, recipe.instances)
    old_least, old_most = (current.least, current.most) if current else (count, max(1, count))
    most = max(old_most, least or 0) if most is None else most
    least = min(old_least, most) if least is None else least
    scaling.check_range(least, most, recipe.asynchronous)
    print(f"Price for {'up to ' if most > least else ''}{price(recipe, most)}.", flush=True)
    slots = recipe.slots(revision.artifact(aws).manifest)
    wanted = scaling.planned(name, least, most, recipe.asynchronous, slots)
    if current:
        scaling.change_range(aws, name, current, wanted, recipe.controls.tags)
    else:
        _start_scaling(aws, recipe, wanted)
    return least, most


def delete(aws: Aws, name: str) -> None:
    """Also finishes an earlier delete, or clears up after a deploy that was killed."""
    endpoint = describe(aws, checked_name(name))
    if endpoint:
        _refuse_foreign(aws, name, endpoint["EndpointArn"])
        _delete_endpoint(aws, name, is_scaled=True)
    if not revisions.remove_all(aws, name) and not endpoint:
        raise SettingsError(
            f"there is no endpoint {name} in {aws.region}, and no model or config of one is left to delete. Check the "
            "name and the region"
        )


def current_revision(aws: Aws, name: str, changing: bool = False) -> Revision:
    endpoint = existing(aws, name)
    if changing and endpoint["EndpointStatus"] not in ("InService", "UpdateRollbackFailed"):
        raise SettingsError(
            f"{name} is {endpoint['EndpointStatus']}. It can be changed only while it is InService: wait for that, or "
            "delete it if it has failed"
        )
    revision = Revision.read(aws, endpoint["EndpointConfigName"])
    if revision.tags.get(OWNER_TAG) != name:
        raise SettingsError(
            f"{name} runs the config {revision.name}, which la-neuron did not make, so it is left alone. Manage it "
            "with the tool that made it, or in the AWS console"
        )
    return revision


def existing(aws: Aws, name: str) -> Reply:
    endpoint = describe(aws, checked_name(name))
    if endpoint is None:
        raise SettingsError(f"there is no endpoint {name} in {aws.region}. Check the name and the region")
    return endpoint


def price(recipe: Recipe, instances: int) -> str:
    fleet, own = f"{instances} × {recipe.instance_type}", recipe.instance.sagemaker_dollars_per_hour
    if (each := own or recipe.instance.dollars_per_hour) is None:
        return f"{fleet}: see SageMaker's price list, as this release has no price for it"
    basis = "SageMaker's on-demand price" if own else "EC2's on-demand price. SageMaker's is higher"
    hourly = each * instances
    return f"{fleet}: an estimated ${hourly:.2f} an hour, ${hourly * HOURS_PER_MONTH:,.0f} a month, at {basis}"


def _show_terms(artifact: Deployable, recipe: Recipe, most: int) -> None:
    images.warn_of_driver(artifact_sdk(artifact))
    if notice := recipe.controls.volume_notice(recipe.instance_type):
        warnings.warn(notice, LaNeuronWarning, stacklevel=3)
    if not is_demo_model(artifact.manifest.model):
        print(f"Licence: {LICENCE_NOTICE}")
    print(f"Price for {'up to ' if most > recipe.instances else ''}{price(recipe, most)}.", flush=True)


def _refuse_foreign(aws: Aws, name: str, arn: str) -> None:
    if tags_of(aws, arn).get(OWNER_TAG) != name:
        raise SettingsError(
            f"{name} was not made by la-neuron sagemaker deploy, so it is left alone. Delete it with the tool that "
            "made it, or in the AWS console"
        )


def _with_live_tags(aws: Aws, recipe: Recipe) -> Recipe:
    """Tags that were put on the endpoint since its deploy are kept too."""
    live = users_tags(tags_of(aws, existing(aws, recipe.name)["EndpointArn"]))
    return replace(recipe, controls=replace(recipe.controls, tags={**recipe.controls.tags, **live}))


def _desired_count(aws: Aws, name: str, initial: int) -> int:
    return next((each["DesiredInstanceCount"] for each in existing(aws, name).get("ProductionVariants", [])), initial)


def _start_scaling(aws: Aws, recipe: Recipe, wanted: scaling.Scaling) -> None:
    """A failure leaves the endpoint in service with no autoscaling: half of it could reach zero and never wake."""
    name = recipe.name
    again = f"la-neuron sagemaker scale {name} --min-instances {wanted.least} --max-instances {wanted.most}"

    def undo() -> str:
        if scaling.target_of(aws, name):
            scaling.deregister(aws, name)
        with suppress(AwsError):  # an alarm does nothing without its policy, and `delete` removes it
            scaling.remove_alarm(aws, name)
        return f"{name} is in service and billing, without autoscaling. To add it: {again}"

    with or_else(undo, f"{name} is in service and billing. To finish its autoscaling: {again}"):
        scaling.apply(aws, name, wanted, recipe.controls.tags)


def _switch(aws: Aws, old: Recipe, revision: str, instance_type: str) -> None:
    """Autoscaling stays as it is, except that SageMaker wants it out of the way while the instance type changes."""
    name, began = old.name, time.time()
    set_aside = scaling.read(aws, name) if instance_type != old.instance_type else None
    request: Reply = {"EndpointName": name, "EndpointConfigName": revision, "RetainAllVariantProperties": True}
    if _desired_count(aws, name, old.instances) == 0:  # no container would be tried, so a broken one would pass
        request["ExcludeRetainedVariantProperties"] = [{"VariantPropertyType": "DesiredInstanceCount"}]
    try:
        if set_aside:
            scaling.deregister(aws, name)
        aws.change_when_visible("sagemaker", "update_endpoint", **request)
        _await_revision(aws, name, revision, began)
    finally:
        if set_aside:
            _restore(aws, old, set_aside)


def _follow_slots(aws: Aws, before: Revision, recipe: Recipe, artifact: Deployable) -> None:
    """The instance type, the artifact and the replicas each change them. The endpoint has switched, whatever fails."""
    try:
        old, new = before.recipe.slots(before.artifact(aws).manifest), recipe.slots(artifact.manifest)
        if old != new:
            scaling.follow_slots(aws, recipe.name, old, new)
    except LaNeuronError as error:
        message = f"the autoscaling target of {recipe.name}, if it has one, was not adjusted to its slots: {error}"
        warnings.warn(message, LaNeuronWarning, stacklevel=3)


def _restore(aws: Aws, recipe: Recipe, set_aside: scaling.Scaling) -> None:
    try:
        if settled(aws, recipe.name):
            is_new = aws.dry_run or not scaling.target_of(aws, recipe.name)  # deregistering may be what failed
            scaling.apply(aws, recipe.name, set_aside, recipe.controls.tags if is_new else {})
    except BaseException:
        print("Autoscaling could not be put back. To restore it, make these AWS calls yourself:")
        scaling.apply(Aws(aws.region, dry_run=True), recipe.name, set_aside, recipe.controls.tags)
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
        print(f"warning: any autoscaling of {name} could not be removed, so remove it in the AWS console: {error}")
    aws.remove("sagemaker", "delete_endpoint", EndpointName=name)
    settled(aws, name)


def describe(aws: Aws, name: str) -> Reply | None:
    return aws.find("sagemaker", "describe_endpoint", EndpointName=name)


def settled(aws: Aws, name: str) -> Reply | None:
    """The endpoint once nothing is happening to it, or None if it is gone."""
    give_up, said = time.monotonic() + PATIENCE_SECONDS, None
    while endpoint := polled(aws, lambda: describe(aws, name), POLL_SECONDS):
        if endpoint["EndpointStatus"] in SETTLED or aws.dry_run:
            break
        if time.monotonic() > give_up:
            raise UnknownOutcomeError(f"{name} is still {said} after {PATIENCE_SECONDS // 3600} hours")
        if said != endpoint["EndpointStatus"]:
            said = endpoint["EndpointStatus"]
            aws.say(f"{name} is {said}. Waiting; this can take many minutes")
        time.sleep(POLL_SECONDS)
    return endpoint


def failure_report(aws: Aws, name: str, endpoint: Reply | None, since: float) -> str:
    reason = endpoint.get("FailureReason", "none was given") if endpoint else "someone deleted it"
    return f"AWS's reason: {reason}\n{log_tail(aws, name, since)}"
