"""Every call to AWS goes through here, so that its errors are worded and a dry run changes nothing."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from la_neuron.errors import LaNeuronError, SettingsError
from la_neuron.extras import require
from la_neuron.sagemaker.names import S3Place

Reply = dict[str, Any]
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket")


class AwsError(LaNeuronError):
    """AWS refused a call, or could not be reached."""

    def __init__(self, message: str, response: Reply | None = None) -> None:
        super().__init__(message)
        self.response = response or {}
        self.code: str = self.response.get("Error", {}).get("Code", "")

    @property
    def means_absent(self) -> bool:
        """SageMaker has no code of its own for that."""
        return self.code in _ABSENT or self.code.endswith("NotFoundException") or "Could not find" in str(self)


@contextmanager
def worded(doing: str) -> Iterator[None]:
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
            "there are no AWS credentials. Run `aws configure` or `aws sso login`, or name a profile"
        ) from None
    except (exceptions.BotoCoreError, Boto3Error, HTTPError) as cause:
        raise AwsError(f"{doing} failed: {cause}") from None


class Aws:
    def __init__(self, region: str | None = None, profile: str | None = None, dry_run: bool = False) -> None:
        boto3 = require("boto3", "sagemaker", "SageMaker")
        with worded("reading the AWS configuration"):
            self._session = boto3.Session(region_name=region, profile_name=profile)
        self.region: str = self._session.region_name
        if not self.region:
            raise SettingsError("no AWS region is set. Name one, or set AWS_DEFAULT_REGION")
        self.dry_run = dry_run
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()  # a session is not thread-safe; its clients are

    def new_client(self, service: str, **config: Any) -> Any:
        from botocore.config import Config

        with worded(f"connecting to {service}"):
            return self._session.client(service, config=Config(**config))

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                self._clients[service] = self.new_client(service, retries={"mode": "standard", "max_attempts": 8})
            return self._clients[service]

    def call(self, service: str, operation: str, **parameters: Any) -> Reply:
        with worded(f"{service} {operation}"):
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
        with worded(f"{service} {operation}"):
            return [
                each
                for page in self.client(service).get_paginator(operation).paginate(**parameters)
                for each in page[key]
            ]

    def read_object(self, place: S3Place) -> bytes | None:
        found = self.find("s3", "get_object", **place.keywords)
        with worded(f"reading {place}"):
            return found["Body"].read() if found else None

    def change(self, service: str, operation: str, **parameters: Any) -> Reply:
        """A dry run prints the call instead."""
        if not self.dry_run:
            return self.call(service, operation, **parameters)
        print(f"{service}.{operation} {json.dumps(parameters, default=str)}")
        return {}

    def remove(self, service: str, operation: str, **parameters: Any) -> None:
        """A change for which it is enough that the thing is gone."""
        try:
            self.change(service, operation, **parameters)
        except AwsError as error:
            if not error.means_absent:
                raise

    def say(self, progress: str) -> None:
        if not self.dry_run:
            print(progress, flush=True)
