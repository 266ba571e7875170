"""What an endpoint should be, and the requests that say so to SageMaker."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from la_neuron.compiler.manifest import Manifest
from la_neuron.errors import SettingsError
from la_neuron.hardware import INSTANCES, Instance
from la_neuron.sagemaker.aws import Reply
from la_neuron.sagemaker.names import EcrImage, S3Place, checked_name
from la_neuron.serving.options import ASYNCHRONOUS_OPTIONS, VARIABLE_PREFIX, read_options
from la_neuron.validation import suggestion

VARIANT = "AllTraffic"  # never renamed: autoscaling is tied to it
NEURON_AMI = "al2-ami-sagemaker-inference-neuron-2"  # the default image's driver is far older
START_SECONDS = 1800  # to download the artifact, and again to load it
DEFAULT_VOLUME_GB = 30
MAX_VARIABLES, MAX_VARIABLE_BYTES = 90, 1024
MAX_CONCURRENCY = 1000
DEFAULT_INSTANCES = {"inf2": "ml.inf2.8xlarge", "trn1": "ml.trn1.2xlarge", "trn2": "ml.trn2.48xlarge"}
ENDPOINT_INSTANCES = {f"ml.{name}": each for name, each in INSTANCES.items() if name != "trn2.3xlarge"}  # EC2 only


@dataclass(frozen=True)
class Recipe:
    name: str
    role: str
    image: str
    instance_type: str
    home: S3Place  # this endpoint's own: no other reads from it
    instances: int = 1
    asynchronous: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked_name(self.name)
        EcrImage.parse(self.image)
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]{1,600}", self.role, re.ASCII):
            raise SettingsError(f"the role should be an ARN, arn:aws:iam::ACCOUNT:role/NAME, not {self.role!r:.80}")
        known = list(ENDPOINT_INSTANCES)
        if self.instance_type not in known:
            raise SettingsError(
                f"{self.instance_type!r:.60} is no Neuron instance: {suggestion(self.instance_type, known)}"
            )
        _check_environment(self.environment)

    @property
    def instance(self) -> Instance:
        return ENDPOINT_INSTANCES[self.instance_type]

    def slots(self, manifest: Manifest) -> int:
        """How many requests one instance runs at once."""
        replicas = read_options({}, self.environment, True).replicas or self.instance.cores // manifest.tensor_parallel
        return manifest.buckets.slots * replicas

    def model_request(self, revision: str, artifact: S3Place) -> Reply:
        options = ASYNCHRONOUS_OPTIONS if self.asynchronous else {}
        source = {"S3Uri": f"{artifact}/", "S3DataType": "S3Prefix", "CompressionType": "None"}
        container = {
            "Image": self.image,
            "ModelDataSource": {"S3DataSource": source},
            "Environment": {VARIABLE_PREFIX + key.upper(): str(options[key]) for key in options}
            | dict(self.environment),
        }
        return {"ModelName": revision, "ExecutionRoleArn": self.role, "PrimaryContainer": container}

    def config_request(self, revision: str, manifest: Manifest) -> Reply:
        variant: Reply = {
            "VariantName": VARIANT,
            "ModelName": revision,
            "InstanceType": self.instance_type,
            "InitialInstanceCount": self.instances,
            "InferenceAmiVersion": NEURON_AMI,
            "ModelDataDownloadTimeoutInSeconds": START_SECONDS,
            "ContainerStartupHealthCheckTimeoutInSeconds": START_SECONDS,
        }
        gigabytes = sum(file.size for file in manifest.files.values()) // 10**9 + 1
        if gigabytes >= DEFAULT_VOLUME_GB and self.instance.chip == "inf2":  # the others have disks, and take no volume
            variant["VolumeSizeInGB"] = min(512, 2 * gigabytes)
        request: Reply = {"EndpointConfigName": revision, "ProductionVariants": [variant]}
        if self.asynchronous:
            request["AsyncInferenceConfig"] = {
                "OutputConfig": {"S3OutputPath": f"{self.home}/replies/", "S3FailurePath": f"{self.home}/failures/"},
                "ClientConfig": {"MaxConcurrentInvocationsPerInstance": min(self.slots(manifest), MAX_CONCURRENCY)},
            }
        else:
            variant["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
        return request


def _check_environment(environment: Mapping[str, str]) -> None:
    if len(environment) > MAX_VARIABLES:
        raise SettingsError(f"there are over {MAX_VARIABLES} environment variables. SageMaker takes no more")
    for key, value in environment.items():
        too_long = max(len(key), len(value.encode(errors="replace"))) > MAX_VARIABLE_BYTES
        if too_long or not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            raise SettingsError(
                f"a variable should be NAME=VALUE, each of {MAX_VARIABLE_BYTES:,} bytes at most: {key!r:.60}"
            )
    if read_options({}, environment, in_container=True).api_key:
        raise SettingsError(
            "SageMaker strips the header that carries an API key. IAM guards an endpoint: leave the key out"
        )
