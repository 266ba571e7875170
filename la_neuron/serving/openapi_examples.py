"""The examples in the OpenAPI document. Each request runs as it is, and the replies are the demo model's."""

import base64
import io
import json

from PIL import Image

from la_neuron.core.protocol import Record
from la_neuron.core.queries.tasks import TASKS
from la_neuron.demo import SAMPLE_PICTURE


def _small_sample() -> str:
    """A few lines of base64, which leave the other keys in view."""
    with Image.open(SAMPLE_PICTURE) as sample:
        small = sample.convert("RGB").resize((224, 224), Image.Resampling.NEAREST).quantize(5)
    small.save(buffer := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def _lines(*records: Record, form: str = "{}\n") -> str:
    return "".join(form.format(json.dumps(record)) for record in records)


IMAGE = _small_sample()

_CONTENT = [
    {"type": "text", "text": f"{TASKS['detect'].opening}square."},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
]
_CHAT = {"messages": [{"role": "user", "content": _CONTENT}]}
CHAT_REQUESTS = {"Chat": _CHAT, "Streamed chat": {"stream": True} | _CHAT}
REQUESTS = {
    "Labels": {"labels": ["square"], "image": IMAGE},
    "A phrase, with settings": {"phrase": "circle", "min_confidence": 0.5, "temperature": 0, "image": IMAGE},
    "Several queries": {"queries": [{"labels": ["square"]}, {"task": "point", "phrase": "circle"}], "image": IMAGE},
    "Streamed": {"labels": ["square"], "stream": True, "image": IMAGE},
    "Hugging Face": {"parameters": {"candidate_labels": ["square"]}, "inputs": IMAGE},
    "Chat": _CHAT,
}
REQUEST_LINES = _lines(*({"id": label, "labels": [label], "image": IMAGE} for label in ("square", "circle")))

_ANSWER = "<ref>square</ref><box><280><620><440><1000></box>"
_BOX, _CONFIDENCE, _FINGERPRINT = [62.72, 138.88, 98.56, 224.0], 0.9974, "36163b1d98e6..."
_RESULT = {
    "format_version": 1,
    "image_size": [224, 224],
    "xyxy": [_BOX],
    "labels": ["square"],
    "confidence": [_CONFIDENCE],
    "class_id": [0],
    "spellings": ["square"],
    "whole_image": [False],
    "certainty": [0.9973],
    **{key: [] for key in ("points", "point_labels", "point_confidence", "point_class_id", "point_spellings")},
    "point_certainty": [],
    "answer": f"{_ANSWER}<|im_end|>",
    "token_ids": [436, 330, 437, 434, 719, 1059, 879, 1439, 435, 430],
    "stop_reason": "end",
    "classes": ["square"],
    "unanswered": [],
    "notices": [],
    "tokens": [],
    "stats": {"prompt_tokens": 103, "answer_tokens": 10},
    "cut_off": False,
}
_ENVELOPE = {
    "model": {"name": "model", "fingerprint": _FINGERPRINT},
    "model_variant": {"layers": [2, 3], "dtype": "float32", "quantize": None, "max_patches": 4096},
    "slots": 8,
}
_DETECTION = {"label": "square", "coordinates": _BOX, "confidence": _CONFIDENCE, "class_id": 0, "spelling": "square"}
_HEAD = {"id": "chatcmpl-5f1c...", "created": 1767225600, "model": "model", "system_fingerprint": _FINGERPRINT}
_ENDING: Record = {"logprobs": None, "finish_reason": "stop", "stop_reason": "end", "notices": []}

COMPLETION = _HEAD | {
    "object": "chat.completion",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": _RESULT["answer"]}} | _ENDING],
    "usage": {"prompt_tokens": 103, "completion_tokens": 10, "total_tokens": 113},
}
REPLIES = {
    "One query": _RESULT | _ENVELOPE,
    "Queries or pages": {"results": [{"query": 0} | _RESULT]} | _ENVELOPE,
    "Hugging Face": [
        {"label": "square", "score": _CONFIDENCE, "box": {"xmin": 63, "ymin": 139, "xmax": 99, "ymax": 224}}
    ],
    "Chat": COMPLETION,
}
STREAM = _lines(
    {"detection": _DETECTION | {"whole_image": False}, "certainty": 0.9973, "query": 0},
    {"result": _RESULT, "query": 0},
    {"done": True} | _ENVELOPE,
)
_DELTAS: list[Record] = [
    {"delta": {"role": "assistant", "content": ""}},
    {"delta": {"content": _RESULT["answer"]}},
    {"delta": {}} | _ENDING,
]
_CHUNKS = [_HEAD | {"object": "chat.completion.chunk", "choices": [{"index": 0} | delta]} for delta in _DELTAS]
CHAT_STREAM = _lines(*_CHUNKS, form="data: {}\n\n") + "data: [DONE]\n\n"
MODELS = {
    "object": "list",
    "data": [{"id": "model", "object": "model", "created": 1767225600, "owned_by": "la-neuron"}],
}
