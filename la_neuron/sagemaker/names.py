"""The names and addresses that AWS accepts, checked before it is asked."""

import re
from dataclasses import dataclass

from la_neuron.errors import SettingsError
from la_neuron.version import __version__

MAX_NAME = 63
OWNER_TAG = "la-neuron:endpoint"  # on all that deploy makes; nothing without it is changed or deleted
PREVIOUS_TAG = "la-neuron:previous"  # on a config: the one that it replaced


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME or not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name):
        raise SettingsError(
            f"an endpoint's name is at most {MAX_NAME} letters, digits and inner hyphens, not {name!r:.80}"
        )
    return name


def owner_tags(name: str) -> list[dict[str, str]]:
    return [{"Key": OWNER_TAG, "Value": name}]


def image_tag(sdk: str) -> str:
    """The tag is how deploy knows which SDK an image holds."""
    return f"la-neuron-{__version__}-sdk{sdk}"


def sdk_of_tag(tag: str) -> str | None:
    match = re.fullmatch(r"la-neuron-.*-sdk(\d+\.\d+\.\d+)(-.*)?", tag)
    return match[1] if match else None


def reads_only_format_1(tag: str) -> bool:
    return tag.startswith("la-neuron-0.1.")


@dataclass(frozen=True)
class S3Place:
    bucket: str
    key: str  # no slash at either end

    @classmethod
    def parse(cls, uri: str) -> "S3Place":
        match = re.fullmatch(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/([ -~]{0,800}))?", uri)
        if not match:
            raise SettingsError(f"a place in S3 should look like s3://bucket/prefix, not {uri!r:.80}")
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
