"""What gets installed, and the scripts' own logic, around programs that only say what they were asked."""

import os
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement

from la_neuron.backends.neuron import sdk
from la_neuron.cli.main import COMMANDS, build_parser
from la_neuron.hardware import CHIPS
from tests.support.recorded import ROOT


@pytest.mark.parametrize(
    ("failing", "run"),
    [
        ("nothing", "doctor trial compile verify bench"),
        ("doctor", "doctor trial compile verify bench"),
        ("compile", "doctor trial compile"),
    ],
)
def test_it_goes_on_past_a_failure_and_writes_a_report(tmp_path, failing, run):
    (tmp_path / "la-neuron").write_text(f'#!/bin/sh\necho "asked $*"\n[ "$1" != {failing} ]\n')
    (tmp_path / "la-neuron").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "INSTALL": "no"}
    script = [ROOT / "scripts" / "hardware_check.sh", "weights", "--lora", "adapter", "--tp", "1"]
    status = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True).returncode
    report = (tmp_path / "hardware-check" / "report.txt").read_text()
    asked = [line.split()[1:] for line in report.splitlines() if line.startswith("asked") and "--version" not in line]
    parsed = [build_parser(list(COMMANDS)).parse_args(each) for each in asked]
    assert ["trial" if getattr(each, "compile", False) else each.command for each in parsed] == run.split()
    assert (parsed[1].tp, parsed[2].tp, parsed[2].lora) == (1, 1, "adapter")
    assert (status != 0) == (failing != "nothing") and f"Failed: {failing}" in report


def test_the_pins_are_one_release():
    lines = (ROOT / "compile" / "requirements-neuron.txt").read_text().splitlines()
    assert dict(line.split("==") for line in lines if "==" in line) == sdk.SDKS[sdk.PINNED]
    assert f"ARG SDK={sdk.PINNED}" in (ROOT / "compile" / "Dockerfile").read_text()


def test_every_way_to_install_the_sdk_keeps_transformers_below_5():
    lines = (ROOT / "compile" / "requirements-neuron.txt").read_text().splitlines()
    listed = [line for line in lines if line[:1].isalpha()]
    assert listed == shlex.split(sdk.install_command())[4:]
    ours = [Requirement(each) for each in metadata.requires("la-neuron")]
    wanted = [each for each in [*map(Requirement, listed), *ours] if each.name == "transformers"]
    allowed = [version for version in ("4.56.2", "4.57.6", "5.0.0") if all(version in r.specifier for r in wanted)]
    assert allowed == ["4.57.6"]
    assert "echo 'transformers<5' >> /opt/la-neuron/held.txt" in (ROOT / "compile" / "Dockerfile").read_text()


def test_the_install_script_asks_for_the_sdks_runtime_and_its_system_libraries(tmp_path):
    python = f'case $1 in -c) exec {sys.executable} "$@";; esac; mkdir -p "$3/bin"; cp {tmp_path}/sudo "$3/bin/pip"'
    for name, body in {"sudo": f'cat >/dev/null; echo "$*" >>{tmp_path}/asked', "curl": "", "python3": python}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = [ROOT / "scripts" / "install_neuron.sh", tmp_path / "venv"]
    subprocess.run(script, env=environment, stdin=subprocess.DEVNULL, check=True)
    *_, apt, pip = map(str.split, (tmp_path / "asked").read_text().splitlines())
    runtime = f"aws-neuronx-runtime-lib={sdk.RUNTIMES[sdk.PINNED].rsplit('.', 2)[0]}.*"
    assert {runtime, "libarchive13", "libpython{}.{}".format(*sys.version_info)} <= set(apt)
    assert pip[-2:] == [str(ROOT / "compile" / "requirements-neuron.txt"), str(ROOT)]


def test_the_workflow_runs_a_command_that_exists_when_files_that_exist_change():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "neuron-compile.yml").read_text())
    job = workflow["jobs"]["compile"]
    [command] = [line for step in job["steps"] for line in step.get("run", "").splitlines() if "la-neuron" in line]
    assert build_parser(["doctor"]).parse_args(shlex.split(command.partition(' "${flags')[0])[1:]).compile
    assert set(job["strategy"]["matrix"]["target"]) <= CHIPS.keys()
    assert all((ROOT / path.removesuffix("/**")).exists() for path in workflow[True]["push"]["paths"])  # `on` is True
