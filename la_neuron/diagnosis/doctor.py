"""The usual reasons why Neuron does not work, each with its fix."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from la_neuron import demo
from la_neuron.backends.neuron import machine, preflight, sdk
from la_neuron.compile import compile_model
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import Manifest
from la_neuron.compiler.memory import memory_per_core
from la_neuron.compiler.profile import Profile
from la_neuron.diagnosis.verify import verify
from la_neuron.errors import LaNeuronError
from la_neuron.hardware import CORES_PER_CHIP

OLDEST_GLIBC = (2, 35)
COMPILING_GIB = 60  # an estimate; a "64 GiB" host reports a little less
LIBRARIES = {"libnrt.so": "aws-neuronx-runtime-lib", "libnccom.so": "aws-neuronx-collectives"}
# Every family once, so that the test meets what only a device can settle: state shared between graphs, two models
# in one process, optimised layouts and the gathered head.
SELF_TEST_BUCKETS = Profile(patches=(1024,), context_rows=(128,), cache_length=(512,), slots=2, answer_tokens=128)


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str


def _finding(subject: str, fault: str | None, fine: str) -> Finding:
    return Finding("FAIL", subject, fault) if fault else Finding("ok", subject, fine)


def examine(artifact: Artifact | None, cores: object = None) -> Iterator[Finding]:
    manifest = artifact.manifest if artifact else None
    if artifact:
        yield _examine_files(artifact)
    if manifest and manifest.target == "cpu":
        needed, total = memory_per_core(manifest).total / 2**30, psutil.virtual_memory().total / 2**30
        detail = f"the artifact is for the cpu target, and needs about {needed:.1f} of this host's {total:.0f} GiB"
        yield _finding("memory", detail if needed > total else None, detail)
        return
    yield from _examine_host()
    yield from _examine_sdk(manifest)
    yield from _examine_device(manifest, cores)


def _examine_files(artifact: Artifact) -> Finding:
    try:
        return Finding("ok", "artifact", f"all {len(artifact.files())} files are as they were compiled")
    except LaNeuronError as error:
        return Finding("FAIL", "artifact", str(error))


def _examine_host() -> Iterator[Finding]:
    libc, version = platform.libc_ver()
    system = f"{platform.system()} {platform.machine()}, {libc} {version}, Python {platform.python_version()}"
    usable = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= OLDEST_GLIBC and sys.version_info < (3, 13)
    fix = "the SDK needs glibc 2.35 and Python 3.10 to 3.12. Use Ubuntu 24.04, not Amazon Linux 2023"
    yield _finding("system", None if usable else f"{system}: {fix}", system)
    memory = psutil.virtual_memory()
    detail = f"{memory.available / 2**30:.0f} of {memory.total / 2**30:.0f} GiB free"
    if memory.total < COMPILING_GIB * 2**30:
        yield Finding("note", "memory", f"{detail}. Compile the real model on a host with 64 GiB (an estimate)")
    else:
        yield Finding("ok", "memory", detail)


def _examine_sdk(manifest: Manifest | None) -> Iterator[Finding]:
    versions = sdk.installed_versions()
    if fault := sdk.installation_fault():
        yield Finding("FAIL", "SDK", f"{fault}. Run: {sdk.install_command(manifest.versions if manifest else None)}")
        return
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    if release := sdk.sdk_release(versions):
        yield Finding("ok", "SDK", f"{release}: {listed}")
    else:
        yield Finding("note", "SDK", f"{listed} are not one known release. If it fails: {sdk.install_command()}")
    if manifest:
        yield _finding("artifact's SDK", preflight.version_fault(manifest), "the same versions")
    compiler = shutil.which("neuronx-cc") or shutil.which("neuronx-cc", path=Path(sys.executable).parent)
    yield _finding(
        "compiler", None if compiler else "neuronx-cc is not on PATH. Activate its environment", str(compiler)
    )


def _examine_device(manifest: Manifest | None, cores: object) -> Iterator[Finding]:
    described = f"{machine.instance_type() or 'an unknown instance'} with {machine.core_count()} NeuronCores"
    fault = preflight.device_fault()
    if not fault and machine.chip() not in (None, "inf2", "trn1"):
        fault = f"{described}: only inf2 and trn1 are supported"
    yield _finding("device", fault or (preflight.chip_fault(manifest) if manifest else None), described)
    if fault:
        return
    yield _examine_driver()
    for library, package in LIBRARIES.items():
        found = any((machine.ROOT / "opt/aws/neuron/lib").glob(f"{library}*"))
        yield _finding(library, None if found else f"it is missing. Run: sudo apt-get install {package}", "installed")
    needed = manifest.tensor_parallel if manifest else CORES_PER_CHIP
    yield _finding("cores", preflight.cores_fault(needed, preflight.chosen_cores(cores)), f"{needed} can be taken")
    if {machine.VISIBLE_CORES, "NEURON_RT_NUM_CORES"} <= os.environ.keys():
        yield Finding("note", "cores", f"NEURON_RT_NUM_CORES is ignored, because {machine.VISIBLE_CORES} is set")


def _examine_driver() -> Finding:
    found, wanted = machine.driver_version(), sdk.DRIVERS.get(sdk.sdk_release(sdk.installed_versions()) or "")
    if found and wanted and _numbers(found) < _numbers(wanted):
        fix = "If loading fails, upgrade aws-neuronx-dkms and reload the module"
        return Finding("note", "driver", f"{found} is older than this SDK's {wanted}. {fix}")
    return Finding("ok", "driver", found or "loaded")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]


def self_test(manifest: Manifest | None, cores: object, progress: bool) -> Finding:
    """Compiles the demo model through the same calls as the real one, runs it, and compares it with the CPU."""
    degree = min(manifest.tensor_parallel, 4) if manifest else CORES_PER_CHIP  # the demo model has four heads
    target = machine.chip() or (manifest.target if manifest else "inf2")
    degree = CORES_PER_CHIP if (target, degree) == ("trn1", 4) else degree
    folder = Path(tempfile.mkdtemp(prefix="la-neuron-self-test-"))  # left, with its logs, if the test fails
    try:
        out = compile_model(demo.CHECKPOINT, folder / "demo", target, SELF_TEST_BUCKETS, tp=degree, progress=progress)
        report = verify(out, demo.CHECKPOINT, demo.sample_requests(), cores=cores, progress=progress)
    except LaNeuronError as error:
        return Finding("FAIL", "self-test", str(error))
    if report.faults:
        return Finding("FAIL", "self-test", f"{'; '.join(report.faults)}. Please report this, with {folder}")
    shutil.rmtree(folder)
    return Finding("ok", "self-test", f"the demo model ran at tp {degree}, with a box IoU of {report.box_iou:.3f}")
