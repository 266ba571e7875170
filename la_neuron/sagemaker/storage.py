"""An artifact in S3. Its prefix is named by its content, so what an endpoint scales out from never changes."""

import hashlib
import json
from collections.abc import Iterable

from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import MANIFEST
from la_neuron.progress import progress_bar
from la_neuron.sagemaker.aws import Aws, Reply
from la_neuron.sagemaker.names import S3Place

ARTIFACTS = "artifacts"


def place_of(artifact: Artifact, home: S3Place) -> S3Place:
    """The manifest holds every other file's hash."""
    return home / ARTIFACTS / hashlib.sha256((artifact.folder / MANIFEST).read_bytes()).hexdigest()[:24]


def place_in(model: Reply) -> S3Place:
    return S3Place.parse(model["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"])


def home_of(place: S3Place) -> S3Place:
    return S3Place(place.bucket, place.key.rpartition(f"/{ARTIFACTS}/")[0])


def is_uploaded(aws: Aws, place: S3Place) -> bool:
    return aws.find("s3", "head_object", **(place / MANIFEST).keywords) is not None


def upload(aws: Aws, artifact: Artifact, place: S3Place) -> None:
    """The manifest goes last, so a prefix that has one is whole."""
    aws.say(f"Uploading to {place}/")
    for name in progress_bar([*artifact.manifest.files, MANIFEST], "Files", not aws.dry_run):
        aws.change("s3", "upload_file", Filename=str(artifact.folder / name), **(place / name).keywords)


def remove_files(aws: Aws, place: S3Place, names: Iterable[str]) -> None:
    for name in [*names, MANIFEST]:
        aws.remove("s3", "delete_object", **(place / name).keywords)


def remove_upload(aws: Aws, place: S3Place) -> None:
    """Only what its manifest lists: anything else under the prefix is someone else's."""
    if manifest := aws.read_object(place / MANIFEST):
        remove_files(aws, place, json.loads(manifest)["files"])
