"""The script's own logic, around a `la-neuron` that only says what it was asked."""

import os
import subprocess

import pytest

from la_neuron.backends.neuron import sdk
from la_neuron.cli.main import COMMANDS, build_parser
from tests.support.recorded import ROOT


@pytest.mark.parametrize(
    ("failing", "run"),
    [
        ("nothing", "doctor compile verify bench"),
        ("doctor", "doctor compile verify bench"),
        ("compile", "doctor compile"),
    ],
)
def test_it_goes_on_past_a_failure_and_writes_a_report(tmp_path, failing, run):
    (tmp_path / "la-neuron").write_text(f'#!/bin/sh\necho "asked $*"\n[ "$1" != {failing} ]\n')
    (tmp_path / "la-neuron").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "INSTALL": "no"}
    script = [ROOT / "scripts" / "hardware_check.sh", "weights", "--tp", "1"]
    status = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True).returncode
    report = (tmp_path / "hardware-check" / "report.txt").read_text()
    asked = [line.split()[1:] for line in report.splitlines() if line.startswith("asked") and "--version" not in line]
    assert [build_parser(list(COMMANDS)).parse_args(each).command for each in asked] == run.split()
    assert (status != 0) == (failing != "nothing") and f"Failed: {failing}." in report


def test_the_pins_are_one_release():
    lines = (ROOT / "compile" / "requirements-neuron.txt").read_text().splitlines()
    assert dict(line.split("==") for line in lines if "==" in line) == sdk.SDKS[sdk.PINNED]
    assert f"ARG SDK={sdk.PINNED}" in (ROOT / "compile" / "Dockerfile").read_text()
