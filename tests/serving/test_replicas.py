"""Routing, and what happens when a replica or the whole server ends."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from la_neuron import DeviceError, SettingsError
from la_neuron.client import Client, ReplicaLostError
from la_neuron.core.settings import ServerOptions, read_options
from la_neuron.serving.replica_worker import Loaded
from la_neuron.serving.replicas import ReplicaPlacement, ReplicaPool, core_sets, place_replicas
from la_neuron.serving.requests import Cost, InferenceRequest
from la_neuron.serving.service import CostedRequest, Service
from tests.support.account import neuron_artifact
from tests.support.running import PATIENCE, grey, scripted_server, wait_for

pytestmark = pytest.mark.slow


def vision_passes(reply):
    return sum(count for graph, count in reply.json()["stats"]["passes"].items() if graph.startswith("vision"))


def test_two_replicas_from_start_to_sigterm(tmp_path):
    with scripted_server(tmp_path, replicas=2) as server:
        server.ready()
        levels = [51, 102, 153, 204]
        first, again = ([server.ask(grey(level), labels="cat") for level in order] for order in (levels, levels[::-1]))
        assert [round(reply.json()["xyxy"][0][2] / 56 * 255) for reply in first] == levels
        assert [vision_passes(reply) for reply in first + again] == [1] * 4 + [0] * 4
        wait_for(lambda: server.metric("prompts_total") == 8)
        assert [server.metric("vision_passes_total", replica=index) for index in "01"] == [2, 2]

        with server.switched("loading"):
            with pytest.raises(ReplicaLostError, match="not run again"):
                Client(server.url).detect(grey(), "poison")
            assert (server.metric("replica_ready"), server.http.get("/ping").status_code) == (1, 200)
            assert [server.ask(grey(level), labels="cat").status_code for level in levels] == [200] * 4
        wait_for(lambda: server.metric("replica_ready") == 2)
        assert ((tmp_path / "poisonings").read_text(), server.metric("replica_restarts_total")) == ("x", 1)

        family = psutil.Process(server.process.pid).children()
        with ThreadPoolExecutor(2) as pool:
            with server.switched("slow"):
                accepted = [pool.submit(server.ask, grey(level), labels="crowd", guards=False) for level in levels[:2]]
                wait_for(lambda: server.metric("admitted_prompts") == 2)
                for process in (server.process, *family):  # as a signal to the whole group would
                    process.send_signal(signal.SIGTERM)
            assert [reply.result().json()["stop_reason"] for reply in accepted] == ["end", "end"]
        assert server.process.wait() == 0
        assert not any(psutil.pid_exists(entry["pid"]) for entry in server.logged("replica ready"))


def test_ping_fails_while_the_model_is_loading_stalled_or_dead(tmp_path):
    def refusals():
        replies = server.http.get("/ping"), server.ask(grey(), labels="cat")
        return [(reply.status_code, words in reply.json()["error"]) for reply in replies]

    (tmp_path / "loading").touch()
    with scripted_server(tmp_path, stall_seconds=3) as server:
        words = "still loading"
        assert refusals() == [(503, True)] * 2
        for label, cause in (("hang", "stalled for over 3 s"), ("short circuit", "status 1200")):
            (tmp_path / "loading").unlink()
            assert Client(server.url, retry_seconds=180).detect(grey(), "cat").labels == ["cat"]
            (tmp_path / "loading").touch()
            reply = server.ask(grey(), labels=label)
            assert reply.status_code == 500 and cause in reply.json()["error"]
            wait_for(lambda cause=cause: any(cause in entry["reason"] for entry in server.logged("replica lost")))
            words = "stalled or died"
            assert refusals() == [(503, True)] * 2

        orphan = psutil.Process(wait_for(lambda: server.logged("replica loading")[2:])[0]["pid"])
        os.kill(server.process.pid, signal.SIGKILL)
        wait_for(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    command = [sys.executable, "-m", "la_neuron", "serve", tmp_path, "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith(f"error: the model did not load: {tmp_path} has no config.json")


def test_a_repeated_image_goes_to_its_holder_unless_that_is_far_behind():
    pool = ReplicaPool([object, object], stall_seconds=1, loads_at_once=1)
    first, second = pool.replicas
    first.loaded = second.loaded = Loaded({}, slots=4)
    pool._on_load(first.loaded)
    assert pool.choose(b"cat") is first
    first.load = 8
    assert (pool.choose(b"dog"), pool.choose(b"owl"), pool.choose(b"cat")) == (second, second, first)
    first.load = 9
    assert pool.choose(b"cat") is second


def test_a_reply_names_the_weights_of_the_replica_that_gave_it():
    async def events(_):
        yield {"query": 0, "result": {"stop_reason": "end"}}

    service = Service(ReplicaPlacement([object, object], 1), ServerOptions())
    for replica, weights in zip(service.pool.replicas, ("old", "found after a restart"), strict=True):
        replica.loaded, replica.events = Loaded({"fingerprint": weights}, 4, {"dtype": weights}), events
        service.pool._on_load(replica.loaded)
    requests = [CostedRequest(InferenceRequest(b"", []), Cost(1, 0), key) for key in (b"cat", b"dog")]
    replies = [asyncio.run(service.reply(each, 0, 1)) for each in requests]
    assert [(each["model"]["fingerprint"], each["model_variant"]["dtype"], each["slots"]) for each in replies] == [
        ("old", "old", 8),
        ("found after a restart", "found after a restart", 8),
    ]


def test_in_a_batch_transform_job_a_bad_object_fails_only_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    (tmp_path / "sys/module/neuron").mkdir(parents=True)
    (tmp_path / "sys/module/neuron/version").write_text("2.10.11.0\n")
    with scripted_server(tmp_path, default_query="labels=cat") as server:
        assert server.logged("starting")[0]["neuron_driver"] == "2.10.11.0"
        advertised = server.ready().http.get("/execution-parameters").json()
        assert (advertised["MaxConcurrentTransforms"], advertised["MaxPayloadInMB"]) == (4, 25)  # 100 MB in all
        for body in (b"no image", grey()[:-30], b""):
            reply = server.http.post("/invocations", content=body)
            assert (reply.status_code, reply.json()["status"]) == (200, 400) and reply.json()["error"]
        assert server.http.post("/invocations", content=grey()).json()["labels"] == ["cat"]
        assert server.http.post("/invocations?seed=1", content=grey()).status_code == 400  # every object would fail


@pytest.mark.parametrize(
    ("cores", "size", "sets"),
    [(range(2), 1, ["0", "1"]), (range(12), 8, ["0-7"]), (range(1, 7), 2, ["2-3", "4-5"]), ([0, 2], 2, [])],
)
def test_core_sets(cores, size, sets):
    assert core_sets(list(cores), size) == sets


def test_a_neuron_artifact_gets_a_replica_for_each_set_of_cores(tmp_path, monkeypatch):
    def cores(replicas=None, **options):
        return [loader.keywords["cores"] for loader in place_replicas(model, replicas, options).loaders]

    model = str(neuron_artifact(tmp_path))
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-5")
    assert (cores(), cores(1), cores(cores="2-5")) == (["0-1", "2-3", "4-5"], ["0-1"], ["2-3", "4-5"])
    with pytest.raises(SettingsError, match="hold only 3"):
        cores(4)
    with pytest.raises(DeviceError, match="--device"):
        cores(cores="0")


def test_where_options_come_from():
    plain, contained = read_options({}, {}, in_container=False), read_options({}, {}, in_container=True)
    assert (plain.host, contained.host, contained.port, plain.deadline) == ("127.0.0.1", "0.0.0.0", 8080, 50)
    batch = {"SAGEMAKER_BATCH": "true", "SAGEMAKER_BIND_TO_PORT": "9001"}
    assert (read_options({}, batch, True).deadline, read_options({}, batch, True).port) == (570, 9001)
    assert read_options({}, batch | {"LA_NEURON_DEADLINE": "9"}, True).deadline == 9
    assert read_options({"deadline": "3"}, {"LA_NEURON_DEADLINE": "9"}, True).deadline == 3
    with pytest.raises(SettingsError, match="port"):
        read_options({"port": "http"}, {}, False)
