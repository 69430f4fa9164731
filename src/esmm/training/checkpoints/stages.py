"""A run's identity, and the encoded log and the target statistics as checkpoint arrays."""

import marshal
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import BaseModel

from esmm.data.fingerprints import digests
from esmm.data.log import input_files, input_sources
from esmm.data.readers import paths
from esmm.data.readers.frames import frame_part
from esmm.dataset.dataset import ROW_ARRAYS, Dataset
from esmm.dataset.delays import Delays
from esmm.distributed import current_process_group
from esmm.features.encoded import Encoded, Ragged
from esmm.features.shards import local_part, process_group_of, sharded
from esmm.impressions.funnel import Funnel, Labels
from esmm.io.arrays import Arrays, Columns, arrays_of, json_bytes
from esmm.io.content_arrays import Layout, content_arrays, content_layout, content_of
from esmm.io.history_arrays import Timeline, timeline_arrays, timeline_of
from esmm.io.model_file import checksum, model_arrays
from esmm.kinds.base import Vectors
from esmm.model.learned import Learned
from esmm.model.model import Model
from esmm.model.record import Priors
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.statistics import TABLES, TargetStatistics
from esmm.stages.terms import Cross, Terms
from esmm.training.preparation import Prepared
from esmm.training.statistics import Statistics

_IRRELEVANT = {"checkpoints", "scratch", "quiet", "init", "valid", "objective", "workers"}


def identity(data: Any, settings: Settings, old: Model | None) -> dict[str, str]:
    """Everything that a run's result depends on, keyed by what a message should call it."""
    stored = settings.model_dump()
    inputs = {
        f"--{name.replace('_', '-')}": repr(stored.get(name, value))
        for name, value in settings
        if name not in {*_IRRELEVANT, "join"}
    }
    inputs["--join"] = repr([keys for _, keys in settings.join])
    files = input_files(data, settings)
    inputs["the list of files"] = repr([input_files(data, settings.of({})), files])
    inputs |= {
        f"the file {file}": repr((file.stat().st_size, file.stat().st_mtime_ns)) for file in files
    }
    frames = (s for s in input_sources(data, settings) if s is not None and not paths.is_path(s))
    inputs["a table"] = repr([list(digests(frame_part(frame, "the table"))) for frame in frames])
    inputs["the --init model"] = checksum(model_arrays(old)) if old else ""
    code = getattr(settings.objective, "__code__", None)
    inputs["the objective"] = (
        sha256(marshal.dumps(code, 0)).hexdigest() if code else repr(settings.objective)
    )
    return inputs | {
        "the number of workers": str(current_process_group().size),
        "esmm's version": version("esmm"),
    }


class _Encoding(Columns):
    name: str
    learned: Learned
    left_out: dict[str, str]
    chosen: dict[str, str]
    funnels: list[Funnel]
    pending: list[float]
    has_periods: bool
    holds_out_latest: bool
    delays: Delays | None
    is_sharded: bool


def pack_encoding(encoding: tuple[Prepared, Dataset | None]) -> Arrays:
    prepared, valid = encoding
    datasets = [prepared.dataset, *([valid] if valid else [])]
    about = _Encoding.of(
        prepared.encoder,
        prepared.sides,
        name=prepared.name,
        learned=prepared.learned,
        left_out=prepared.left_out,
        chosen=prepared.chosen,
        funnels=[dataset.funnel for dataset in datasets],
        pending=prepared.pending,
        has_periods=prepared.dataset.has_periods,
        holds_out_latest=prepared.dataset.holds_out_latest,
        delays=prepared.dataset.delays,
        is_sharded=process_group_of(prepared.dataset.features.codes).size > 1,
    )
    rows = {
        f"{number}.{name}": local_part(array)
        for number, dataset in enumerate(datasets)
        for name, array in _named(dataset)
        if array is not None
    }
    rows |= timeline_arrays(Timeline(prepared.level, prepared.history, prepared.rows))
    return arrays_of(prepared.encoder, prepared.sides) | rows | {"about": json_bytes(about)}


