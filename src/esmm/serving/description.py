"""Builds the OpenAPI document from the model's columns, and a page that shows it."""

import json
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader

from esmm.kinds import kind_of
from esmm.kinds.base import JsonValue
from esmm.serving.requests import MOST_BYTES, MOST_ROWS, STALL_SECONDS
from esmm.serving.served import Served

_KEY = JsonValue(["string", "integer"], "The key of a side table.", "a")
_POSITION = JsonValue(["number"], "Optional: the slot shown. By default the first.", 1)
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The bearer token is missing or wrong.",
    "408": f"No part of the request came for {STALL_SECONDS} s.",
    "413": f"The request has over {MOST_ROWS:,} rows or {MOST_BYTES >> 20} MB.",
    "422": "A column is missing, or a value can't be read.",
}


def openapi(served: Served, *, needs_token: bool) -> dict[str, Any]:
    model, output_names = served.model, served.pipeline.output_names
    columns = {
        name: kind_of(role).json_value(role) if role else _KEY
        for name, role in model.columns.items()
    }
    columns |= dict.fromkeys(model.encoder.optional_columns, _POSITION)
    example = {"rows": [{name: value.example for name, value in columns.items()}]}
    for name, role in model.optional_columns.items():
        if role is not None:
            value = kind_of(role).json_value(role)
            instead = "for the history" if role.side is None else "in place of the side table's"
            description = f"Optional, {instead}. {value.description}"
            columns[name] = value._replace(description=description)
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
    request = _object({"rows": rows, "context": row}, "rows") | {"additionalProperties": False}
    rates = {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}}
    refusal = _json(_object({"detail": {"type": "string"}}, "detail"))
    scores = _json(_object(dict.fromkeys(output_names, rates), *output_names))
    security = [{"bearer": list[str]()}] * needs_token
    predict = {
        "summary": "pCTR, pCVR and pCTCVR for each row, in the rows' order.",
        "security": security,
        "requestBody": {"required": True, "content": _json(request, example=example)},
        "responses": {"200": {"description": "The scores.", "content": scores}}
        | {status: {"description": text, "content": refusal} for status, text in _REFUSALS.items()},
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
            "/predict": {"post": predict},
            "/health": {"get": health},
            "/metrics": {"get": metrics},
        },
        "components": {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def page(document: dict[str, Any]) -> str:
    """Render the document as HTML. FastAPI's own page would load scripts from another host."""
    body = document["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    templates = Environment(loader=PackageLoader("esmm.serving", "."), autoescape=True)
    return templates.get_template("docs.html").render(
        paths=document["paths"],
        row=body["schema"]["properties"]["context"],
        example=json.dumps(body["example"], indent=2, ensure_ascii=False),
    )


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _json(schema: dict[str, Any], **extras: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema, **extras}}
