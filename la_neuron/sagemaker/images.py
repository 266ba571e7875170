"""The container image in ECR: whether SageMaker takes it, and whether it can load an artifact."""

import warnings

from la_neuron.core.aws import Reply
from la_neuron.core.errors import LaNeuronWarning, SettingsError
from la_neuron.engine.artifact.manifest import FORMAT_VERSION, OLDEST_GRAPHS
from la_neuron.engine.backends.neuron.pairing import Pairing
from la_neuron.engine.backends.neuron.sdk import PINNED, RUNTIMES, SDKS
from la_neuron.sagemaker.artifacts import Deployable, artifact_sdk
from la_neuron.sagemaker.aws import Aws, EcrImage, sdk_of_tag

DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
NEWEST_FORMATS = {"la-neuron-0.1.": 1, "la-neuron-0.2.": 2}  # that earlier releases read, by their images' tags
FOR_EC2 = "-ec2"  # ends the tag of an image whose runtime was chosen for another driver
HOST_DRIVER = "2.19"  # of SageMaker's only Neuron AMI, as documented


def check_region(uri: str, region: str) -> None:
    if (found := EcrImage.parse(uri).region) != region:
        raise SettingsError(f"the image is in {found}, but SageMaker will run in {region}. Push the image to {region}")


def describe(aws: Aws, uri: str) -> Reply:
    image = EcrImage.parse(uri)
    wanted = {"imageTag": image.tag} if image.tag else {"imageDigest": image.digest}
    found = aws.find(
        "ecr", "describe_images", registryId=image.account, repositoryName=image.repository, imageIds=[wanted]
    )
    if found is None:
        raise SettingsError(f"there is no image {uri}. scripts/build_image.py builds and pushes one")
    return found["imageDetails"][0]


def by_digest(uri: str, details: Reply) -> str:
    """So that a tag that moves cannot change what runs."""
    return f"{EcrImage.parse(uri).repository_uri}@{details['imageDigest']}"


def check_manifest_type(uri: str, details: Reply) -> None:
    if (kind := details.get("imageManifestMediaType")) != DOCKER_MANIFEST:
        raise SettingsError(
            f"the image {uri} has a manifest of type {kind}, and SageMaker takes only Docker's schema 2. "
            "Build it with scripts/build_image.py, or with buildx and oci-mediatypes=false"
        )


def sdks_of(tags: list[str]) -> list[str]:
    return sorted({release for release in map(sdk_of_tag, tags) if release})


def likely_sdk(uri: str | None) -> str:
    """Without asking ECR."""
    release = sdk_of_tag(EcrImage.parse(uri).tag or "") if uri else None
    return release if release and release in SDKS else PINNED


def check_tags(tags: list[str], artifact: Deployable) -> None:
    if tags and all(tag.endswith(FOR_EC2) for tag in tags):
        raise SettingsError(
            "the image was built with --driver, for EC2, and its runtime may not start on SageMaker's hosts. "
            "Build one without that flag"
        )
    earlier = [newest for start, newest in NEWEST_FORMATS.items() if any(tag.startswith(start) for tag in tags)]
    check_loads(sdks_of(tags), min(earlier, default=FORMAT_VERSION), artifact)


def check_loads(held: list[str], newest_format: int, artifact: Deployable) -> None:
    """`held` is the SDK that the image holds, and `newest_format` the last that it reads, as far as is known."""
    sdk = artifact_sdk(artifact)
    if held != [sdk]:
        fault = f"holds Neuron SDK {' or '.join(held)}" if held else "has no tag like la-neuron-VERSION-sdkRELEASE"
        raise SettingsError(
            f"the image {fault}, and the artifact was compiled with SDK {sdk}. "
            "scripts/build_image.py ARTIFACT builds the image that matches"
        )
    if artifact.manifest.format_version < OLDEST_GRAPHS:
        raise SettingsError(
            f"{artifact.folder} has graphs of format {artifact.manifest.format_version}, which la-neuron no longer "
            "runs. Migrate it, which needs no checkpoint: `la-neuron compile ARTIFACT --out NEW`"
        )
    if artifact.manifest.format_version > newest_format:
        raise SettingsError(
            "the image holds an earlier la-neuron, which cannot read this artifact's format. "
            "scripts/build_image.py ARTIFACT builds the image that matches"
        )


def warn_of_driver(sdk: str) -> None:
    """It is no refusal, because the AMI may be newer than documented."""
    if not Pairing(HOST_DRIVER, RUNTIMES.get(sdk), sdk).starts:
        warnings.warn(
            f"Neuron SDK {sdk} has runtime {RUNTIMES[sdk]}, which may not start on the driver of SageMaker's hosts, "
            f"{HOST_DRIVER}. SDK {PINNED} is the safer choice for an endpoint",
            LaNeuronWarning,
            stacklevel=2,
        )
