"""The names that AWS accepts, and the one way to call it, which words its errors and honours a dry run."""

import json
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from la_neuron.errors import LaNeuronError, SettingsError, require
from la_neuron.version import __version__

MAX_NAME = 63
STEM_LENGTH = 42  # what a name's 63 characters leave beside the time and four random digits
OWN_TAG_PREFIX = "la-neuron:"
OWNER_TAG = "la-neuron:endpoint"  # on all that deploy makes; nothing without it is changed or deleted
PREVIOUS_TAG = "la-neuron:previous"  # on a config: the one that it replaced
KMS_KEY_TAG = "la-neuron:kms-key"  # on a config, which on Trainium has no field for the key
JOB_TAG = "la-neuron:job"

CONSISTENCY_TRIES, CONSISTENCY_SECONDS = 20, 3.0

Reply = dict[str, Any]
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket", "ResourceNotFound")
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded")
_OLD_REGION_NAMES = {None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME or not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name):
        raise SettingsError(
            f"an endpoint's name has at most {MAX_NAME} letters, digits and hyphens, with no hyphen at either end, "
            f"not {name!r:.80}"
        )
    return name


def checked_role(role: str) -> str:
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]{1,600}", role, re.ASCII):
        raise SettingsError(f"the role should be an ARN, arn:aws:iam::ACCOUNT:role/NAME, not {role!r:.80}")
    return role


def stem_of(name: str) -> str:
    return name[:STEM_LENGTH].rstrip("-")


def unique_suffix() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def unique_name(name: str) -> str:
    return f"{stem_of(name)}-{unique_suffix()}"


def tag_list(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def image_tag(sdk: str) -> str:
    """The tag is how deploy knows which SDK an image holds. A hyphen and anything else may follow it."""
    return f"la-neuron-{__version__}-sdk{sdk}"


def sdk_of_tag(tag: str) -> str | None:
    match = re.fullmatch(r"la-neuron-.*-sdk(\d+\.\d+\.\d+)(-.*)?", tag)
    return match[1] if match else None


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


@dataclass(frozen=True)
class EcrImage:
    repository_uri: str
    account: str
    region: str
    repository: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, uri: str) -> "EcrImage":
        match = re.fullmatch(
            r"((\d{12})\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?/([a-z0-9._/-]{2,100}))"
            r"(?::([\w.-]{1,128})|@(sha256:[0-9a-f]{64}))",
            uri,
            re.ASCII,
        )
        if not match:
            raise SettingsError(
                f"the image should be in your ECR, as ACCOUNT.dkr.ecr.REGION.amazonaws.com/NAME:TAG, not {uri!r:.120}. "
                "scripts/build_image.py builds and pushes one"
            )
        return cls(*match.groups())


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
            "there are no AWS credentials. Run `aws configure` or `aws sso login`, or set AWS_PROFILE"
        ) from None
    except (exceptions.BotoCoreError, Boto3Error, HTTPError) as cause:
        is_disconnected = isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError | HTTPError)
        raise AwsError(f"{doing} failed: {cause}", is_disconnected=is_disconnected) from None


class Aws:
    def __init__(self, region: str | None = None, profile: str | None = None, dry_run: bool = False) -> None:
        boto3 = require("boto3", "sagemaker", "SageMaker")
        with worded("reading the AWS configuration"):
            self._session = boto3.Session(region_name=region, profile_name=profile)
        self.region: str = self._session.region_name
        if not self.region:
            raise SettingsError(
                "no AWS region is set. Give one (--aws-region on the command line), or set AWS_DEFAULT_REGION"
            )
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

    def service_model(self, service: str) -> Any:
        """Unlike a client, it looks for no credentials."""
        from botocore.session import get_session

        return get_session().get_service_model(service)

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
                for each in page.get(key, [])
            ]

    def objects(self, place: S3Place) -> dict[str, Reply]:
        """By their names under the place, without the markers that the console makes for folders."""
        prefix = (place / "").key
        found = self.listed("s3", "list_objects_v2", "Contents", Bucket=place.bucket, Prefix=prefix)
        return {each["Key"].removeprefix(prefix): each for each in found if not each["Key"].endswith("/")}

    def check_bucket(self, bucket: str) -> None:
        found = self.find("s3", "get_bucket_location", Bucket=bucket)
        if found is None:
            raise SettingsError(f"there is no bucket {bucket}. Make one in {self.region}")
        location = found.get("LocationConstraint")
        if (region := _OLD_REGION_NAMES.get(location, location)) != self.region:
            raise SettingsError(f"the bucket {bucket} is in {region}. Use one in {self.region}, where SageMaker runs")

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

    def change_when_visible(self, service: str, operation: str, **parameters: Any) -> Reply:
        """A change that names something just made, which AWS may not find at once: it is eventually consistent."""
        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, AwsError) and error.means_absent),
            stop=stop_after_attempt(CONSISTENCY_TRIES),
            wait=wait_fixed(CONSISTENCY_SECONDS),
            reraise=True,
        )
        return retrying(self.change, service, operation, **parameters)

    def upload(self, file: str, place: S3Place, encryption: Reply) -> None:
        self.change("s3", "upload_file", Filename=file, **place.keywords, ExtraArgs=encryption)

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
