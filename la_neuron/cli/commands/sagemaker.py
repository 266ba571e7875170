"""`la-neuron sagemaker`."""

import argparse

from la_neuron.cli.options import (
    add_build_flags,
    add_compiler_flags,
    add_lora_flag,
    add_query_flags,
    add_reuse_flag,
    add_settings_flags,
    given_build,
    given_compiler_options,
    given_query,
    given_settings,
)
from la_neuron.cli.tables import printable, result_table
from la_neuron.client import Client
from la_neuron.core.aws import S3Place, checked_name
from la_neuron.core.errors import SettingsError
from la_neuron.core.results.result import Result
from la_neuron.engine.hardware import DEFAULT_NEURON_TARGET
from la_neuron.sagemaker import endpoint, images, revisions, scaling
from la_neuron.sagemaker.artifacts import artifact_sdk, open_or_assume
from la_neuron.sagemaker.aws import Aws, image_tag
from la_neuron.sagemaker.compile_job import DEFAULT_HOURS, DEFAULT_INSTANCE, CompileJob, compile_in_job
from la_neuron.sagemaker.controls import Controls
from la_neuron.sagemaker.logs import log_tail
from la_neuron.sagemaker.recipe import DEFAULT_INSTANCES, ENDPOINT_INSTANCES, Recipe

