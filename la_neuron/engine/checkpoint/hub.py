"""Finds a model's files: in a folder, in S3, or on the Hugging Face hub, whose refusals it words."""

import errno
import os
import re
from pathlib import Path

from la_neuron.core.errors import CheckpointError, LaNeuronError, require_engine
from la_neuron.core.storage.cache import S3Folder
from la_neuron.core.storage.s3 import is_object, s3_address
from la_neuron.core.urls import without_secrets

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def checked_hub_id(location: PathLike) -> str:
    """For a location that is neither on this machine nor in S3."""
    if not isinstance(location, str) or not _HUB_ID.fullmatch(location):
        shown = without_secrets(str(location))
        raise CheckpointError(f"there is no folder {shown}. Give a model's folder, or a hub id such as org/name")
    return location


def locate(location: PathLike, patterns: list[str], beside: Path | None = None) -> Path:
    """The folder itself, or a local copy of a prefix's or a repository's top-level files that match the patterns.

    `beside` is what an earlier call returned. The files then come from the same commit or listing, whatever has moved.
    """
    if address := s3_address(location):
        return (S3Folder.cached_in(beside) if beside else model_in_s3(address, CheckpointError)).fetch_matching(
            patterns
        )
    path = Path(location).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{location} is a file. Give the folder that holds the model")
    location = checked_hub_id(location)

    require_engine()
    from huggingface_hub import snapshot_download

    repository, _, revision = location.partition("@")
    if beside and _COMMIT.fullmatch(beside.name):  # the hub's cache names a snapshot by its commit
        revision = beside.name
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
    except Exception as cause:  # the hub's errors share no base, and differ between its versions
        raise CheckpointError(_refusal(cause, location, repository, revision or "main")) from None


def model_in_s3(address: str, error: type[LaNeuronError]) -> S3Folder:
    remote = S3Folder(address)
    if remote.names:
        return remote
    if is_object(address):
        raise error(f"{address} is a file. Give the prefix that holds the model's files, unpacked")
    raise error(f"there are no files directly under {address}/. Give the prefix that holds the model's files")


def _refusal(cause: Exception, location: str, repository: str, revision: str) -> str:
    from huggingface_hub import constants, errors

    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{repository} is a gated repository. Ask for access at {constants.ENDPOINT}/{repository}, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}. After the @, name one of its branches, tags or commits"
    # Xet, which downloads the weights, passes on only the system's words.
    if any(os.strerror(code) in str(cause) for code in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"the disk is full, so {repository} cannot be downloaded to {constants.HF_HUB_CACHE}. "
            "Make room there, or set HF_HUB_CACHE to a folder on a larger disk"
        )
    reason = str(cause).strip().partition("\n")[0]
    return f"there is no folder {location}, and the Hugging Face hub did not give a model of that name: {reason}"
