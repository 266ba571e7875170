"""The OpenAPI description of the routes."""

import json
from html import escape
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from la_neuron.protocol import HuggingFaceInvocation, Invocation
from la_neuron.results.record import ResultRecord
from la_neuron.serving.service import STREAM_TYPE

REFERENCE = "#/components/schemas/{model}"
ERRORS = {
    400: "The request cannot be used",
    401: "The API key is missing or wrong",
    413: "The request is past a limit",
    415: "The body is a form",
    429: "The server is full. Send it again",
    500: "The replica was lost, or a pass failed. The request may be the cause",
    503: "The model is loading. Send it again",
    504: "The deadline passed, with no boxes to give",
}


def _named(model: str) -> dict[str, str]:
    return {"$ref": REFERENCE.format(model=model)}


INVOCATIONS = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": {"oneOf": [_named("Invocation"), _named("HuggingFaceInvocation")]}},
            "application/jsonlines": {"schema": {"type": "string", "description": "One JSON request a line"}},
            "image/*": {"schema": {"type": "string", "format": "binary"}},
            "application/pdf": {"schema": {"type": "string", "format": "binary"}},
        },
    },
    "parameters": [
        {"name": "labels", "in": "query", "schema": {"type": "string"}, "description": "Beside a raw image"},
    ],
    "responses": {
        "200": {
            "description": "A result, with `model` and `cut_off`; for queries or pages, a list of them under `results`",
            "content": {
                "application/json": {"schema": {"anyOf": [_named("ResultRecord"), {"type": ["object", "array"]}]}},
                STREAM_TYPE: {"schema": {"type": "string", "description": "Detections, results, and last `done`"}},
            },
        },
        **{
            str(status): {"description": meaning, "content": {"application/json": {"schema": _named("Refusal")}}}
            for status, meaning in ERRORS.items()
        },
    },
}


def schemas() -> dict[str, Any]:
    models = (Invocation, HuggingFaceInvocation, ResultRecord)
    _, document = models_json_schema([(model, "validation") for model in models], ref_template=REFERENCE)
    keys = {"error": {"type": "string"}, "type": {"type": "string"}, "status": {"type": "integer"}}
    return {**document["$defs"], "Refusal": {"type": "object", "properties": keys, "required": list(keys)}}


def reference_page(document: dict[str, Any]) -> str:
    routes = [
        (f"{method.upper()} {path}", operation["summary"])
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    sections = [_table("Routes", routes)]
    for name in ("Invocation", "HuggingFaceInvocation", "HuggingFaceParameters"):
        schema = document["components"]["schemas"][name]
        keys = sorted(schema["properties"].items(), key=lambda item: "description" not in item[1])
        sections.append(_table(name, [_row(key, field, key in schema["required"]) for key, field in keys]))
    sections.append(_table("Refusals", [(str(status), meaning) for status, meaning in ERRORS.items()]))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>la-neuron API</title>'
        '<link rel="icon" href="data:,"><link rel="stylesheet" href="page.css"><h1>la-neuron API</h1>'
        f'<p>From <a href="openapi.json">openapi.json</a>, which any OpenAPI tool reads.</p>{"".join(sections)}</html>'
    )


def _row(key: str, field: dict[str, Any], required: bool) -> tuple[str, ...]:
    kinds = [" | ".join(each.get("enum", [each.get("type", "")])) for each in field.get("anyOf", [field])]
    default = "required" if required else "" if field.get("default") is None else json.dumps(field["default"])
    return key, " | ".join(kind for kind in kinds if kind != "null"), default, field.get("description", "")


def _table(title: str, rows: list[Any]) -> str:
    cells = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<h2>{title}</h2><table>{cells}</table>"


def describe(app: FastAPI) -> None:
    document = app.openapi()  # it is built once, and kept
    document["paths"]["/invocations"]["post"] |= INVOCATIONS
    document["components"] = {"schemas": schemas()}
