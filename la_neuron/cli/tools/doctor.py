"""The usual reasons why Neuron does not work, each with its fix."""

import ctypes
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from la_neuron import demo
from la_neuron.cli.tools.verify import verify
from la_neuron.core.errors import LaNeuronError, PassError
from la_neuron.engine.artifact.manifest import Manifest
from la_neuron.engine.artifact.options import memory_per_core
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron import device, sdk
from la_neuron.engine.backends.neuron.pairing import PACKAGES, Pairing, series
from la_neuron.engine.backends.registry import load_compiled
from la_neuron.engine.compile import compile_model, resolve_build
from la_neuron.engine.hardware import CHIPS, DEFAULT_NEURON_TARGET, TARGETS
from la_neuron.engine.profiles import Profile

OLDEST_GLIBC = (2, 35)
COMPILING_GIB = 60  # an estimate; a "64 GiB" host reports a little less
COMPILER_LIBRARY = "libarchive.so.13"
# Every family once, so that the test meets what only a device can settle: state shared between graphs, two models
# in one process, optimised layouts and the gathered summary.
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
    if manifest and manifest.chip is None:
        needed, total = memory_per_core(manifest).total / 2**30, psutil.virtual_memory().total / 2**30
        detail = f"the artifact is for the cpu target, and needs about {needed:.1f} of this host's {total:.0f} GiB"
        yield _finding("memory", detail if needed > total else None, detail)
        return
    if artifact and (stale := device.format_fault(artifact)):
        yield Finding("FAIL", "format", stale)
    yield from examine_compiling(target_here(manifest), manifest)
    yield from _examine_device(manifest, cores)


def target_here(manifest: Manifest | None) -> str:
    """The artifact's if it is for Neuron, and otherwise this machine's chip."""
    known = (manifest.target if manifest else None, device.family())
    return next((target for target in known if target and target in CHIPS), DEFAULT_NEURON_TARGET)


def examine_compiling(target: str, manifest: Manifest | None = None) -> Iterator[Finding]:
    """What a host needs even if it has no device."""
    yield from _examine_host()
    yield from _examine_sdk(target, manifest)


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


def _examine_sdk(target: str, manifest: Manifest | None) -> Iterator[Finding]:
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
        yield _finding("artifact's SDK", device.version_fault(manifest), "the same versions")
    yield _finding("SDK import", sdk.import_fault(target), "neuronx-distributed imports")
    compiler = shutil.which("neuronx-cc") or shutil.which("neuronx-cc", path=Path(sys.executable).parent)
    yield _finding(
        "compiler", None if compiler else "neuronx-cc is not on PATH. Activate its environment", str(compiler)
    )
    try:
        ctypes.CDLL(COMPILER_LIBRARY)
    except OSError:
        yield Finding("note", "compiler", f"it may need {COMPILER_LIBRARY}. Run: sudo apt-get install libarchive13")


def _examine_device(manifest: Manifest | None, cores: object) -> Iterator[Finding]:
    target = target_here(manifest)
    chip, fault = CHIPS[target], device.device_fault()
    described = (
        f"{device.instance_type() or 'an unknown instance'} with {chip.cores * device.device_count()} NeuronCores"
    )
    if not fault and device.family() not in (None, *CHIPS):
        fault = f"{device.instance_type()} is not supported. The targets are {', '.join(CHIPS)}"
    yield _finding("device", fault or device.chip_fault(target), described)
    if fault:
        return
    pairing = device.pairing()
    yield _examine_driver(pairing)
    for library, package in PACKAGES.items():
        found = any((device.ROOT / device.LIBRARIES).glob(f"{library}*"))
        yield _finding(library, None if found else f"{package} is missing. {pairing.cure()}", "installed")
    yield _examine_runtime(pairing)
    needed = manifest.tensor_parallel if manifest else chip.cores
    fault = device.cores_fault(chip, needed, device.chosen_cores(cores))
    yield _finding("cores", fault, f"{needed} can be taken")
    if {device.VISIBLE_CORES, "NEURON_RT_NUM_CORES"} <= os.environ.keys():
        yield Finding("note", "cores", f"NEURON_RT_NUM_CORES is ignored, because {device.VISIBLE_CORES} is set")


def _examine_driver(pairing: Pairing) -> Finding:
    wanted = sdk.DRIVERS.get(pairing.sdk or "")
    if pairing.driver and series(pairing.driver) < series(wanted):
        fix = "If loading fails, upgrade aws-neuronx-dkms, reboot, and run scripts/install_neuron.sh for its runtime"
        return Finding("note", "driver", f"{pairing.driver} is older than this SDK's {wanted}. {fix}")
    return Finding("ok", "driver", pairing.driver or "loaded")


def _examine_runtime(pairing: Pairing) -> Finding:
    if pairing.runtime is None:
        return Finding("note", "runtime", "libnrt.so.1 does not load, or does not tell its version")
    mode = "with" if device.runtime_has_async_mode() else "without"
    return _finding(
        "runtime", pairing.start_fault() or pairing.sdk_fault(), f"{pairing.runtime}, {mode} asynchronous mode"
    )


def self_test(manifest: Manifest | None, cores: object, progress: bool) -> Finding:
    """Compiles the demo model through the same calls as the real one, runs it, and compares it with the CPU."""
    target = target_here(manifest)
    most = min(manifest.tensor_parallel if manifest else CHIPS[target].cores, 4)  # the demo model has four heads
    degree = max(each for each in TARGETS[target].degrees if each <= most)
    folder = Path(tempfile.mkdtemp(prefix="la-neuron-self-test-"))  # left, with its logs, if the test fails
    try:
        device.claim_cores(resolve_build(demo.CHECKPOINT, target, tp=degree), cores)  # before the SDK is imported
        out = compile_model(demo.CHECKPOINT, folder / "demo", target, SELF_TEST_BUCKETS, tp=degree, progress=progress)
        report = verify(out, demo.CHECKPOINT, cores=cores, progress=progress)
        faults = report.faults or _late_error_faults(Path(out), cores)
    except LaNeuronError as error:
        return Finding("FAIL", "self-test", str(error))
    if faults:
        return Finding("FAIL", "self-test", f"{'; '.join(faults)}. Please report this, with {folder}")
    shutil.rmtree(folder)
    return Finding("ok", "self-test", f"the demo model ran at tp {degree}, with a box IoU of {report.box_iou:.3f}")


def _late_error_faults(artifact: Path, cores: object) -> list[str]:
    """Run asynchronously, the device may report a pass's error late, and the wrong request would then fail."""
    from la_neuron.engine.backends.tensors import example_inputs

    backend = load_compiled(artifact, cores, progress=False)
    graph = backend.plan.prefill(1, 0)
    inputs = example_inputs(graph, backend.source.config, backend.plan.cache)

    def fails(features: float) -> bool:
        image = {"features": np.full_like(inputs["features"], features), "is_image": np.ones_like(inputs["is_image"])}
        try:
            return not np.isfinite(backend.decode(graph, inputs | image).fetch_logits(0)).all()
        except PassError:
            return True
        finally:
            backend.clear_cache()

    if fails(np.nan) and not fails(1.0):
        return []
    return [
        "the device did not report a NaN in the pass that caused it, so the wrong request could fail. Set "
        f"{device.IN_FLIGHT}=0, and try again"
    ]
