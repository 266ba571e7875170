"""The real `openai` client against the real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import boto3
import openai
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from tests.support.recorded import FIXTURES, GENERATIONS, SAMPLE
from tests.support.running import encoded, lines, saved

PROMPT = "Locate all the instances that matches the following description: circle</c>square</c>triangle."


def client_of(server, key=None):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or server.key or "none", http_client=http)


@pytest.fixture
def client(server):
    with client_of(server) as opened:
        yield opened


def image_part(image=SAMPLE, **more):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}", **more}}


def text_part(text=PROMPT):
    return {"type": "text", "text": text}


def user(*parts):
    return {"role": "user", "content": parts}


def body(image=SAMPLE, prompt=PROMPT, **fields):
    return {"model": "nvidia/LocateAnything-3B", "messages": [user(image_part(image), text_part(prompt))]} | fields


def pieces(chunks, index=0):
    deltas = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.index == index]
    return list(filter(None, deltas))


@pytest.mark.parametrize("stream", [False, True])
def test_the_recorded_answers(client, stream):
    def check(case):
        settings = case["settings"] | {"guards": False}
        limit = settings.pop("max_new_tokens", None)
        asked = body(FIXTURES / case["image"], case["prompt"], max_completion_tokens=limit, extra_body=settings)
        if stream:
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = client.chat.completions.create(**asked)
        [choice], usage = reply.choices, reply.usage
        assert (choice.message.role, choice.message.content) == ("assistant", case["answer"]), case["case"]
        assert usage.prompt_tokens == len(case["ids_before_image"] + case["ids_after_image"]) + case["image_tokens"]
        assert usage.completion_tokens == len(case["token_ids"]) == usage.total_tokens - usage.prompt_tokens
        was_cut = len(case["token_ids"]) >= (limit or math.inf) and not case["answer"].endswith("<|im_end|>")
        return choice.finish_reason, was_cut

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(check, GENERATIONS[stream::5])) == {("stop", False), ("length", True)}


def test_replies_have_every_field_that_openai_requires(client, server, eager):
    [model] = [Model.model_validate(each) for each in server.http.get("/v1/models").json()["data"]]
    assert [each.id for each in client.models.list()] == [model.id] == [eager.engine.source.name]
    assert ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=body()).json()).model == model.id
    reply = server.http.post("/v1/chat/completions", json=body(stream=True))
    *events, done = [each.removeprefix("data: ") for each in reply.text.removesuffix("\n\n").split("\n\n")]
    chunks = [ChatCompletionChunk.model_validate_json(each) for each in events]
    assert (reply.headers["content-type"], done, len({each.id for each in chunks})) == (
        "text/event-stream",
        "[DONE]",
        1,
    )
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    expected = eager.predict(SAMPLE, PROMPT)
    assert "".join(pieces(chunks)) == expected.answer and len(pieces(chunks)) >= len(expected) > 1


def test_what_other_servers_users_send_changes_nothing(client, eager):
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        user(text_part(PROMPT[:9]), image_part(detail="high"), text_part(PROMPT[9:])) | {"name": "me"},
    ]
    extra = {"skip_special_tokens": False, "spaces_between_special_tokens": False, "top_k": -1, "tile": None}
    extra |= {"request_id": "a", "priority": 1, "cache_salt": "b", "echo": False, "add_generation_prompt": True}
    extra |= {"include_stop_str_in_output": False, "mm_processor_kwargs": {}, "use_beam_search": False}
    extra |= {"length_penalty": 1.0, "stop_token_ids": [151645], "verbosity": "medium"}
    extra |= {"stream_options": {"continuous_usage_stats": True}}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    idle = {"temperature": None, "stop": None, "n": None, "presence_penalty": 0, "user": "me", "logit_bias": {}}
    reply = client.chat.completions.create(**body(messages=messages), **tools, **idle, extra_body=extra)
    assert reply.choices[0].message.content == eager.predict(SAMPLE, PROMPT).answer


def test_each_choice_has_the_next_seed(client, eager):
    settings = {"temperature": 3, "top_p": 1, "top_k": 5, "generation_mode": "slow", "max_new_tokens": 12}
    expected = [eager.predict(SAMPLE, PROMPT, seed=seed, **settings) for seed in (4, 5, 6)]
    asked = body(n=3, seed=4, extra_body=settings)
    reply, chunks = client.chat.completions.create(**asked), list(client.chat.completions.create(**asked, stream=True))
    texts = [each.answer for each in expected]
    assert [each.message.content for each in reply.choices] == texts and len(set(texts)) > 1
    assert ["".join(pieces(chunks, index)) for index in range(3)] == texts
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


@pytest.mark.parametrize("stop", ["</box><ref>", ["never", "<|im_end|>"], ["box>", "</box><ref>sq"]], ids=str)
def test_the_text_ends_before_a_stop_string(client, eager, stop):
    answer = eager.predict(SAMPLE, PROMPT).answer
    expected = answer[
        : min(answer.index(each) for each in ([stop] if isinstance(stop, str) else stop) if each in answer)
    ]
    assert client.chat.completions.create(**body(stop=stop)).choices[0].message.content == expected
    assert "".join(pieces(client.chat.completions.create(**body(stop=stop), stream=True))) == expected


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_ends_decoding_at_its_own_token(client, eager, mode, stream):
    whole = eager.predict(SAMPLE, PROMPT, generation_mode=mode, alternatives=0)
    first = [each.text for each in whole.tokens].index("<box>") + 1  # a coordinate, in the middle of a window
    text = [each.text for each in whole.tokens[: first + 1]]
    stops = {"stop": f"x>{text[-1]}"}, {"stop_token_ids": [whole.token_ids[first]]}
    for stop, expected in zip(stops, ("".join(text[:-2]) + "<bo", "".join(text)), strict=True):
        asked = body(logprobs=True, extra_body=stop | {"generation_mode": mode})
        if stream:
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**asked)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")
        assert reply.usage.completion_tokens == len(choice.logprobs.content) == first + 1


def test_langchain_with_its_own_blocks(server, eager):
    from langchain_core.messages import HumanMessage, SystemMessage
    from langchain_core.messages.content import create_image_block, create_text_block
    from langchain_openai import ChatOpenAI

    blocks = [create_image_block(base64=encoded(SAMPLE), mime_type="image/png"), create_text_block(PROMPT)]
    messages = [SystemMessage("You are a helpful assistant."), HumanMessage(content_blocks=blocks)]
    expected = eager.predict(SAMPLE, PROMPT)
    with openai.DefaultHttpxClient(trust_env=False) as http:
        model = ChatOpenAI(model="any", base_url=f"{server.url}/v1", api_key="none", http_client=http, max_tokens=500)
        whole, chunks = model.invoke(messages), list(model.stream(messages, stream_usage=True))
        assert model.invoke(messages, stop=["</ref>"]).text == expected.answer.partition("</ref>")[0]
    for reply in (whole, sum(chunks[1:], chunks[0])):
        assert (reply.text, reply.usage_metadata["output_tokens"]) == (expected.answer, len(expected.token_ids))


def test_the_model_is_retrieved_by_any_name(client):
    [listed] = client.models.list()
    assert client.models.retrieve(listed.id) == client.models.retrieve("nvidia/LocateAnything-3B") == listed


def test_a_marker_places_the_image(client, eager):
    leading, later = (client.chat.completions.create(**body(prompt=f"{each}<image-1>{PROMPT}")) for each in ("", "A "))
    plain = eager.predict(SAMPLE, PROMPT)
    assert (leading.choices[0].message.content, leading.usage.prompt_tokens) == (
        plain.answer,
        plain.stats.prompt_tokens,
    )
    assert later.choices[0].message.content == eager.predict(SAMPLE, f"A <image-1>{PROMPT}").answer


def test_logprobs(client, eager):
    expected = eager.predict(SAMPLE, PROMPT, alternatives=2).tokens
    tokens = client.chat.completions.create(**body(logprobs=True, top_logprobs=2)).choices[0].logprobs.content
    assert [each.token for each in tokens] == [each.text for each in expected]
    assert [math.exp(each.logprob) for each in tokens] == pytest.approx([e.probability for e in expected], abs=1e-3)
    assert [each.token for each in tokens[0].top_logprobs] == ["<ref>", expected[0].alternatives[0].text]


def test_a_deadline_is_a_length(client):
    [choice] = client.chat.completions.create(**body(extra_body={"deadline": 1e-6})).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("", "length", "deadline")
    assert "cut off at the deadline" in choice.notices[0]


WHOLE = user(image_part(), text_part())
REFUSED = {
    "cannot call tools": {"tools": [{"type": "function", "function": {"name": "f"}}]},
    "presence_penalty=0.5 is not": {"presence_penalty": 0.5},
    "would lose them all": {"skip_special_tokens": True},
    "response_format=": {"response_format": {"type": "json_object"}},
    "echo=true is not": {"echo": True},
    "no beam search": {"use_beam_search": True},
    "no image to put at <image-2>": {"messages": [user(image_part(), text_part("Find <image-2>."))]},
    "tile=224 is not": {"tile": 224},
    "region=": {"region": [0, 0, 50, 50]},
    "min_confidence=0.5": {"min_confidence": 0.5},
    "did you mean 'temperature'": {"temprature": 0},
    "are one setting": {"max_tokens": 5, "max_completion_tokens": 6},
    "system message is not": {"messages": [{"role": "developer", "content": "Answer in JSON."}, WHOLE]},
    "answers a single turn": {"messages": [WHOLE, {"role": "assistant", "content": None, "tool_calls": []}, WHOLE]},
    "this has 0": {"messages": [{"role": "user", "content": PROMPT}]},
    "this has 2": {"messages": [user(image_part(), image_part(), text_part())]},
    "needs a prompt": {"messages": [user(image_part())]},
    "'text' or 'image_url', not 'video_url'": {"messages": [user({"type": "video_url"})]},
    "should have the key 'text'": {"messages": [user(image_part(), {"type": "text"})]},
    'detail="low"': {"messages": [user(image_part(detail="low"), text_part())]},
    "never opens": {"messages": [user({"type": "image_url", "image_url": SAMPLE.as_uri()}, text_part())]},
    "one image, not a PDF": {"messages": [user(image_part(saved(Image.new("L", (9, 9)), "PDF")), text_part())]},
    "too long": {"messages": [user(image_part(), text_part("x " * 40_000))], "stream": True, "n": 2},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(client, server, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**body(), extra_body=REFUSED[cause])
    assert cause in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"
    assert server.http.post("/invocations", json=body() | REFUSED[cause]).json() == {"error": refusal.value.body}


def test_other_routes_of_openai_are_not_found_in_its_shape(client):
    with pytest.raises(openai.NotFoundError) as refusal:
        client.embeddings.create(model="any", input=PROMPT)
    assert "/v1/chat/completions" in refusal.value.body["message"]


def test_through_sagemaker_and_in_json_lines(front, server, eager):
    runtime, expected = boto3.client("sagemaker-runtime"), eager.predict(SAMPLE, PROMPT).answer
    call = {"EndpointName": "finder", "ContentType": "application/json"}
    reply = json.load(runtime.invoke_endpoint(**call, Body=json.dumps(body()))["Body"])
    assert reply["choices"][0]["message"]["content"] == expected
    parts = runtime.invoke_endpoint_with_response_stream(**call, Body=json.dumps(body(stream=True)))["Body"]
    events = b"".join(part["PayloadPart"]["Bytes"] for part in parts).split(b"data: ")[1:-1]
    assert "".join(pieces(map(ChatCompletionChunk.model_validate_json, events))) == expected
    content = "\n".join(map(json.dumps, [body(), body(tile=224)]))
    good, bad = lines(server.http.post("/invocations", content=content, headers={"content-type": "application/jsonl"}))
    assert (good["choices"], bad["status"]) == (reply["choices"], 400)


def test_cors_is_off_by_default(server):
    assert "access-control-allow-origin" not in server.http.get("/v1/models", headers={"origin": "null"}).headers


def test_a_plain_string_is_a_part_of_text(client):
    plain, usual = (
        client.chat.completions.create(model="a", messages=[user(image_part(), part)]) for part in (PROMPT, text_part())
    )
    assert (plain.choices, plain.usage) == (usual.choices, usual.usage)
