"""OpenAI's chat completions: the request, which of its keys this model can honour, and the replies and errors."""

import json
import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, model_validator

from la_neuron.core.errors import InputError, PromptError, SettingsError
from la_neuron.core.protocol import Record
from la_neuron.core.queries.wording import SYSTEM_PROMPT
from la_neuron.core.settings import Count, DecodeSettings, Seconds, Settings
from la_neuron.core.stats import StopReason
from la_neuron.core.validation import Schema

MAX_CHOICES = 128
MAX_PARTS = 100
MAX_STOPS = 16

# These cannot change an answer.
_IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint"),
    *("cache_control", "cache_prompt", "cache_salt", "request_id", "priority"),
    *("include_obfuscation", "continuous_usage_stats", "include_reasoning"),
}
_NO_TOOLS = "this model cannot call tools"
_NO_PENALTY = "the only penalty is repetition_penalty"
_FIXED_SIZE = "the image is always seen as large as the model takes it"
_NO_BEAMS = "there is no beam search"
_FIXED_TEMPLATE = "the chat template is fixed"
_NO_FORMAT = "the reply is the model's own text. For boxes as JSON, send labels or a prompt to /invocations"
# For each key that cannot be honoured: why, and then the values of it that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (_NO_PENALTY, 0),
    "presence_penalty": (_NO_PENALTY, 0),
    "logit_bias": ("logits cannot be biased", {}),
    "min_p": ("sampling is limited only by top_p and top_k", 0),
    "min_tokens": ("the model ends its own answer", 0),
    "ignore_eos": ("the model ends its own answer", False),
    "custom_logit_processor": ("the server runs no code from a request",),
    "tools": (_NO_TOOLS, []),
    "functions": (_NO_TOOLS, []),
    "tool_choice": (_NO_TOOLS, "none", "auto"),
    "function_call": (_NO_TOOLS, "none", "auto"),
    "response_format": (_NO_FORMAT, {"type": "text"}),
    "modalities": (_NO_FORMAT, ["text"]),
    "reasoning_effort": ("this model does not reason", "none"),
    "verbosity": ("the model ends its own answer", "medium"),
    "use_beam_search": (_NO_BEAMS, False),
    "best_of": (_NO_BEAMS, 1),
    "length_penalty": (_NO_PENALTY, 1),
    "bad_words": ("logits cannot be biased", []),
    "chat_template_kwargs": (_FIXED_TEMPLATE, {}, {"enable_thinking": False}),
    "add_generation_prompt": (_FIXED_TEMPLATE, True),
    "continue_final_message": (_FIXED_TEMPLATE, False),
    "add_special_tokens": (_FIXED_TEMPLATE, False),
    "mm_processor_kwargs": (_FIXED_SIZE, {}),
    "echo": ("the reply is only the answer", False),
    "return_token_ids": ("for token_ids, send the prompt to /invocations", False),
    "include_stop_str_in_output": ("the text ends before a stop string. For a token, use stop_token_ids", False),
    "skip_special_tokens": ("boxes are special tokens, so the answer would lose them all", False),
    "spaces_between_special_tokens": (_NO_FORMAT, False),
    "detail": (_FIXED_SIZE, "auto", "high", "original"),
    **{
        name: ("it acts on parsed boxes, and a chat's reply is one prompt's text. Use /invocations", field.default)
        for name, field in Settings.model_fields.items()
        if name not in (*DecodeSettings.model_fields, "deadline")
    },
}

EVENT_STREAM_TYPE = "text/event-stream"
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for the logarithm of 0, which JSON cannot hold


class _ChatSchema(Schema):
    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        """Clients send null for what is not set. For top_p, null means off here as in all our calls."""
        if not isinstance(given, dict):
            return given
        kept = {
            key: value for key, value in given.items() if key not in _IGNORED and (value is not None or key == "top_p")
        }
        if kept.get("tool_choice") == "none":
            kept.pop("tools", None)
        for key in [key for key in kept if key in _UNSUPPORTED]:
            reason, *harmless = _UNSUPPORTED[key]
            if (value := kept.pop(key)) not in harmless:
                raise ValueError(f"{key}={_shown(value)} is not supported: {reason}")
        return kept | ({"top_k": 0} if kept.get("top_k") == -1 else {})  # vLLM's and SGLang's "off"


