"""A revision is a model and an endpoint config of the same name, and the artifact in S3 that they point to.

An artifact's prefix is named by its content, so what an endpoint scales out from never changes. It is always a copy
of the endpoint's own, so removing it never touches an artifact that the user keeps in S3.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from la_neuron.core.aws import Reply, S3Place
from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.manifest import MANIFEST
from la_neuron.sagemaker.artifacts import Deployable, S3Artifact, content_name, send_file
from la_neuron.sagemaker.aws import KMS_KEY_TAG, OWNER_TAG, PREVIOUS_TAG, Aws, stem_of, tag_list, unique_name
from la_neuron.sagemaker.controls import Controls, users_tags
from la_neuron.sagemaker.recipe import Recipe

ARTIFACTS = "artifacts"


def place_of(artifact: Deployable, home: S3Place) -> S3Place:
    return home / ARTIFACTS / content_name(artifact)


def place_in(model: Reply) -> S3Place:
    return S3Place.parse(model["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"])


def home_of(place: S3Place) -> S3Place:
    return S3Place(place.bucket, place.key.rpartition(f"/{ARTIFACTS}/")[0])


def is_uploaded(aws: Aws, place: S3Place) -> bool:
    return aws.find("s3", "head_object", **(place / MANIFEST).keywords) is not None


def upload(aws: Aws, artifact: Deployable, place: S3Place, encryption: Reply) -> None:
    """The manifest goes last, so a prefix that has one is whole."""
    aws.say(f"Uploading to {place}/")
    for name in progress_bar([*artifact.manifest.files, MANIFEST], "Files", not aws.dry_run):
        send_file(aws, artifact, name, place, encryption)


def remove_files(aws: Aws, place: S3Place, names: Iterable[str]) -> None:
    for name in [*names, MANIFEST]:
        aws.remove("s3", "delete_object", **(place / name).keywords)


def remove_upload(aws: Aws, place: S3Place) -> None:
    """Only what its manifest lists: anything else under the prefix is someone else's."""
    if manifest := aws.read_object(place / MANIFEST):
        remove_files(aws, place, json.loads(manifest)["files"])


def tags_of(aws: Aws, arn: str) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in aws.listed("sagemaker", "list_tags", "Tags", ResourceArn=arn)}


class NewRevision:
    """It can be discarded from any point of its making."""

    def __init__(self, aws: Aws, recipe: Recipe, artifact: Deployable, is_uploaded: bool) -> None:
        self.name = unique_name(recipe.name)
        self._aws = aws
        self._recipe = recipe
        self._artifact = artifact
        self._place = place_of(artifact, recipe.home)
        self._was_uploaded = is_uploaded  # then an earlier revision needs it

    def create(self, previous: str | None) -> None:
        aws, recipe = self._aws, self._recipe
        if not self._was_uploaded:
            upload(aws, self._artifact, self._place, recipe.controls.s3_encryption)
        model = recipe.model_request(self.name, self._place)
        aws.change("sagemaker", "create_model", **model, Tags=tag_list(recipe.tags))
        tags = recipe.tags | recipe.controls.key_as(KMS_KEY_TAG) | ({PREVIOUS_TAG: previous} if previous else {})
        config = recipe.config_request(self.name, self._artifact.manifest)
        aws.change_when_visible("sagemaker", "create_endpoint_config", **config, Tags=tag_list(tags))

    def discard(self, keep_files: bool = False) -> None:
        self._aws.remove("sagemaker", "delete_endpoint_config", EndpointConfigName=self.name)
        if not (self._was_uploaded or keep_files):
            remove_files(self._aws, self._place, self._artifact.manifest.files)
        self._aws.remove("sagemaker", "delete_model", ModelName=self.name)


@dataclass(frozen=True)
class Revision:
    config: Reply
    model: Reply
    tags: dict[str, str]

    @classmethod
    def read(cls, aws: Aws, name: str) -> "Revision":
        config = aws.call("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
        model = aws.call("sagemaker", "describe_model", ModelName=config["ProductionVariants"][0]["ModelName"])
        return cls(config, model, tags_of(aws, config["EndpointConfigArn"]))

    def artifact(self, aws: Aws) -> S3Artifact:
        return S3Artifact.read(aws, place_in(self.model))

    @property
    def name(self) -> str:
        return str(self.config["EndpointConfigName"])

    @property
    def previous(self) -> str | None:
        return self.tags.get(PREVIOUS_TAG)

    @property
    def recipe(self) -> Recipe:
        variant, container = self.config["ProductionVariants"][0], self.model["PrimaryContainer"]
        vpc = self.model.get("VpcConfig", {})
        controls = Controls(
            vpc.get("Subnets", ()),
            vpc.get("SecurityGroupIds", ()),
            self.model.get("EnableNetworkIsolation", False),
            self.tags.get(KMS_KEY_TAG),
            users_tags(self.tags),
        )
        return Recipe(
            self.tags[OWNER_TAG],
            self.model["ExecutionRoleArn"],
            container["Image"],
            variant["InstanceType"],
            home_of(place_in(self.model)),
            variant["InitialInstanceCount"],
            asynchronous=bool(self.config.get("AsyncInferenceConfig")),
            environment=container.get("Environment", {}),
            controls=controls,
        )


def remove_all(aws: Aws, endpoint: str) -> int:
    """Returns how many things it found. Each model goes after its files, so a run that is cut short can resume."""
    configs = _owned(aws, endpoint, "list_endpoint_configs", "EndpointConfig")
    for name in configs:
        aws.remove("sagemaker", "delete_endpoint_config", EndpointConfigName=name)
    models = _owned(aws, endpoint, "list_models", "Model")
    for name in models:
        remove_upload(aws, place_in(aws.call("sagemaker", "describe_model", ModelName=name)))
        aws.remove("sagemaker", "delete_model", ModelName=name)
    return len(configs) + len(models)


def _owned(aws: Aws, endpoint: str, operation: str, kind: str) -> list[str]:
    alike = aws.listed("sagemaker", operation, f"{kind}s", NameContains=stem_of(endpoint))
    return [each[f"{kind}Name"] for each in alike if tags_of(aws, each[f"{kind}Arn"]).get(OWNER_TAG) == endpoint]
