"""Autoscaling: setting it up, changing its range, and putting it aside while an instance type changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from zoneinfo import ZoneInfo

from la_neuron.core.aws import Reply
from la_neuron.core.errors import SettingsError
from la_neuron.sagemaker.aws import Aws, tag_list
from la_neuron.sagemaker.recipe import VARIANT

SERVICE = "application-autoscaling"
TRACKING, WAKING = "la-neuron-load", "la-neuron-wake"
BUSY_SHARE = 0.75  # of the slots: a new instance takes minutes, so it is asked for before they are full
MAX_INSTANCES = 1000
_POLICY_KEYS = (
    "PolicyName",
    "PolicyType",
    "TargetTrackingScalingPolicyConfiguration",
    "StepScalingPolicyConfiguration",
)
_ACTION_KEYS = ("ScheduledActionName", "Schedule", "Timezone", "StartTime", "EndTime", "ScalableTargetAction")


@dataclass(frozen=True)
class Scaling:
    least: int
    most: int
    policies: list[Reply]
    alarms: dict[str, list[Reply]] = field(default_factory=dict)  # by the step policy that they fire
    scheduled_actions: list[Reply] = field(default_factory=list)
    suspended: Reply = field(default_factory=dict)


def check_range(least: int, most: int, asynchronous: bool) -> None:
    if not 0 <= least <= most <= MAX_INSTANCES or most < 1:
        raise SettingsError(
            f"the range of instances, {least} to {most}, is not possible. --max-instances must be from 1 to "
            f"{MAX_INSTANCES}, and --min-instances from 0 to that maximum"
        )
    if least == 0 and not asynchronous:
        raise SettingsError(
            "a real-time endpoint keeps at least one instance. To scale to zero, add --async when you deploy it"
        )


def _variant(endpoint: str) -> Reply:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{endpoint}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def _wake_alarm(endpoint: str) -> str:
    return f"{WAKING}-{endpoint}"


def planned(endpoint: str, least: int, most: int, asynchronous: bool, slots: int) -> Scaling:
    metric = {"Namespace": "AWS/SageMaker", "Dimensions": [{"Name": "EndpointName", "Value": endpoint}]}
    tracking: Reply = {"TargetValue": BUSY_SHARE * slots, "ScaleOutCooldown": 300, "ScaleInCooldown": 600}
    if asynchronous:
        backlog = {"MetricName": "ApproximateBacklogSizePerInstance", "Statistic": "Average"}
        tracking["CustomizedMetricSpecification"] = metric | backlog
    else:
        concurrency = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        tracking["PredefinedMetricSpecification"] = {"PredefinedMetricType": concurrency}
    policy = {
        "PolicyName": TRACKING,
        "PolicyType": "TargetTrackingScaling",
        "TargetTrackingScalingPolicyConfiguration": tracking,
    }
    if least > 0:
        return Scaling(least, most, [policy])
    # Tracking alone would leave a short queue waiting at zero instances for ever.
    step = {
        "AdjustmentType": "ChangeInCapacity",
        "MetricAggregationType": "Average",
        "Cooldown": 300,
        "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
    }
    alarm = metric | {
        "AlarmName": _wake_alarm(endpoint),
        "MetricName": "HasBacklogWithoutCapacity",
        "Statistic": "Average",
        "Period": 60,
        "EvaluationPeriods": 1,
        "Threshold": 1,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "TreatMissingData": "missing",
    }
    waking = {"PolicyName": WAKING, "PolicyType": "StepScaling", "StepScalingPolicyConfiguration": step}
    return Scaling(least, most, [policy, waking], {WAKING: [alarm]})


def apply(aws: Aws, endpoint: str, scaling: Scaling, tags: Mapping[str, str]) -> None:
    """AWS takes tags only for a variant that is not registered yet."""
    more = {key: value for key, value in {"SuspendedState": scaling.suspended, "Tags": dict(tags)}.items() if value}
    _register(aws, endpoint, scaling.least, scaling.most, **more)
    _put_policies(aws, endpoint, scaling.policies, scaling.alarms, tags)
    for action in scaling.scheduled_actions:
        if not _is_over(action):
            aws.change_when_visible(SERVICE, "put_scheduled_action", **_variant(endpoint), **action)


def change_range(aws: Aws, endpoint: str, current: Scaling, wanted: Scaling, tags: Mapping[str, str]) -> None:
    """The policies stay as their owner has them. What wakes the endpoint is in place before it may reach zero."""
    missing = {TRACKING: not (current.policies or current.scheduled_actions), WAKING: not current.alarms.get(WAKING)}
    _put_policies(aws, endpoint, [each for each in wanted.policies if missing[each["PolicyName"]]], wanted.alarms, tags)
    _register(aws, endpoint, wanted.least, wanted.most)


def follow_slots(aws: Aws, endpoint: str, old: int, new: int) -> None:
    """Moves the target value with an instance's slots, unless the endpoint's owner has chosen another."""
    key = "TargetTrackingScalingPolicyConfiguration"
    for policy in aws.listed(SERVICE, "describe_scaling_policies", "ScalingPolicies", **_variant(endpoint)):
        if policy["PolicyName"] != TRACKING:
            continue
        if (target := policy[key]["TargetValue"]) == BUSY_SHARE * old:
            moved = {name: policy[name] for name in ("PolicyName", "PolicyType")}
            _put_policies(aws, endpoint, [moved | {key: policy[key] | {"TargetValue": BUSY_SHARE * new}}], {}, {})
        else:
            print(f"An instance now has {new} slots, not {old}. Your own autoscaling target, {target:g}, is kept.")


def _register(aws: Aws, endpoint: str, least: int, most: int, **more: object) -> None:
    aws.change(SERVICE, "register_scalable_target", **_variant(endpoint), MinCapacity=least, MaxCapacity=most, **more)


def _put_policies(
    aws: Aws, endpoint: str, policies: list[Reply], alarms: dict[str, list[Reply]], tags: Mapping[str, str]
) -> None:
    for policy in policies:
        reply = aws.change_when_visible(SERVICE, "put_scaling_policy", **_variant(endpoint), **policy)
        for alarm in alarms.get(policy["PolicyName"], []):
            actions = [*alarm.get("AlarmActions", []), reply.get("PolicyARN", "<that policy's ARN>")]
            tagged = {"Tags": tag_list(tags)} if tags else {}
            aws.change("cloudwatch", "put_metric_alarm", **alarm | {"AlarmActions": actions}, **tagged)


def _is_over(action: Reply) -> bool:
    """AWS goes on listing a scheduled action whose time has passed."""
    end = action.get("EndTime")
    if action["Schedule"].startswith("at("):
        zone = ZoneInfo(action["Timezone"]) if action.get("Timezone") else timezone.utc
        end = datetime.fromisoformat(action["Schedule"][3:-1]).replace(tzinfo=zone)
    return end is not None and end < datetime.now(timezone.utc)


def target_of(aws: Aws, endpoint: str) -> Reply | None:
    resource = _variant(endpoint)["ResourceId"]
    found = aws.call(SERVICE, "describe_scalable_targets", ServiceNamespace="sagemaker", ResourceIds=[resource])
    return next(iter(found["ScalableTargets"]), None)


def read(aws: Aws, endpoint: str) -> Scaling | None:
    """As it is now, with whatever its owner has changed or added since the deploy."""
    if (target := target_of(aws, endpoint)) is None:
        return None
    policies = aws.listed(SERVICE, "describe_scaling_policies", "ScalingPolicies", **_variant(endpoint))
    actions = aws.listed(SERVICE, "describe_scheduled_actions", "ScheduledActions", **_variant(endpoint))
    return Scaling(
        target["MinCapacity"],
        target["MaxCapacity"],
        [{key: policy[key] for key in _POLICY_KEYS if policy.get(key)} for policy in policies],
        {each["PolicyName"]: _alarms(aws, endpoint, each) for each in policies if each["PolicyType"] == "StepScaling"},
        [{key: action[key] for key in _ACTION_KEYS if action.get(key)} for action in actions],
        target.get("SuspendedState", {}),
    )


def _alarms(aws: Aws, endpoint: str, policy: Reply) -> list[Reply]:
    """Each without its action for this policy, whose ARN will not outlive it."""
    names = {alarm["AlarmName"] for alarm in policy.get("Alarms", [])}
    names |= {_wake_alarm(endpoint)} if policy["PolicyName"] == WAKING else set()
    found = aws.call("cloudwatch", "describe_alarms", AlarmNames=sorted(names))["MetricAlarms"] if names else []
    settable = aws.service_model("cloudwatch").operation_model("PutMetricAlarm").input_shape.members
    return [
        {key: value for key, value in alarm.items() if key in settable and value not in ("", [])}
        | {"AlarmActions": [action for action in alarm.get("AlarmActions", []) if action != policy["PolicyARN"]]}
        for alarm in found
    ]


def deregister(aws: Aws, endpoint: str) -> None:
    """Its policies and scheduled actions go with it."""
    aws.remove(SERVICE, "deregister_scalable_target", **_variant(endpoint))


def remove(aws: Aws, endpoint: str) -> None:
    deregister(aws, endpoint)
    remove_alarm(aws, endpoint)


def remove_alarm(aws: Aws, endpoint: str) -> None:
    if aws.call("cloudwatch", "describe_alarms", AlarmNames=[_wake_alarm(endpoint)])["MetricAlarms"]:
        aws.remove("cloudwatch", "delete_alarms", AlarmNames=[_wake_alarm(endpoint)])
