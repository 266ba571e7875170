"""What can be checked of the image without a Docker engine."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from la_neuron.backends.neuron.sdk import PINNED, SDKS
from tests.serving.account import NEWER_IMAGE, neuron_artifact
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


def test_the_script_builds_on_the_artifacts_sdk_and_pushes(account, tmp_path, monkeypatch, capsys):
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n[ "$1" != login ] || cat > {tmp_path}/password\n')
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    main = runpy.run_path(str(ROOT / "scripts" / "build_image.py"))["main"]
    assert main([str(neuron_artifact(tmp_path / "artifact", sdk="2.31.1")), "--repository", "new"]) == 0
    image, (build, login, push) = (
        NEWER_IMAGE.replace("/la-neuron", "/new"),
        (tmp_path / "calls").read_text().splitlines(),
    )
    assert capsys.readouterr().out == f"{image}\n" and push == f"push {image}"
    assert f"--build-arg=SDK=2.31.1 --tag={image}" in build
    assert (tmp_path / "password").read_text() not in login
