"""The shapes of a reply, made from a replica's events."""

import json
from urllib.parse import urlencode

from la_neuron.serving.orders import Order
from la_neuron.serving.refusals import DeadlineError, Record, error_record
from la_neuron.serving.schema import HuggingFaceParameters

CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"  # the one header that SageMaker carries, both ways
STREAM_TYPE = "application/x-ndjson"


def json_line(record: object) -> bytes:
    """ASCII, so that no label can break a line or an encoding."""
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def model_attributes(model: Record) -> str:
    return urlencode({"model": model["name"][:60], "fingerprint": model["fingerprint"]})


def error_headers(status: int) -> dict[str, str]:
    return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}.get(status, {})


def envelope(order: Order, model: Record) -> Record:
    return {"model": model} | ({} if order.id is None else {"id": order.id})


def whole_reply(order: Order, events: list[Record], model: Record) -> Record | list[Record]:
    """An error's record if the order failed as a whole. Among many results, an error takes only its own place."""
    outcomes = [{key: event[key] for key in event if key != "result"} | event.get("result", {}) for event in events]
    if failure := next((each for each in outcomes if "query" not in each), None):
        return failure | envelope(order, model)
    if order.listed or "page" in outcomes[0]:
        return {"results": sorted(outcomes, key=lambda each: (each.get("page"), each["query"]))} | envelope(
            order, model
        )
    [outcome] = outcomes
    del outcome["query"]
    if order.hugging_face and "error" not in outcome:
        return _hugging_face(outcome, order.hugging_face)
    return outcome | envelope(order, model)


def _hugging_face(result: Record, wanted: HuggingFaceParameters) -> Record | list[Record]:
    if result["stop_reason"] == "deadline":
        late = (
            "the deadline passed, and the Hugging Face reply cannot mark boxes as cut off. "
            'Ask for fewer labels, or send {"image": ..., "labels": ...} to get the boxes so far'
        )
        return error_record(DeadlineError(late))
    found = [
        {
            "label": label,
            "score": score,
            "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), map(round, box), strict=True)),
        }
        for label, score, box in zip(result["labels"], result["confidence"], result["xyxy"], strict=True)
    ]
    return sorted(found, key=lambda each: -each["score"])[: wanted.top_k]
