"""Waiting for AWS through its passing faults, and clearing up after a real failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_fixed

from la_neuron.core.aws import AwsError
from la_neuron.core.errors import LaNeuronError
from la_neuron.sagemaker.aws import Aws

OUTAGE_SECONDS = 1800

T = TypeVar("T")


class UnknownOutcomeError(AwsError):
    """The wait ended, but what was waited for may be healthy, so nothing is undone."""


def polled(aws: Aws, ask: Callable[[], T], seconds: float) -> T:
    """Asks again every `seconds`, through a lost connection, throttling and AWS's own errors."""

    def say_once(attempt: RetryCallState) -> None:
        if attempt.attempt_number == 1 and attempt.outcome:
            aws.say(f"A call to AWS failed, and will be retried: {attempt.outcome.exception()}")

    is_transient = retry_if_exception(lambda error: isinstance(error, AwsError) and error.is_transient)
    try:
        return Retrying(
            retry=is_transient,
            stop=stop_after_delay(OUTAGE_SECONDS),
            wait=wait_fixed(seconds),
            before_sleep=say_once,
            reraise=True,
        )(ask)
    except AwsError as error:
        raise UnknownOutcomeError(str(error), error.response) from None


@contextmanager
def or_else(undo: Callable[[], str], advice: str) -> Iterator[None]:
    """On any failure, Ctrl-C included, runs `undo`. `advice` is for when things are left as they are."""
    try:
        yield
    except UnknownOutcomeError as failure:
        raise UnknownOutcomeError(f"{failure}\nNothing was stopped or removed. {advice}", failure.response) from None
    except BaseException as failure:
        if isinstance(failure, KeyboardInterrupt):
            if isinstance(failure.__context__, KeyboardInterrupt):  # the block was already clearing up after the first
                print(advice)
                raise
            print(
                "Clearing up, which may have to wait for AWS. Press Ctrl-C again to leave things as they are.",
                flush=True,
            )
        try:
            outcome = undo()
        except AwsError as error:
            outcome = f"Clearing up failed too: {error}\n{advice}"
        except KeyboardInterrupt:
            outcome = advice
        if isinstance(failure, LaNeuronError):
            failure.args = (f"{failure}\n{outcome}",)
        else:
            print(outcome)
        raise
