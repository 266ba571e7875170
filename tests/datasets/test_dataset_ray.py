import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml

from la_neuron import DeviceError, LaNeuronWarning, RayPool, SettingsError, demo
from la_neuron.datasets.runs import ray_pool
from la_neuron.datasets.runs.ray_pool import NEURON_CORES, start_private_ray
from la_neuron.engine.hardware import CHIPS, INSTANCES
from tests.support.folders import read_records
from tests.support.recorded import ROOT

pytestmark = pytest.mark.slow

PICTURES = sorted((Path(__file__).parents[1] / "fixtures" / "images").glob("0*.png"))
COPIES = 6
PATIENCE_SECONDS = 600


def workers_of(run):
    workers = []
    for child in psutil.Process(run.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] if "ray::_Worker" in " ".join(child.cmdline()) else []
    return workers


def test_two_workers_give_a_single_detectors_boxes_and_survive_the_loss_of_one(eager, tmp_path):
    data, out = tmp_path / "data", tmp_path / "r.jsonl"
    for copy in range(COPIES):
        (data / str(copy)).mkdir(parents=True)
        for path in PICTURES:
            shutil.copy(path, data / str(copy))
    (data / "junk.png").write_text("junk")
    command = [sys.executable, "-m", "la_neuron", "detect", demo.CHECKPOINT, data, "--labels", "circle,square"]
    command += ["--temperature", "0", "--workers", "2", "--out", out]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (out.exists() and out.stat().st_size):
                assert run.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            lost, _ = workers_of(run)
            lost.kill()
            assert out.read_bytes().count(b"\n") < COPIES * len(PICTURES) / 2
            assert run.wait(PATIENCE_SECONDS) == 3
        finally:
            run.kill()
    records = {record["image"]: record for record in read_records(out)}
    assert len(read_records(out)) == len(records) == COPIES * len(PICTURES) + 1
    assert "not an image" in records.pop(str(data / "junk.png"))["error"]
    expected = {path.name: eager.detect(path, "circle,square", temperature=0).xyxy for path in PICTURES}
    for image, record in records.items():
        np.testing.assert_allclose(np.reshape(record["xyxy"], (-1, 4)), expected[Path(image).name])


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "how many workers"), ({"workers": 0}, "at least 1"), ({"workers": 2, "cores": "0-1"}, "leave cores out")],
)
def test_impossible_pools_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        RayPool(demo.CHECKPOINT, **options)


def test_millions_of_files_are_listed_as_they_are_needed_and_one_late_worker_is_enough():
    command = [sys.executable, "-m", "tests.support.crowded_ray"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout.splitlines()[-1])
    assert seen["answered"] == 1000 and seen["listed"] < 1500
    assert "room for 1 workers with 1 CPU each, not 3" in run.stderr


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """With a home folder that cannot be written, where Ray would keep its token."""
    command = [sys.executable, "-m", "tests.support.ray_nodes", tmp_path_factory.mktemp("nodes")]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["HOME"] = os.devnull
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert run.returncode == 0, run.stderr
    assert ".ping failed" not in run.stderr
    return json.loads(run.stdout)  # which has none of Ray's reports, as results may go there


@pytest.mark.parametrize("when", ["midway", "last chunk"])
def test_a_job_outlives_a_node_of_six_workers_with_ten_more_waiting(ends, when):
    assert ends[when] == [[number, "cpu", None] for number in range(64)]


def test_workers_get_the_gpus_of_the_nodes_unasked(ends):
    assert ends["GPU"] == [[number, "cuda", "0"] for number in range(64)]


def test_a_clusters_drawings_are_made_where_the_command_runs(ends):
    assert ends["drawings"] == 64


def test_what_always_fails_ends_the_run_with_its_cause(ends):
    assert ends["no start"] == "a worker cannot start. Ray says: ImportError: libnrt.so.1 is missing"
    known, unknown = "Ray says: .*exit", "They crashed, ran out of memory"  # as Ray learns why within a second, or not
    assert re.match(rf"4 workers died on 16 files, starting with \S*16.png. ({known}|{unknown})", ends["deadly file"])


def test_the_last_loss_gives_rays_cause_and_never_a_closed_socket():
    import ray

    def said(error):
        dispatcher, worker = ray_pool._Dispatcher(ray, None), object()
        dispatcher._calls = {"call": (worker, [SimpleNamespace(file=SimpleNamespace(image="a"))], ray_pool.RETRIES)}
        with pytest.raises(DeviceError) as raised:
            dispatcher._take_back(worker, error)
        return str(raised.value).removeprefix("4 workers died on 1 file, starting with a. ")

    assert said(ray.exceptions.RayActorError(error_msg="Worker exit type: OOM")) == "Ray says: Worker exit type: OOM"
    closed = ray.exceptions.ActorUnavailableError("RPC error: Socket closed", None)
    assert said(closed) == "They crashed, ran out of memory or lost their nodes"


