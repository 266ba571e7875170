"""This machine's Neuron devices, found without importing the SDK or starting its runtime."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from la_neuron.errors import SettingsError
from la_neuron.hardware import Chip

ROOT = Path("/")
VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
LIBRARIES = "opt/aws/neuron/lib"
LISTING_SECONDS = 30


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


def runtime_version() -> tuple[int, ...] | None:
    """Asks the runtime's library, which need not be started for that. None if it cannot be loaded."""
    version = (ctypes.c_uint64 * 28)()  # nrt_version_t: four numbers, then 192 bytes of text
    try:
        library = ctypes.CDLL(str(ROOT / LIBRARIES / "libnrt.so.1"))
        status = library.nrt_get_version(version, ctypes.c_size_t(ctypes.sizeof(version)))
    except (OSError, AttributeError):
        return None
    return None if status else tuple(version[:4])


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
