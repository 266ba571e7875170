"""This machine's Neuron devices, and the checks of SDK, chip, runtime and cores that come before any weight is read.

Nothing here imports the SDK or starts its runtime. `doctor` shows the same checks.
"""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from la_neuron.core.errors import DeviceError, SettingsError
from la_neuron.engine.artifact.manifest import Build, Manifest
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron import sdk
from la_neuron.engine.backends.neuron.pairing import Pairing, series
from la_neuron.engine.hardware import CHIPS, Chip

ROOT = Path("/")
VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
LIBRARIES = "opt/aws/neuron/lib"
LISTING_SECONDS = 30

IN_FLIGHT = "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS"
ASYNC_SETTINGS = {IN_FLIGHT: "2", "NEURON_RT_IO_RING_CACHE_SIZE": "2"}  # as AWS's own ports set them
ASYNC_REMOVED_IN = (2, 33)  # of the runtime. AWS's notes say both this and 2.34

_claimed: list[list[int] | int] = []  # the runtime takes its cores once, and holds them until the process ends


def _read(path: str) -> str | None:
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return None


def device_count() -> int:
    return sum(path.name[6:].isdigit() for path in (ROOT / "dev").glob("neuron*"))


def instance_type() -> str | None:
    return _read("sys/devices/virtual/dmi/id/product_name")


def family() -> str | None:
    """A Neuron family such as `inf2`, or None where the machine does not say, as in some containers."""
    found = re.match(r"(inf|trn)\d+", instance_type() or "")
    return found[0] if found else None


def driver_is_loaded() -> bool:
    return bool(re.search(r"\bneuron$", _read("proc/devices") or "", re.MULTILINE))


def driver_version() -> str | None:
    return _read("sys/module/neuron/version")


def runtime_version() -> str | None:
    """Asks the runtime's library, which need not be started for that. None if it cannot be loaded."""
    version = (ctypes.c_uint64 * 28)()  # nrt_version_t: four numbers, then 192 bytes of text
    try:
        library = ctypes.CDLL(str(ROOT / LIBRARIES / "libnrt.so.1"))
        status = library.nrt_get_version(version, ctypes.c_size_t(ctypes.sizeof(version)))
    except (OSError, AttributeError):
        return None
    return None if status else ".".join(map(str, version[:4]))


def pairing(driver: str | None = None) -> Pairing:
    """This machine's, or with another driver than the one that is loaded."""
    return Pairing(driver or driver_version(), runtime_version(), sdk.sdk_release(sdk.installed_versions()))


