"""Compiles in a SageMaker Processing job on a CPU instance, and leaves the artifact in S3.

SageMaker itself moves the inputs and the output, so the job also works with no network.
"""

import os
import re
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from la_neuron.core.aws import AwsError, Reply, S3Place
from la_neuron.core.errors import CompileError, LaNeuronWarning, SettingsError
from la_neuron.core.progress import progress_bar
from la_neuron.core.storage.s3 import is_remote, s3_address
from la_neuron.core.validation import suggestion, validated
from la_neuron.engine.artifact.manifest import MANIFEST, Build
from la_neuron.engine.artifact.options import CompilerOptions, check_fits, choose_build
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.registry import holds_artifact, refuse_adapter
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.checkpoint.hub import PathLike, checked_hub_id, locate
from la_neuron.engine.checkpoint.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, open_adapter
from la_neuron.engine.checkpoint.source import CONFIG_FILES, LICENCE_NOTICE, MODEL_FILES
from la_neuron.engine.compile import check_reusable, resolve_build
from la_neuron.engine.hardware import DEFAULT_NEURON_TARGET
from la_neuron.engine.profiles import profile_text, shipped_profiles
from la_neuron.sagemaker import images
from la_neuron.sagemaker.artifacts import S3Artifact, partial_copy
from la_neuron.sagemaker.aws import JOB_TAG, Aws, checked_role, tag_list, unique_name
from la_neuron.sagemaker.controls import Controls, has_local_disks
from la_neuron.sagemaker.logs import JOB_GROUP, JobLog
from la_neuron.sagemaker.waiting import or_else, polled

DEFAULT_INSTANCE = "ml.r7i.4xlarge"  # 128 GiB of memory
DEFAULT_HOURS, MAX_HOURS = 8, 216
WORK_GB = 200  # beside the inputs: a download, the artifact and the compiler's files. An estimate
LOCAL_DISKS_GB = 75  # the smallest. SageMaker mounts them whole in place of a volume, but refuses a larger size
MAX_ARGUMENT = 256
POLL_SECONDS = 10.0
ENDED = ("Completed", "Failed", "Stopped")
BUILD_CHOICES = ("target", "buckets", "dtype", "tp", "quantize", "layers", "logit_summary", "slot_copy")

INPUTS, OUTPUT, WORK = "/opt/ml/processing/input", "/opt/ml/processing/output", ".work"
# `compile` cannot replace a mount point, and only the output's folder is sure to be on the job's volume. So the work is
# done in a folder inside it, which is gone when SageMaker uploads the rest. $0 is the output's folder.
SCRIPT = (
    f"w=$0/{WORK}; trap 'rm -rf $w' EXIT; trap 'exit 1' INT TERM; mkdir $w && cd $w || exit; "
    'HF_HOME=$w/hub TMPDIR=$w la-neuron compile --out artifact "$@" & wait $! && mv artifact/* ..'
)


@dataclass(frozen=True)
class CompileJob:
    """Where a compile runs."""

    role: str
    image: str
    instance_type: str = DEFAULT_INSTANCE
    max_hours: float = DEFAULT_HOURS
    controls: Controls = field(default_factory=Controls)

    def __post_init__(self) -> None:
        checked_role(self.role)
        if not re.fullmatch(r"ml\.[cmrt]\d[a-z-]*\.\w+", self.instance_type):
            raise SettingsError(
                f"a compile runs on a CPU instance such as {DEFAULT_INSTANCE}, not on {self.instance_type!r:.60}. "
                "--target names the chip that it compiles for"
            )
        if not 0 < self.max_hours <= MAX_HOURS:
            raise SettingsError(f"--max-hours should be above 0 and at most {MAX_HOURS} hours, not {self.max_hours}")


@dataclass(frozen=True)
class _Input:
    """A folder that SageMaker downloads for the job."""

    place: S3Place
    path: str  # in the container
    size: int = 0
    uploads: Mapping[str, Path] = field(default_factory=dict)  # by name; none if the user put it in S3


