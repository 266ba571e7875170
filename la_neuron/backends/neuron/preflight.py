"""What is checked before any weight is read: the SDK, the chip and the cores. `doctor` shows the same checks."""

import os

from la_neuron.backends.neuron import machine, sdk
from la_neuron.compiler.manifest import Manifest
from la_neuron.errors import DeviceError
from la_neuron.hardware import CORES_PER_CHIP

_claimed: list[list[int] | int] = []  # the runtime takes its cores once, and holds them until the process ends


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
    if machine.core_count():
        return None
    if machine.driver_is_loaded():
        return "the Neuron driver is loaded, but there is no /dev/neuron0. In a container, pass --device=/dev/neuron0"
    if machine.chip():
        return (
            f"this {machine.instance_type()} has no Neuron driver loaded. "
            "Install the kernel's headers and aws-neuronx-dkms (docs/neuron.md)"
        )
    return (
        "this machine has no Neuron device. Use an inf2 or trn1 instance (docs/neuron.md). "
        "To run here instead, compile with --target cpu or use NeuronDetector.from_checkpoint"
    )


def chip_fault(manifest: Manifest) -> str | None:
    if machine.chip() in (None, manifest.target):
        return None
    return (
        f"the artifact was compiled for {manifest.target}, and this machine is a {machine.instance_type()}. "
        f"Use a {manifest.target} instance, or compile for this one if it is an inf2 or a trn1"
    )


def cores_fault(needed: int, chosen: list[int] | None) -> str | None:
    present = machine.core_count()
    if chosen is not None:
        if chosen[-1] >= present:
            return f"core {chosen[-1]} was asked for, and this machine has cores 0-{present - 1}"
        in_line = chosen == list(range(chosen[0], chosen[-1] + 1)) and chosen[0] % min(needed, CORES_PER_CHIP) == 0
        if len(chosen) < needed or not in_line:
            return (
                f"the artifact needs {needed} neighbouring NeuronCores, starting at a chip's first, "
                f"and cores {chosen} were chosen"
            )
    # neuron-ls may only say which chips are in use, and one-core artifacts can share a chip.
    busy = {} if _claimed else machine.busy_cores(whole_chips=needed >= CORES_PER_CHIP)
    candidates = range(present) if chosen is None else chosen
    free = [core for core in candidates if core not in busy]
    if len(free) >= needed:
        return None
    holders = sorted({busy[core] for core in candidates if core in busy})
    cure = f"Stop process {', '.join(map(str, holders))}" if holders else "Use a larger instance, or a lower --tp"
    return f"the artifact needs {needed} NeuronCores, and {len(free)} of {len(candidates)} are free. {cure}"


def chosen_cores(cores: object) -> list[int] | None:
    named = os.environ.get(machine.VISIBLE_CORES) or None if cores is None else cores
    return None if named is None else machine.parse_cores(named)


def claim_device(manifest: Manifest, cores: object) -> None:
    """Checks everything, and then tells the runtime, which has not started yet, which cores to take."""
    if fault := device_fault():
        missing = sdk.installation_fault()
        raise DeviceError(f"{fault}. Also, {missing}: {sdk.install_command(manifest.versions)}" if missing else fault)
    sdk.require_sdk()
    needed, chosen = manifest.tensor_parallel, chosen_cores(cores)
    if fault := version_fault(manifest) or chip_fault(manifest) or cores_fault(needed, chosen):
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
        os.environ[machine.VISIBLE_CORES] = f"{chosen[0]}-{chosen[-1]}" if len(chosen) > 1 else str(chosen[0])
