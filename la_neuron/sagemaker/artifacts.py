"""The artifact that is deployed: on this machine, in S3, or in a dry run not compiled yet."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from la_neuron.core.aws import AwsError, Reply, S3Place
from la_neuron.core.errors import ArtifactError, LaNeuronError, SettingsError
from la_neuron.core.storage.s3 import is_remote, s3_address
from la_neuron.engine.artifact.manifest import MANIFEST, Manifest, SourceRecord, read_manifest
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron.sdk import SDKS, sdk_release
from la_neuron.engine.checkpoint.config import RELEASE, RELEASE_NAME
from la_neuron.engine.checkpoint.source import PathLike
from la_neuron.sagemaker.aws import Aws


@dataclass(frozen=True)
class S3Artifact:
    """Only its manifest is downloaded. Its files' sizes are checked here, and their hashes by the container."""

    folder: S3Place
    manifest: Manifest
    manifest_bytes: bytes
    objects: dict[str, Reply]  # as they were listed, by name

    @classmethod
    def read(cls, aws: Aws, place: S3Place) -> "S3Artifact":
        objects = aws.objects(place)
        if MANIFEST not in objects:
            raise ArtifactError(
                f"{place} has no {MANIFEST}. Give the s3:// prefix that `la-neuron compile` wrote the artifact to"
            )
        with partial_copy(aws, place, [MANIFEST]) as folder:
            return cls(place, read_manifest(folder), (folder / MANIFEST).read_bytes(), objects)

    def check_sizes(self) -> None:
        for name, record in self.manifest.files.items():
            if (size := self.objects.get(name, {}).get("Size")) != record.size:
                fault = "is missing" if size is None else f"has {size} bytes, not {record.size}"
                raise ArtifactError(f"the artifact {self.folder} is damaged: {name} {fault}. Copy or compile it again")


@dataclass(frozen=True)
class AssumedArtifact:
    """What a dry run takes in place of one that does not exist yet."""

    folder: str
    manifest: Manifest


Deployable = Artifact | S3Artifact | AssumedArtifact


def open_artifact(aws: Aws, location: PathLike) -> Artifact | S3Artifact:
    address = s3_address(location)
    return S3Artifact.read(aws, S3Place.parse(address)) if address else Artifact(location)


def open_or_assume(aws: Aws, location: Deployable | PathLike, target: str, sdk: str) -> Deployable:
    """A dry run that finds nothing there assumes the release, compiled with the defaults for `target` on `sdk`."""
    if isinstance(location, Artifact) and is_remote(location.location):
        location = location.location  # checking its files would download them
    if not isinstance(location, str | os.PathLike):
        return location
    location = s3_address(location) or os.fspath(location)
    if not (aws.dry_run and (reason := _why_unread(aws, location))):
        return open_artifact(aws, location)
    print(f"This dry run assumes {RELEASE_NAME} compiled for {target} with SDK {sdk}, because {reason}.")
    source = SourceRecord(name=RELEASE_NAME, fingerprint="")
    manifest = Manifest(**dict(choose_build(RELEASE, target)), versions=SDKS[sdk], source=source, files={})
    return AssumedArtifact(location, manifest)


def _why_unread(aws: Aws, location: str) -> str | None:
    try:
        exists = aws.objects(S3Place.parse(location)) if is_remote(location) else Path(location).expanduser().exists()
    except AwsError as error:
        return f"{location} cannot be read: {error}"
    return None if exists else f"{location} does not exist yet"


@contextmanager
def partial_copy(aws: Aws, place: S3Place, names: Iterable[str]) -> Iterator[Path]:
    """A temporary folder with those of the small files that exist. An error names the place, and not the folder."""
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if (data := aws.read_object(place / name)) is not None:
                Path(folder, name).write_bytes(data)
        try:
            yield Path(folder)
        except LaNeuronError as error:
            error.args = (str(error).replace(folder, str(place)),)
            raise


def artifact_sdk(artifact: Deployable) -> str:
    if artifact.manifest.chip is None:
        raise SettingsError(
            f"{artifact.folder} was compiled for the cpu target, and an endpoint runs on Neuron. "
            "Compile it with --target inf2, trn1 or trn2"
        )
    release = sdk_release(artifact.manifest.versions)
    if release is None:
        raise SettingsError(
            f"{artifact.folder} was compiled with package versions that match no known Neuron SDK "
            f"({', '.join(SDKS)}), so the container image may not load it. Compile it again inside that image"
        )
    return release


def check_files(artifact: Deployable) -> None:
    if isinstance(artifact, Artifact):
        artifact.files()  # raises if one is damaged
    elif isinstance(artifact, S3Artifact):
        artifact.check_sizes()


def content_name(artifact: Deployable) -> str:
    """The manifest holds every other file's hash."""
    if isinstance(artifact, AssumedArtifact):
        return "HASH"
    data = artifact.manifest_bytes if isinstance(artifact, S3Artifact) else (artifact.folder / MANIFEST).read_bytes()
    return hashlib.sha256(data).hexdigest()[:24]


def send_file(aws: Aws, artifact: Deployable, name: str, place: S3Place, encryption: Reply) -> None:
    """S3 copies its own objects, so their bytes do not pass through this machine."""
    if isinstance(artifact, S3Artifact):
        # An artifact that is replaced meanwhile fails the copy. Copying an object's tags would need more permissions.
        extra = encryption | {"CopySourceIfMatch": artifact.objects[name]["ETag"], "TaggingDirective": "REPLACE"}
        source = (artifact.folder / name).keywords
        aws.change("s3", "copy", CopySource=source, **(place / name).keywords, ExtraArgs=extra)
    else:
        aws.upload(f"{artifact.folder}/{name}", place / name, encryption)
