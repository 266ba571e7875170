"""What a company's account demands of all that runs in it: a VPC, network isolation, a KMS key and tags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from la_neuron.core.aws import Reply
from la_neuron.core.errors import SettingsError
from la_neuron.sagemaker.aws import OWN_TAG_PREFIX

MAX_SUBNETS, MAX_SECURITY_GROUPS = 16, 5
MAX_TAGS = 47  # AWS takes 50, and three are ours
RESERVED_TAG_PREFIXES = ("aws:", OWN_TAG_PREFIX)

_TAG_LETTER = r"[\w .:/=+@-]"
_KMS_KEY = re.compile(
    r"(?:arn:aws[a-z-]*:kms:(?P<region>[a-z0-9-]+):\d{12}:(?:key/)?)?"
    r"(?:[0-9a-f-]{36}|mrk-[0-9a-f]{32}|alias/[\w/-]{1,180})",
    re.ASCII,
)


@dataclass(frozen=True)
class Controls:
    subnets: Sequence[str] = ()
    security_groups: Sequence[str] = ()
    network_isolation: bool = False
    kms_key: str | None = None  # for the instance's volume, and for all that is written to S3
    tags: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_ids(self.subnets, "subnet", "subnets", MAX_SUBNETS)
        _check_ids(self.security_groups, "sg", "security groups", MAX_SECURITY_GROUPS)
        if bool(self.subnets) != bool(self.security_groups):
            raise SettingsError("a VPC needs both --subnets and --security-groups")
        if self.kms_key is not None and not _KMS_KEY.fullmatch(self.kms_key):
            raise SettingsError(f"a KMS key is given by its ARN, its id or alias/NAME, not {self.kms_key!r:.100}")
        if len(self.tags) > MAX_TAGS:
            raise SettingsError(
                f"there are {len(self.tags)} tags. Give at most {MAX_TAGS}: AWS allows 50, and la-neuron adds three "
                "of its own"
            )
        for key, value in self.tags.items():
            if not (re.fullmatch(f"{_TAG_LETTER}{{1,128}}", key) and re.fullmatch(f"{_TAG_LETTER}{{0,256}}", value)):
                raise SettingsError(
                    "a tag's key has 1 to 128 characters and its value up to 256, which are letters, digits, spaces "
                    f"and _.:/=+-@, not {key!r:.60} = {value!r:.60}"
                )
            if key.lower().startswith(RESERVED_TAG_PREFIXES):
                raise SettingsError(
                    f"the tag {key} is reserved, as is every key that starts with "
                    f"{' or '.join(RESERVED_TAG_PREFIXES)}. Choose another key"
                )

    def check_region(self, region: str) -> None:
        key = _KMS_KEY.fullmatch(self.kms_key or "")
        if key and key["region"] not in (None, region):
            raise SettingsError(f"the KMS key is in {key['region']}. Use one in {region}")

    @property
    def network_request(self) -> Reply:
        """A model and a Processing job spell it alike."""
        request: Reply = {"EnableNetworkIsolation": True} if self.network_isolation else {}
        if self.subnets:
            request["VpcConfig"] = {"Subnets": list(self.subnets), "SecurityGroupIds": list(self.security_groups)}
        return request

    @property
    def s3_encryption(self) -> Reply:
        return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self.kms_key} if self.kms_key else {}

    def key_as(self, name: str) -> Reply:
        return {name: self.kms_key} if self.kms_key else {}

    def volume_key_as(self, name: str, instance_type: str) -> Reply:
        """AWS takes no key for local disks, and refuses the request that names one."""
        return {} if has_local_disks(instance_type) else self.key_as(name)

    def volume_notice(self, instance_type: str) -> str | None:
        if not (self.kms_key and has_local_disks(instance_type)):
            return None
        return (
            f"{instance_type} has local disks, which its hardware encrypts and for which AWS takes no KMS key. "
            "Your key encrypts only what is written to S3"
        )


def has_local_disks(instance_type: str) -> bool:
    """Of the Neuron and CPU families, Trainium has them, and so has each with a d, such as r5d."""
    family = instance_type.split(".")[1]
    return family.startswith("trn") or "d" in family


def users_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.lower().startswith(RESERVED_TAG_PREFIXES)}


def _check_ids(ids: Sequence[str], prefix: str, what: str, most: int) -> None:
    if wrong := [each for each in ids if not re.fullmatch(f"{prefix}-[0-9a-z]{{1,25}}", each)]:
        raise SettingsError(f"{what} are a list of ids like {prefix}-0123456789abcdef0, not {wrong[0]!r:.60}")
    if len(set(ids)) != len(ids) or len(ids) > most:
        raise SettingsError(f"SageMaker takes at most {most} {what}, each named once")
