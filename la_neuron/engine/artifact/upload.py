"""Compiling into S3, which cannot swap one folder for another. A prefix has a manifest only while it is whole."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.core.errors import ArtifactError, LaNeuronError
from la_neuron.core.storage import s3
from la_neuron.core.storage.cache import S3Folder, cache_folder, cache_key
from la_neuron.core.storage.files import exclusive, failing_as, remove_folder
from la_neuron.core.validation import listed, read_json_object
from la_neuron.engine.artifact.manifest import MANIFEST, UPLOADING, is_artifact, read_manifest
from la_neuron.engine.artifact.store import Stage, staged


def build_folder(address: str) -> Path:
    """One for each address, so that a compile that failed is picked up where it stopped."""
    return cache_folder() / "compiling" / cache_key(address)


@contextmanager
def staged_for_s3(address: str) -> Iterator[Stage]:
    folder = build_folder(address)
    with exclusive(folder):
        _try_writing(address)
        with staged(folder) as stage:
            yield stage
        try:
            _upload(folder, address)
        except LaNeuronError as error:
            kept = shlex.quote(str(folder))
            raise ArtifactError(
                f"{error}. The artifact is kept on this machine. To upload it without compiling again: "
                f"la-neuron compile {kept} --reuse-graphs {kept} --out {shlex.quote(address)}"
            ) from None
        remove_folder(folder)


def _try_writing(address: str) -> None:
    """A wrong prefix or a missing permission should not come to light after an hour of compiling."""
    was_interrupted = UPLOADING in S3Folder(address).names
    _mark(address, _replaceable(address))
    if not was_interrupted:
        s3.delete(f"{address}/{UPLOADING}")


def _upload(folder: Path, address: str) -> None:
    manifest, earlier = read_manifest(folder), _replaceable(address)
    names = {MANIFEST, *manifest.files}
    if strangers := sorted(names.intersection(s3.names_under(address)) - earlier):
        raise ArtifactError(
            f"{address} has files that are not part of its artifact, and the upload would overwrite them. Move them "
            f"away: {listed(strangers)}"
        )
    print(f"Uploading {sum(file.size for file in manifest.files.values()) / 1e6:,.0f} MB to {address}", file=sys.stderr)
    _mark(address, earlier | names)
    s3.delete(f"{address}/{MANIFEST}")
    s3.upload_folder(folder, address, last=[MANIFEST])
    for name in [*sorted(earlier - names), UPLOADING]:
        s3.delete(f"{address}/{name}")


def _replaceable(address: str) -> set[str]:
    """The files of an earlier artifact, or of an interrupted upload. A prefix that holds anything else is refused."""
    remote = S3Folder(address)
    folder = remote.fetch_matching([MANIFEST, UPLOADING])
    names = set(read_json_object(folder / UPLOADING, ArtifactError)["files"]) if UPLOADING in remote.names else set()
    if is_artifact(folder):
        try:
            return names | {MANIFEST, *read_manifest(folder).files}
        except ArtifactError as error:
            raise ArtifactError(
                f"the manifest of {address} is damaged or too new, so its files are unknown. "
                "Empty that prefix, or choose another"
            ) from error
    if s3.is_object(address):
        raise ArtifactError(f"{address} is a file. Choose a new or empty prefix for the artifact")
    if not names and any(name != UPLOADING for name in s3.names_under(address)):
        raise ArtifactError(f"{address} is not empty and is not an earlier artifact. Choose a new or empty prefix")
    return names


def _mark(address: str, names: set[str]) -> None:
    with failing_as(f"write to {address}"):
        s3.put_bytes(f"{address}/{UPLOADING}", json.dumps({"files": sorted(names)}).encode())
