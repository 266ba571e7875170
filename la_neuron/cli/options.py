"""The flags that several commands share."""

import argparse
import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from la_neuron.client.client import Client, is_server
from la_neuron.core.errors import PromptError, SettingsError
from la_neuron.core.images.sizing import written_size
from la_neuron.core.protocol import SAGEMAKER
from la_neuron.core.queries.labels import SUFFIXES
from la_neuron.core.queries.tasks import TASKS, implied_task, with_output_type
from la_neuron.core.settings import EngineOptions, Settings
from la_neuron.core.storage.locations import is_file
from la_neuron.core.urls import without_secrets
from la_neuron.datasets.runs.ray_pool import RayPool
from la_neuron.datasets.runs.runner import LazyRunner, Runner, ServerRunner
from la_neuron.datasets.runs.server_job import RETRY_SECONDS
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.hardware import DEFAULT_TARGET, TARGETS
from la_neuron.engine.loop.accounts import TRACE

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# Each flag that gives a query, and the kind of query that it gives.
QUERY_FLAGS = {
    "labels": "labels",
    "labels_file": "labels",
    "phrase": "phrase",
    "prompt": "prompt",
    "example": "examples",
}
ALIASES = {"generation_mode": ["--mode"]}
SERVER_FLAGS = ("concurrency", "retry_seconds", "requests_s3")
COMPILER_FLAGS = [name for name in CompilerOptions.model_fields if name != "progress"]
TYPES = {"integer": int, "number": float}


class _RegionFlag(argparse.Action):
    """`--region` is a window of the image, and it is also what AWS's users type for a region such as us-east-1."""

    def __call__(self, parser: object, arguments: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        is_of_aws = hasattr(arguments, "aws_region") and value[:1].isalpha()
        setattr(arguments, "aws_region" if is_of_aws else self.dest, value)


def add_flags(parser: argparse._ActionsContainer, schema: type[BaseModel], *names: str) -> None:
    """A flag for each of the schema's fields, or for the named ones, with the field's type, description and default."""
    fields = schema.model_json_schema()["properties"]
    for name in names or fields:
        field = fields[name]
        kind, default = field.get("anyOf", [field])[0]["type"], field["default"]
        shown = "" if default in (None, "", []) else f" (default {default})"
        if kind == "boolean":
            shown = " (on by default)" if default else ""
        details = SWITCH if kind == "boolean" else {"type": TYPES.get(kind), "metavar": "N" if kind in TYPES else None}
        details = {"action": "append", "metavar": "FILE"} if kind == "array" else details
        details = {"action": _RegionFlag, "metavar": "X1,Y1,X2,Y2"} if name == "region" else details
        details = {"metavar": "TIME"} if name in ("start", "end") else details
        flags = [f"--{name.replace('_', '-')}", *ALIASES.get(name, [])]
        parser.add_argument(*flags, help=field["description"] + shown, **details)


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("settings"), Settings)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, *Settings.model_fields)


def add_query_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to find")
    group.add_argument(
        "--task",
        choices=TASKS,
        metavar="TASK",
        help=f"{', '.join(TASKS)} (default: detect for --labels, ground_multi for --phrase)",
    )
    query = group.add_mutually_exclusive_group()
    query.add_argument(
        "--labels", help="the classes to find, separated by commas; name=phrase describes a class in other words"
    )
    query.add_argument(
        "--labels-file",
        type=Path,
        metavar="FILE",
        help="read the classes from a list of names, a YOLO data.yaml or a COCO file",
    )
    query.add_argument(
        "--phrase",
        help="a description of what to find, for the tasks point, find_element and those that begin with ground_",
    )
    query.add_argument("--prompt", help="a whole prompt that you word yourself")
    query.add_argument(
        "--example",
        action="append",
        metavar="IMAGE",
        help="find things like this image, which needs a model tuned for it; may be repeated",
    )
    group.add_argument(
        "--output-type",
        choices=["box", "point"],
        help="for the task ground_gui: answer with a box (the default) or a point",
    )


