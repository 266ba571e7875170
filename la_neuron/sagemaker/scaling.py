"""Autoscaling: setting it up, reading it back, and putting it aside while an instance type changes."""

from dataclasses import dataclass, field

from la_neuron.errors import SettingsError
from la_neuron.sagemaker.aws import Aws, Reply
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


@dataclass(frozen=True)
class Scaling:
    least: int
    most: int
    policies: list[Reply]
    alarms: dict[str, list[Reply]] = field(default_factory=dict)  # by the step policy that they fire


def check_range(least: int, most: int, asynchronous: bool) -> None:
    if not 0 <= least <= most <= MAX_INSTANCES or most < 1:
        raise SettingsError(
            f"instances need 0 <= min <= max, with max from 1 to {MAX_INSTANCES}, not {least} to {most}"
        )
    if least == 0 and not asynchronous:
        raise SettingsError("a real-time endpoint keeps at least one instance. To scale to zero, add --async")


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


def apply(aws: Aws, endpoint: str, scaling: Scaling) -> None:
    variant = _variant(endpoint)
    aws.change(SERVICE, "register_scalable_target", **variant, MinCapacity=scaling.least, MaxCapacity=scaling.most)
    for policy in scaling.policies:
        arn = aws.change(SERVICE, "put_scaling_policy", **variant, **policy).get("PolicyARN", "<that policy's ARN>")
        for alarm in scaling.alarms.get(policy["PolicyName"], []):
            aws.change(
                "cloudwatch", "put_metric_alarm", **alarm | {"AlarmActions": [*alarm.get("AlarmActions", []), arn]}
            )


def read(aws: Aws, endpoint: str) -> Scaling | None:
    """As it is now, with whatever its owner has changed or added since the deploy."""
    variant = _variant(endpoint)
    targets = aws.call(
        SERVICE, "describe_scalable_targets", ServiceNamespace="sagemaker", ResourceIds=[variant["ResourceId"]]
    )
    if not targets["ScalableTargets"]:
        return None
    target, policies = (
        targets["ScalableTargets"][0],
        aws.listed(SERVICE, "describe_scaling_policies", "ScalingPolicies", **variant),
    )
    return Scaling(
        target["MinCapacity"],
        target["MaxCapacity"],
        [{key: policy[key] for key in _POLICY_KEYS if policy.get(key)} for policy in policies],
        {each["PolicyName"]: _alarms(aws, endpoint, each) for each in policies if each["PolicyType"] == "StepScaling"},
    )


def _alarms(aws: Aws, endpoint: str, policy: Reply) -> list[Reply]:
    """Each without its action for this policy, whose ARN will not outlive it."""
    names = {alarm["AlarmName"] for alarm in policy.get("Alarms", [])}
    names |= {_wake_alarm(endpoint)} if policy["PolicyName"] == WAKING else set()
    found = aws.call("cloudwatch", "describe_alarms", AlarmNames=sorted(names))["MetricAlarms"] if names else []
    settable = aws.client("cloudwatch").meta.service_model.operation_model("PutMetricAlarm").input_shape.members
    return [
        {key: value for key, value in alarm.items() if key in settable and value not in ("", [])}
        | {"AlarmActions": [action for action in alarm.get("AlarmActions", []) if action != policy["PolicyARN"]]}
        for alarm in found
    ]


def deregister(aws: Aws, endpoint: str) -> None:
    """Its policies go with it."""
    aws.remove(SERVICE, "deregister_scalable_target", **_variant(endpoint))


def remove(aws: Aws, endpoint: str) -> None:
    deregister(aws, endpoint)
    if aws.call("cloudwatch", "describe_alarms", AlarmNames=[_wake_alarm(endpoint)])["MetricAlarms"]:
        aws.remove("cloudwatch", "delete_alarms", AlarmNames=[_wake_alarm(endpoint)])