def compile_in_job(
    aws: Aws,
    checkpoint: PathLike,
    out: str,
    job: CompileJob,
    *,
    lora: PathLike | None = None,
    reuse_graphs: PathLike | None = None,
    **options: Any,
) -> str:
    """`compile_model` on SageMaker, with the same keywords. `out` is an empty s3:// prefix, and is returned.

    `checkpoint` and `lora` are each a folder, an s3:// prefix or a hub id. A dry run asks neither AWS nor the hub.
    """
    place, name = S3Place.parse(out), unique_name("la-neuron-compile")
    if not place.key:
        raise SettingsError(f"the artifact needs a prefix of its own, such as {place / 'artifact'}")
    staging = S3Place(place.bucket, f"{place.key}.{name}")
    given = {"checkpoint": checkpoint, "lora": lora, "reuse_graphs": reuse_graphs}
    sources = {key: s3_address(each) or os.fspath(each) for key, each in given.items() if each is not None}
    options = {key: value for key, value in options.items() if value is not None}
    choices = {key: options.pop(key) for key in BUILD_CHOICES if key in options}
    compiler = validated(CompilerOptions, options, SettingsError, "options")
    job = _checked(aws, job, place)
    build = _resolve_build(aws, sources, choices)
    check_fits(build)
    flags = choices | compiler.model_dump(exclude_defaults=True, exclude={"progress"}) | {"target": build.target}
    _arguments(flags)  # refuses one that is too long, before anything is downloaded
    if not is_demo_model(build.model):
        print(f"Licence: {LICENCE_NOTICE}")

    def clear_up() -> None:
        for prefix in (staging, place / WORK):
            for each in aws.objects(prefix):
                aws.remove("s3", "delete_object", **(prefix / each).keywords)

    def undo() -> str:
        if (state := _describe(aws, name)) and state["ProcessingJobStatus"] == "InProgress":
            aws.change("sagemaker", "stop_processing_job", ProcessingJobName=name)
        while (state := _describe(aws, name)) and state["ProcessingJobStatus"] not in ENDED:
            time.sleep(POLL_SECONDS)
        clear_up()
        return "No job is running, and the inputs that were uploaded for it have been removed."

    advice = (
        f"The job may still be running, and would write {place}. To end it: aws sagemaker stop-processing-job "
        f"--processing-job-name {name} --region {aws.region}\nAfterwards remove anything in {staging}/"
    )
    with tempfile.TemporaryDirectory() as folder:
        inputs = {key: each for key in sources if (each := _input(aws, key, sources[key], staging, job.controls))}
        flags |= sources | {key: each.path for key, each in inputs.items()}
        if "buckets" in flags and str(flags["buckets"]) not in shipped_profiles():
            (profile := Path(folder, "profile.toml")).write_text(profile_text(build.buckets), encoding="utf-8")
            inputs["buckets"] = _Input(staging / "buckets", f"{INPUTS}/buckets", uploads={profile.name: profile})
            flags["buckets"] = f"{INPUTS}/buckets/{profile.name}"
        request = _request(name, job, _arguments(flags), inputs, place)
        with or_else(lambda: "" if aws.dry_run else undo(), advice):
            _upload(aws, list(inputs.values()), job.controls)
            aws.change("sagemaker", "create_processing_job", **request)
            if aws.dry_run:
                return str(place)
            aws.say(f"Started {name} on {job.instance_type}. Its log follows in a few minutes; Ctrl-C stops the job")
            _follow(aws, name, job)
    try:
        clear_up()
    except AwsError as error:
        warnings.warn(
            f"the job's inputs could not be removed, so delete {staging}/ yourself: {error}",
            LaNeuronWarning,
            stacklevel=2,
        )
    S3Artifact.read(aws, place).check_sizes()
    return str(place)


def _checked(aws: Aws, job: CompileJob, out: S3Place) -> CompileJob:
    """Returns the job with its image's digest."""
    images.check_region(job.image, aws.region)
    job.controls.check_region(aws.region)
    known = aws.service_model("sagemaker").shape_for("ProcessingInstanceType").enum
    if job.instance_type not in (*known, DEFAULT_INSTANCE):
        raise SettingsError(
            f"SageMaker Processing has no instance type {job.instance_type}: {suggestion(job.instance_type, known)}"
        )
    if notice := job.controls.volume_notice(job.instance_type):
        warnings.warn(notice, LaNeuronWarning, stacklevel=3)
    if aws.dry_run:
        return job
    aws.check_bucket(out.bucket)
    if aws.objects(out):
        raise SettingsError(f"{out} is not empty. A job cannot replace an artifact safely, so choose a new prefix")
    details = images.describe(aws, job.image)
    images.check_manifest_type(job.image, details)
    if not (held := images.sdks_of(details.get("imageTags", []))):
        raise SettingsError("the image has no tag like la-neuron-VERSION-sdkRELEASE. scripts/build_image.py builds one")
    images.warn_of_driver(held[0])
    return replace(job, image=images.by_digest(job.image, details))


