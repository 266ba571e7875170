"""What a container wrote to CloudWatch Logs: the end of an endpoint's log, and a job's log as it grows.

A page of events may be empty without being the last. The last is the one that gives back the token that asked for it.
"""

from collections.abc import Iterator

from la_neuron.core.aws import AwsError, Reply
from la_neuron.sagemaker.aws import Aws

LOG_LINES = 40
JOB_GROUP = "/aws/sagemaker/ProcessingJobs"


def log_tail(aws: Aws, name: str, since: float = 0) -> str:
    """Of the newest instance, which in a failed update is the one that failed."""
    group = f"/aws/sagemaker/Endpoints/{name}"
    try:
        streams = [
            each
            for each in _streams(aws, group, orderBy="LastEventTime", descending=True)
            # An asynchronous endpoint's data-log is SageMaker's own record of the queue.
            if each["creationTime"] >= int(since) * 1000 and not each["logStreamName"].endswith("/data-log")
        ]
        if not streams:
            return f"The container wrote nothing to {group}: it never started, or its role may not write logs."
        lines = _last_lines(aws, group, max(streams, key=lambda each: each["creationTime"])["logStreamName"])
    except AwsError as error:
        return f"The container's log could not be read: {error}"
    return "\n  ".join([f"The end of the container's log, {group}:", *lines])


class JobLog:
    def __init__(self, aws: Aws, job: str) -> None:
        self._aws = aws
        self._job = job
        self._tokens: dict[str, Reply] = {}  # by stream

    def new_lines(self) -> Iterator[str]:
        for stream in _streams(self._aws, JOB_GROUP, logStreamNamePrefix=f"{self._job}/"):
            name = stream["logStreamName"]
            while True:
                token = self._tokens.get(name, {})
                page = self._aws.call(
                    "logs", "get_log_events", logGroupName=JOB_GROUP, logStreamName=name, startFromHead=True, **token
                )
                yield from _lines(page)
                self._tokens[name] = {"nextToken": page["nextForwardToken"]}
                if self._tokens[name] == token:
                    break


def _streams(aws: Aws, group: str, **choice: object) -> list[Reply]:
    found = aws.find("logs", "describe_log_streams", logGroupName=group, **choice)
    return found["logStreams"] if found else []


def _last_lines(aws: Aws, group: str, stream: str) -> list[str]:
    lines: list[str] = []
    token: Reply = {}
    while len(lines) < LOG_LINES:
        page = aws.call("logs", "get_log_events", logGroupName=group, logStreamName=stream, limit=LOG_LINES, **token)
        lines = _lines(page) + lines
        if page["nextBackwardToken"] == token.get("nextToken"):
            break
        token = {"nextToken": page["nextBackwardToken"]}
    return lines[-LOG_LINES:]


def _lines(page: Reply) -> list[str]:
    return [
        "".join(filter(str.isprintable, line)) for event in page["events"] for line in event["message"].splitlines()
    ]
