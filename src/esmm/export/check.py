"""Checks an exported file against its model, on rows of known, unseen and missing values.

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
from esmm.data.parsing.times import DAY
from esmm.data.readers import aliccp
from esmm.export.columns import field_of, input_name, input_roles, input_types
from esmm.export.keys import key_texts, numeric_keys, without_warnings
from esmm.features.encoded import Encoded
from esmm.features.encoder import UNKNOWN
from esmm.history.history import History
from esmm.impressions.joined import joined
from esmm.impressions.side_tables import StoredSideTable
from esmm.impressions.versions import MICROSECONDS, VersionedSideTable
from esmm.kinds import Role, kind_of
from esmm.kinds.base import CheckSource
from esmm.kinds.category import Category
from esmm.kinds.graph import UNSEEN_ID
from esmm.kinds.whole_number import MISSING_INTEGER
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline
from esmm.runtime.files import Scratch

ROWS = 400  # for the vocabularies, and as many again for each side table
_NOW = 1.75e9


class _Sample(NamedTuple):
    """One column, in the form that each side of the comparison is given."""

    for_onnx: NDArray[Any]
    for_model: pa.Array


def session(graph: bytes | str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the library reads this as it is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@without_warnings()
def largest_difference(graph: bytes, model: Model, tolerance: float) -> float:
    """Compare the file's scores with the model's, and stop at a difference over `tolerance`."""
    runner, pipeline, largest = session(graph), Pipeline(model), 0.0
    for samples in _sample_tables(model):
        feed = {input_name(model, name): sample.for_onnx for name, sample in samples.items()}
        columns = {name: Column(name, sample.for_model) for name, sample in samples.items()}
        batch = Batch(columns, 0, ROWS)
        encoded = _with_own_records(model, batch) if model.needs_records else pipeline.encode(batch)
        scores = model.score(encoded)
        # An amount is compared as a share of the conversion's, since it may be in any currency.
        units = np.ones_like(scores)
        units[len(model.architecture.outputs) :] = scores[-2].clip(1e-30)
        differences = np.abs(np.array(runner.run(None, feed)) - scores) / units
        if not (largest := float(differences.max(initial=largest))) <= tolerance:
            break
    return largest


def _sample_tables(model: Model) -> Iterator[dict[str, _Sample]]:
    """Yield rows of the vocabularies' values, then the same with each side table's keys."""
    rng, types, now = np.random.default_rng(0), input_types(model), _typical_time(model)
    samples = {
        name: _made_up(model, role or Role(name=name, source=name, kind=Category.name), now, rng)
        for name, role in input_roles(model).items()
    }
    if position := model.encoder.position:
        slots = rng.choice([*position.slots, np.nan], ROWS)
        samples[position.column] = _Sample(slots, pa.array(slots))
    if (request := model.encoder.request) and request not in samples:
        ids = rng.choice(np.array(["", "7.0", *map(str, range(ROWS // 10))], object), ROWS)
        samples[request] = _Sample(ids, pa.array(ids))
    # Python matches a key by its text, and a made-up double would not be written as in the log.
    for name in {name for side in model.sides for name in side.key if types[name] is np.float64}:
        samples[name] = _Sample(np.full(ROWS, np.nan), pa.array(np.full(ROWS, np.nan)))
    yield samples
    if model.history and (time := model.encoder.time):
        yield samples | {time.name: _times_around_history(model.history, rng)}
    for side in model.sides:
        rows = _drawn(len(side), rng)  # the same for each column of the key
        keys = {name: _real_keys(model, side, name, rows) for name in side.key}
        if isinstance(side, VersionedSideTable):
            keys = {side.time.name: _times_near_versions(model, side, rows, rng)} | keys
        yield samples | keys


def _times_around_history(history: History, rng: np.random.Generator) -> _Sample:
    """Return times within the training log, and from seconds to months after the last event."""
    last = history.live.stream.settled_until if history.live else history.end
    later = last + np.exp(rng.uniform(0, np.log(90 * DAY), ROWS))
    earlier = rng.uniform(history.features.start, last, ROWS)
    times = np.where(rng.random(ROWS) < 0.8, later, earlier).round()
    return _Sample(times, pa.array((times * 1e6).astype(np.int64), pa.timestamp("us")))


def _times_near_versions(
    model: Model, side: VersionedSideTable, rows: NDArray[np.int64], rng: np.random.Generator
) -> _Sample:
    """Return times at which these versions start, just before or after that, or missing."""
    for other in model.sides:
        if side.time.name in other.key:  # such a time must be written as that table writes it
            return _real_keys(model, other, side.time.name, _drawn(len(other), rng))
    shifts = rng.choice([0, -1, 1, DAY * MICROSECONDS, np.nan], ROWS, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    times = side.version_times[rows] + shifts
    typed = pa.array(times, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("us"))
    return _Sample(times / MICROSECONDS, typed)


def _real_keys(model: Model, side: StoredSideTable, name: str, rows: NDArray[np.int64]) -> _Sample:
    texts, role = key_texts(side, name).take(rows), model.columns[name]
    if role is None or (dtype := kind_of(role).onnx_type) is np.object_:
        if field := field_of(model, name):  # use the log's spelling of the keys that it has
            codes = field.index.codes(texts)
            in_log = field.vocabulary.take(pa.array(codes - 1, mask=codes == UNKNOWN))
            texts = pc.coalesce(in_log.cast(texts.type), texts)
        return _Sample(as_numpy(texts), texts)
    keys = numeric_keys(side, role)
    # A key that is no number is given as a missing value.
    positions = pc.index_in(texts, keys.texts)
    numbers = pa.array(keys.numbers).take(positions)
    texts = keys.texts.take(positions)
    if dtype is np.int64:  # a log of whole numbers has no leading zeros, though its side table may
        numbers = numbers.fill_null(MISSING_INTEGER)
        texts = pc.replace_substring_regex(texts, r"^0+(\d)", r"\1")
    return _Sample(as_numpy(numbers), texts)


def _drawn(count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw an index below `count` for each row, and repeat none before all have been drawn."""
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


def _made_up(model: Model, role: Role, now: float, rng: np.random.Generator) -> _Sample:
    field = field_of(model, role.name)
    vocabulary = field.vocabulary.drop_null() if field and field.count else pa.array([UNSEEN_ID])
    numbers = np.zeros((ROWS, role.width))
    scales = (scale for scale in model.encoder.scales if scale.role.name == role.name)
    for index, knots in enumerate(scale.knots for scale in scales):
        positions = rng.uniform(-1, len(knots), ROWS)
        numbers[:, index] = np.interp(positions, np.arange(len(knots)), knots)
    if role.length:
        means, factors = model.encoder.projections[role.name].table[:, :2].T
        numbers = means + rng.standard_normal((ROWS, role.length)) / factors / role.length**0.5
    ids = vocabulary.take(_drawn(len(vocabulary), rng))
    unseen, missing = rng.random((2, ROWS)) < 0.1
    kind = kind_of(role)
    values = kind.export_test_input(
        role, CheckSource(rng, ids, numbers, unseen, missing, now, field)
    )
    return _Sample(values, kind.export_test_column(values))


def _typical_time(model: Model) -> float:
    """Find a time at which a side table's dates have their usual ages, and so move the scores."""
    for scale in model.encoder.scales:
        if (kind := kind_of(role := scale.role)).is_age and role.side is not None:
            side = model.sides[role.side]
            dates = kind.times(side.column(role, np.arange(len(side))), role)
            if np.isfinite(dates).any():
                return float(np.nanmedian(dates) + DAY * np.median(scale.knots))
    return _NOW
