"""The `sagemaker` command."""

import argparse

from la_neuron.artifact.store import Artifact
from la_neuron.cli.options import add_query_flags, add_settings_flags, given_query, given_settings
from la_neuron.cli.tables import printable, result_table
from la_neuron.client import Client
from la_neuron.errors import SettingsError
from la_neuron.results.result import Result
from la_neuron.sagemaker import endpoint, revisions, scaling
from la_neuron.sagemaker.aws import Aws, S3Place, checked_name
from la_neuron.sagemaker.endpoint import log_tail
from la_neuron.sagemaker.recipe import DEFAULT_INSTANCES, Recipe, artifact_sdk

ACTIONS = {
    "deploy": "upload an artifact and make an endpoint of it",
    "update": "move an endpoint to another artifact, image or instance; a failure keeps the old one",
    "rollback": "move an endpoint back to the revision before",
    "status": "show an endpoint's state, revision, autoscaling and price",
    "invoke": "find things in an image",
    "delete": "remove an endpoint, and all that deploy and update made for it",
}


def add_sagemaker_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions = {}
    for name, summary in ACTIONS.items():
        action = actions[name] = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("name", metavar="NAME", help="the endpoint's name")
        action.add_argument("--region", help="default: that of your AWS configuration")
        action.add_argument("--profile", help="an AWS profile")
        if name not in ("status", "invoke"):
            action.add_argument("--dry-run", action="store_true", help="print the calls, and change nothing")
    for name in ("deploy", "update"):
        action = actions[name]
        action.add_argument("artifact", metavar="ARTIFACT", help="what `la-neuron compile` wrote, for a Neuron target")
        action.add_argument("--image", required=name == "deploy", help="what scripts/build_image.py pushed")
        default = " or ".join(DEFAULT_INSTANCES.values()) if name == "deploy" else "as it is"
        action.add_argument("--instance", help=f"the instance type (default: {default})")
        action.add_argument(
            "--env", action="append", default=[], metavar="KEY=VALUE", help="such as LA_NEURON_DEADLINE=30"
        )
    deploy, invoke = actions["deploy"], actions["invoke"]
    deploy.add_argument("--role", required=True, help="the ARN of the role that the endpoint runs as")
    deploy.add_argument("--s3", required=True, help="s3://bucket/prefix, in the same region")
    deploy.add_argument("--async", dest="asynchronous", action="store_true", help="queue requests, through S3")
    deploy.add_argument("--min-instances", type=int, default=1, help="default 1; with --async it may be 0")
    deploy.add_argument("--max-instances", type=int, help="above the minimum, it turns autoscaling on")
    actions["status"].add_argument("--logs", action="store_true", help="also the end of the container's log")
    invoke.add_argument("image", metavar="IMAGE")
    add_query_flags(invoke)
    invoke.add_argument("--stream", action="store_true", help="print each box as it is decoded")
    invoke.add_argument("--json", action="store_true", help="print the whole result, as JSON")
    add_settings_flags(invoke)


def run_sagemaker(arguments: argparse.Namespace) -> None:
    name, dry_run = checked_name(arguments.name), getattr(arguments, "dry_run", False)
    aws = Aws(arguments.region, arguments.profile, dry_run)
    if arguments.action == "deploy":
        _deploy(aws, arguments)
    elif arguments.action == "update":
        artifact, instance = Artifact(arguments.artifact), _instance_type(arguments.instance)
        endpoint.update(aws, name, artifact, arguments.image, instance, _environment(arguments.env))
        aws.say(f"{name} is updated. To undo it: la-neuron sagemaker rollback {name}")
    elif arguments.action == "rollback":
        endpoint.rollback(aws, name)
        aws.say(f"{name} is rolled back.")
    elif arguments.action == "delete":
        endpoint.delete(aws, name)
        aws.say(f"{name} is deleted, with its models, configs and artifacts. Its logs and the image stay.")
    elif arguments.action == "status":
        _status(aws, name, arguments.logs)
    else:
        _invoke(aws, arguments)
    if dry_run:
        print("That was a dry run: nothing was changed.")


def _deploy(aws: Aws, arguments: argparse.Namespace) -> None:
    artifact, name, least = Artifact(arguments.artifact), arguments.name, arguments.min_instances
    artifact_sdk(artifact)  # first, as the cpu target has no instance to default to
    recipe = Recipe(
        name,
        arguments.role,
        arguments.image,
        _instance_type(arguments.instance) or DEFAULT_INSTANCES[artifact.manifest.target],
        S3Place.parse(arguments.s3) / name,
        max(1, least),
        arguments.asynchronous,
        _environment(arguments.env),
    )
    most = recipe.instances if arguments.max_instances is None else arguments.max_instances
    endpoint.deploy(aws, artifact, recipe, least, most)
    aws.say(
        f"{name} is in service. Try it: la-neuron sagemaker invoke {name} IMAGE --labels LABEL,LABEL\n"
        f"It bills until you run: la-neuron sagemaker delete {name}"
    )


def _instance_type(given: str | None) -> str | None:
    return given and f"ml.{given.removeprefix('ml.')}"


def _environment(pairs: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise SettingsError(f"--env takes KEY=VALUE, not {wrong[0]!r:.60}")
    return dict(pair.split("=", 1) for pair in pairs)


def _status(aws: Aws, name: str, with_logs: bool) -> None:
    state, revision = endpoint.existing(aws, name), endpoint.current_revision(aws, name)
    recipe, scaled = revision.recipe, scaling.read(aws, name)
    running = sum(variant.get("CurrentInstanceCount", 0) for variant in state.get("ProductionVariants", []))
    rows = {
        "status": f"{state['EndpointStatus']}, {'asynchronous' if recipe.asynchronous else 'real-time'}",
        "last failure": state.get("FailureReason"),
        "instances": endpoint.price(recipe, running),
        "autoscaling": f"{scaled.least} to {scaled.most} instances" if scaled else "off",
        "revision": revision.name,
        "rolls back to": revision.previous,
        "artifact": f"{revisions.place_in(revision.model)}/",
        "image": recipe.image,
        "environment": " ".join(f"{key}={value}" for key, value in recipe.environment.items()),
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
