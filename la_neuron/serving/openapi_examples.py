"""The OpenAPI document's examples. Each request runs as it is, and the server's own code shapes the demo's answer."""

import base64
import io
from dataclasses import replace

from PIL import Image

from la_neuron.core.protocol import detection_record
from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.stats import Stats
from la_neuron.demo import SAMPLE_PICTURE
from la_neuron.serving.openai_chat import ChatOptions, ChatStream, model_list
from la_neuron.serving.replies import Envelope, ascii_line, served_result, stream_end, whole_reply
from la_neuron.serving.request_schemas import HuggingFaceParameters
from la_neuron.serving.requests import InferenceRequest


def _small_sample() -> str:
    """A few lines of base64, which leave the other keys in view."""
    with Image.open(SAMPLE_PICTURE) as sample:
        small = sample.convert("RGB").resize((224, 224), Image.Resampling.NEAREST).quantize(5)
    small.save(buffer := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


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
REQUEST_LINES = b"".join(ascii_line({"id": each, "labels": [each], "image": IMAGE}) for each in ("square", "circle"))

_SQUARE = Detection("square", (62.72, 138.88, 98.56, 224.0), 0.9974, class_id=0, spelling="square", certainty=0.9973)
_RESULT = Result(
    (_SQUARE,),
    image_size=(224, 224),
    answer="<ref>square</ref><box><280><620><440><1000></box><|im_end|>",
    token_ids=[436, 330, 437, 434, 719, 1059, 879, 1439, 435, 430],
    classes=["square"],
    stats=Stats(prompt_tokens=103, answer_tokens=10),
)
_EVENT = {"result": served_result(_RESULT), "query": 0}
_ENVELOPE = Envelope(
    model={"name": "model", "fingerprint": "36163b1d98e6..."},
    model_variant={"layers": [2, 3], "dtype": "float32", "quantize": None, "max_patches": 4096},
    slots=8,
).model_dump(exclude_none=True)
_CHAT_OPTIONS = ChatOptions(stop=[], include_usage=False)
_REQUEST = InferenceRequest(b"", [])
_FORMS = {
    "One query": _REQUEST,
    "Queries or pages": replace(_REQUEST, listed=True),
    "Hugging Face": replace(_REQUEST, hugging_face=HuggingFaceParameters(candidate_labels=["square"], threshold=0)),
    "Chat": replace(_REQUEST, chat=_CHAT_OPTIONS),
}
REPLIES = {name: whole_reply(request, [_EVENT], _ENVELOPE) for name, request in _FORMS.items()}
STREAM = ascii_line(detection_record(_SQUARE) | {"query": 0}) + ascii_line(_EVENT) + stream_end(_ENVELOPE)
_CHUNKS = ChatStream(_CHAT_OPTIONS, _ENVELOPE)
CHAT_STREAM = _CHUNKS.after(_EVENT) + _CHUNKS.end()
MODEL_LIST = model_list("model", created=1767225600).model_dump()