EXAMPLE_ACCOUNT = "111122223333"
ACTIONS = {
    "compile": "compile in a Processing job on a CPU instance, and leave the artifact in S3",
    "deploy": "upload an artifact and make an endpoint of it",
    "update": "move an endpoint to another artifact, image or instance; a failure keeps the old one",
    "rollback": "move an endpoint back to the revision before",
    "scale": "change the range of an endpoint's instances",
    "status": "show an endpoint's state, revision, autoscaling and price",
    "invoke": "find things in an image",
    "delete": "remove an endpoint, and all that deploy and update made for it",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions = {}
    for name, summary in ACTIONS.items():
        action = actions[name] = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.set_defaults(usage_error=action.error)
        if name != "compile":
            action.add_argument("name", metavar="NAME", help="the endpoint's name")
        # For `invoke`, --region is among the settings, and takes an AWS region there too.
        flags = ["--aws-region"] if name == "invoke" else ["--aws-region", "--region"]
        action.add_argument(*flags, metavar="REGION", help="the AWS region (default: that of your AWS configuration)")
        action.add_argument("--profile", help="the AWS profile whose credentials to use")
        if name not in ("status", "invoke"):
            action.add_argument("--dry-run", action="store_true", help="print the calls to AWS, and change nothing")
    for name in ("deploy", "update"):
        action = actions[name]
        action.add_argument(
            "artifact",
            metavar="ARTIFACT",
            help="an artifact that was compiled for Neuron, as a folder or an s3:// prefix",
        )
        action.add_argument("--image", help="the URI of the container image that scripts/build_image.py pushed to ECR")
        default = (
            ", ".join(DEFAULT_INSTANCES.values()) + ", by the artifact's chip" if name == "deploy" else "unchanged"
        )
        action.add_argument("--instance", help=f"the instance type (default: {default})")
        action.add_argument(
            "--env",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="set a variable of the server, such as LA_NEURON_DEADLINE=30; may be repeated",
        )
    deploy, invoke = actions["deploy"], actions["invoke"]
    deploy.add_argument("--role", help="the ARN of the role that the endpoint runs as")
    deploy.add_argument("--s3", help="the s3://bucket/prefix to upload the artifact to, in the same region")
    deploy.add_argument(
        "--async",
        dest="asynchronous",
        action="store_true",
        help="make an asynchronous endpoint, which queues requests in S3 and can scale to zero",
    )
    deploy.add_argument(
        "--min-instances", type=int, default=1, help="the fewest instances (default 1); with --async it may be 0"
    )
    deploy.add_argument(
        "--max-instances", type=int, help="the most instances; a number above the minimum turns autoscaling on"
    )
    _add_control_flags(deploy)
    _add_compile_flags(actions["compile"])
    actions["scale"].add_argument(
        "--min-instances", type=int, help="the fewest instances (default: unchanged); 0 needs an asynchronous endpoint"
    )
    actions["scale"].add_argument("--max-instances", type=int, help="the most instances (default: unchanged)")
    actions["status"].add_argument("--logs", action="store_true", help="also print the end of the container's log")
    invoke.add_argument("image", metavar="IMAGE", help="the image file to send")
    add_query_flags(invoke)
    invoke.add_argument("--stream", action="store_true", help="print each box as it is decoded")
    invoke.add_argument("--json", action="store_true", help="print the whole result, as JSON")
    add_settings_flags(invoke)


def _add_compile_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a hub id, an s3:// prefix, a folder or an artifact")
    parser.add_argument("--out", required=True, help="s3://bucket/prefix for the artifact: empty, in the same region")
    parser.add_argument("--image", help="the URI of the container image that scripts/build_image.py pushed to ECR")
    parser.add_argument("--role", help="the ARN of the role that the job runs as")
    parser.add_argument("--instance", default=DEFAULT_INSTANCE, help=f"a CPU instance (default {DEFAULT_INSTANCE})")
    parser.add_argument(
        "--max-hours",
        type=float,
        default=DEFAULT_HOURS,
        help=f"stop the job after this many hours (default {DEFAULT_HOURS})",
    )
    add_build_flags(parser, DEFAULT_NEURON_TARGET)
    add_lora_flag(parser)
    add_reuse_flag(parser)
    add_compiler_flags(parser)
    _add_control_flags(parser)


def _add_control_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what your account may demand")
    for flag, summary in {
        "--subnets": "run in these subnets of a VPC",
        "--security-groups": "the security groups to use in that VPC",
    }.items():
        group.add_argument(flag, action="extend", type=_ids, default=[], metavar="ID,ID", help=summary)
    group.add_argument("--network-isolation", action="store_true", help="give the container no network")
    group.add_argument("--kms-key", metavar="KEY", help="encrypt the volume, and what is written to S3, with this key")
    group.add_argument(
        "--tag",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="put this tag on everything that is made; may be repeated",
    )


def _ids(text: str) -> list[str]:
    return [each.strip() for each in text.split(",")]


def run(arguments: argparse.Namespace) -> None:
    name = "" if arguments.action == "compile" else checked_name(arguments.name)
    dry_run = getattr(arguments, "dry_run", False)
    aws = Aws(arguments.aws_region, arguments.profile, dry_run)
    if arguments.action == "compile":
        _compile(aws, arguments)
    elif arguments.action == "deploy":
        _deploy(aws, arguments)
    elif arguments.action == "update":
        instance, environment = _instance_type(arguments.instance), _pairs("--env", arguments.env)
        endpoint.update(aws, name, arguments.artifact, arguments.image, instance, environment)
        aws.say(f"{name} is updated. To undo it: la-neuron sagemaker rollback {name}")
    elif arguments.action == "rollback":
        endpoint.rollback(aws, name)
        aws.say(f"{name} is rolled back.")
    elif arguments.action == "scale":
        least, most = endpoint.scale(aws, name, arguments.min_instances, arguments.max_instances)
        aws.say(f"{name} now scales from {least} to {most} instances. Reaching that range can take minutes.")
    elif arguments.action == "delete":
        endpoint.delete(aws, name)
        aws.say(f"{name} is deleted, with its models, configs and artifacts. Its logs and the image stay.")
    elif arguments.action == "status":
        _status(aws, name, arguments.logs)
    else:
        _invoke(aws, arguments)
    if dry_run:
        print("That was a dry run: nothing was changed.")


def _require(aws: Aws, arguments: argparse.Namespace, *flags: str) -> None:
    """A dry run takes examples in place of those that are missing."""
    missing = [flag for flag in flags if getattr(arguments, flag) is None]
    spelt = ", ".join(f"--{flag}" for flag in missing)
    if missing and not aws.dry_run:
        arguments.usage_error(f"the following arguments are required: {spelt}")
    if missing:
        print(f"This dry run uses examples for {spelt}.")
    examples = {"role": f"arn:aws:iam::{EXAMPLE_ACCOUNT}:role/la-neuron-endpoint", "s3": "s3://my-bucket/la-neuron"}
    vars(arguments).update({flag: examples.get(flag) for flag in missing})


def _image(aws: Aws, given: str | None, sdk: str) -> str:
    example = f"{EXAMPLE_ACCOUNT}.dkr.ecr.{aws.region}.amazonaws.com/la-neuron:{image_tag(sdk)}"
    return example if given is None else given


def _controls(arguments: argparse.Namespace) -> Controls:
    tags = _pairs("--tag", arguments.tag)
    return Controls(arguments.subnets, arguments.security_groups, arguments.network_isolation, arguments.kms_key, tags)


def _compile(aws: Aws, arguments: argparse.Namespace) -> None:
    _require(aws, arguments, "image", "role")
    image, instance = _image(aws, arguments.image, images.likely_sdk(None)), _instance_type(arguments.instance)
    job = CompileJob(arguments.role, image, instance or DEFAULT_INSTANCE, arguments.max_hours, _controls(arguments))
    options = given_build(arguments) | given_compiler_options(arguments)
    options |= {"lora": arguments.lora, "reuse_graphs": arguments.reuse_graphs}
    out = compile_in_job(aws, arguments.checkpoint, arguments.out, job, **options)
    aws.say(f"Wrote {out}. Deploy it: la-neuron sagemaker deploy NAME {out} --image {image} --role ROLE --s3 PREFIX")


def _deploy(aws: Aws, arguments: argparse.Namespace) -> None:
    _require(aws, arguments, "image", "role", "s3")
    name, least, instance = arguments.name, arguments.min_instances, _instance_type(arguments.instance)
    target = ENDPOINT_INSTANCES[instance].chip if instance in ENDPOINT_INSTANCES else DEFAULT_NEURON_TARGET
    artifact = open_or_assume(aws, arguments.artifact, target, images.likely_sdk(arguments.image))
    sdk = artifact_sdk(artifact)  # first, as the cpu target has no instance to default to
    recipe = Recipe(
        name,
        arguments.role,
        _image(aws, arguments.image, sdk),
        instance or DEFAULT_INSTANCES[artifact.manifest.target],
        S3Place.parse(arguments.s3) / name,
        max(1, least),
        arguments.asynchronous,
        _pairs("--env", arguments.env),
        _controls(arguments),
    )
    most = recipe.instances if arguments.max_instances is None else arguments.max_instances
    endpoint.deploy(aws, artifact, recipe, least, most)
    aws.say(
        f"{name} is in service. Try it: la-neuron sagemaker invoke {name} IMAGE --labels LABEL,LABEL\n"
        f"It bills until you run: la-neuron sagemaker delete {name}"
    )


def _instance_type(given: str | None) -> str | None:
    return given and f"ml.{given.removeprefix('ml.')}"


def _pairs(flag: str, pairs: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise SettingsError(f"{flag} takes KEY=VALUE, not {wrong[0]!r:.60}")
    return dict(pair.split("=", 1) for pair in pairs)


def _status(aws: Aws, name: str, with_logs: bool) -> None:
    state, revision = endpoint.existing(aws, name), endpoint.current_revision(aws, name)
    recipe, scaled = revision.recipe, scaling.target_of(aws, name)
    controls = recipe.controls
    running = sum(variant.get("CurrentInstanceCount", 0) for variant in state.get("ProductionVariants", []))
    rows = {
        "status": f"{state['EndpointStatus']}, {'asynchronous' if recipe.asynchronous else 'real-time'}",
        "last failure": state.get("FailureReason"),
        "instances": endpoint.price(recipe, running),
        "autoscaling": f"{scaled['MinCapacity']} to {scaled['MaxCapacity']} instances" if scaled else "off",
        "revision": revision.name,
        "rolls back to": revision.previous,
        "artifact": f"{revisions.place_in(revision.model)}/",
        "image": recipe.image,
        "environment": " ".join(f"{key}={value}" for key, value in recipe.environment.items()),
        "VPC": " ".join([*controls.subnets, *controls.security_groups]),
        "network": "isolated" if controls.network_isolation else None,
        "KMS key": controls.kms_key,
        "tags": " ".join(f"{key}={value}" for key, value in controls.tags.items()),
    }
    print("\n".join(f"{title:<14}{printable(text)}" for title, text in rows.items() if text))
    if with_logs:
        print(log_tail(aws, name))


def _invoke(aws: Aws, arguments: argparse.Namespace) -> None:
    task, query = given_query(arguments)
    recipe = endpoint.current_revision(aws, arguments.name).recipe
    requests = str(recipe.home / "requests") if recipe.asynchronous else None
    client = Client(arguments.name, region=aws.region, profile=arguments.profile, s3=requests)
    call = (arguments.image, query, task)
    settings = given_settings(arguments)
    for event in client.stream(*call, **settings) if arguments.stream else [client.run(*call, **settings)]:
        if isinstance(event, Result):
            print(event.to_json() if arguments.json else result_table(event))
        elif not arguments.json:
            print(printable(event.label), *(f"{at:.0f}" for at in event.coordinates), flush=True)