def parse_cores(cores: object) -> list[int]:
    """From the runtime's own spelling, such as `2-3` or `0,1`, or from numbers."""
    text = ",".join(map(str, cores)) if isinstance(cores, list | tuple | range) else str(cores)
    numbers: set[int] = set()
    for entry in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", entry)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise SettingsError(f"NeuronCores are named like 2-3 or 0,1, not {text!r:.40}")
        numbers.update(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return sorted(numbers)


def visible_cores(chip: Chip) -> list[int]:
    """The cores that this process may use."""
    named = os.environ.get(VISIBLE_CORES)
    return parse_cores(named) if named else list(range(chip.cores * device_count()))


def busy_cores(chip: Chip, whole_chips: bool = True) -> dict[int, int]:
    """The cores that other processes hold, each with that process's id. Empty where neuron-ls cannot tell.

    With `whole_chips`, a process that does not name its cores is taken to hold its whole chip.
    """
    program = shutil.which("neuron-ls") or shutil.which("neuron-ls", path=ROOT / "opt/aws/neuron/bin")
    if program is None:
        return {}
    try:
        listing = subprocess.run([program, "--json-output"], capture_output=True, check=True, timeout=LISTING_SECONDS)
        busy: dict[int, int] = {}
        for index, device in enumerate(json.loads(listing.stdout)):
            on_chip = range(index * chip.cores, (index + 1) * chip.cores) if whole_chips else ()
            for process in device.get("neuron_processes") or []:
                if process["pid"] != os.getpid() and "neuron-ls" not in process.get("command", ""):  # it lists itself
                    busy |= dict.fromkeys(process.get("neuroncore_ids") or on_chip, process["pid"])
        return busy
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def format_fault(artifact: Artifact) -> str | None:
    if artifact.manifest.has_runnable_graphs:
        return None
    return (
        f"{artifact.location} has graphs of format {artifact.manifest.format_version}, which this release no longer "
        f"runs on Neuron. Migrate it, which needs no checkpoint: "
        f"`la-neuron compile {shlex.quote(artifact.location)} --out NEW`"
    )


def version_fault(manifest: Manifest) -> str | None:
    installed = sdk.installed_versions()
    differing = [name for name in sdk.PACKAGES if installed.get(name) != manifest.versions.get(name)]
    if not differing:
        return None
    sides = ", ".join(f"{name} {manifest.versions.get(name)} (here: {installed.get(name)})" for name in differing)
    return (
        f"the artifact was compiled with {sides}, and graphs do not carry over between SDK versions. Rebuild it with "
        f"`la-neuron compile ARTIFACT --out NEW --target {manifest.target}`, "
        f"or run: {sdk.install_command(manifest.versions)}"
    )


def device_fault() -> str | None:
    if device_count():
        return None
    if driver_is_loaded():
        return "the Neuron driver is loaded, but there is no /dev/neuron0. In a container, pass --device=/dev/neuron0"
    if family():
        return (
            f"this {instance_type()} has no Neuron driver loaded. scripts/install_neuron.sh installs the kernel's "
            "headers, aws-neuronx-dkms and a runtime that suits it"
        )
    return (
        "this machine has no Neuron device. Use an inf2, trn1 or trn2 instance (docs/reference/neuron.md). "
        "To run here instead, compile with --target cpu or use NeuronDetector.from_checkpoint"
    )


def chip_fault(target: str) -> str | None:
    if family() in (None, target):
        return None
    return (
        f"the artifact was compiled for {target}, and this machine is a {instance_type()}. "
        f"Use a {target} instance, or compile for this one. The targets are {', '.join(CHIPS)}"
    )


def cores_fault(chip: Chip, needed: int, chosen: list[int] | None) -> str | None:
    present = chip.cores * device_count()
    if chosen is not None:
        if chosen[-1] >= present:
            return f"core {chosen[-1]} was asked for, and this machine has cores 0-{present - 1}. Choose among those"
        in_line = chosen == list(range(chosen[0], chosen[-1] + 1)) and chosen[0] % min(needed, chip.cores) == 0
        if len(chosen) < needed or not in_line:
            return (
                f"the artifact needs {needed} neighbouring NeuronCores, starting at the first core of a chip, but "
                f"cores {chosen} were chosen. Change --cores or {VISIBLE_CORES}"
            )
    # neuron-ls may only say which chips are in use, and one-core artifacts can share a chip.
    busy = {} if _claimed else busy_cores(chip, whole_chips=needed >= chip.cores)
    candidates = range(present) if chosen is None else chosen
    free = [core for core in candidates if core not in busy]
    if len(free) >= needed:
        return None
    holders = sorted({busy[core] for core in candidates if core in busy})
    cure = f"Stop process {', '.join(map(str, holders))}" if holders else "Use a larger instance, or a lower --tp"
    return f"the artifact needs {needed} NeuronCores, and {len(free)} of {len(candidates)} are free. {cure}"


def chosen_cores(cores: object) -> list[int] | None:
    named = os.environ.get(VISIBLE_CORES) or None if cores is None else cores
    return None if named is None else parse_cores(named)


def check_device(manifest: Manifest) -> None:
    if fault := device_fault():
        missing = sdk.installation_fault()
        raise DeviceError(f"{fault}. Also, {missing}: {sdk.install_command(manifest.versions)}" if missing else fault)
    sdk.require_sdk()
    if fault := version_fault(manifest) or chip_fault(manifest.target):
        raise DeviceError(fault)


def runtime_has_async_mode() -> bool:
    return series(runtime_version()) < ASYNC_REMOVED_IN


def runs_asynchronously() -> bool:
    return os.environ.get(IN_FLIGHT, "0") != "0" and runtime_has_async_mode()


def claim_cores(build: Build, cores: object) -> None:
    """Tells the runtime, which has not started yet, which cores to take and how to run them."""
    needed, chosen = build.tensor_parallel, chosen_cores(cores)
    if fault := pairing().start_fault() or cores_fault(CHIPS[build.target], needed, chosen):
        raise DeviceError(fault)
    claim = needed if chosen is None else chosen
    if _claimed and _claimed[0] != claim:
        raise DeviceError(
            f"this process already holds its NeuronCores ({_claimed[0]}), and cannot take others ({claim}). "
            "Use one process for each set of cores"
        )
    _claimed[:] = [claim]
    if chosen is None:
        os.environ["NEURON_RT_NUM_CORES"] = str(needed)  # by default a process takes every core
    else:
        os.environ[VISIBLE_CORES] = f"{chosen[0]}-{chosen[-1]}" if len(chosen) > 1 else str(chosen[0])
    sdk.aim_at(build.target)
    if runtime_has_async_mode():  # it is off by default, and a pass would then block the host
        for name, value in ASYNC_SETTINGS.items():
            os.environ.setdefault(name, value)