def unpack_encoding(scratch: Scratch, arrays: Arrays) -> tuple[Prepared, Dataset | None]:
    about = _Encoding.model_validate_json(arrays["about"].tobytes())
    encoder = about.encoder(arrays)

    def dataset(number: int, funnel: Funnel) -> Dataset:
        def get(*names: str) -> list[Any]:
            return [arrays.get(f"{number}.{name}") for name in names]

        lists = [
            Ragged(len(fields), *get(*(f"{index}.{name}" for name in Ragged._fields[1:])))
            for index, fields in enumerate(encoder.list_tables.values())
        ]
        vectors = tuple(
            Vectors(*get(*(f"vectors.{index}.{name}" for name in Vectors._fields)))
            for index in range(len(encoder.vector_roles))
        )
        first, optional = get(*Encoded._fields[:3]), get(*Encoded._fields[4:-1])
        features = Encoded._make([*first, lists, *optional, vectors])
        return Dataset(
            features,
            Labels(*get(*Labels._fields)),
            funnel,
            **dict(zip(ROW_ARRAYS, get(*ROW_ARRAYS), strict=True)),
        )

    training, *valid = (dataset(*pair) for pair in enumerate(about.funnels))
    if about.is_sharded:
        training = replace(training, features=_joined_shards(training, scratch))
    sides = about.sides(arrays)
    training = replace(
        training,
        has_periods=about.has_periods,
        holds_out_latest=about.holds_out_latest,
        delays=about.delays,
    )
    level, history, rows = timeline_of(arrays, encoder, training.goals)
    prepared = Prepared(
        about.name, encoder, sides, training, about.learned, rows, about.left_out,
        chosen=about.chosen, pending=about.pending, level=level, history=history,
    )  # fmt: skip
    return prepared, valid[0] if valid else None


def _joined_shards(dataset: Dataset, scratch: Scratch) -> Encoded:
    def joined(own: Any) -> Any:
        return sharded(own, len(dataset.folds), current_process_group(), scratch)

    own = dataset.features
    lists = [joined(table) if table.owners is None else table for table in own.lists]
    return own._replace(codes=joined(own.codes), numbers=joined(own.numbers), lists=lists)


def _named(dataset: Dataset) -> Iterator[tuple[str, Any]]:
    arrays = dataset.features._asdict().items()
    yield from (pair for pair in arrays if pair[0] not in ("lists", "vectors"))
    for index, vectors in enumerate(dataset.features.vectors):
        yield from ((f"vectors.{index}.{name}", array) for name, array in vectors._asdict().items())
    yield from zip(Labels._fields, dataset.labels, strict=True)
    yield from ((name, getattr(dataset, name)) for name in ROW_ARRAYS)
    for index, lists in enumerate(map(local_part, dataset.features.lists)):
        yield from ((f"{index}.{name}", getattr(lists, name)) for name in Ragged._fields[1:])


class _Layout(BaseModel):
    terms: tuple[list[int], int, list[Cross], list[int]]
    priors: Priors
    content: Layout


def pack_statistics(statistics: Statistics | None) -> Arrays:
    assert statistics is not None
    (terms, *tables, content), slot_coefficients, sums, priors = statistics
    term_arguments = terms.sizes[: terms.fields], terms.numbers, terms.crosses, list(terms.bins)
    about = json_bytes(
        _Layout(terms=term_arguments, priors=priors, content=content_layout(content))
    )
    arrays: list[Any] = [about, slot_coefficients, sums, *tables]
    return {str(index): array for index, array in enumerate(arrays)} | content_arrays(content)


def unpack_statistics(arrays: Arrays) -> Statistics | None:
    about, slot_coefficients, sums, *tables = (
        np.array(arrays[str(index)]) for index in range(3 + len(TABLES))
    )
    layout = _Layout.model_validate_json(about.tobytes())
    parts = [Terms(*layout.terms), *tables, content_of(layout.content, arrays)]
    return Statistics(TargetStatistics._make(parts), slot_coefficients, sums, layout.priors)
