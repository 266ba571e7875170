"""What the client makes of SageMaker's own faults and of an asynchronous endpoint, through the real botocore."""

import socket

import pytest
from botocore import exceptions

from la_neuron import ImageError, RequestCancelledError, SettingsError
from la_neuron.client import AwsError, Client, DeadlineError, ServerError, UnavailableError, endpoints
from tests.support.recorded import SAMPLE
from tests.support.running import wait_for

TIMED_OUT = "Your invocation timed out while waiting for a response from container primary."


@pytest.fixture
def queue(account, front, monkeypatch):
    """An asynchronous endpoint. `account` checks each request against the service's model and the documented policy."""
    monkeypatch.setattr(endpoints, "POLL_SECONDS", 0.01)
    front.s3, front.replies = account.s3, "s3://bucket/la-neuron/shapes/replies/"
    return front


def test_a_connection_that_cannot_be_made_is_tried_again(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", f"http://127.0.0.1:{unused.getsockname()[1]}")
        client, attempts = Client("shapes", retry_seconds=600), []
        events = client._transport._runtime.meta.events
        events.register("before-send", lambda **_: attempts.append(None))
        with client:
            client.submit(SAMPLE, "circle")
            wait_for(lambda: len(attempts) > 1)
        with pytest.raises(UnavailableError, match="Could not connect"):
            Client("shapes", retry_seconds=0).detect(SAMPLE, "circle")


@pytest.mark.parametrize(
    ("fault", "error"), [(exceptions.ConnectTimeoutError, None), (exceptions.ReadTimeoutError, DeadlineError)]
)
def test_a_timeout_is_tried_again_only_if_nothing_was_sent(front, fault, error):
    def fail_once(**_):
        runtime.meta.events.unregister("before-send", fail_once)
        raise fault(endpoint_url=front.url)

    client = Client("shapes")
    runtime = client._transport._runtime
    runtime.meta.events.register("before-send", fail_once)
    [outcome] = client.detect_batch([SAMPLE], "circle", return_errors=True)
    assert isinstance(outcome, error) if error else len(outcome) == 2
    assert runtime.meta.config.tcp_keepalive and client._transport._streaming.meta.config.tcp_keepalive


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ((424, "ModelError", {"OriginalStatusCode": 0, "OriginalMessage": TIMED_OUT}), DeadlineError, "timed out"),
        ((424, "ModelError", {"OriginalStatusCode": 0, "Message": "could not get a response"}), ServerError, "not get"),
        ((500, "InternalFailure", {"Message": "oh"}), ServerError, "InternalFailure"),
        (None, ServerError, "Connection was closed"),
        ((400, "ValidationError", {"Message": "Endpoint shapes not found."}), AwsError, "not found"),
        ((403, "AccessDeniedException", {"Message": "not authorized"}), AwsError, "not authorized"),
    ],
)
def test_sagemakers_own_faults_are_named_and_not_sent_again(front, fault, error, words):
    front.faults.append(fault)
    with pytest.raises(error, match=words) as caught:
        Client("shapes").detect(SAMPLE, "circle")
    assert len(front.bodies) == 1 and "answered 0" not in str(caught.value)
    assert isinstance(caught.value, ServerError) == (error is not AwsError)
    assert isinstance(caught.value, DeadlineError) == (error is DeadlineError)


def test_a_stream_that_outlasts_sagemakers_limit_is_a_deadline(front, monkeypatch):
    front.break_after, front.break_code = 2, "ModelInvocationTimeExceeded"
    client = Client("shapes")
    monkeypatch.setattr(endpoints, "STREAM_SECONDS", 0)
    with pytest.raises(DeadlineError, match="ModelStreamError"):
        list(client.stream(SAMPLE, "circle"))


def test_an_asynchronous_endpoint_is_recognised_and_has_the_same_calls(queue, account, eager):
    client = Client("sagemaker://shapes")
    *found, result = client.stream(SAMPLE, "circle")
    assert found == list(result) and result.token_ids == eager.detect(SAMPLE, "circle").token_ids
    with pytest.raises(ImageError, match="damaged"):
        client.detect(SAMPLE.read_bytes()[:200], "circle")
    queue.refusals.append((0, TIMED_OUT))
    with pytest.raises(DeadlineError, match="timed out"):
        client.detect(SAMPLE, "circle")
    assert {each.rpartition("/")[0] for each in queue.locations} == {"s3://bucket/la-neuron/shapes/requests"}
    assert len(account.sent("DescribeEndpoint")) == 1 and account.inventory().get("objects") is None


@pytest.mark.parametrize("replies", [None, "s3://bucket/of-another-tool/"])
def test_a_place_for_requests_is_never_guessed(queue, replies):
    queue.replies = replies
    with pytest.raises(SettingsError, match=r"is asynchronous.*--requests-s3"):
        Client("sagemaker://shapes").detect(SAMPLE, "circle")


def test_a_poll_that_fails_does_not_send_the_request_again(queue):
    def fail_once(**_):
        events.unregister("before-call.s3.GetObject", fail_once)
        raise exceptions.EndpointConnectionError(endpoint_url="S3")

    client = Client("shapes", s3="s3://bucket/requests")
    events = client._transport._aws.client("s3").meta.events
    events.register("before-call.s3.GetObject", fail_once)
    assert len(client.detect(SAMPLE, "circle")) == 2 and len(queue.locations) == 1


def test_closing_removes_the_requests_that_wait(queue, account):
    queue.is_stuck = True
    with Client("shapes", s3="s3://bucket/requests") as client:
        call = client.submit(SAMPLE, "circle")
        wait_for(lambda: queue.locations)
    assert isinstance(call.future.exception(), RequestCancelledError)
    assert account.s3.list_objects_v2(Bucket="bucket")["KeyCount"] == 0
