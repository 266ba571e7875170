"""What an endpoint should be, the requests that say so to SageMaker, and the checks that come before them.

An endpoint takes minutes to fail and bills meanwhile, so whatever can be refused is refused here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from la_neuron.core.aws import Reply, S3Place, checked_name
from la_neuron.core.errors import SettingsError
from la_neuron.core.settings import ASYNCHRONOUS_OPTIONS, VARIABLE_PREFIX, read_options
from la_neuron.core.validation import suggestion
from la_neuron.engine.artifact.manifest import Manifest
from la_neuron.engine.hardware import INSTANCES, Instance
from la_neuron.sagemaker import images
from la_neuron.sagemaker.artifacts import Deployable, S3Artifact, artifact_sdk, check_files
from la_neuron.sagemaker.aws import OWNER_TAG, Aws, EcrImage, checked_role
from la_neuron.sagemaker.controls import Controls, has_local_disks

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
    controls: Controls = field(default_factory=Controls)

    def __post_init__(self) -> None:
        checked_name(self.name)
        EcrImage.parse(self.image)
        checked_role(self.role)
        known = list(ENDPOINT_INSTANCES)
        if self.instance_type not in known:
            raise SettingsError(
                f"{self.instance_type!r:.60} is not a Neuron instance type that SageMaker offers: "
                f"{suggestion(self.instance_type, known)}"
            )
        _check_environment(self.environment)
        if len(self.controls.subnets) == 1:
            raise SettingsError("an endpoint in a VPC needs two subnets or more, in different availability zones")

    @property
    def tags(self) -> dict[str, str]:
        return {**self.controls.tags, OWNER_TAG: self.name}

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
        model = {"ModelName": revision, "ExecutionRoleArn": self.role, "PrimaryContainer": container}
        return model | self.controls.network_request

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
        if gigabytes >= DEFAULT_VOLUME_GB and not has_local_disks(self.instance_type):
            variant["VolumeSizeInGB"] = min(512, 2 * gigabytes)
        request: Reply = {"EndpointConfigName": revision, "ProductionVariants": [variant]}
        request |= self.controls.volume_key_as("KmsKeyId", self.instance_type)
        if self.asynchronous:
            paths = {"S3OutputPath": f"{self.home}/replies/", "S3FailurePath": f"{self.home}/failures/"}
            request["AsyncInferenceConfig"] = {
                "OutputConfig": paths | self.controls.key_as("KmsKeyId"),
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
            "SageMaker strips the header that carries an API key, and controls access with IAM instead. Leave out "
            f"{VARIABLE_PREFIX}API_KEY"
        )


def check_locally(recipe: Recipe, artifact: Deployable, region: str) -> None:
    artifact_sdk(artifact)  # raises if it is not for a known Neuron SDK
    _check_instance(recipe, artifact.manifest)
    images.check_region(recipe.image, region)
    recipe.controls.check_region(region)
    if tag := EcrImage.parse(recipe.image).tag:
        images.check_tags([tag], artifact)
    check_files(artifact)


def check_in_aws(aws: Aws, recipe: Recipe, artifact: Deployable, served: S3Place | None = None) -> Recipe:
    """Returns the recipe with its image's digest. `served` is an artifact that this very image already serves."""
    aws.check_bucket(recipe.home.bucket)
    details = images.describe(aws, recipe.image)
    tags = details.get("imageTags", [])
    if served is None:
        images.check_manifest_type(recipe.image, details)
    if served and not images.sdks_of(tags):  # a later push took its tag, but what it serves tells what it holds
        known = S3Artifact.read(aws, served)
        images.check_loads([artifact_sdk(known)], known.manifest.format_version, artifact)
    else:
        images.check_tags(tags, artifact)
    return replace(recipe, image=images.by_digest(recipe.image, details))


def _check_instance(recipe: Recipe, manifest: Manifest) -> None:
    cores = manifest.tensor_parallel
    fitting = [
        name for name, each in ENDPOINT_INSTANCES.items() if each.chip == manifest.target and each.cores >= cores
    ]
    if recipe.instance_type not in fitting:
        raise SettingsError(
            f"{recipe.instance_type} has {recipe.instance.cores} {recipe.instance.chip} cores, and the artifact needs "
            f"{cores} {manifest.target} cores. Use {' or '.join(fitting)}"
        )