def _is_local(location: str) -> bool:
    return not is_remote(location) and Path(location).expanduser().exists()


def _resolve_build(aws: Aws, sources: Mapping[str, str], choices: Mapping[str, Any]) -> Build:
    """From the configs alone, so that what the job would refuse costs no instance."""
    choices = dict(choices)
    target = choices.pop("target", None)
    if aws.dry_run and (unread := [each for each in sources.values() if not _is_local(each)]):
        names = " or ".join(each if is_remote(each) else checked_hub_id(each) for each in unread)
        print(f"This dry run does not read {names}, so it checks the flags against the released model.")
        return choose_build(RELEASE, target or DEFAULT_NEURON_TARGET, **choices)
    with ExitStack() as stack:
        here: dict[str, PathLike] = dict(sources)
        for key, location in sources.items():
            if is_remote(location):
                here[key] = _configs(aws, S3Place.parse(location), stack)
        donor = Artifact(here["reuse_graphs"]) if "reuse_graphs" in here else None
        earlier = donor or (Artifact(here["checkpoint"]) if holds_artifact(here["checkpoint"]) else None)
        if holds_artifact(here["checkpoint"]):
            refuse_adapter(sources["checkpoint"], sources.get("lora"))
        elif "lora" in here and (is_remote(sources["lora"]) or _is_local(sources["lora"])):
            open_adapter(here["lora"])
        elif "lora" in here:
            locate(here["lora"], [ADAPTER_CONFIG])
        default = earlier.manifest.target if earlier and earlier.manifest.chip else DEFAULT_NEURON_TARGET
        build = resolve_build(here["checkpoint"], target or default, donor, **choices)
        if donor and donor.manifest.has_current_graphs:
            check_reusable(donor, build)
        return build


def _configs(aws: Aws, place: S3Place, stack: ExitStack) -> Path:
    aws.check_bucket(place.bucket)
    if not (objects := aws.objects(place)):
        raise SettingsError(f"there is nothing in {place}/. Give the prefix that holds the model's files")
    folder = stack.enter_context(partial_copy(aws, place, objects.keys() & {*CONFIG_FILES, ADAPTER_CONFIG, MANIFEST}))
    if ADAPTER_WEIGHTS in objects:
        (folder / ADAPTER_WEIGHTS).touch()  # only its presence is checked
    return folder


def _input(aws: Aws, key: str, location: str, staging: S3Place, controls: Controls) -> _Input | None:
    """None for a hub id that the job downloads itself. In a VPC, or isolated, it may have no way to the hub."""
    # An artifact is named after its checkpoint's folder.
    last = Path(location).expanduser().resolve().name if _is_local(location) else location.rstrip("/").split("/")[-1]
    path = f"{INPUTS}/{key}/{re.sub(r'[^A-Za-z0-9_.@-]|^[.]', '-', last)[:100]}"
    if is_remote(location):
        place = S3Place.parse(location)
        return _Input(place, path, 0 if aws.dry_run else sum(each["Size"] for each in aws.objects(place).values()))
    if not _is_local(location):
        if not (controls.network_isolation or controls.subnets):
            return None
        print(
            f"In a VPC or with network isolation the job may not reach the Hugging Face hub, so {location} is "
            "downloaded here and uploaded to S3.",
            flush=True,
        )
        if aws.dry_run:
            return _Input(staging / key, path)
    if holds_artifact(location):
        artifact = Artifact(location)
        names = [name for name in artifact.manifest.files if key == "checkpoint" or name.startswith("graphs/")]
        files = {name: artifact.file(name) for name in names} | {MANIFEST: artifact.folder / MANIFEST}
    else:  # a trainer's folder also holds the optimizer's state, which is larger than the model
        patterns = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if key == "lora" else [*MODEL_FILES, "*.safetensors"]
        folder = locate(location, patterns)
        files = {each.name: each for pattern in patterns for each in sorted(folder.glob(pattern)) if each.is_file()}
    return _Input(staging / key, path, sum(each.stat().st_size for each in files.values()), files)


