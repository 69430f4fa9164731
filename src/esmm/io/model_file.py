"""The model file: named arrays in the safetensors format, so that opening one runs no code.

`docs/model-file.md` lists what it holds.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from esmm.errors import ModelFileError
from esmm.goals import Goal
from esmm.io.arrays import Arrays, Columns, arrays_of, json_bytes
from esmm.io.content_arrays import Layout, check_content, content_arrays, content_layout, content_of
from esmm.io.history_arrays import Timeline, timeline_arrays, timeline_of
from esmm.io.upgrade import upgrade
from esmm.model.model import Model
from esmm.model.record import Record
from esmm.runtime.downloads import fetched, keeping_downloads
from esmm.runtime.files import atomic_write
from esmm.runtime.object_storage import Location
from esmm.settings import Settings
from esmm.stages.request import RequestFeatures
from esmm.stages.statistics import TABLES, TargetStatistics
from esmm.stages.terms import EDGES, Cross, Terms
from esmm.stages.trees import Trees
from esmm.stages.value import VALUE_ARRAYS, ValueModel

FORMAT = 5


class _Description(Columns):
    """Everything in a model that is not an array. It is stored as JSON."""

    settings: Settings
    goals: list[Goal]
    crosses: list[Cross]
    bins: tuple[int, ...]
    content: Layout
    request_features: RequestFeatures | None
    record: Record


def save_model(model: Model, path: Location) -> None:
    arrays = model_arrays(model)
    header = json.dumps({"format": FORMAT, "sha256": checksum(arrays)})
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, {"esmm": header}))


def model_arrays(model: Model) -> Arrays:
    terms = model.target_statistics.terms if model.target_statistics else Terms([], 0)
    description = _Description.of(
        model.encoder,
        model.sides,
        settings=model.settings,
        goals=model.goals,
        crosses=terms.crosses,
        bins=terms.bins,
        content=content_layout(model.architecture.content),
        request_features=model.request,
        record=model.record,
    )
    arrays = arrays_of(model.encoder, model.sides) | {"description": json_bytes(description)}
    if model.target_statistics is not None:
        arrays |= {f"statistics.{name}": getattr(model.target_statistics, name) for name in TABLES}
        arrays |= content_arrays(model.target_statistics.content)
    if model.trees is not None:
        arrays |= {f"trees.{name}": array for name, array in model.trees._asdict().items()}
    if model.value is not None:
        arrays |= {f"value.{name}": getattr(model.value, name) for name in VALUE_ARRAYS}
    if model.record.learned:
        arrays |= {
            f"updates_since_seen.{index}": idle
            for index, idle in enumerate(model.updates_since_seen)
        }
        arrays["running_counts"] = model.running_counts
    timeline = Timeline(model.level, model.history, model.rows)
    return arrays | timeline_arrays(timeline) | model.weights


def load_model(source: Location, shown_as: Location | None = None) -> Model:
    """Messages name the file `shown_as`, if `source` is only a copy of it."""
    path = shown_as or source
    if not isinstance(source, Path):
        with keeping_downloads():
            return load_model(fetched(source), path)
    if not source.is_file():
        raise ModelFileError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            header = json.loads(file.metadata()["esmm"])
            if header["format"] > FORMAT:
                raise ModelFileError(
                    f"{path} has format {header['format']}, from a newer release; this one reads "
                    f"up to format {FORMAT}. Upgrade esmm."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(arrays) != header["sha256"]:
            raise ValueError("its checksum is wrong")
        description = json.loads(arrays["description"].tobytes())
        upgrade(header["format"], description, arrays)
        return _model_of(_Description.model_validate(description), arrays)
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(
            f"{path} is damaged, or is not an esmm model. Copy it again, or train again."
        ) from error


def _model_of(stored: _Description, arrays: Arrays) -> Model:
    for index, goal in enumerate(stored.goals):
        if goal.parent is not None and not 0 <= goal.parent < index:
            raise ValueError("a goal does not come after its parent")
    encoder, target_statistics = stored.encoder(arrays), None
    if stored.settings.statistics:
        sizes = [field.size for field in encoder.singles]
        terms = Terms(sizes, len(encoder.scales), stored.crosses, stored.bins)
        target_statistics = TargetStatistics._make(
            [
                terms,
                *(arrays[f"statistics.{name}"] for name in TABLES),
                content_of(stored.content, arrays),
            ]
        )
        check_content(target_statistics.content, encoder, len(stored.goals))
        _check_layout(target_statistics, len(stored.goals))
    settings = Settings.of(stored.settings.model_dump())
    model = Model(settings, encoder, stored.sides(arrays), target_statistics, stored.goals)
    model.level, model.history, model.rows = timeline_of(arrays, encoder, model.goals)
    model.request = stored.request_features
    _check_request(model)
    if "trees.roots" in arrays:
        model.trees = Trees._make(arrays[f"trees.{name}"] for name in Trees._fields)
        model.trees.check(model.architecture.numeric_width, len(encoder.singles), len(model.goals))
    if settings.value:
        model.value = ValueModel(
            encoder, *(np.array(arrays[f"value.{name}"]) for name in VALUE_ARRAYS)
        )
    model.weights = {
        name: array
        for name, array in arrays.items()
        if name.startswith(
            ("network.", "goal_towers.", "position_terms", "list_gains", "calibration")
        )
    }
    if not (model.weights and model.backend):  # making the backend checks their shapes
        raise ValueError("it has no weights")
    model.record = stored.record
    if len(model.drift_check.names) != len(stored.record.profiles):
        raise ValueError("its training record doesn't fit its columns")
    if stored.record.learned:
        model.updates_since_seen = [
            arrays[f"updates_since_seen.{index}"] for index in range(len(encoder.fields))
        ]
        model.running_counts = arrays["running_counts"]
    return model


def _check_layout(target_statistics: TargetStatistics, goals: int) -> None:
    """The kernels do no bounds checks, and a crafted file can have a valid checksum."""
    terms = target_statistics.terms
    single_terms = len(terms.sizes) - len(terms.crosses)
    id_count = sum(terms.sizes[: terms.fields])
    shapes = [
        (1, goals),
        (sum(terms.sizes), 1, 2 * goals),
        (id_count, 1, goals + 1),
        (id_count, 1),
    ]
    fits = [getattr(target_statistics, name).shape for name in TABLES] == shapes
    fits &= all(0 < count <= len(EDGES) for count in terms.bins)
    for first, second, buckets, stride in terms.crosses:
        fits &= 0 <= first < second < single_terms and buckets > 0 and 0 < stride < 2**31
    if not fits or (target_statistics.embedding_index < 0).any():
        raise ValueError("its tables don't fit its columns")


def _check_request(model: Model) -> None:
    spec, history_width = model.request, model.history.features.width if model.history else 0
    if (spec is None) != (model.encoder.request is None) or (
        spec is not None
        and (
            max(spec.numbers, default=-1) >= len(model.encoder.scales)
            or max(spec.history, default=-1) >= history_width
            or spec.goals != len(model.goals)
        )
    ):
        raise ValueError("its request features don't fit its columns")


def checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()
