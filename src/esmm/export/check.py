"""An exported file against its model, on made-up rows with known, unseen and missing values."""

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.columns import Batch, Column, Names
from esmm.data.impressions import joined
from esmm.data.lists import lists
from esmm.data.readers import aliccp
from esmm.data.sides import KeptSide
from esmm.data.times import DAY
from esmm.export.columns import NO_WHOLE_NUMBER, input_name, input_types
from esmm.export.graph import DOUBLE, INT64
from esmm.features.encoded import Encoded
from esmm.files import Scratch
from esmm.model.model import Model

ROWS = 400
_NOW = 1.75e9


def session(graph: bytes | str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def largest_difference(graph: bytes, model: Model) -> float:
    rng = np.random.default_rng(0)
    inputs = {name: _made_up(model, name, kind, rng) for name, kind in input_types(model).items()}
    if position := model.encoder.position:
        inputs[position.column] = rng.choice([*position.slots, np.nan], ROWS)
    found = session(graph).run(None, {input_name(name): own for name, own in inputs.items()})

    table = pa.table(
        {name: pa.array(own, mask=own == NO_WHOLE_NUMBER) for name, own in inputs.items()}
    )
    batch = Batch({name: Column(name, table[name].chunk(0)) for name in inputs}, 0, ROWS)
    encoded = _with_own_records(model, batch) if model.needs_records else model.encode(batch)
    return float(np.abs(np.array(found) - model.score(encoded)).max())


def _with_own_records(model: Model, batch: Batch) -> Encoded:
    """As in the exported file, each row brings its own record of Ali-CCP's common lists."""
    encoder, rows = model.encoder, np.arange(len(batch))
    columns = {
        role.source: lists(batch[role.name], commas=False, weighted=True).to_arrow()
        for role in encoder.roles
        if role.side == len(model.sides)
    }
    records = KeptSide(pa.table(columns | {aliccp.KEY: rows}), [aliccp.KEY])
    batch = joined(batch, model.sides, encoder.roles)
    with Scratch(None) as scratch:
        shared = encoder.encode_shared([*model.sides, records], scratch)
    return encoder.encode(replace(batch, links=(*batch.links, rows)), shared)


def _made_up(model: Model, name: str, kind: int, rng: np.random.Generator) -> NDArray[Any]:
    encoder, role = model.encoder, next((r for r in model.encoder.roles if r.name == name), None)
    sources = [field.vocabulary.drop_null() for field in encoder.fields if field.role == role]
    for side in model.sides:
        sources += [side.values[key] for key in side.key if Names([name]).find(key)]
    # The same rows of a side table for each part of its key.
    known = [own[at * 7919 % len(own)].as_py() for own in sources for at in range(ROWS) if len(own)]
    knots = next((scale.knots for scale in encoder.scales if scale.role == role), np.zeros(1))
    amounts = np.interp(rng.uniform(-1, len(knots), ROWS), np.arange(len(knots)), knots)
    unseen, missing = rng.random((2, ROWS)) < 0.1

    if kind == DOUBLE:
        if role and role.kind in ("time", "date"):
            amounts = _NOW + DAY * (rng.random(ROWS) * 7 if role.kind == "time" else -amounts)
        return np.where(
            missing, np.nan, amounts.round() if role and role.kind != "number" else amounts
        )
    if kind == INT64:
        whole = [int(text) for text in known if re.fullmatch(r"-?[0-9]{1,18}", text)]
        values = np.where(
            unseen | (not whole), amounts.astype(np.int64), np.resize(whole or [0], ROWS)
        )
        return np.where(missing, NO_WHOLE_NUMBER, values)
    if role and role.kind == "list":
        weight = ":2.5" if role.weighted or role.side is not None else ""
        items = [text + weight for text in [*known, "unseen"] if not re.search(r"[|,\[{]", text)]
        return np.array(["|".join(rng.choice(items, rng.integers(4))) for _ in range(ROWS)], object)
    ids = np.array([*known[-ROWS:], "unseen", ""], object)
    return ids.take(np.select([unseen, missing], [-2, -1], np.arange(ROWS) % len(ids)))
