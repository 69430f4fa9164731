"""The model file: named arrays in the safetensors format, so that opening one runs no code.

`docs/model-file.md` lists what it holds.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from esmm.data.roles import Role
from esmm.data.sides import KeptSide
from esmm.errors import ModelFileError
from esmm.features.encoder import Encoder, Field, Position, Scale
from esmm.features.values import Aspect
from esmm.files import whole_file
from esmm.model.model import Model
from esmm.model.record import Record
from esmm.nn.evidence import Evidence
from esmm.nn.terms import Cross, Terms
from esmm.settings import Settings

FORMAT = 2

Arrays = dict[str, NDArray[Any]]


class _Description(BaseModel):
    settings: Settings
    time: Role | None
    fields: list[tuple[Role, Aspect, int]]
    scales: list[tuple[Role, bool]]
    side_keys: list[tuple[str, ...]]
    position: tuple[str, list[float]] | None
    crosses: list[Cross]
    bins: tuple[int, ...]
    record: Record


def save_model(model: Model, path: Path) -> None:
    encoder = model.encoder
    description = _Description(
        settings=model.settings,
        time=encoder.time,
        fields=[(field.role, field.aspect, field.dim) for field in encoder.fields],
        scales=[(scale.role, scale.has_gaps) for scale in encoder.scales],
        side_keys=[side.key for side in model.sides],
        position=(encoder.position.column, encoder.position.slots.tolist())
        if encoder.position
        else None,
        crosses=model.evidence.terms.crosses if model.evidence else [],
        bins=model.evidence.terms.bins if model.evidence else (),
        record=model.record,
    )
    arrays: Arrays = {"description": np.frombuffer(description.model_dump_json().encode(), "u1")}
    for index, field in enumerate(encoder.fields):
        arrays[f"vocabulary.{index}"] = _table_bytes(pa.table({"value": field.vocabulary}))
    for index, scale in enumerate(encoder.scales):
        arrays[f"scale.{index}"] = np.stack([scale.knots, scale.scores])
    for index, side in enumerate(model.sides):
        arrays[f"side.{index}"] = _table_bytes(side.values)
    if model.evidence is not None:
        arrays |= {f"evidence.{n}": getattr(model.evidence, n).numpy() for n in Evidence.TABLES}
    arrays |= {name: weights.numpy() for name, weights in model.state_dict().items()}
    header = json.dumps({"format": FORMAT, "sha256": _checksum(arrays)})
    with whole_file(path) as file:
        file.write(safetensors.numpy.save(arrays, {"esmm": header}))


def load_model(path: Path) -> Model:
    if not path.is_file():
        raise ModelFileError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["esmm"])
            if header["format"] > FORMAT:
                raise ModelFileError(
                    f"{path} has format {header['format']}, from a newer release; this one reads "
                    f"up to format {FORMAT}. Upgrade esmm."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(arrays) != header["sha256"]:
            raise ValueError("its checksum is wrong")
        description = json.loads(arrays["description"].tobytes())
        if header["format"] == 1:
            description = _from_format_1(description, arrays)
        return _model_of(_Description.model_validate(description), arrays)
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(
            f"{path} is damaged, or is not an esmm model. Copy it again, or train again."
        ) from error


def _from_format_1(description: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    """It took the bins and the crosses' strides for granted, and kept no record."""
    singles = sum(role["kind"] != "list" for role, _, _ in description["fields"])
    sizes = [len(_table(arrays[f"vocabulary.{index}"])) + 1 for index in range(singles)]
    terms = Terms(sizes, len(description["scales"]), bins=(4, 16))
    crosses = [[*cross, terms.sizes[cross[1]]] for cross in description["crosses"]]
    return description | {"bins": terms.bins, "crosses": crosses, "record": {}}


def _model_of(stored: _Description, arrays: Arrays) -> Model:
    fields = [
        Field(role, aspect, dim, _table(arrays[f"vocabulary.{index}"])["value"].combine_chunks())
        for index, (role, aspect, dim) in enumerate(stored.fields)
    ]
    scales = [
        Scale(role, arrays[f"scale.{index}"][0], arrays[f"scale.{index}"][1], has_gaps)
        for index, (role, has_gaps) in enumerate(stored.scales)
    ]
    sides = [KeptSide(_table(arrays[f"side.{at}"]), key) for at, key in enumerate(stored.side_keys)]
    position = (
        Position(stored.position[0], np.array(stored.position[1])) if stored.position else None
    )
    encoder, evidence = Encoder(fields, scales, stored.time, position), None
    if stored.settings.statistics:
        sizes = [field.size for field in encoder.singles]
        terms = Terms(sizes, len(scales), stored.crosses, stored.bins)
        tables = (torch.from_numpy(arrays[f"evidence.{name}"]) for name in Evidence.TABLES)
        evidence = Evidence(terms, *tables)
    with torch.random.fork_rng(devices=[]):  # opening a model leaves the caller's seed alone
        model = Model(stored.settings, encoder, sides, evidence)
    model.load_state_dict({name: torch.from_numpy(arrays[name]) for name in model.state_dict()})
    model.record = stored.record
    return model


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _table_bytes(table: pa.Table) -> NDArray[np.uint8]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _table(data: NDArray[np.uint8]) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)  # a stranger's offsets could point anywhere
    return table