def given_query(arguments: argparse.Namespace) -> tuple[str, Any]:
    """The task and its query."""
    flag, query = next(iter(given(arguments, *QUERY_FLAGS).items()), ("", None))
    if not flag and arguments.task is None:
        raise PromptError("no labels were given. Say what to find, with --labels cat,dog or --phrase 'the red car'")
    task = arguments.task or implied_task(QUERY_FLAGS[flag], arguments.output_type)
    if QUERY_FLAGS.get(flag) != TASKS[task].query:
        fitting = [f"--{each.replace('_', '-')}" for each, key in QUERY_FLAGS.items() if key == TASKS[task].query]
        raise PromptError(f"the task {task} takes {' or '.join(fitting) or 'no labels, phrase or prompt'}")
    task = with_output_type(task, arguments.output_type)
    return task, labels_or_file(arguments.labels, "--labels") if flag == "labels" else query


def labels_or_file(text: str, flag: str) -> str | Path:
    if text.lower().endswith(SUFFIXES):
        if is_file(text):
            return Path(text)
        if "," not in text:
            raise PromptError(f"{flag} {text} looks like a file, but there is none of that name")
    return text


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an artifact, a checkpoint's folder or a hub id")
    group = parser.add_argument_group("running the model")
    add_flags(group, EngineOptions, "slots", "draft_rows")
    group.add_argument("--cores", help="for a Neuron artifact: the NeuronCores to use, such as 2-3")
    add_lora_flag(group)
    group.add_argument(
        "--device", help="for a checkpoint: auto (the default: an NVIDIA card, or else the CPU), cpu, cuda:1 or another"
    )
    group.add_argument("--dtype", help="for a checkpoint: float32 or bfloat16 (default: the faster on this device)")
    group.add_argument(
        "--quantize",
        choices=["int8"],
        help="for a checkpoint: hold the matrices as int8, which saves memory, and on a CPU time too",
    )
    group.add_argument(
        "--max-patches", type=int, help="for a checkpoint: scale down images of more than this many 14×14 patches"
    )
    group.add_argument(
        "--trace", action="store_true", help="log each forward pass, with its graph, bucket, positions and tokens"
    )


