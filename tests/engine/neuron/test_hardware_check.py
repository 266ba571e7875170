"""What gets installed, and the scripts' own logic, around programs that only say what they were asked."""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from packaging.requirements import Requirement

from la_neuron import DeviceError, NeuronDetector, compile_model
from la_neuron.cli.main import COMMANDS, build_parser
from la_neuron.engine.backends.neuron import sdk
from la_neuron.engine.hardware import CHIPS
from scripts import measure_replicas
from tests.support.recorded import ROOT, TINY

FAKE = """#!/bin/bash
echo "asked $*" | tee -a {folder}/asked
if [[ $1 == compile && $* != *{failing}* ]]; then
  mkdir -p hardware-check/artifact && echo '"tensor_parallel": {tp},' >hardware-check/artifact/manifest.json
fi
{extra}
[[ $* != *{failing}* ]]
"""


def run_check(folder, *arguments, failing="nothing", tp=2, extra=""):
    """Its status, its report, and the commands that it ran."""
    (folder / "la-neuron").write_text(FAKE.format(folder=folder, failing=failing, tp=tp, extra=extra))
    (folder / "python").write_text(f'#!/bin/sh\n[ $1 = -m ] || echo "asked replicas $*" >>{folder}/asked')
    for program in ("la-neuron", "python"):
        (folder / program).chmod(0o755)
    environment = {
        "PATH": f"{folder}:{sys.exec_prefix}/bin:{os.environ['PATH']}",
        "INSTALL": "no",
        "HF_TOKEN": "open-sesame",
        "USER": "mallow",
    }
    script = [ROOT / "scripts" / "hardware_check.sh", *arguments]
    status = subprocess.run(script, cwd=folder, env=os.environ | environment, capture_output=True).returncode
    asked = [line.split()[1:] for line in (folder / "asked").read_text().splitlines() if "--version" not in line]
    return status, (folder / "hardware-check" / "report.txt").read_text(), asked


@pytest.mark.parametrize(
    ("failing", "failed", "run"),
    [
        ("nothing", "nothing", "doctor doctor compile verify bench compile verify replicas"),
        ("doctor", "doctor trial", "doctor doctor compile verify bench compile verify replicas"),
        ("--out", "compile", "doctor doctor compile"),
        ("artifact-tp1", "compile-tp1", "doctor doctor compile verify bench compile replicas"),
    ],
)
def test_it_goes_on_past_a_failure_and_writes_a_report(tmp_path, failing, failed, run):
    status, report, asked = run_check(tmp_path, "--dtype", "float32", failing=failing)
    assert [each[0] for each in asked] == run.split() and asked[2][1] == "nvidia/LocateAnything-3B"
    assert (status != 0) == (failing != "nothing") and report.endswith(f"Failed: {failed}.\n")


@pytest.mark.parametrize(("tp", "compared"), [(2, ["artifact", "artifact-tp1"]), (1, ["artifact-tp2", "artifact"])])
def test_the_flags_reach_each_step_and_both_degrees_are_timed(tmp_path, tp, compared):
    *asked, replicas = run_check(tmp_path, "weights", "--lora=adapter", "--tp", str(tp), "--buckets", "small", tp=tp)[2]
    _, trial, first, verify, _, second, verify_second = map(build_parser(list(COMMANDS)).parse_args, asked)
    assert (trial.compile, trial.tp, first.tp, second.tp, second.buckets) == (True, tp, tp, 3 - tp, "small")
    assert [each.lora for each in (first, verify, second, verify_second)] == ["adapter", "adapter", None, "adapter"]
    assert [Path(each).name for each in replicas[1:]] == ["measure_replicas.py", *compared]


PRIVATE_LINES = """
cannot read /home/mallow/acme/photo.jpg: no such file, nor ~/acme/x or ../acme
File "/srv/acme/env/lib/python3.12/site-packages/torch/jit.py", line 3
the bucket acme-models refused s3://acme-models/tuned/config.json to arn:aws:iam::123456789012:role/acme
Looking in indexes: https://pypi.org/simple, https://mallow:pw@pypi.acme.example/simple
HTTPSConnectionPool(host='proxy.acme.example', port=443) at 172.31.4.7:443 or 2600:1f18:acde:1::7
sudo: mallow cannot resolve ip-172-31-4-7.ec2.internal, which is i-0123456789abcdef0 of account 123456789012
the token open-sesame of mallow@acme.example, and hf_abcdefghijklmnopqrstuvwxyz01234567
Could not resolve 'mirror.acme.com'.
LD_LIBRARY_PATH=/opt/aws/neuron/lib:/data/acme/lib cc -I/home/acme/include file:/srv/acme/wheels /dev/shm/acme
W: /etc/apt/sources.list.d/acme.list and /usr/local/acme, from gpu7.acme.nl at fd00::1f18
Hit:5 https://apt.example.com acme-prod InRelease
NeuronDetector(tuned, neuron): acme/adapter is not on the hub, and acme.toml is no profile
export.py, text.pt, runtime 2.30.51.0, /opt/aws/neuron/lib/libnrt.so.1, Loading: 3/61 in 00:01:02, 1.2e-03, 4.5 images/s
"""


