"""Every form of request, over HTTP, against what a local detector answers."""

import json
import re
from typing import get_args

import numpy as np
import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate
from PIL import Image

from la_neuron import Result, pages
from la_neuron.core.settings import ServerOptions, Settings
from la_neuron.core.stats import StopReason
from la_neuron.serving.app import build_app
from la_neuron.serving.openai_chat import ChatOptions
from la_neuron.serving.openapi import OPERATIONS
from la_neuron.serving.openapi_examples import REPLIES, REQUESTS
from la_neuron.serving.replicas import ReplicaPlacement
from la_neuron.serving.replies import served_result, whole_reply
from la_neuron.serving.request_schemas import HuggingFaceParameters
from la_neuron.serving.requests import InferenceRequest
from la_neuron.serving.service import Service
from tests.support.recorded import FIXTURES, SAMPLE, SHAPES
from tests.support.running import encoded, grey, lines, saved, wait_for

SMALL = FIXTURES / "images" / "01.png"
JSON_LINES = {"content-type": "application/jsonlines"}


def assert_same(reply, expected):
    assert reply["token_ids"] == expected.token_ids
    assert np.array_equal(Result.from_dict(reply).xyxy, expected.xyxy)


def test_the_routes_are_pinned():
    app = build_app(Service(ReplicaPlacement([object], 1), ServerOptions()))
    assert {f"{method} {route.path}" for route in app.routes for method in route.methods - {"HEAD"}} == {
        *("POST /invocations", "GET /ping", "POST /ping", "GET /execution-parameters", "GET /metrics"),
        *("GET /", "GET /page.js", "GET /page.css", "GET /docs", "GET /openapi.json"),
        *("GET /page.json", "GET /assets/{name}", "POST /v1/chat/completions", "GET /v1/models"),
        *("GET /v1/models/{model:path}", "GET /health"),
    }


def test_the_openapi_document_is_valid_and_describes_every_key(server):
    document = server.http.get("/openapi.json").json()
    validate(document)
    schemas = document["components"]["schemas"]
    assert Settings.model_fields.keys() <= schemas["Invocation"]["properties"].keys()
    bare = {name for name, each in schemas.items() for key in each["properties"].values() if "description" not in key}
    assert bare == {"Stats", "TokenDetail"}  # dataclasses, each described as a whole
    assert document["paths"].keys() == OPERATIONS.keys()
    keyed = {path for path, methods in document["paths"].items() for each in methods.values() if "security" in each}
    assert keyed == {"/invocations", "/v1/chat/completions", "/v1/models", "/v1/models/{model}", "/metrics"}


def test_the_openapi_examples_run_and_the_replies_are_as_described(server):
    components = server.http.get("/openapi.json").json()["components"]

    def check(value, content):
        OAS31Validator(content["schema"] | {"components": components}).validate(value)

    def check_reply(path, reply):
        content = OPERATIONS[path]["responses"][str(reply.status_code)]["content"]
        kind = reply.headers["content-type"].partition(";")[0]
        check(reply.json() if kind == "application/json" else reply.text, content[kind])
        return reply.status_code

    for path in ("/invocations", "/v1/chat/completions"):
        body = OPERATIONS[path]["requestBody"]["content"]["application/json"]
        for example in body["examples"].values():
            check(example["value"], body)
            assert check_reply(path, server.http.post(path, json=example["value"])) == 200
        assert check_reply(path, server.http.post(path, json={})) == 400
        shown = OPERATIONS[path]["responses"]["200"]["content"]["application/json"]
        for example in shown["examples"].values():
            check(example["value"], shown)
    for path in ("/v1/models", "/execution-parameters", "/metrics"):
        assert check_reply(path, server.http.get(path)) == 200
    real, shown = server.http.post("/invocations", json=REQUESTS["Labels"]).json(), REPLIES["One query"]
    assert (real.keys(), real["token_ids"]) == (shown.keys(), shown["token_ids"])
    assert components["schemas"]["Reply"]["properties"].keys() ^ real.keys() == {
        "element",
        "id",
        "category_ids",
        "spare_categories",
    }


def test_settings_reach_the_model(server, eager):
    settings = {"tile": 224, "generation_mode": "slow", "labels_per_prompt": 1, "alternatives": 2, "seed": 3}
    reply = server.ask(SMALL, labels=SHAPES[:2], id="a", **settings).json()
    assert_same(reply, eager.detect(SMALL, SHAPES[:2], **settings))
    assert (reply["id"], reply["cut_off"], len(reply["tokens"][0]["alternatives"])) == ("a", False, 2)