def _shown(value: Any) -> str:
    return "..." if isinstance(value, list | dict) else json.dumps(value)[:40]


class _OrText(BeforeValidator):
    """A string is expanded to the full form. A union would report each fault once for each of its members."""

    def __init__(self, expand: Callable[[str], object]) -> None:
        super().__init__(lambda given: expand(given) if isinstance(given, str) else given)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [handler(schema), {"type": "string"}]}


class _Content(_ChatSchema):
    # Such as a message's `name` or LangChain's `id` of a part, which the official template leaves out too.
    model_config = ConfigDict(extra="ignore")


class ChatImage(_Content):
    url: str = Field(description="A data: URL, such as data:image/png;base64,... The server opens no other URL.")


class ChatPart(_Content):
    type: Literal["text", "image_url"] = Field(description="Which of the other two keys this part has.")
    text: str | None = Field(default=None, description="The prompt. Several parts of text are joined as they are.")
    image_url: Annotated[ChatImage | None, _OrText(lambda url: {"url": url})] = Field(
        default=None, description="The image. It comes first in the prompt, or where the text says <image-1>."
    )

    @model_validator(mode="after")
    def _has_its_key(self) -> "ChatPart":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type!r} should have the key {self.type!r}, and no other")
        return self


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class ChatMessage(_Content):
    role: str = Field(description=f"user; or system or developer, if it says only {SYSTEM_PROMPT!r}")
    content: Annotated[list[Annotated[ChatPart, _OrText(_text_part)]], _OrText(lambda text: [text])] = Field(
        default=[], max_length=MAX_PARTS, description="One image and the prompt."
    )

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.content)


class ChatStreamOptions(_ChatSchema):
    include_usage: bool = Field(default=False, description="End the stream with a chunk that counts the tokens.")


@dataclass(frozen=True)
class ChatOptions:
    """What shapes the reply. Unlike the request, it holds no image."""

    stop: list[str]
    include_usage: bool
    stop_token_ids: Sequence[int] = ()


