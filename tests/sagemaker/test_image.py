"""What can be checked of the image without a Docker engine."""

import json
import os
import runpy
import subprocess
import sys
from importlib.metadata import metadata

import pytest

from la_neuron import SettingsError
from la_neuron.engine.backends.neuron.sdk import PINNED, SDKS
from la_neuron.sagemaker.artifacts import open_or_assume
from la_neuron.sagemaker.aws import Aws, sdk_of_tag
from la_neuron.sagemaker.images import check_tags
from tests.support.account import NEWER_IMAGE, neuron_artifact
from tests.support.recorded import ROOT

PATH = os.pathsep.join([sys.exec_prefix + "/bin", os.environ["PATH"]])
DOCKERFILE = (ROOT / "compile" / "Dockerfile").read_text().replace("\\\n", "")


def instructions(kind):
    return [line.removeprefix(f"{kind} ") for line in DOCKERFILE.splitlines() if line.startswith(f"{kind} ")]


def test_the_entry_point_takes_sagemakers_one_argument():
    [entry_point] = map(json.loads, instructions("ENTRYPOINT"))  # a shell form would drop the argument, and SIGTERM
    ran = subprocess.run([*entry_point, "serve"], env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    assert "there is no /opt/ml/model" in ran.stderr


@pytest.mark.parametrize(("held", "status"), [(PINNED, 0), ("2.31.1", 1)])
def test_the_build_stops_on_a_base_with_another_sdk(tmp_path, held, status):
    defaults = dict(each.split("=", 1) for each in instructions("ARG") if "=" in each)
    for name, version in SDKS[held].items():
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}+abc123\n")
    environment = os.environ | {"SDK": defaults["SDK"], "PYTHONPATH": str(tmp_path), "PATH": PATH}
    ran = subprocess.run(instructions("RUN")[-1], shell=True, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, f"does not hold Neuron SDK {PINNED}" in ran.stderr) == (status, bool(status))


def test_pip_adds_the_extras_and_holds_the_sdks_packages(tmp_path):
    """pip's steps, with a `python` whose pip only lists and echoes."""
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ "$1" != -c ] || exec {sys.executable} "$@"\n'
        '[ "$3" = list ] && printf "boto3==2\\nbotocore==1\\nneuronx-cc==2+a\\ntorch==3\\n" || echo "$@"\n'
    )
    python.chmod(0o755)
    steps = " && ".join(instructions("RUN")[1:-1]).replace("/opt/la-neuron", str(tmp_path))
    environment = os.environ | {"SDK": "2.31.1", "PATH": f"{tmp_path}{os.pathsep}{PATH}"}
    ran = subprocess.run(steps, shell=True, env=environment, cwd=ROOT, capture_output=True, text=True, check=True)
    ours, pinned = ran.stdout.splitlines()
    assert (tmp_path / "held.txt").read_text().split() == ["neuronx-cc==2+a", "torch==3", "transformers<5"]
    extras = set(ours.rstrip("]").rpartition("[")[2].split(","))
    assert (
        {"serve", "s3", "ray", "parquet", "sagemaker"} <= extras <= set(metadata("la-neuron").get_all("Provides-Extra"))
    )
    assert f"--requirement {tmp_path}/held.txt" in ours
    assert "--no-deps" in pinned and pinned.endswith(f" libneuronxla=={SDKS['2.31.1']['libneuronxla']} nki==0.5.0")


def test_an_image_for_a_driver_gets_its_runtime(tmp_path):
    for name, body in {"apt-get": 'echo "$*"', "sudo": 'exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    [step] = [each.replace("/opt/la-neuron", str(ROOT)) for each in instructions("RUN") if "$DRIVER" in each]
    environment = os.environ | {"DRIVER": "2.30.2.0", "PATH": f"{tmp_path}{os.pathsep}{PATH}"}
    ran = subprocess.run(step, shell=True, env=environment, capture_output=True, text=True, check=True)
    assert "install --yes aws-neuronx-runtime-lib=2.34.*" in ran.stdout
    typo = subprocess.run(step, shell=True, env=environment | {"DRIVER": "v2.30"}, capture_output=True, text=True)
    assert typo.returncode == 1 and "written like" in typo.stderr and "install" not in typo.stdout
    assert "!scripts/install_runtime.sh" in (ROOT / ".dockerignore").read_text().split()


def test_the_image_has_the_programs_that_rays_launcher_runs():
    assert {"openssh-client", "rsync"} <= set(instructions("RUN")[0].split())


@pytest.fixture
def build(account, tmp_path, monkeypatch):
    """The script, with a `docker` that records its calls."""
    docker = tmp_path / "docker"
    docker.write_text(
        f'#!/bin/sh\n[ "$2" != version ] || exit ${{NO_BUILDX:-0}}\necho "$@" >> {tmp_path}/calls\n'
        f'[ "$1" != login ] || cat > {tmp_path}/password\n'
    )
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return runpy.run_path(str(ROOT / "scripts" / "build_image.py"))["main"]


def test_the_script_pushes_dockers_media_types_under_a_new_tag(build, account, tmp_path, capsys):
    artifact = neuron_artifact(tmp_path / "artifact", sdk="2.31.1")
    assert build([str(artifact), "--repository", "new"]) == 0
    assert (
        build(
            [
                account.put_folder(artifact, "v1"),
                "--repository",
                "new",
                "--base",
                "mirror@sha256:1",
                "--driver",
                "2.30.2.0",
            ]
        )
        == 0
    )
    (first, second), calls = capsys.readouterr().out.split(), (tmp_path / "calls").read_text().splitlines()
    assert first != second and first.startswith(NEWER_IMAGE.replace("/la-neuron", "/new"))
    assert sdk_of_tag(first.split(":")[1]) == sdk_of_tag(second.split(":")[1]) == "2.31.1"
    assert calls[0].startswith("login") and (tmp_path / "password").read_text() not in calls[0]
    needed = {"buildx", "--provenance=false", "--sbom=false", "--build-arg=SDK=2.31.1"}
    assert needed | {f"--output=type=image,name={first},oci-mediatypes=false,push=true"} <= set(calls[1].split())
    assert "--build-arg=BASE=mirror@sha256:1 --build-arg=DRIVER=2.30.2.0" in calls[3]
    check_tags([first.split(":")[1]], deployable := open_or_assume(Aws(), str(artifact), "inf2", "2.31.1"))
    with pytest.raises(SettingsError, match="built with --driver"):
        check_tags([second.split(":")[1]], deployable)


def test_a_docker_without_buildx_is_named(build, account, monkeypatch, capsys):
    monkeypatch.setenv("NO_BUILDX", "1")
    assert (build([]), account.changes) == (1, []) and "no buildx" in capsys.readouterr().err