def test_the_report_has_nothing_private_and_has_the_failed_graphs_logs(tmp_path):
    (folder := tmp_path / "acme").mkdir()
    (folder / "said").write_text(PRIVATE_LINES)
    log = "$TMPDIR/window_b1/log-neuron-cc.txt"
    fail = f'mkdir $TMPDIR/window_b1; echo NCC_ITEN404 in $PWD >{log}; echo "log: {log}"'
    extra = f"cat said; if [[ $2 == --compile ]]; then {fail}; fi"
    flags = ["s3://acme-models/tuned/", "--lora", "acme/adapter@v2", "--buckets=acme.toml"]
    report = run_check(folder, *flags, extra=extra)[1]
    private = ("acme", "tuned", "mallow", "sesame", "172", "1f18", "123456789", "hf_abc", str(tmp_path), str(ROOT))
    assert [each for each in private if each in report] == []
    assert PRIVATE_LINES.splitlines()[-1] in report and "/site-packages/torch/jit.py" in report
    assert "For inf2: <address> --buckets <profile>" in report
    assert "NCC_ITEN404" in report and "https://pypi.org/simple" in report
    run_check(folder)
    assert next(folder.rglob("report-earlier.txt")).read_text() == report


def test_replicas_are_timed_together_on_their_own_cores(host, inf2_artifact, monkeypatch, tmp_path, capsys):
    """Threads and the uncompiled model stand in for the processes, which would take a minute to start."""
    one_core, taken = str(compile_model(inf2_artifact, tmp_path / "tp1", tp=1, layers=1, progress=False)), []

    def load(artifact, cores):
        taken.append(list(cores))
        if len(taken) == 5:
            raise DeviceError("a core is busy")
        return NeuronDetector.from_checkpoint(TINY, max_patches=64)

    threads = SimpleNamespace(Manager=lambda: nullcontext(threading))
    monkeypatch.setattr(measure_replicas, "multiprocessing", SimpleNamespace(get_context=lambda _: threads))
    monkeypatch.setattr(measure_replicas, "ProcessPoolExecutor", lambda workers, _: ThreadPoolExecutor(workers))
    monkeypatch.setattr(measure_replicas, "NeuronDetector", load)
    assert measure_replicas.main([str(inf2_artifact), one_core, "--workload", "picture"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["2", "1"], ["1", "2"]] and sorted(taken) == [[0], [0, 1], [1]]
    assert float(rows[1][5]) == pytest.approx(float(rows[1][4]) / float(rows[0][4]), abs=0.02)
    assert measure_replicas.main([one_core]) == 1 and "a core is busy" in capsys.readouterr().err  # and none hangs


@pytest.mark.parametrize("release", sdk.SDKS)
def test_each_requirements_file_is_one_release(release):
    name = "requirements-neuron.txt" if release == sdk.PINNED else f"requirements-neuron-{release}.txt"
    listed = [line for line in (ROOT / "compile" / name).read_text().splitlines() if line[:1].isalpha()]
    assert listed == shlex.split(sdk.install_command(sdk.SDKS[release]))[4:] and f"nki=={sdk.NKI[release]}" in listed
    assert f"ARG SDK={sdk.PINNED}" in (ROOT / "compile" / "Dockerfile").read_text()


def test_every_way_to_install_the_sdk_keeps_transformers_below_5():
    lines = (ROOT / "compile" / "requirements-neuron.txt").read_text().splitlines()
    listed = [line for line in lines if line[:1].isalpha()]
    ours = [Requirement(each) for each in metadata.requires("la-neuron")]
    wanted = [each for each in [*map(Requirement, listed), *ours] if each.name == "transformers"]
    allowed = [version for version in ("4.56.2", "4.57.6", "5.0.0") if all(version in r.specifier for r in wanted)]
    assert allowed == ["4.57.6"]
    assert "echo 'transformers<5' >> /opt/la-neuron/held.txt" in (ROOT / "compile" / "Dockerfile").read_text()


def test_the_workflow_runs_a_command_that_exists_when_files_that_exist_change():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "neuron-compile.yml").read_text())
    job = workflow["jobs"]["compile"]
    [command] = [line for step in job["steps"] for line in step.get("run", "").splitlines() if "la-neuron" in line]
    assert build_parser(["doctor"]).parse_args(shlex.split(command.partition(' "${flags')[0])[1:]).compile
    assert set(job["strategy"]["matrix"]["target"]) <= CHIPS.keys() and job["strategy"]["matrix"]["sdk"] == list(
        sdk.SDKS
    )
    assert all((ROOT / path.removesuffix("/**")).exists() for path in workflow[True]["push"]["paths"])  # `on` is True