class ChatRequest(_ChatSchema, DecodeSettings):
    """OpenAI's chat completion request. Its other keys are accepted where they cannot change the answer."""

    messages: list[ChatMessage] = Field(max_length=MAX_PARTS, description="One user message, with an image and text.")
    model: str = Field(default="", description="Any name. The server has one model, which the reply names.")
    max_completion_tokens: Count | None = Field(default=None, description="OpenAI's name for max_new_tokens.")
    max_tokens: Count | None = Field(default=None, description="OpenAI's older name for max_new_tokens.")
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="How many answers to draw, each with the next seed.")
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=100)]], _OrText(lambda text: [text])] = Field(
        default=[],
        max_length=MAX_STOPS,
        description="Decoding stops at any of these, which the text leaves out.",
    )
    stop_token_ids: list[int] = Field(
        default=[], max_length=MAX_STOPS, description="Decoding stops at any of these tokens, which stays in the text."
    )
    logprobs: bool = Field(default=False, description="Give each token's log probability.")
    top_logprobs: int = Field(default=0, ge=0, le=20, description="Also give this many of the likeliest tokens.")
    stream: bool = Field(default=False, description="Answer in server-sent events, as the text is decoded.")
    stream_options: ChatStreamOptions = Field(default=ChatStreamOptions(), description="For a streamed reply.")
    deadline: Seconds | None = Field(default=None, description="Seconds, after which the reply is the text so far.")

    def image_and_prompt(self) -> tuple[str, str]:
        system = [each for each in self.messages if each.role in ("system", "developer")]
        if any(each.text.strip() not in ("", SYSTEM_PROMPT) for each in system):
            raise PromptError(
                f"a system message is not supported: the model's own is fixed, as {SYSTEM_PROMPT!r} "
                "Leave it out, and say what to find in the user's message"
            )
        turns = [each for each in self.messages if each not in system]
        if (roles := [each.role for each in turns]) != ["user"]:
            raise PromptError(f"this model answers a single turn. Send one message from the user, not {roles!r:.80}")
        images = [part.image_url.url for each in self.messages for part in each.content if part.image_url]
        if len(images) != 1:
            raise InputError(f"a request needs exactly one part of type image_url, and this has {len(images)}")
        return images[0], turns[0].text

    def settings(self) -> list[dict[str, Any]]:
        """For each choice."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Settings.model_fields.keys()}
        limits = {self.max_completion_tokens, self.max_tokens, given.get("max_new_tokens")} - {None}
        if len(limits) > 1:
            raise SettingsError("max_completion_tokens, max_tokens and max_new_tokens are one setting. Give only one")
        if limits:
            given["max_new_tokens"] = limits.pop()
        if self.logprobs or self.top_logprobs:
            given["alternatives"] = max(self.top_logprobs, self.alternatives or 0)
        return [given | {"seed": self.seed + index} for index in range(self.n)]


class ChatChoice(BaseModel):
    index: int = Field(description="Which of the `n` answers this is, from 0.")
    message: dict[str, str] = Field(
        description="The `role`, and the `content`: the model's text, whose coordinates are thousandths of the image."
    )
    logprobs: dict[str, Any] | None = Field(description="If asked for, `content` lists each token's `logprob`.")
    finish_reason: Literal["stop", "length"] = Field(description="`length` means that the answer was cut off.")
    stop_reason: StopReason = Field(description="Why the answer ended, more exactly. This key is not OpenAI's.")
    notices: list[str] = Field(description="Warnings about the image or the answer. This key is not OpenAI's.")


class ChatCompletion(BaseModel):
    id: str = Field(description="A new one for each reply.")
    object: Literal["chat.completion"] = Field(description="The kind of reply.")
    created: int = Field(description="When it was made, in Unix seconds.")
    model: str = Field(description="The name of the weights that answered.")
    system_fingerprint: str = Field(description="The hash of those weights.")
    choices: list[ChatChoice] = Field(description="The answers.")
    usage: dict[str, int] = Field(description="`prompt_tokens`, `completion_tokens` and `total_tokens`.")


class ChatRefusal(BaseModel):
    error: dict[str, str | None] = Field(
        description="The cause as `message`; OpenAI's `type` and `param`; and as `code`, the name of our own error."
    )


class ModelCard(BaseModel):
    id: str = Field(description="The name of the weights.")
    object: Literal["model"] = Field(default="model", description="The kind of reply.")
    created: int = Field(description="When the server started, in Unix seconds.")
    owned_by: str = Field(default="la-neuron", description="Who serves it.")


class ModelList(BaseModel):
    object: Literal["list"] = Field(description="The kind of reply.")
    data: list[ModelCard] = Field(description="The server's one model.")


def chat_error(record: Record) -> Record:
    status = record["status"]
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    error = {"message": record["error"], "type": kind, "param": None, "code": record["type"]}
    return ChatRefusal(error=error).model_dump()


def model_list(name: str, created: int) -> ModelList:
    return ModelList(object="list", data=[ModelCard(id=name, created=created)])


def server_sent(record: Record) -> bytes:
    return b"data: %s\n\n" % json.dumps(record, separators=(",", ":")).encode()


def completion(options: ChatOptions, results: list[Record], envelope: Record) -> Record:
    """`results` are in the order of the choices."""
    choices = [_choice(index, result, options.stop) for index, result in enumerate(results)]
    reply = ChatCompletion(**_head("chat.completion", envelope), choices=choices, usage=_usage(results))
    return vars(reply) | {"choices": list(map(vars, choices))}  # `model_dump` would copy every token's logprobs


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
            ending = {key: value for key, value in _choice(index, result, stop) if key not in ("index", "message")}
            chunks += self._chunk(index, {}, **ending)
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


def _choice(index: int, result: Record, stop: list[str]) -> ChatChoice:
    is_whole = not result["cut_off"] or any(each in result["answer"] for each in stop)
    tokens = [_logprob(each) | {"top_logprobs": _likeliest(each)} for each in result["tokens"]]
    return ChatChoice(
        index=index,
        message={"role": "assistant", "content": _before_stop(result["answer"], stop)},
        logprobs={"content": tokens} if tokens else None,
        finish_reason="stop" if is_whole else "length",
        stop_reason=result["stop_reason"],
        notices=result["notices"],
    )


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
