"""A quick seeded fuzz of request bodies: whatever comes in, only a `LaNeuronError` may come out."""

import json
import random
from collections import Counter
from contextlib import suppress
from urllib.parse import urlencode

import httpx
import pytest

from la_neuron import LaNeuronError
from la_neuron.client import TooLargeError
from la_neuron.serving.openai_chat import ChatRequest
from la_neuron.serving.request_schemas import Invocation
from la_neuron.serving.requests import cost_of, image_size, parse_lines, parse_request, read_body
from tests.support.recorded import SAMPLE
from tests.support.running import encoded, grey

IMAGE = encoded(grey())
PARTS = [{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "text", "text": "Point to: circle."}]
REQUESTS = [
    {"image": IMAGE, "labels": ["circle", "square"], "max_new_tokens": 6},
    {"image": IMAGE, "queries": [{"phrase": "a"}, {"task": "detect_text"}], "stream": True, "max_new_tokens": 6},
    {"image": IMAGE, "examples": [IMAGE], "box": [1, 1, 30, 30], "max_new_tokens": 6},
    {"inputs": IMAGE, "parameters": {"candidate_labels": ["circle"], "top_k": 1}},
    {"messages": [{"role": "user", "content": PARTS}], "max_tokens": 6},
]
KEYS = [*Invocation.model_fields, "inputs", "parameters", "candidate_labels", "threshold", "", "\ud800"]
KEYS += [*ChatRequest.model_fields, "tools", "tool_choice", "text", "detail"]
VALUES = [
    *(None, True, 0, -1, 1, 28, 10**400, 1e308, 1e-320, 0.5, float("nan"), float("inf")),
    *("", " ", "\0", "\ud800", "é😀", "</c>", "<box>", '"', "data:", "=", "point", "visual_prompt", IMAGE, IMAGE[:60]),
    *([], [[]], [None], [""], ["\ud800"], [IMAGE], [0, 0, 0, 0], [1e308] * 4, [{}], {}, {"a": None}, {"\ud800": "b"}),
]


def mutated(value, chance):
    if isinstance(value, dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if chance.random() < 0.5 else KEYS)
        return value | {key: mutated(value.get(key), chance)}
    if isinstance(value, list) and value and chance.random() < 0.6:
        return [mutated(value[0], chance), *value[1:]]
    return chance.choice(VALUES)


def bodies(count, seed):
    """Each with its content type and its parameters."""
    chance = random.Random(seed)
    for _ in range(count):
        request = mutated(chance.choice(REQUESTS), chance)
        body, parameters = bytearray(json.dumps(request).encode()), ""
        if isinstance(request, dict) and chance.random() < 0.2:
            fields = {key: value for key, value in request.items() if key != "image"}
            body, parameters = bytearray(grey()), urlencode(fields, errors="surrogatepass")
        for _ in range(chance.choice([0, 0, 0, 1, 4])):
            at = chance.randrange(len(body) + 1)
            body[at : at + chance.randrange(4)] = chance.randbytes(chance.randrange(3))
        yield bytes(body), chance.choice(["", "", "application/json", "application/jsonlines"]), parameters


def test_reading_any_body():
    outcomes = Counter()
    for body, content_type, parameters in bodies(6000, seed=0):
        try:
            requests = (
                parse_lines(body)
                if content_type.endswith("lines")
                else [parse_request(read_body(body, content_type), parameters)]
            )
            for request in requests:
                if isinstance(request, LaNeuronError):
                    raise request
                assert cost_of(request, image_size(request.image), slots=8).prompts >= 1
            outcomes["read"] += 1
        except LaNeuronError as error:
            outcomes[type(error).__name__] += 1
    assert min(outcomes[kind] for kind in ("read", "InputError", "ImageError", "PromptError")) > 50


def test_a_damaged_form_is_never_read_in_part():
    request = httpx.Request("POST", "http://localhost", files={"image": grey(), "labels": (None, "cat,dog")})
    body, content_type = request.read(), request.headers["content-type"]
    assert read_body(body, content_type).form == {"labels": "cat,dog"}
    for cut, named in [(body, "multipart/form-data"), *((body[:at], content_type) for at in range(2, len(body) - 4))]:
        with pytest.raises(LaNeuronError, match="the form cannot be read"):
            read_body(cut, named)
    for at in range(len(body)):
        with suppress(LaNeuronError):
            parse_request(read_body(body[:at] + b"\xff" + body[at + 1 :], content_type))


def test_no_body_is_the_servers_fault(server):
    statuses = Counter()
    for body, content_type, parameters in bodies(250, seed=1):
        reply = server.http.post(f"/invocations?{parameters}", content=body, headers={"content-type": content_type})
        statuses[reply.status_code] += 1
        assert '"status":5' not in reply.text, body
    assert statuses.keys() == {200, 400}
    assert server.metric("admitted_prompts") == server.metric("admitted_bytes") == 0


@pytest.mark.parametrize("body", [b"[" * 600_000, b'{"labels": [' + b"0," * 600_000, b"{}\n" * 20_000], ids=range(3))
def test_bodies_that_would_be_slow_to_parse_are_refused_unread(body):
    with pytest.raises(TooLargeError):
        parse_lines(body)


@pytest.mark.parametrize(
    "spell", [lambda text: f"data:image/png;base64,{text}", lambda text: text.rstrip("="), lambda text: "\n".join(text)]
)
def test_the_usual_spellings_of_base64(spell):
    body = b"\xef\xbb\xbf" + json.dumps({"image": spell(IMAGE), "labels": "a"}).encode()
    assert parse_request(read_body(body, "text/plain")).image == grey()


def test_a_request_is_priced_without_decoding_its_png(monkeypatch):
    decoded = []
    monkeypatch.setattr("PIL.PngImagePlugin.PngImageFile.load", lambda image: decoded.append(image))
    assert image_size(SAMPLE.read_bytes()) == (448, 448) and not decoded


def test_a_regions_price_holds_however_the_image_is_turned():
    request = parse_request(read_body(b"pixels", "image/png"), "labels=cat&tile=100&tile_overlap=0&region=0,0,100,400")
    assert cost_of(request, (400, 100), 8).prompts == cost_of(request, (100, 400), 8).prompts == 4 + 1