@pytest.mark.parametrize("content_type", ["image/png", "application/jpeg", "application/x-www-form-urlencoded"])
def test_raw_bytes_whatever_they_are_called(server, eager, content_type):
    query = {"labels": "box = square,circle", "temperature": 0}
    reply = server.http.post(
        "/invocations", params=query, content=SMALL.read_bytes(), headers={"content-type": content_type}
    )
    assert_same(reply.json(), eager.detect(SMALL, {"box": "square", "circle": "circle"}, temperature=0))
    assert "box" in reply.json()["labels"]


def test_a_region_is_in_upright_pixels_and_output_type_is_as_in_python(server, eager):
    (exif := Image.Exif())[274] = 6
    turned = saved(Image.open(SAMPLE).convert("RGB").crop((0, 0, 400, 100)), "JPEG", exif=exif)
    reply = server.http.post("/invocations?phrase=square&output_type=point&region=0,200,100,400", content=turned)
    assert_same(reply.json(), eager.ground_gui(turned, "square", "point", region=(0, 200, 100, 400)))
    for kind in ("box", "point"):
        reply = server.ask(SMALL, task="ground_gui", phrase="square", output_type=kind)
        assert_same(reply.json(), eager.ground_gui(SMALL, "square", kind))
    assert "is for ground_gui" in server.ask(SMALL, labels=SHAPES, output_type="box").json()["error"]


def test_many_queries_share_one_vision_pass(server, eager):
    image = saved(Image.open(SMALL).rotate(180))
    queries = [{"labels": ["circle"]}, {"task": "point", "phrase": "square", "seed": 2}, {"prompt": "x " * 40_000}]
    first, second, third = server.ask(image, queries=queries, seed=1).json()["results"]
    assert_same(first, eager.detect(image, ["circle"], seed=1))
    assert_same(second, eager.point(image, "square", seed=2))
    assert (third["query"], third["type"]) == (2, "PromptError")
    assert sum(Result.from_dict(each).stats.passes_of("vision") for each in (first, second)) == 1


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_each_page_gets_a_result(server, eager, kind):
    first = Image.open(SMALL).convert("RGB")
    document = saved(first, kind, save_all=True, append_images=[first.rotate(90, expand=True)])
    response = server.ask(document, labels=SHAPES, dpi=72)
    assert [each["page"] for each in response.json()["results"]] == [1, 2]
    for reply, page in zip(response.json()["results"], pages(document, dpi=72), strict=True):
        assert_same(reply, eager.detect(page, SHAPES))
    logged = wait_for(lambda: [e for e in server.logged("request") if e["id"] == response.headers["x-request-id"]])
    assert logged[0]["prompts"] == 2


def test_the_hugging_face_shape(server, eager):
    def ask(**parameters):
        request = {"inputs": encoded(SAMPLE), "parameters": {"candidate_labels": SHAPES, **parameters}}
        return server.http.post("/invocations", json=request).json()

    best = sorted(eager.detect(SAMPLE, SHAPES), key=lambda each: -each.confidence)
    found = ask()
    assert [(each["label"], list(each["box"].values())) for each in found] == [
        (each.label, [round(at) for at in each.coordinates]) for each in best
    ]
    assert list(found[0]) == ["label", "score", "box"] and list(found[0]["box"]) == ["xmin", "ymin", "xmax", "ymax"]
    assert [each["box"] for each in ask(top_k=2)] == [each["box"] for each in found[:2]]
    assert ask(threshold=1) == []
    candidates = ["a circle.", "a square."]
    assert "diamond" in eager.detect(SAMPLE, candidates).labels
    assert {each["label"] for each in ask(candidate_labels=candidates)} == set(candidates)


def test_a_hugging_face_answer_that_was_cut_off_is_an_error(server):
    labels = ["circle", "ab " * 900]  # this makes the demo model loop
    assert server.ask(SAMPLE, labels=labels).json()["stop_reason"] == "loop"
    request = {"inputs": encoded(SAMPLE), "parameters": {"candidate_labels": labels}}
    reply = server.http.post("/invocations", json=request)
    assert (reply.status_code, reply.json()["type"]) == (422, "CutOffError") and "(loop)" in reply.json()["error"]
    assert lines(server.http.post("/invocations", content=json.dumps(request), headers=JSON_LINES)) == [reply.json()]


@pytest.mark.parametrize("reason", [each for each in get_args(StopReason) if each != "end"])
def test_every_form_of_reply_tells_of_every_cut(reason):
    events = [{"query": 0, "result": served_result(Result((), (9, 9), stop_reason=reason))}]
    envelope = {"model": {"name": "a", "fingerprint": "b"}}

    def reply(**form):
        return whole_reply(InferenceRequest(b"", [], **form), events, envelope)

    assert reply()["cut_off"] and reply(listed=True)["results"][0]["cut_off"]
    assert reply(chat=ChatOptions([], False))["choices"][0]["finish_reason"] == "length"
    assert reason in reply(hugging_face=HuggingFaceParameters(candidate_labels="a"))["error"]