@pytest.mark.parametrize(("losses", "steps"), [(0, ["ping"]), (1, ["pause", "ping"]), (2, ["pause", "ping"])])
def test_a_chunk_that_is_lost_again_waits_for_the_rest_of_a_dying_node(monkeypatch, losses, steps):
    dispatcher, worker, seen = ray_pool._Dispatcher(None, None), object(), []
    dispatcher._calls, dispatcher._ping = {"call": (worker, ["a"], losses)}, lambda _: seen.append("ping")
    monkeypatch.setattr(ray_pool, "time", SimpleNamespace(sleep=lambda _: seen.append("pause")))
    assert dispatcher._take_back(worker, None) == [(["a"], losses + 1)] and seen == steps


def test_this_machines_gpus_are_used_unless_a_device_is_named(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert RayPool(demo.CHECKPOINT, 4, device="cpu")._resource == "CPU"
    pool = RayPool(demo.CHECKPOINT, 4)
    pool._ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 4, "GPU": 2}}])
    with pytest.warns(LaNeuronWarning, match="starts only those"):
        assert pool._worker_count(may_grow=False) == 2


def test_a_refused_token_says_how_to_get_the_right_one(monkeypatch):
    import ray

    def refuse(*_, **__):
        raise ray.exceptions.AuthenticationError("invalid token")

    monkeypatch.setattr(ray, "init", refuse)
    with pytest.raises(DeviceError, match="Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints"):
        RayPool(demo.CHECKPOINT, 1, "head:6379")


def test_a_cluster_that_has_only_its_head_needs_to_be_told_how_many_workers():
    def pool(workers):
        made = RayPool(demo.CHECKPOINT, 1)
        made._workers, made._resource, made._each = workers, "neuron_cores", 2  # as for an inf2 artifact
        made._ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
        return made

    with pytest.warns(LaNeuronWarning, match="wait for the cluster to grow"):
        assert pool(12)._worker_count(may_grow=True) == 12
    with pytest.raises(DeviceError, match="give --workers N"):
        pool(None)._worker_count(may_grow=True)
    with pytest.raises(DeviceError, match="Ask for fewer"):
        pool(12)._worker_count(may_grow=False)


@pytest.mark.parametrize(("written", "cores"), [("0-3", "0123"), ("2-3,6", "236"), ("4,5", "45")])
def test_ray_reads_a_range_of_visible_cores_as_neuron_does(written, cores, monkeypatch):
    import ray
    from ray._private.accelerators.neuron import NeuronAcceleratorManager as manager

    read = []
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", written)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "unused")  # or a new one would stay set
    monkeypatch.setattr(
        ray, "init", lambda *_, **__: read.extend(manager.get_current_process_visible_accelerator_ids())
    )
    start_private_ray(ray)
    assert read == list(cores)
    assert os.environ["NEURON_RT_VISIBLE_CORES"] == written


@pytest.fixture
def cluster():
    from ray.autoscaler._private.util import prepare_config

    (text,) = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference/datasets.md").read_text(encoding="utf-8"), re.DOTALL
    )
    return prepare_config(yaml.safe_load(text))


def test_the_documented_cluster_is_valid_to_ray_and_to_ec2(cluster):
    import botocore.session
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.util import validate_config

    validate_config(cluster)
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in cluster["available_node_types"].values():
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert node["node_config"]["InstanceType"] in request.members["InstanceType"].enum
        assert "IamInstanceProfile" in node["node_config"]  # Ray gives workers none by default
    assert not cluster["head_setup_commands"] + cluster["worker_setup_commands"]  # Ray's own would install another Ray


def test_the_documented_workers_get_their_devices_and_a_shell(cluster):
    from ray.autoscaler._private.docker import docker_start_cmds

    worker, docker = cluster["available_node_types"]["inf2"], cluster["docker"]
    instance = INSTANCES[worker["node_config"]["InstanceType"]]
    assert worker["resources"][NEURON_CORES] == instance.cores
    options = docker["run_options"] + docker["worker_run_options"]
    words = shlex.split(docker_start_cmds("ubuntu", docker["image"], {}, "name", options, "cluster", "/root", "docker"))
    chips = range(instance.cores // CHIPS["inf2"].cores)
    assert [word for word in words if word.startswith("--device")] == [f"--device=/dev/neuron{n}" for n in chips]
    assert "--entrypoint=" in words and words[-1] == "bash"  # or the image would run `la-neuron bash`
