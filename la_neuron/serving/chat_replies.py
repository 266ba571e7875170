"""A replica's events in the shapes that OpenAI's clients read: a completion, a stream of chunks, or an error."""

import json
import math
import time
import uuid

from la_neuron.core.protocol import Record
from la_neuron.serving.chat import ChatOptions

EVENT_STREAM_TYPE = "text/event-stream"
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for the logarithm of 0, which JSON cannot hold


def chat_error(record: Record) -> Record:
    status = record["status"]
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": record["error"], "type": kind, "param": None, "code": record["type"]}}


def server_sent(record: Record) -> bytes:
    return b"data: %s\n\n" % json.dumps(record, separators=(",", ":")).encode()


def completion(options: ChatOptions, results: list[Record], envelope: Record) -> Record:
    """`results` are in the order of the choices."""
    choices = [
        {"index": index, "message": {"role": "assistant", "content": _before_stop(result["answer"], options.stop)}}
        | _ending(result, options.stop)
        for index, result in enumerate(results)
    ]
    return _head("chat.completion", envelope) | {"choices": choices, "usage": _usage(results)}


class ChatStream:
    """Each choice's chunks add up to the text that `completion` gives."""

    def __init__(self, options: ChatOptions, envelope: Record) -> None:
        self._options = options
        self._head = _head("chat.completion.chunk", envelope) | ({"usage": None} if options.include_usage else {})
        self._decoded: dict[int, str] = {}  # by choice, as is the next
        self._sent: dict[int, int] = {}
        self._results: list[Record] = []

    def after(self, event: Record) -> bytes:
        """What to send for a piece of text or a result."""
        index, result, stop, chunks = event["query"], event.get("result"), self._options.stop, b""
        if index not in self._sent:
            self._decoded[index], self._sent[index] = "", 0
            chunks += self._chunk(index, {"role": "assistant", "content": ""})
        self._decoded[index] += event.get("text", "")
        text = _before_stop(result["answer"], stop) if result else _surely_before_stop(self._decoded[index], stop)
        if piece := text[self._sent[index] :]:
            self._sent[index] = len(text)
            chunks += self._chunk(index, {"content": piece})
        if result:
            self._results.append(result)
            chunks += self._chunk(index, {}, **_ending(result, stop))
        return chunks

    def end(self) -> bytes:
        usage = self._head | {"choices": [], "usage": _usage(self._results)}
        return (server_sent(usage) if self._options.include_usage else b"") + b"data: [DONE]\n\n"

    def _chunk(self, index: int, delta: Record, **ending: object) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | ending
        return server_sent(self._head | {"choices": [choice]})


def _head(kind: str, envelope: Record) -> Record:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": envelope["model"]["name"],
        "system_fingerprint": envelope["model"]["fingerprint"],
    }


def _before_stop(text: str, stop: list[str]) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=None)]


def _surely_before_stop(text: str, stop: list[str]) -> str:
    """Of a text that may go on, and so may end in the first part of a stop string."""
    begun = max((length for each in stop for length in range(len(each)) if text.endswith(each[:length])), default=0)
    return _before_stop(text, stop)[: len(text) - begun]


def _ending(result: Record, stop: list[str]) -> Record:
    is_whole = not result["cut_off"] or any(each in result["answer"] for each in stop)
    tokens = [_logprob(each) | {"top_logprobs": _likeliest(each)} for each in result["tokens"]]
    return {
        "logprobs": {"content": tokens} if tokens else None,
        "finish_reason": "stop" if is_whole else "length",
        "stop_reason": result["stop_reason"],  # this and the next are our own
        "notices": result["notices"],
    }


def _likeliest(token: Record) -> list[Record]:
    """OpenAI counts the chosen token among these, and `alternatives` does not."""
    ranked = sorted([token, *token["alternatives"]], key=lambda each: -each["probability"])
    return [_logprob(each) for each in ranked[:-1]]


def _logprob(token: Record) -> Record:
    logprob = math.log(token["probability"]) if token["probability"] else LEAST_LOGPROB
    return {"token": token["text"], "logprob": logprob, "bytes": None}


def _usage(results: list[Record]) -> Record:
    """The choices share one prompt. One that the deadline kept from running counts none."""
    prompt = max(each["stats"]["prompt_tokens"] for each in results)
    answers = sum(len(each["token_ids"]) for each in results)
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
