"""Builds compile/Dockerfile on the Neuron SDK that compiled an artifact, pushes it to your ECR, and prints its URI."""

import argparse
import base64
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from la_neuron.core.errors import LaNeuronError
from la_neuron.engine.backends.neuron.sdk import PINNED, SDKS
from la_neuron.sagemaker.artifacts import artifact_sdk, open_artifact
from la_neuron.sagemaker.aws import Aws, image_tag, unique_suffix
from la_neuron.sagemaker.images import FOR_EC2

ROOT = Path(__file__).resolve().parents[1]


def docker(*arguments: str, secret: str | None = None) -> None:
    """Docker's output goes to standard error, so that the URI is all that `$(...)` captures."""
    print("+ docker", shlex.join(arguments), file=sys.stderr, flush=True)
    if status := subprocess.run(["docker", *arguments], input=secret, text=True, stdout=2).returncode:
        raise LaNeuronError(f"docker {arguments[0]} failed with status {status}. Its own message is above")


def build_and_push(aws: Aws, sdk: str, repository: str, base: str | None = None, driver: str | None = None) -> str:
    if shutil.which("docker") is None:
        raise LaNeuronError("there is no docker on the PATH. Install Docker, or build on a machine that has it")
    if subprocess.run(["docker", "buildx", "version"], capture_output=True).returncode:
        raise LaNeuronError("docker has no buildx. Install that plugin: its package is docker-buildx in apt and brew")
    found = aws.find("ecr", "describe_repositories", repositoryNames=[repository])
    made = (
        found["repositories"][0]
        if found
        else aws.call("ecr", "create_repository", repositoryName=repository)["repository"]
    )
    # A tag that moved would leave an endpoint's image untagged, for a lifecycle rule to expire.
    image = f"{made['repositoryUri']}:{image_tag(sdk)}-{unique_suffix()}{FOR_EC2 if driver else ''}"
    token = aws.call("ecr", "get_authorization_token")["authorizationData"][0]["authorizationToken"]
    user, _, password = base64.b64decode(token).decode().partition(":")
    docker("login", f"--username={user}", "--password-stdin", image.partition("/")[0], secret=password)
    # SageMaker takes one image with Docker's media types. BuildKit defaults to OCI's, and attestations make an index.
    options = ["--platform=linux/amd64", "--provenance=false", "--sbom=false", f"--build-arg=SDK={sdk}"]
    options += [f"--build-arg={name}={value}" for name, value in (("BASE", base), ("DRIVER", driver)) if value]
    output = f"--output=type=image,name={image},oci-mediatypes=false,push=true"
    docker("buildx", "build", *options, output, f"--file={ROOT / 'compile' / 'Dockerfile'}", str(ROOT))
    return image


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("artifact", metavar="ARTIFACT", nargs="?", help="build on its SDK; it may be in S3")
    source.add_argument("--sdk", choices=SDKS, default=PINNED, help=f"or on this release (default {PINNED})")
    parser.add_argument("--base", help="in place of AWS's image of that SDK: the same by digest, or your own copy")
    parser.add_argument("--driver", help="for EC2: the version of the hosts' Neuron driver, which decides the runtime")
    parser.add_argument("--repository", default="la-neuron", help="in ECR; made if it is missing (default la-neuron)")
    parser.add_argument("--region", help="the endpoint's (default: that of your AWS configuration)")
    parser.add_argument("--profile", help="an AWS profile")
    arguments = parser.parse_args(argv)
    try:
        aws = Aws(arguments.region, arguments.profile)
        sdk = artifact_sdk(open_artifact(aws, arguments.artifact)) if arguments.artifact else arguments.sdk
        print(build_and_push(aws, sdk, arguments.repository, arguments.base, arguments.driver))
    except LaNeuronError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