def test_a_form_is_answered_as_json_is(server):
    def check(form, crops=(), query="", **fields):
        files = [("image", SMALL.read_bytes()), *(("examples", each) for each in crops)]
        reply, expected = server.http.post(f"/invocations?{query}", data=form, files=files), server.ask(SMALL, **fields)
        got, wanted = (each.raise_for_status().json() for each in (reply, expected))
        for one, other in zip(got.get("results", [got]), wanted.get("results", [wanted]), strict=True):
            assert (one["token_ids"], one["classes"]) == (other["token_ids"], other["classes"])

    for labels in ("square,é", ["square", "é"], '["square", "é"]'):
        check({"labels": labels, "phrase": "", "max_new_tokens": 8}, labels=["square", "é"], max_new_tokens=8)
    check({"max_new_tokens": 8}, query="labels=square&labels=circle", labels="square,circle", max_new_tokens=8)
    queries = [{"labels": ["square"]}, {"task": "point", "phrase": "circle"}]
    check({"queries": json.dumps(queries)}, queries=queries)
    asked = {"examples": [encoded(grey()), encoded(grey(9))], "box": [0, 0, 50, 50], "max_new_tokens": 8}
    check({"box": "0,0,50,50", "max_new_tokens": 8}, [grey(), grey(9)], **asked)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([("file", grey())], "a file named image"),
        ([("image", (None, "a.png"))], "one file named image, and this has 0"),
        ([("image", grey())] * 2, "this has 2"),
        ([("image", grey()), ("seed", (None, "1")), ("seed", (None, "2"))], "'seed' is given 2 times"),
        ([("image", grey()), ("lables", (None, "a"))], "did you mean 'labels'"),
        ([("image", grey())], "does not say what to find"),
        ([("labels", (None, "a"))] * 300, "over 200 parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_by_its_cause(server, parts, words):
    reply = server.http.post("/invocations", files=parts)
    assert reply.status_code == 400 and words in reply.json()["error"]


def test_health_is_ping(server):
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("given", ["Root=1-5f84c7a5;a/b_c", "", "a b", "a" * 201, '"<a>"', "é"], ids=range(6))
def test_a_callers_request_id_is_kept_if_it_is_plain(server, given):
    kept = server.http.post("/invocations", headers={"x-request-id": given.encode()}).headers["x-request-id"]
    assert kept == given if given.startswith("Root") else re.fullmatch("[0-9a-f]{32}", kept)
    wait_for(lambda: kept in [each["id"] for each in server.logged("request")])


def test_every_series_starts_at_zero():
    read = Service(ReplicaPlacement([object], 1), ServerOptions()).metrics.registry.get_sample_value
    for status in (*OPERATIONS["/invocations"]["responses"], "499"):
        assert read("la_neuron_requests_total", {"status": status}) == 0
    assert {read("la_neuron_results_total", {"stop_reason": each}) for each in get_args(StopReason)} == {0}


def test_a_bad_line_takes_only_its_own_place(server):
    good = json.dumps({"image": encoded(SMALL), "labels": ["square"]})
    damaged = json.dumps({"image": encoded(SMALL.read_bytes()[:200]), "labels": ["square"], "id": 7})
    content = "\r\n".join([good, "{oops", "", damaged, good])
    replies = lines(server.http.post("/invocations", content=content, headers=JSON_LINES))
    assert [reply.get("type") for reply in replies] == [None, "InputError", "ImageError", None]
    assert replies[2]["id"] == 7


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"image": str(SMALL)}, 400, "never opens"),
        ({"image": "http://127.0.0.1:9/a"}, 400, "never opens"),
        ({"image": "s3://bucket/key"}, 400, "never opens"),
        ({"image": encoded(str(SMALL).encode())}, 400, "not an image"),
        ({"labels": None, "examples": [str(SMALL)]}, 400, "never opens"),
        ({"image": "a!b"}, 400, "not valid base64"),
        ({"image": encoded(SMALL.read_bytes()[:200]), "stream": True}, 400, "damaged"),
        ({"image": encoded(b"%PDF-1.7 and no more")}, 400, "damaged"),
        ({"labels": None}, 400, "does not say what to find"),
        ({"labels": [1]}, 400, "should be text"),
        ({"temprature": 0}, 400, "did you mean 'temperature'"),
        ({"task": "pont"}, 400, "did you mean 'point'"),
        ({"task": "point"}, 400, "point takes phrase, not labels"),
        ({"queries": [{"labels": "a"}]}, 400, "inside each query"),
        ({"labels": [f"l{n}" for n in range(9000)], "tile": 28}, 413, "prompts, over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server, fields, status, words):
    reply = server.http.post("/invocations", json={"image": encoded(SMALL), "labels": ["square"]} | fields)
    assert (reply.status_code, reply.json()["status"]) == (status, status)
    assert words in reply.json()["error"]


def test_other_refusals_are_json_too(server):
    replies = [
        server.http.get("/nowhere"),
        server.http.get("/assets/nothing.js"),
        server.http.get("/invocations"),
        server.http.post("/invocations", files={"a": b"b"}),
    ]
    assert [reply.json()["status"] for reply in replies] == [404, 404, 405, 400]


def test_a_label_that_names_a_file_is_only_a_label(server, tmp_path):
    (tmp_path / "labels.txt").write_text("secret")
    reply = server.ask(SMALL, labels=[str(tmp_path / "labels.txt")], max_new_tokens=4).json()
    assert reply["classes"] == [str(tmp_path / "labels.txt")]
    refusal = server.ask(SMALL, labels=str(tmp_path / "labels.txt"))
    assert refusal.status_code == 400 and "secret" not in refusal.text


def test_the_log_is_json_without_the_request(server):
    replies = [
        server.ask(SMALL, labels=["private\nlabel"], max_new_tokens=4),
        server.ask(SMALL, labels="a", seed="private"),
    ]
    last = replies[-1].headers["x-request-id"]
    entries = wait_for(lambda: last in server.log and [json.loads(line) for line in server.log.splitlines()])
    assert [(entry["status"], entry.get("error")) for entry in entries[-2:]] == [(200, None), (400, "InputError")]
    assert "private" not in server.log and encoded(SMALL)[:12] not in server.log


def test_a_hugging_face_label_with_no_answer_is_not_called_absent():
    events = [{"query": 0, "result": served_result(Result((), (9, 9), classes=["cat", "dog"], unanswered=["dog"]))}]
    request = InferenceRequest(b"", [], hugging_face=HuggingFaceParameters(candidate_labels="cat,dog"))
    reply = whole_reply(request, events, {})
    assert (reply["status"], reply["type"]) == (422, "CutOffError") and "no answer for 'dog'," in reply["error"]


def test_the_query_string_applies_to_every_body_and_no_key_may_be_in_both(server):
    def post(query, **body):
        return server.http.post(f"/invocations?{query}", **body)

    asked = {"image": encoded(SMALL), "labels": "square"}
    for body in (
        {"json": asked},
        {"content": json.dumps(asked), "headers": JSON_LINES},
        {"data": {"labels": "square"}, "files": {"image": SMALL.read_bytes()}},
    ):
        reply = post("max_new_tokens=1&id=a", **body).json()
        assert (reply["id"], reply["cut_off"]) == ("a", True)
        refusal = post("labels=circle", **body).json()
        assert refusal["status"] == 400 and "both give 'labels'" in refusal["error"]
    parts = [{"type": "image_url", "image_url": f"data:image/png;base64,{encoded(SMALL)}"}, "Point to: circle."]
    chat = {"messages": [{"role": "user", "content": parts}], "model": "a", "seed": 1}
    assert len(post("n=2&max_tokens=1&model=a&api-version=1", json=chat).json()["choices"]) == 2
    assert "both give 'seed'" in post("seed=2", json=chat).json()["error"]["message"]
    hugging_face = {"inputs": encoded(SAMPLE), "parameters": {"candidate_labels": SHAPES}}
    assert len(post("top_k=1&token=a", json=hugging_face).raise_for_status().json()) == 1
    assert "region" in post("region=0,0,99,99", json=hugging_face).json()["error"]
    assert post(f"labels={'a' * 2000}", content="{}\n" * 9000, headers=JSON_LINES).status_code == 413


def test_what_others_put_beside_json_is_passed_over(server):
    asked = {"image": encoded(SMALL), "labels": "square", "max_new_tokens": 1}
    attributes = {"x-amzn-sagemaker-custom-attributes": "trace=1&labels=circle"}
    for query in ("", "?api-version=1&token=%ff&token=b&n=1"):
        assert server.http.post(f"/invocations{query}", json=asked, headers=attributes).json()["classes"] == ["square"]
    assert "not percent-encoded" in server.http.post("/invocations?id=%ff", json=asked).json()["error"]


def test_only_the_logged_routes_have_a_request_id(server):
    assert all("x-request-id" in server.http.post(path).headers for path in ("/invocations", "/v1/chat/completions"))
    others = [server.http.get(path) for path in ("/v1/models", "/health", "/nowhere", "/invocations")]
    others.append(server.http.post("/invocations", headers={"origin": "https://other.example"}))
    assert [each.status_code for each in others if "x-request-id" not in each.headers] == [200, 200, 404, 405, 403]
