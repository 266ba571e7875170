"""A make-believe inf2: the stand-in SDK, installed as pip would record it, and a root folder with device files."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from la_neuron import compile_model
from la_neuron.engine.backends.neuron import device, sdk
from la_neuron.engine.profiles import Profile
from tests.support.recorded import ROOT, TINY

FEW_GRAPHS = Profile(patches=(1024,), context_rows=(128,), cache_length=(512,), slots=2, answer_tokens=128)
SET_BY_US = (
    "NEURON_RT_VISIBLE_CORES",
    "NEURON_RT_NUM_CORES",
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    "NXD_LOG_LEVEL",
    "NEURON_LOGICAL_NC_CONFIG",
    *device.ASYNC_SETTINGS,
)


class Host:
    def __init__(self, folder):
        self.root, self.packages = folder / "root", folder / "packages"
        self.packages.mkdir()
        self.install(sdk.SDKS[sdk.PINNED])
        self.write("sys/devices/virtual/dmi/id/product_name", "inf2.24xlarge")
        self.write("proc/devices", "Character devices:\n243 neuron\n")
        for name in [*(f"dev/neuron{chip}" for chip in range(6)), "opt/aws/neuron/lib/libnrt.so.1"]:
            self.write(name, "")
        self.write("opt/aws/neuron/lib/libnccom.so.2", "")
        self.write("opt/aws/neuron/bin/neuronx-cc", "#!/bin/sh\n")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)

    def install_runtime(self, driver, runtime):
        """The runtime is a library that tells its version, as libnrt does."""
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler, to make a libnrt")
        if driver:
            self.write("sys/module/neuron/version", f"{driver}\n")
        if runtime:
            numbers = "".join(f"v[{at}] = {number};" for at, number in enumerate(runtime.split(".")))
            code = f"int nrt_get_version(unsigned long *v, unsigned long size) {{ {numbers} return size != 224; }}"
            library = self.root / device.LIBRARIES / "libnrt.so.1"
            subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=code, text=True, check=True)

    def for_children(self):
        """An environment in which a new process finds this host too."""
        (self.packages / "sitecustomize.py").write_text(
            f"from la_neuron.engine.backends.neuron import device\ndevice.ROOT = device.Path({str(self.root)!r})"
        )
        return {"PYTHONPATH": os.pathsep.join(sys.path[:2])}

    def remove_devices(self):
        for node in (self.root / "dev").iterdir():
            node.unlink()

    def hold_first_chip(self):
        processes = [{"pid": 4242, "command": "jupyter"}, {"pid": 7, "command": "neuron-ls --json-output"}]
        listing = [{"neuron_processes": processes}, *[{"neuron_processes": processes[1:]}] * 5]
        self.write("opt/aws/neuron/bin/neuron-ls", f"#!/bin/sh\necho '{json.dumps(listing)}'\n")

    def install(self, versions):
        for name, version in versions.items():
            record = self.packages / f"{name.replace('-', '_')}-0.dist-info"
            record.mkdir(exist_ok=True)
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}+0f1dac25\n")


def enter_host(patch, folder):
    host = Host(folder)
    patch.setattr(sys, "path", [str(host.packages), str(ROOT / "tests" / "standin"), *sys.path])
    patch.setattr(device, "ROOT", host.root)
    patch.setattr(device, "_claimed", [])
    patch.setenv("PATH", f"{host.root / 'opt/aws/neuron/bin'}{os.pathsep}{os.environ['PATH']}")
    for name in SET_BY_US:
        patch.setenv(name, "")  # so that what the code sets is undone
        patch.delenv(name)
    return host


@pytest.fixture
def host(needs_xla, monkeypatch, tmp_path_factory):
    return enter_host(monkeypatch, tmp_path_factory.mktemp("host"))


@pytest.fixture
def compiler(host, monkeypatch):
    """Records each run of neuronx-cc. Set `complaint(tag, flags, optimizes_layouts)` to make it fail."""
    watch = SimpleNamespace(runs=[], complaint=lambda *_: None)

    def neuronx_cc(*run):
        watch.runs.append(run)
        return watch.complaint(*run)

    monkeypatch.setattr(sdk.import_nxd("trace.functions"), "neuronx_cc", neuronx_cc)
    return watch


@pytest.fixture(scope="session")
def inf2_artifact(needs_xla, tmp_path_factory):
    """With the target's defaults, bfloat16 on two cores, and compiled on a host that has no device."""
    with pytest.MonkeyPatch.context() as patch:
        enter_host(patch, tmp_path_factory.mktemp("builder")).remove_devices()
        return compile_model(TINY, tmp_path_factory.mktemp("inf2") / "model", "inf2", FEW_GRAPHS, progress=False)