def add_lora_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--lora", metavar="ADAPTER", help="for a checkpoint: merge this PEFT adapter into the weights")


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `NeuronDetector.open`."""
    return given(arguments, "slots", "draft_rows", "cores", "device", "dtype", "quantize", "max_patches", "lora")


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """For a command whose MODEL may be a server. Call it after `add_model_flags`."""
    model = next(action for action in parser._actions if action.dest == "model")
    model.help = f"{model.help}; or a server's URL, or sagemaker://NAME"
    group = parser.add_argument_group("when MODEL is a server", "A URL's API key is read from LA_NEURON_API_KEY.")
    group.add_argument(
        "--concurrency",
        type=int,
        metavar="N",
        help="how many requests to keep in flight (default: enough to fill one instance)",
    )
    group.add_argument(
        "--retry-seconds",
        type=float,
        metavar="N",
        help=f"how long to keep trying a server that is busy, or is lost during the run (default {RETRY_SECONDS})",
    )
    group.add_argument(
        "--requests-s3",
        metavar="S3",
        help="the s3:// prefix for an asynchronous endpoint's requests (default: beside its replies)",
    )
    group = parser.add_argument_group("for sagemaker://NAME and s3:// addresses")
    group.add_argument("--aws-region", help="the AWS region; --region us-east-1 means the same")
    group.add_argument("--profile", help="the AWS profile whose credentials to use")


def refuse_flags(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    if found := [name for name, value in given(arguments, *names).items() if value is not False]:
        raise SettingsError(f"--{found[0].replace('_', '-')} {reason}. Leave it out")


def open_client(arguments: argparse.Namespace) -> Client:
    here = [*model_options(arguments), "trace", "ray", "workers"]
    refuse_flags(arguments, here, f"is for a model that runs here, and {without_secrets(arguments.model)} is a server")
    _refuse_idle_aws_flags(arguments)
    options = given(arguments, *SERVER_FLAGS)
    if arguments.model.startswith(SAGEMAKER):
        options |= given(arguments, "aws_region", "profile")
    else:
        refuse_flags(arguments, ["requests_s3"], "is for sagemaker://NAME, not for a URL")
    renamed = {"region": options.pop("aws_region", None), "s3": options.pop("requests_s3", None)}
    return Client(arguments.model, **{"retry_seconds": RETRY_SECONDS, **renamed, **options})


def refuse_server_flags(arguments: argparse.Namespace) -> None:
    model = without_secrets(arguments.model)
    refuse_flags(arguments, SERVER_FLAGS, f"is for a server's URL or sagemaker://NAME, not for {model}")
    _refuse_idle_aws_flags(arguments)


def _refuse_idle_aws_flags(arguments: argparse.Namespace) -> None:
    values = [each for value in vars(arguments).values() for each in (value if isinstance(value, list) else [value])]
    if not any(isinstance(each, str) and each.startswith((SAGEMAKER, "s3://")) for each in values):
        reason = "is for a command that names sagemaker://NAME or s3:// (a manifest's addresses follow AWS_PROFILE)"
        refuse_flags(arguments, ["aws_region", "profile"], reason)


def local_runner(arguments: argparse.Namespace, stack: ExitStack) -> Runner:
    """The runner of one process, on its own model or on a server."""
    if is_server(arguments.model):
        return stack.enter_context(closing(ServerRunner(open_client(arguments))))
    refuse_server_flags(arguments)
    start_trace(arguments)
    return stack.enter_context(closing(LazyRunner(arguments.model, model_options(arguments))))


def dataset_runner(arguments: argparse.Namespace, stack: ExitStack) -> Runner:
    if given(arguments, "ray", "workers") and not is_server(arguments.model):
        refuse_server_flags(arguments)
        return RayPool(arguments.model, arguments.workers, arguments.ray, **model_options(arguments))
    return local_runner(arguments, stack)


def start_trace(arguments: argparse.Namespace) -> None:
    if arguments.trace:
        TRACE.setLevel(logging.INFO)
        TRACE.handlers = [logging.StreamHandler()]


def open_detector(arguments: argparse.Namespace) -> NeuronDetector:
    if is_server(arguments.model):
        raise SettingsError(f"this needs a model that runs here, and {without_secrets(arguments.model)} is a server")
    start_trace(arguments)
    return NeuronDetector.open(arguments.model, progress=True, **model_options(arguments))


def add_build_flags(parser: argparse.ArgumentParser, default_target: str = DEFAULT_TARGET) -> None:
    parser.add_argument(
        "--target", help=f"the hardware to compile for: {', '.join(TARGETS)} (default: {default_target})"
    )
    parser.add_argument(
        "--buckets",
        help="the bucket profile, which lists the shapes to compile: a name or a file (default: by the model)",
    )
    parser.add_argument("--dtype", help="float32 or bfloat16 (default: float32 for cpu, bfloat16 for Neuron)")
    parser.add_argument(
        "--tp",
        type=int,
        help="the tensor-parallel degree: NeuronCores that share one copy of the model (default: one chip's)",
    )
    parser.add_argument("--quantize", choices=["int8"], help="store the decoder's matrices as int8")
    parser.add_argument(
        "--layers", type=int, help="for debugging: keep only this many layers of the vision encoder and of the decoder"
    )
    parser.add_argument(
        "--logit-summary",
        **SWITCH,
        help="send the host only the logits that decoding needs, and not the whole vocabulary's (on by default)",
    )
    parser.add_argument(
        "--slot-copy",
        **SWITCH,
        help="compile the graph that copies a cached prefix between KV cache slots (on by default)",
    )


def given_build(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, "target", "buckets", "dtype", "tp", "quantize", "layers", "logit_summary", "slot_copy")


def add_reuse_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reuse-graphs",
        metavar="ARTIFACT",
        help="copy the compiled graphs of this artifact, so that only the weights are new",
    )


def add_compiler_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("the Neuron compiler"), CompilerOptions, *COMPILER_FLAGS)


def given_compiler_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, *COMPILER_FLAGS)


def image_size(text: str) -> tuple[int, int]:
    size = written_size(text)
    if size is None:
        raise argparse.ArgumentTypeError(f"a size is written like 640x480, not {text!r}")
    return size
