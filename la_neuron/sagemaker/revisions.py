"""A revision is a model and an endpoint config of the same name, and the artifact that they point to."""

import secrets
import time
from dataclasses import dataclass

from la_neuron.compiler.artifact import Artifact
from la_neuron.sagemaker import storage
from la_neuron.sagemaker.aws import Aws, Reply
from la_neuron.sagemaker.names import OWNER_TAG, PREVIOUS_TAG, owner_tags
from la_neuron.sagemaker.recipe import Recipe

STEM_LENGTH = 42  # what a name's 63 characters leave beside the time and four random digits


def _stem(endpoint: str) -> str:
    return endpoint[:STEM_LENGTH].rstrip("-")


def tags_of(aws: Aws, arn: str) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in aws.listed("sagemaker", "list_tags", "Tags", ResourceArn=arn)}


class NewRevision:
    """It can be discarded from any point of its making."""

    def __init__(self, aws: Aws, recipe: Recipe, artifact: Artifact, is_uploaded: bool) -> None:
        self.name = f"{_stem(recipe.name)}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        self._aws = aws
        self._recipe = recipe
        self._artifact = artifact
        self._place = storage.place_of(artifact, recipe.home)
        self._was_uploaded = is_uploaded  # then an earlier revision needs it

    def create(self, previous: str | None) -> None:
        aws, tags = self._aws, owner_tags(self._recipe.name)
        if not self._was_uploaded:
            storage.upload(aws, self._artifact, self._place)
        aws.change("sagemaker", "create_model", **self._recipe.model_request(self.name, self._place), Tags=tags)
        tags = [*tags, {"Key": PREVIOUS_TAG, "Value": previous}] if previous else tags
        config = self._recipe.config_request(self.name, self._artifact.manifest)
        aws.change("sagemaker", "create_endpoint_config", **config, Tags=tags)

    def discard(self, keep_files: bool = False) -> None:
        self._aws.remove("sagemaker", "delete_endpoint_config", EndpointConfigName=self.name)
        if not (self._was_uploaded or keep_files):
            storage.remove_files(self._aws, self._place, self._artifact.manifest.files)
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

    @property
    def name(self) -> str:
        return str(self.config["EndpointConfigName"])

    @property
    def previous(self) -> str | None:
        return self.tags.get(PREVIOUS_TAG)

    @property
    def recipe(self) -> Recipe:
        variant, container = self.config["ProductionVariants"][0], self.model["PrimaryContainer"]
        return Recipe(
            self.tags[OWNER_TAG],
            self.model["ExecutionRoleArn"],
            container["Image"],
            variant["InstanceType"],
            storage.home_of(storage.place_in(self.model)),
            variant["InitialInstanceCount"],
            asynchronous=bool(self.config.get("AsyncInferenceConfig")),
            environment=container.get("Environment", {}),
        )


def remove_all(aws: Aws, endpoint: str) -> int:
    """Returns how many things it found. Each model goes after its files, so a run that is cut short can resume."""
    configs = _owned(aws, endpoint, "list_endpoint_configs", "EndpointConfig")
    for name in configs:
        aws.remove("sagemaker", "delete_endpoint_config", EndpointConfigName=name)
    models = _owned(aws, endpoint, "list_models", "Model")
    for name in models:
        storage.remove_upload(aws, storage.place_in(aws.call("sagemaker", "describe_model", ModelName=name)))
        aws.remove("sagemaker", "delete_model", ModelName=name)
    return len(configs) + len(models)


def _owned(aws: Aws, endpoint: str, operation: str, kind: str) -> list[str]:
    alike = aws.listed("sagemaker", operation, f"{kind}s", NameContains=_stem(endpoint))
    return [each[f"{kind}Name"] for each in alike if tags_of(aws, each[f"{kind}Arn"]).get(OWNER_TAG) == endpoint]
