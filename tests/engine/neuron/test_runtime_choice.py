"""Drivers and runtimes: which pairs `doctor` and loading take, and what the installer makes of each."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from la_neuron import DeviceError, NeuronDetector
from la_neuron.engine.backends.neuron import sdk
from la_neuron.engine.backends.neuron.pairing import Pairing
from tests.support.recorded import ROOT

NEWEST = "aws-neuronx-runtime-lib aws-neuronx-collectives"


def pinned(series):
    return f"'aws-neuronx-runtime-lib={series}.*' 'aws-neuronx-collectives={series}.*'"


@pytest.mark.parametrize(
    ("driver", "runtime", "cure"),
    [
        ("2.19.64.0", "2.30.51.0", None),  # SageMaker
        ("2.26.10.0", "2.30.51.0", None),
        ("2.26.10.0", "2.31.24.0", None),
        ("2.27.4.0", "2.32.31.0", None),
        ("2.28.0.0", "2.30.51.0", None),
        ("2.29.0.0", "2.33.10.0", None),
        ("2.32.6.0", "2.36.1.0", None),
        (None, "2.34.10.0", None),
        ("2.29.0.0", "2.32.31.0", pinned("2.33")),
        ("2.30.2.0", "2.30.51.0", pinned("2.34")),
        ("2.32.6.0", "2.30.51.0", NEWEST),
        ("2.26.10.0", "2.32.31.0", f"--allow-downgrades {pinned('2.30')}"),
        ("2.19.64.0", "2.33.10.0", f"--allow-downgrades {pinned('2.30')}"),
    ],
)
def test_a_pair_that_cannot_start_fails_in_doctor_and_at_load(
    host, inf2_artifact, monkeypatch, cli, driver, runtime, cure
):
    monkeypatch.setattr(sdk, "import_fault", lambda target: None)
    monkeypatch.setattr("la_neuron.engine.backends.neuron.runtime.NeuronBackend._start", lambda *_: lambda output: None)
    host.install_runtime(driver, runtime)
    status, out, _ = cli("doctor", "--no-self-test")
    if cure is None:
        assert status == 0 and f"ok    runtime         {runtime}" in out and "apt-get install aws" not in out
        NeuronDetector(inf2_artifact).close()
        return
    with pytest.raises(DeviceError) as refusal:
        NeuronDetector(inf2_artifact)
    assert f"runtime {runtime} does not start on this host's driver, {driver}" in str(refusal.value)
    assert f"apt-get install {cure}. For a container, build its image with --build-arg DRIVER={driver}" in out
    assert status == 1 and f"FAIL  runtime         {refusal.value}" in out


@pytest.mark.parametrize(
    ("driver", "runtime", "cure"),
    [
        ("2.28.0.0", "2.32.31.0", f"older than this SDK's 2.33.10.0.*{re.escape(pinned('2.33'))}"),
        ("2.26.5.0", "2.30.51.0", "older than this SDK's.*Use SDK 2.28.0"),
        ("2.19.64.0", "2.33.10.0", "does not start.*Use SDK 2.28.0"),
    ],
)
def test_the_later_sdk_needs_a_later_runtime(host, monkeypatch, cli, driver, runtime, cure):
    monkeypatch.setattr(sdk, "import_fault", lambda target: None)
    host.install(sdk.SDKS["2.31.1"])
    host.install_runtime(driver, runtime)
    assert re.search(f"FAIL  runtime .*{cure}", cli("doctor", "--no-self-test")[1])


@pytest.mark.parametrize("release", sdk.SDKS)
def test_every_cure_works_and_no_working_runtime_is_downgraded(release):
    for driver in (None, *(f"2.{minor}.1.0" for minor in range(19, 34))):
        for runtime in (None, *(f"2.{minor}.1.0" for minor in range(26, 38))):
            before = Pairing(driver, runtime, release)
            if (arguments := before.apt_arguments()) is None:
                assert release == "2.31.1" and driver < "2.27"
                continue
            chosen = arguments[-1].partition("=")[2].removesuffix(".*") or "2.37"
            after = Pairing(driver, f"{chosen}.1.0", release)
            assert after.starts and not after.sdk_fault()
            if runtime and before.starts:
                assert "--allow-downgrades" not in arguments and after.runtime >= runtime
                assert before.sdk_fault() or after.runtime == runtime


def test_a_runtime_that_does_not_start_is_not_blamed_on_busy_cores_alone():
    with pytest.raises(DeviceError, match="does not suit the driver"), sdk.on_device("loading"):
        raise RuntimeError("The PyTorch Neuron Runtime could not be initialized")


@pytest.mark.parametrize(
    ("release", "loaded", "runtime", "installs"),
    [
        ("2.28.0", None, None, NEWEST),  # a new instance, which gets the newest driver
        ("2.28.0", "2.30.2.0", "2.34.10.0", pinned("2.34")),  # AWS's own image
        ("2.31.1", "2.29.0.0", None, pinned("2.33")),
        ("2.31.1", "2.26.5.0", "2.30.51.0", None),
    ],
)
def test_the_installer_chooses_the_runtime_by_the_driver(host, tmp_path, release, loaded, runtime, installs):
    host.install(sdk.SDKS[release])
    host.install_runtime(loaded, runtime)
    record = f'echo "$*" >>{tmp_path}/asked'
    programs = {
        "sudo": 'case $1 in tee) /bin/cat >/dev/null;; *) exec "$@";; esac',
        "apt-get": record,
        "pip": record,
        "curl": "",
        "cat": f'exec /bin/cat "{host.root}$1"',
        "dpkg-query": "echo 2.32.6.0",
        "python": f'PYTHONPATH={host.for_children()["PYTHONPATH"]} exec {sys.executable} "$@"',
        "python3": f'[ $1 != -c ] || exec {sys.executable} "$@"; mkdir "$3"; ln -s {tmp_path} "$3/bin"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SDK": release}
    script = [ROOT / "scripts" / "install_neuron.sh", tmp_path / "venv"]
    ran = subprocess.run(script, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    _, system, pip, *rest = map(str.split, (tmp_path / "asked").read_text().splitlines())
    assert {"libarchive13", "libpython{}.{}".format(*sys.version_info)} <= set(system)
    assert ("aws-neuronx-dkms" in system) == (loaded is None) and "--allow-downgrades" not in system
    assert sdk.SDKS[release]["neuronx-cc"] in (ROOT / pip[-2]).read_text() and pip[-1] == str(ROOT)
    assert rest == ([["install", "--yes", *shlex.split(installs)]] if installs else [])
    assert (ran.returncode, "Use SDK 2.28.0" in ran.stderr) == ((0, False) if installs else (1, True))
