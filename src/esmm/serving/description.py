"""Builds the OpenAPI document from the model's columns, and a page that shows it."""

import json
from functools import partial
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader

from esmm.goals import VALUE_OUTPUTS
from esmm.history.observing import Observed
from esmm.kinds import kind_of
from esmm.kinds.base import JsonValue
from esmm.serving.events import EventReader
from esmm.serving.requests import MOST_BYTES, MOST_ROWS, STALL_SECONDS
from esmm.serving.served import Served
from esmm.settings import MOST_EXPLAINED

_KEY = JsonValue(["string", "integer"], "The key of a side table.", "a")
_POSITION = JsonValue(["number"], "Optional: the slot shown. By default the first.", 1)
_REQUEST = JsonValue(["string", "integer"], "Optional. By default, all rows are one request.", "a")
_EXPLAIN = {
    "type": ["integer", "null"],
    "minimum": 0,
    "maximum": MOST_EXPLAINED,
    "description": "Optional: also give each row's so many largest contributions to pctcvr.",
}
_CONTRIBUTION = {name: {"type": "string"} for name in ("output", "column", "detail")} | {
    "contribution": {"type": "number"}
}
_EXPLANATIONS = {
    "type": "array",
    "items": {"type": "array", "items": {"type": "object", "properties": _CONTRIBUTION}},
}
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The bearer token is missing or wrong.",
    "408": f"No part of the request came for {STALL_SECONDS} s.",
    "413": f"The request has over {MOST_ROWS:,} rows or {MOST_BYTES >> 20} MB.",
    "422": "A column is missing, or a value can't be read.",
}
_EVENT_REFUSALS = _REFUSALS | {
    "409": "The model keeps no history.",
    "503": "The events could not be stored, and nothing has changed. Send them again.",
}


def openapi(served: Served, *, needs_token: bool) -> dict[str, Any]:
    model, output_names = served.model, served.pipeline.output_names
    columns = {
        name: kind_of(role).json_value(role) if role else _KEY
        for name, role in model.columns.items()
    }
    if position := model.encoder.position:
        columns[position.column] = _POSITION
    if request := model.encoder.request:
        columns.setdefault(request, _REQUEST)
    example = {name: value.example for name, value in columns.items()}
    for name, role in model.optional_columns.items():
        if role is not None:
            value = kind_of(role).json_value(role)
            instead = "for the history" if role.side is None else "in place of the side table's"
            description = f"Optional, {instead}. {value.description}"
            columns[name] = value._replace(description=description)
    rates = {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}}
    warnings = {"type": "array", "items": {"type": "string"}}
    amounts = {"type": "array", "items": {"type": "number", "minimum": 0}}
    schemas = {name: amounts if name in VALUE_OUTPUTS else rates for name in output_names}
    scores = _object(schemas | {"warnings": warnings, "explanations": _EXPLANATIONS}, *output_names)
    security = [{"bearer": list[str]()}] * needs_token
    posts = {
        "/predict": {
            "summary": "pCTR, pCVR and pCTCVR for each row, in the rows' order.",
            "security": security,
            "requestBody": _request_body(columns, example, explain=_EXPLAIN),
            "responses": _responses("The scores.", scores, _REFUSALS),
        }
    }
    if served.events:
        required, optional = _event_columns(served.events, served.clock())
        example = example | {name: value.example for name, value in required.items()}
        counts = _object(
            {name: {"type": "integer"} for name in Observed._fields}, *Observed._fields
        )
        posts["/events"] = {
            "summary": "Adds labelled impressions to the history, for every later score.",
            "security": security,
            "requestBody": _request_body(columns | required | optional, example),
            "responses": _responses("The rows, counted by their result.", counts, _EVENT_REFUSALS),
        }
    health = {
        "summary": "Answers once the model is warm.",
        "responses": {"200": {"description": "Ready."}},
    }
    metrics = {
        "summary": "For Prometheus.",
        "security": security,
        "responses": {"200": {"description": "Text."}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "esmm", "version": version("esmm")},
        "paths": {
            **{path: {"post": post} for path, post in posts.items()},
            "/health": {"get": health},
            "/metrics": {"get": metrics},
        },
        "components": {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def page(document: dict[str, Any]) -> str:
    """Render the document as HTML. FastAPI's own page would load scripts from another host."""
    templates = Environment(loader=PackageLoader("esmm.serving", "."), autoescape=True)
    templates.filters["as_json"] = partial(json.dumps, indent=2, ensure_ascii=False)
    return templates.get_template("docs.html").render(paths=document["paths"])


def _event_columns(
    events: EventReader, clock: float | None
) -> tuple[dict[str, JsonValue], dict[str, JsonValue]]:
    """The required and the optional columns that events have beside a scored row's."""
    time_types = ["string", "number"]
    required = {events.time: JsonValue(time_types, "The impression's time, as in the log.", clock)}
    if events.id:
        required[events.id] = JsonValue(["string", "integer"], "The impression's own id.", "a")
    if events.counts:
        required[events.counts] = JsonValue(["number"], "The row's number of impressions.", 1)
    for goal, name in events.labels.items():
        meaning = f"The {goal.name} label, {'a count' if events.counts else '0 or 1'}."
        if goal.parent is not None:
            meaning += f" It may be null without a {events.model.goals[goal.parent].name}."
        required[name] = JsonValue(["number", "boolean", "string"], meaning, 0)
    optional = {
        events.weight: JsonValue(["number"], "Optional: the row's weight.", 1),
        events.converted_at: JsonValue(time_types, "Optional: the conversion's time.", clock),
    }
    return required, {name: value for name, value in optional.items() if name}


def _request_body(
    columns: dict[str, JsonValue], example: dict[str, Any], **options: Any
) -> dict[str, Any]:
    row = _object(
        {
            name: {"type": [*types, "null"], "description": description, **constraints}
            for name, (types, description, _, constraints) in columns.items()
        }
    )
    row["description"] = (
        "Each column that is not optional must be in the row or in the context. "
        "null is a missing value."
    )
    rows = {"type": "array", "items": row, "maxItems": MOST_ROWS}
    request = _object({"rows": rows, "context": row} | options, "rows") | {
        "additionalProperties": False
    }
    return {"required": True, "content": _json(request, example={"rows": [example]})}


def _responses(meaning: str, schema: dict[str, Any], refusals: dict[str, str]) -> dict[str, Any]:
    refusal = _json(_object({"detail": {"type": "string"}}, "detail"))
    return {"200": {"description": meaning, "content": _json(schema)}} | {
        status: {"description": text, "content": refusal} for status, text in refusals.items()
    }


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _json(schema: dict[str, Any], **extras: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema, **extras}}
