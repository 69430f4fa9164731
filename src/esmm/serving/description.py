"""The OpenAPI document, and a page that shows it, from the model's own columns."""

import json
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader

from esmm.model.model import SCORES
from esmm.serving.requests import MOST_BYTES, MOST_ROWS, STALL_SECONDS
from esmm.serving.served import Served

_KINDS: dict[str, tuple[list[str], str, Any]] = {
    "category": (["string", "integer"], "An id or a category.", "a"),
    "whole": (["integer"], "A whole number.", 1),
    "number": (["number"], "A number.", 1.5),
    "list": (["array", "string"], "Ids, as an array or as a|b. With weights, a:3|b:1.", ["a", "b"]),
    "time": (
        ["string", "number"],
        "When it is shown, in ISO 8601 or Unix seconds.",
        "2025-03-17T20:00:00",
    ),
    "date": (["string", "number"], "A time, in ISO 8601 or Unix seconds.", "2025-01-31"),
    "key": (["string", "integer"], "The key of a side table.", "a"),
    "position": (["number"], "Optional: the slot shown. By default the first.", 1),
}
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The bearer token is missing or wrong.",
    "408": f"No part of the request came for {STALL_SECONDS} s.",
    "413": f"The request has over {MOST_ROWS:,} rows or {MOST_BYTES >> 20} MB.",
    "422": "A column is missing, or a value can't be read.",
}


def openapi(served: Served, *, needs_token: bool) -> dict[str, Any]:
    kinds = {name: role.kind if role else "key" for name, role in served.model.columns.items()}
    kinds |= dict.fromkeys(served.model.encoder.optional_columns, "position")
    columns = {name: _KINDS[kind] for name, kind in kinds.items()}
    example = {"rows": [{name: value for name, (_, _, value) in columns.items()}]}
    for name, role in served.model.optional_columns.items():
        if role is not None:
            types, about, value = _KINDS[role.kind]
            columns[name] = types, f"Optional, in place of the side table's. {about}", value
    row = _object(
        {
            name: {"type": [*types, "null"], "description": about}
            for name, (types, about, _) in columns.items()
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
    scores = _json(_object(dict.fromkeys(SCORES, rates), *SCORES))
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
    """FastAPI's own page would have the browser load its scripts from another host."""
    body = document["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    templates = Environment(loader=PackageLoader("esmm.serving", "."), autoescape=True)
    return templates.get_template("docs.html").render(
        paths=document["paths"],
        row=body["schema"]["properties"]["context"],
        example=json.dumps(body["example"], indent=2, ensure_ascii=False),
    )


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema, **more}}
