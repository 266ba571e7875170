"""The names and tags of what is made in an AWS account, and the one way to change it, which honours a dry run."""

import json
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from la_neuron.core.aws import AwsError, AwsSession, Reply, S3Place
from la_neuron.core.errors import SettingsError
from la_neuron.version import __version__

STEM_LENGTH = 42  # what a name's 63 characters leave beside the time and four random digits
OWN_TAG_PREFIX = "la-neuron:"
OWNER_TAG = "la-neuron:endpoint"  # on all that deploy makes; nothing without it is changed or deleted
PREVIOUS_TAG = "la-neuron:previous"  # on a config: the one that it replaced
KMS_KEY_TAG = "la-neuron:kms-key"  # on a config, which on Trainium has no field for the key
JOB_TAG = "la-neuron:job"

CONSISTENCY_TRIES, CONSISTENCY_SECONDS = 20, 3.0
_OLD_REGION_NAMES = {None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}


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


class Aws(AwsSession):
    def __init__(self, region: str | None = None, profile: str | None = None, dry_run: bool = False) -> None:
        super().__init__(region, profile)
        self.dry_run = dry_run

    def service_model(self, service: str) -> Any:
        """Unlike a client, it looks for no credentials."""
        from botocore.session import get_session

        return get_session().get_service_model(service)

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
