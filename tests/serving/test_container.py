"""The server as SageMaker starts it: the one argument `serve`, and a compiled artifact in a read-only folder."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlencode

import boto3
import pytest

from la_neuron import compile_model
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.profiles import Profile
from tests.support.front import front_of
from tests.support.recorded import FIXTURES, GENERATIONS, TINY
from tests.support.running import encoded, lines, started, wait_for

BUCKETS = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128, slots=4)
CASES = GENERATIONS[::5]


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def fields(case):
    return {"prompt": case["prompt"], **case["settings"], "guards": False}


def body(case, **more):
    return json.dumps({"image": encoded(FIXTURES / case["image"]), **fields(case), **more})


@pytest.fixture(scope="module")
def container(needs_xla, tmp_path_factory):
    folder = tmp_path_factory.mktemp("container")
    model = compile_model(TINY, folder / "model", buckets=BUCKETS, progress=False)
    for path in snapshot(model):
        path.chmod(0o555)
    before = snapshot(model)
    with started(folder, "la_neuron", "serve", model=model) as running:
        yield running.ready()
    assert snapshot(model) == before  # root could have written all the same


@pytest.fixture
def runtime(container, monkeypatch):
    with front_of(container, monkeypatch):
        yield boto3.Session().client("sagemaker-runtime")


def test_concurrent_requests_get_the_recorded_answers_from_shared_passes(container):
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda case: container.http.post("/invocations", content=body(case)).json(), CASES))
    assert [reply["token_ids"] for reply in replies] == [case["token_ids"] for case in CASES]
    artifact = Artifact(container.folder / "model")
    assert all(reply["model"] == {"name": artifact.name, "fingerprint": artifact.fingerprint} for reply in replies)
    wait_for(lambda: container.metric("prompts_total") >= len(CASES))
    assert container.metric("decoder_passes_total") < sum(reply["stats"]["forward_passes"] for reply in replies)


def test_json_lines_are_answered_in_order(container):
    content = "\n".join(body(case, id=case["case"]) for case in CASES[:6])
    replies = lines(
        container.http.post("/invocations", content=content, headers={"content-type": "application/jsonlines"})
    )
    assert [(reply["id"], reply["answer"]) for reply in replies] == [
        (case["case"], case["answer"]) for case in CASES[:6]
    ]


def test_boto3_sends_raw_bytes_with_custom_attributes(runtime):
    case = CASES[1]
    attributes = urlencode({name: value for name, value in fields(case).items() if value is not None} | {"top_p": 1})
    image = (FIXTURES / case["image"]).read_bytes()
    reply = runtime.invoke_endpoint(
        EndpointName="e", ContentType="application/x-image", Body=image, CustomAttributes=attributes
    )
    result = json.load(reply["Body"])
    assert result["token_ids"] == case["token_ids"]
    assert parse_qs(reply["CustomAttributes"])["fingerprint"] == [result["model"]["fingerprint"]]


def test_boto3_streams(runtime):
    case = max(CASES, key=lambda case: case["answer"].count("<box>"))
    reply = runtime.invoke_endpoint_with_response_stream(
        EndpointName="e", ContentType="application/json", Accept="application/x-ndjson", Body=body(case)
    )
    *boxes, result, end = map(
        json.loads, b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"]).splitlines()
    )
    assert result["result"]["token_ids"] == case["token_ids"]
    assert (
        [box["detection"]["coordinates"] for box in boxes]
        == result["result"]["xyxy"] + result["result"]["points"]
        != []
    )
    assert end["done"]


def test_boto3_sees_a_refusal_as_a_model_error(runtime):
    with pytest.raises(runtime.exceptions.ModelError) as caught:
        runtime.invoke_endpoint(EndpointName="e", ContentType="application/json", Body=body(CASES[0], temperature=-1))
    assert caught.value.response["OriginalStatusCode"] == 400
    assert "temperature" in json.loads(caught.value.response["OriginalMessage"])["error"]


def test_the_rest_of_the_contract(container):
    for reply in (container.http.get("/ping"), container.http.post("/ping")):
        assert (reply.status_code, reply.content) == (200, b"")
    expected = {"MaxConcurrentTransforms": 4, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 25}
    assert container.http.get("/execution-parameters").json() == expected
