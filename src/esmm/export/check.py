"""An exported file against its model, on rows of known, unseen and missing values.

The known values come from the model's own vocabularies and side tables. Rows that match nothing
would pass even if every look-up in the file were broken.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch, Column
from esmm.data.parsing.lists import lists
from esmm.data.parsing.text import as_numpy
from esmm.data.parsing.times import DAY, seconds
from esmm.data.readers import aliccp
from esmm.export.columns import NO_WHOLE_NUMBER, field_of, input_name, input_types
from esmm.export.graph import DOUBLE, INT64, STRING
from esmm.export.keys import key_texts, numeric_keys, without_warnings
from esmm.features.encoded import Encoded
from esmm.features.encoder import UNKNOWN
from esmm.impressions.joined import joined
from esmm.impressions.side_tables import StoredSideTable
from esmm.kinds.roles import Role
from esmm.model.model import Model
from esmm.runtime.files import Scratch

ROWS = 400  # for the vocabularies, and as many again for each side table
_NOW = 1.75e9
_UNSEEN = "esmm-unseen-id"


class _Sample(NamedTuple):
    """One column, as each side of the comparison is given it."""

    for_onnx: NDArray[Any]
    for_model: pa.Array

    @classmethod
    def of(cls, values: NDArray[Any], role: Role | None = None) -> "_Sample":
        if role and role.kind in ("time", "date"):  # Python takes some numbers for other formats
            typed = pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("s"))
            return cls(values, typed)
        return cls(values, pa.array(values, mask=values == NO_WHOLE_NUMBER))


def session(graph: bytes | str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@without_warnings()
def largest_difference(graph: bytes, model: Model, tolerance: float) -> float:
    """Between the file's scores and the model's. It stops at the first one past `tolerance`."""
    runner, largest = session(graph), 0.0
    for samples in _sample_tables(model):
        feed = {input_name(name): sample.for_onnx for name, sample in samples.items()}
        columns = {name: Column(name, sample.for_model) for name, sample in samples.items()}
        batch = Batch(columns, 0, ROWS)
        encoded = _with_own_records(model, batch) if model.needs_records else model.encode(batch)
        differences = np.abs(np.array(runner.run(None, feed)) - model.score(encoded))
        if not (largest := float(differences.max(initial=largest))) <= tolerance:
            break
    return largest


def _sample_tables(model: Model) -> Iterator[dict[str, _Sample]]:
    """Rows with the vocabularies' values, then the same rows with each side table's keys."""
    rng, types = np.random.default_rng(0), input_types(model)
    samples = {
        name: _Sample.of(_made_up(model, name, kind, rng), model.columns.get(name))
        for name, kind in types.items()
    }
    if position := model.encoder.position:
        samples[position.column] = _Sample.of(rng.choice([*position.slots, np.nan], ROWS))
    # Python matches a key by its text, which a made-up double would not have as the log does.
    for name in {name for side in model.sides for name in side.key if types[name] == DOUBLE}:
        samples[name] = _Sample.of(np.full(ROWS, np.nan))
    yield samples
    for side in model.sides:
        rows = _drawn(len(side), rng)  # the same for each column of the key
        yield samples | {name: _real_keys(model, side, name, rows) for name in side.key}


def _real_keys(model: Model, side: StoredSideTable, name: str, rows: NDArray[np.int64]) -> _Sample:
    texts, kind, role = (
        key_texts(side, name).take(rows),
        input_types(model)[name],
        model.columns[name],
    )
    if role is None or kind == STRING:
        if field := field_of(model, role):  # as the log spells them, where it has them
            codes = field.index.codes(texts)
            in_log = field.vocabulary.take(pa.array(codes - 1, mask=codes == UNKNOWN))
            texts = pc.coalesce(in_log.cast(texts.type), texts)
        return _Sample(as_numpy(texts), texts)
    keys = numeric_keys(side, role)
    places = pc.index_in(texts, keys.texts)  # a key that is no number is given as a missing value
    numbers = pa.array(keys.numbers).take(places)
    texts = keys.texts.take(places)
    if kind == INT64:  # a log of whole numbers has no leading zeros, though its side table may
        numbers = numbers.fill_null(NO_WHOLE_NUMBER)
        texts = pc.replace_substring_regex(texts, r"^0+(\d)", r"\1")
    return _Sample(as_numpy(numbers), texts)


def _drawn(count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """A place below `count` for each row, with none repeated before all have been drawn."""
    return np.resize(rng.choice(count, min(count, ROWS), replace=False), ROWS)


def _with_own_records(model: Model, batch: Batch) -> Encoded:
    """As in the exported file, each row brings its own record of Ali-CCP's common lists."""
    encoder, rows = model.encoder, np.arange(len(batch))
    columns = {
        role.source: lists(batch[role.name], commas=False, weighted=True).to_arrow()
        for role in encoder.roles
        if role.side == len(model.sides)
    }
    records = StoredSideTable(pa.table(columns | {aliccp.KEY: rows}), [aliccp.KEY])
    batch = joined(batch, model.sides, encoder.roles)
    with Scratch(None) as scratch:
        shared = encoder.encode_shared([*model.sides, records], scratch)
    return encoder.encode(replace(batch, links=(*batch.links, rows)), shared)


def _made_up(model: Model, name: str, kind: int, rng: np.random.Generator) -> NDArray[Any]:
    encoder, role = model.encoder, next((r for r in model.encoder.roles if r.name == name), None)
    field = field_of(model, role)
    knots = next((scale.knots for scale in encoder.scales if scale.role == role), np.zeros(1))
    amounts = np.interp(rng.uniform(-1, len(knots), ROWS), np.arange(len(knots)), knots)
    unseen, missing = rng.random((2, ROWS)) < 0.1

    if kind == DOUBLE:
        if role and role.kind in ("time", "date"):
            days = rng.random(ROWS) * 7 if role.kind == "time" else -amounts
            amounts = (_present(model) + DAY * days).round()
        return np.where(missing, np.nan, amounts)
    if kind == INT64:
        values = amounts.astype(np.int64)
        if field and len(whole := field.index.numbers()[0]):
            values = np.where(unseen, values, whole[_drawn(len(whole), rng)])
        return np.where(missing, NO_WHOLE_NUMBER, values)
    vocabulary = field.vocabulary.drop_null() if field and field.count else pa.array([_UNSEEN])
    known = as_numpy(vocabulary.take(_drawn(len(vocabulary), rng)))
    if role and role.kind == "list":
        return _made_up_lists(role, [*known, *[_UNSEEN] * (ROWS // 10)], rng)
    return np.where(missing, "", np.where(unseen, _UNSEEN, known))


def _made_up_lists(role: Role, ids: list[str], rng: np.random.Generator) -> NDArray[Any]:
    weight = ":2.5" if role.weighted or role.side is not None else ""
    marks, separator = set("|,[{" + role.separator), role.separator or "|"
    items = np.array([text + weight for text in ids if marks.isdisjoint(text)], object)
    texts = [separator.join(rng.choice(items, rng.integers(4))) for _ in range(ROWS)]
    return np.array(texts, object)


def _present(model: Model) -> float:
    """A time at which a side table's dates have their usual ages, so that they move the scores."""
    for scale in model.encoder.scales:
        if (role := scale.role).kind == "date" and role.side is not None:
            side = model.sides[role.side]
            dates = seconds(side.column(role, np.arange(len(side))), None)
            if np.isfinite(dates).any():
                return float(np.nanmedian(dates) + DAY * np.median(scale.knots))
    return _NOW
