"""What is refused before anything is created: an endpoint takes minutes to fail, and bills meanwhile."""

from dataclasses import replace

from la_neuron.backends.neuron.preflight import format_fault
from la_neuron.backends.neuron.sdk import SDKS, sdk_release
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import Manifest
from la_neuron.errors import SettingsError
from la_neuron.sagemaker.aws import Aws
from la_neuron.sagemaker.names import EcrImage, reads_only_format_1, sdk_of_tag
from la_neuron.sagemaker.recipe import ENDPOINT_INSTANCES, Recipe

_OLD_REGION_NAMES = {None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}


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
