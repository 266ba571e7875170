"""What an endpoint should be, the requests that say so to SageMaker, and the checks that come before them.

An endpoint takes minutes to fail and bills meanwhile, so whatever can be refused is refused here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from la_neuron.artifact.manifest import Manifest
from la_neuron.artifact.store import Artifact
from la_neuron.backends.neuron.device import format_fault
from la_neuron.backends.neuron.sdk import SDKS, sdk_release
from la_neuron.errors import SettingsError
from la_neuron.hardware import INSTANCES, Instance
from la_neuron.sagemaker.aws import Aws, EcrImage, Reply, S3Place, checked_name, reads_only_format_1, sdk_of_tag
from la_neuron.settings import ASYNCHRONOUS_OPTIONS, VARIABLE_PREFIX, read_options
from la_neuron.validation import suggestion

VARIANT = "AllTraffic"  # never renamed: autoscaling is tied to it
NEURON_AMI = "al2-ami-sagemaker-inference-neuron-2"  # the default image's driver is far older
START_SECONDS = 1800  # to download the artifact, and again to load it
DEFAULT_VOLUME_GB = 30
MAX_VARIABLES, MAX_VARIABLE_BYTES = 90, 1024
MAX_CONCURRENCY = 1000
DEFAULT_INSTANCES = {"inf2": "ml.inf2.8xlarge", "trn1": "ml.trn1.2xlarge", "trn2": "ml.trn2.48xlarge"}
ENDPOINT_INSTANCES = {f"ml.{name}": each for name, each in INSTANCES.items() if name != "trn2.3xlarge"}  # EC2 only

_OLD_REGION_NAMES = {None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}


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


def artifact_sdk(artifact: Artifact) -> str:
    if artifact.manifest.chip is None:
        raise SettingsError(
            f"{artifact.folder} was compiled for the cpu target, and an endpoint runs on Neuron. "
            "Compile it with --target inf2, trn1 or trn2"
        )
    release = sdk_release(artifact.manifest.versions)
    if release is None:
        raise SettingsError(
            f"{artifact.folder} was compiled with packages of no known Neuron SDK ({', '.join(SDKS)}), so no image "
            "is sure to load it. Compile it again inside the image"
        )
    return release


def check_locally(recipe: Recipe, artifact: Artifact, region: str) -> None:
    artifact_sdk(artifact)  # raises if it is not for a known Neuron SDK
    image = EcrImage.parse(recipe.image)
    _check_instance(recipe, artifact.manifest)
    if image.region != region:
        raise SettingsError(f"the image is in {image.region}, and the endpoint in {region}. Push the image to {region}")
    if image.tag:
        _check_tags([image.tag], artifact)
    artifact.files()  # raises if one is damaged


def check_in_aws(aws: Aws, recipe: Recipe, artifact: Artifact) -> Recipe:
    """Returns the recipe with its image's digest, so that a tag that moves cannot change what scales out."""
    bucket = aws.find("s3", "get_bucket_location", Bucket=recipe.home.bucket)
    if bucket is None:
        raise SettingsError(f"there is no bucket {recipe.home.bucket}. Make one in {aws.region}")
    location = bucket.get("LocationConstraint")
    if (region := _OLD_REGION_NAMES.get(location, location)) != aws.region:
        raise SettingsError(
            f"the bucket {recipe.home.bucket} is in {region}. Use one in {aws.region}, with the endpoint"
        )
    image = EcrImage.parse(recipe.image)
    wanted = {"imageTag": image.tag} if image.tag else {"imageDigest": image.digest}
    found = aws.find(
        "ecr", "describe_images", registryId=image.account, repositoryName=image.repository, imageIds=[wanted]
    )
    if found is None:
        raise SettingsError(f"there is no image {recipe.image}. scripts/build_image.py builds and pushes one")
    details = found["imageDetails"][0]
    _check_tags(details.get("imageTags", []), artifact)
    return replace(recipe, image=f"{image.repository_uri}@{details['imageDigest']}")


def _check_instance(recipe: Recipe, manifest: Manifest) -> None:
    cores = manifest.tensor_parallel
    fitting = [
        name for name, each in ENDPOINT_INSTANCES.items() if each.chip == manifest.target and each.cores >= cores
    ]
    if recipe.instance_type not in fitting:
        raise SettingsError(
            f"{recipe.instance_type} has {recipe.instance.cores} {recipe.instance.chip} cores, and the artifact needs "
            f"{cores} of {manifest.target}. Use {' or '.join(fitting)}"
        )


def _check_tags(tags: list[str], artifact: Artifact) -> None:
    sdk = artifact_sdk(artifact)
    held = sorted({release for release in map(sdk_of_tag, tags) if release})
    if held != [sdk]:
        fault = f"holds Neuron SDK {' or '.join(held)}" if held else "has no tag like la-neuron-VERSION-sdkRELEASE"
        raise SettingsError(
            f"the image {fault}, and the artifact was compiled with SDK {sdk}. "
            "scripts/build_image.py ARTIFACT builds the image that matches"
        )
    is_first_release = any(map(reads_only_format_1, tags))
    if not is_first_release and (stale := format_fault(artifact)):
        raise SettingsError(stale)
    if is_first_release and artifact.manifest.has_current_graphs:
        raise SettingsError(
            "the image holds la-neuron 0.1, which cannot read this artifact's format. "
            "scripts/build_image.py ARTIFACT builds the image that matches"
        )
