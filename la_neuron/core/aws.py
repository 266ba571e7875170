"""Calls to SageMaker and the services around it, with their errors worded. boto3 is imported when needed."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from la_neuron.core.errors import LaNeuronError, SettingsError, require

MAX_NAME = 63
RETRIES = {"mode": "standard", "max_attempts": 8}

Reply = dict[str, Any]
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket", "ResourceNotFound")
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded")


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME or not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name):
        raise SettingsError(
            f"an endpoint's name has at most {MAX_NAME} letters, digits and hyphens, with no hyphen at either end, "
            f"not {name!r:.80}"
        )
    return name


@dataclass(frozen=True)
class S3Place:
    bucket: str
    key: str  # no slash at either end

    @classmethod
    def parse(cls, uri: str) -> "S3Place":
        match = re.fullmatch(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/([ -~]{0,800}))?", uri)
        if not match:
            raise SettingsError(f"an S3 address should look like s3://bucket/prefix, not {uri!r:.80}")
        return cls(match[1], (match[2] or "").strip("/"))

    def __truediv__(self, name: str) -> "S3Place":
        return S3Place(self.bucket, f"{self.key}/{name}".lstrip("/"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def keywords(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}


class AwsError(LaNeuronError):
    """AWS refused a call, or could not be reached."""

    def __init__(self, message: str, response: Reply | None = None, is_disconnected: bool = False) -> None:
        super().__init__(message)
        self.response = response or {}
        self.code: str = self.response.get("Error", {}).get("Code", "")
        status = self.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        self.is_transient = is_disconnected or self.code in _THROTTLED or status == 429 or status >= 500

    @property
    def means_absent(self) -> bool:
        """SageMaker has no code of its own for that."""
        return self.code in _ABSENT or self.code.endswith("NotFoundException") or "Could not find" in str(self)


@contextmanager
def translating_aws_errors(doing: str) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore import exceptions
    from urllib3.exceptions import HTTPError  # botocore lets these out of a stream

    try:
        yield
    except exceptions.ClientError as cause:
        said = cause.response.get("Error", {})
        raise AwsError(f"{doing} failed: {said.get('Code')}: {said.get('Message')}", cause.response) from None
    except exceptions.NoCredentialsError:
        raise AwsError(
            "there are no AWS credentials. Run `aws configure` or `aws sso login`, or set AWS_PROFILE"
        ) from None
    except (exceptions.BotoCoreError, Boto3Error, HTTPError) as cause:
        is_disconnected = isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError | HTTPError)
        raise AwsError(f"{doing} failed: {cause}", is_disconnected=is_disconnected) from None


class AwsSession:
    def __init__(self, region: str | None = None, profile: str | None = None) -> None:
        boto3 = require("boto3", "sagemaker", "SageMaker")
        with translating_aws_errors("reading the AWS configuration"):
            self._session = boto3.Session(region_name=region, profile_name=profile)
        self.region: str = self._session.region_name
        if not self.region:
            raise SettingsError(
                "no AWS region is set. Give one (--aws-region on the command line), or set AWS_DEFAULT_REGION"
            )
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()  # a session is not thread-safe; its clients are

    def new_client(self, service: str, **config: Any) -> Any:
        from botocore.config import Config

        with translating_aws_errors(f"connecting to {service}"):
            return self._session.client(service, config=Config(**config))

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                self._clients[service] = self.new_client(service, retries=dict(RETRIES))
            return self._clients[service]

    def call(self, service: str, operation: str, **parameters: Any) -> Reply:
        with translating_aws_errors(f"{service} {operation}"):
            return dict(getattr(self.client(service), operation)(**parameters) or {})

    def find(self, service: str, operation: str, **parameters: Any) -> Reply | None:
        """None if the thing does not exist."""
        try:
            return self.call(service, operation, **parameters)
        except AwsError as error:
            if error.means_absent:
                return None
            raise

    def listed(self, service: str, operation: str, key: str, **parameters: Any) -> list[Reply]:
        with translating_aws_errors(f"{service} {operation}"):
            return [
                each
                for page in self.client(service).get_paginator(operation).paginate(**parameters)
                for each in page.get(key, [])
            ]

    def read_object(self, place: S3Place) -> bytes | None:
        found = self.find("s3", "get_object", **place.keywords)
        with translating_aws_errors(f"reading {place}"):
            return found["Body"].read() if found else None
