"""Builds compile/Dockerfile on the Neuron SDK that compiled an artifact, pushes it to your ECR, and prints its URI."""

import argparse
import base64
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from la_neuron.artifact.store import Artifact
from la_neuron.backends.neuron.sdk import PINNED, SDKS
from la_neuron.errors import LaNeuronError
from la_neuron.sagemaker.aws import Aws, image_tag
from la_neuron.sagemaker.recipe import artifact_sdk

ROOT = Path(__file__).resolve().parents[1]


def docker(*arguments: str, secret: str | None = None) -> None:
    """Docker's output goes to standard error, so that the URI is all that `$(...)` captures."""
    print("+ docker", shlex.join(arguments), file=sys.stderr, flush=True)
    if status := subprocess.run(["docker", *arguments], input=secret, text=True, stdout=2).returncode:
        raise LaNeuronError(f"docker {arguments[0]} failed with status {status}. Its own message is above")


def build_and_push(aws: Aws, sdk: str, repository: str) -> str:
    if shutil.which("docker") is None:
        raise LaNeuronError("there is no docker on the PATH. Install Docker, or build on a machine that has it")
    found = aws.find("ecr", "describe_repositories", repositoryNames=[repository])
    made = (
        found["repositories"][0]
        if found
        else aws.call("ecr", "create_repository", repositoryName=repository)["repository"]
    )
    image = f"{made['repositoryUri']}:{image_tag(sdk)}"
    # An attestation would make the image an index of several, where SageMaker expects one.
    options = ["--platform=linux/amd64", "--provenance=false", f"--build-arg=SDK={sdk}", f"--tag={image}"]
    docker("build", *options, f"--file={ROOT / 'compile' / 'Dockerfile'}", str(ROOT))
    token = aws.call("ecr", "get_authorization_token")["authorizationData"][0]["authorizationToken"]
    user, _, password = base64.b64decode(token).decode().partition(":")
    docker("login", f"--username={user}", "--password-stdin", image.partition("/")[0], secret=password)
    docker("push", image)
    return image


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("artifact", metavar="ARTIFACT", nargs="?", help="build on the SDK that compiled this")
    source.add_argument("--sdk", choices=SDKS, default=PINNED, help=f"or on this release (default {PINNED})")
    parser.add_argument("--repository", default="la-neuron", help="in ECR; made if it is missing (default la-neuron)")
    parser.add_argument("--region", help="the endpoint's (default: that of your AWS configuration)")
    parser.add_argument("--profile", help="an AWS profile")
    arguments = parser.parse_args(argv)
    try:
        sdk = artifact_sdk(Artifact(arguments.artifact)) if arguments.artifact else arguments.sdk
        print(build_and_push(Aws(arguments.region, arguments.profile), sdk, arguments.repository))
    except LaNeuronError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
