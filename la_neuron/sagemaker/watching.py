"""Waiting for an endpoint, and finding out why it failed."""

import time

from la_neuron.sagemaker.aws import Aws, AwsError, Reply

POLL_SECONDS = 15.0
PATIENCE_SECONDS = 3 * 3600  # beyond SageMaker's own limits on a start and its rollback
SETTLED = ("InService", "Failed", "OutOfService", "UpdateRollbackFailed")
LOG_LINES = 40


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