def _upload(aws: Aws, inputs: list[_Input], controls: Controls) -> None:
    for each in inputs:
        if each.uploads:
            aws.say(f"Uploading to {each.place}/")
            for name, path in progress_bar(list(each.uploads.items()), "Files", not aws.dry_run):
                aws.upload(str(path), each.place / name, controls.s3_encryption)


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    """Of `la-neuron compile`."""
    arguments = []
    for key, value in flags.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments.append(value if key == "checkpoint" else f"--{flag}={value}")
        if key != "buckets" and (len(arguments[-1]) > MAX_ARGUMENT or not arguments[-1].isprintable()):
            raise SettingsError(f"a job's argument is one line of {MAX_ARGUMENT} characters at most: shorten --{flag}")
    return arguments


def _request(name: str, job: CompileJob, arguments: list[str], inputs: Mapping[str, _Input], out: S3Place) -> Reply:
    controls, gigabytes = job.controls, WORK_GB + sum(each.size for each in inputs.values()) // 10**9
    cluster = {
        "InstanceCount": 1,
        "InstanceType": job.instance_type,
        "VolumeSizeInGB": LOCAL_DISKS_GB if has_local_disks(job.instance_type) else gigabytes,
    }
    output = {"S3Uri": str(out), "LocalPath": OUTPUT, "S3UploadMode": "EndOfJob"}
    # Without the last slash, the prefix `model` would also bring `model-old`.
    downloads = [
        {
            "InputName": key,
            "S3Input": {
                "S3Uri": str(each.place / ""),
                "LocalPath": each.path,
                "S3DataType": "S3Prefix",
                "S3InputMode": "File",
            },
        }
        for key, each in inputs.items()
    ]
    request = {
        "ProcessingJobName": name,
        "RoleArn": job.role,
        "AppSpecification": {
            "ImageUri": job.image,
            "ContainerEntrypoint": ["sh", "-c", SCRIPT, OUTPUT],
            "ContainerArguments": arguments,
        },
        "ProcessingInputs": downloads,
        "ProcessingOutputConfig": {"Outputs": [{"OutputName": "artifact", "S3Output": output}]}
        | controls.key_as("KmsKeyId"),
        "ProcessingResources": {"ClusterConfig": cluster | controls.volume_key_as("VolumeKmsKeyId", job.instance_type)},
        "NetworkConfig": controls.network_request,
        "StoppingCondition": {"MaxRuntimeInSeconds": max(1, round(3600 * job.max_hours))},
        "Tags": tag_list({**controls.tags, JOB_TAG: name}),
    }
    return {key: value for key, value in request.items() if value}


def _describe(aws: Aws, name: str) -> Reply | None:
    return polled(aws, lambda: aws.find("sagemaker", "describe_processing_job", ProcessingJobName=name), POLL_SECONDS)


def _follow(aws: Aws, name: str, job: CompileJob) -> None:
    log, has_warned, state = JobLog(aws, name), False, {"ProcessingJobStatus": "InProgress"}
    while state["ProcessingJobStatus"] not in ENDED:
        state = _describe(aws, name) or state
        time.sleep(POLL_SECONDS)  # also after the end, as the last lines reach CloudWatch late
        try:
            for line in log.new_lines():
                print(f"  {line}", flush=True)
        except AwsError as error:
            if not has_warned:
                warnings.warn(f"the job goes on, but its log cannot be read: {error}", LaNeuronWarning, stacklevel=3)
            has_warned = True
    if state["ProcessingJobStatus"] == "Stopped":
        raise CompileError(f"{name} was stopped, by someone or at its limit of {job.max_hours:g} hours (--max-hours)")
    if state["ProcessingJobStatus"] == "Failed":
        raise CompileError(
            f"{name} failed. AWS's reason: {state.get('FailureReason', 'none was given')}\nIts log is in {JOB_GROUP}"
        )
