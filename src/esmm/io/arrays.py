"""An encoder and its side tables as named arrays, for the model file and for checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from esmm.features.encoder import Encoder, Field, Position, Scale
from esmm.features.vectors import Projection
from esmm.impressions.side_tables import StoredSideTable
from esmm.impressions.versions import VersionedSideTable
from esmm.kinds import Aspect, Role, kind_of

Arrays = dict[str, NDArray[Any]]


class Columns(BaseModel):
    """The parts of an encoder that are stored as JSON, which is all but its arrays."""

    time: Role | None
    fields: list[tuple[Role, Aspect, int]]
    scales: list[tuple[Role, bool]]
    side_keys: list[tuple[str, ...]]
    side_versions: dict[int, str] = {}  # the time column of each side table that has versions
    position: tuple[str, list[float]] | None
    request: str | None

    @classmethod
    def of(cls, encoder: Encoder, sides: Sequence[StoredSideTable], **other_fields: Any) -> Self:
        position = encoder.position
        return cls(
            time=encoder.time,
            fields=[(field.role, field.aspect, field.dim) for field in encoder.fields],
            scales=[(scale.role, scale.has_missing) for scale in encoder.scales],
            side_keys=[side.key for side in sides],
            side_versions={index: side.version for index, side in enumerate(sides) if side.version},
            position=(position.column, position.slots.tolist()) if position else None,
            request=encoder.request,
            **other_fields,
        )

    def encoder(self, arrays: Mapping[str, NDArray[Any]]) -> Encoder:
        fields = [
            Field(
                role, aspect, dim, table_of(arrays[f"vocabulary.{index}"])["value"].combine_chunks()
            )
            for index, (role, aspect, dim) in enumerate(self.fields)
        ]
        scales = [
            Scale(role, arrays[f"scale.{index}"][0], arrays[f"scale.{index}"][1], has_missing)
            for index, (role, has_missing) in enumerate(self.scales)
        ]
        if not all(len(scale.knots) for scale in scales):  # the kernel checks no index
            raise ValueError("a scale is empty")
        position = Position(self.position[0], np.array(self.position[1])) if self.position else None
        long = dict.fromkeys(role for role, _ in self.scales if role.length)
        projections = {
            role.name: Projection(arrays[f"projection.{i}"]) for i, role in enumerate(long)
        }
        if any(
            projections[role.name].table.shape != (role.length, 2 + role.width) for role in long
        ):
            raise ValueError("a projection has the wrong shape")
        encoder = Encoder(fields, scales, self.time, position, self.request, projections)
        for role in filter(None, [*encoder.roles, self.time]):
            kind_of(role)  # this fails if the kind is not registered
        if any(len(block.scales) != block.role.width for block in encoder.numeric_blocks):
            raise ValueError("a column has the wrong number of scales")
        return encoder

    def sides(self, arrays: Mapping[str, NDArray[Any]]) -> list[StoredSideTable]:
        sides = []
        for index, key in enumerate(self.side_keys):
            values = table_of(arrays[f"side.{index}"])
            if index not in self.side_versions:
                sides.append(StoredSideTable(values, key))
            elif self.time is None:
                raise ValueError("a side table has versions, and the impressions have no time")
            else:
                sides.append(VersionedSideTable(values, key, self.side_versions[index], self.time))
        return sides


def arrays_of(encoder: Encoder, sides: Sequence[StoredSideTable]) -> Arrays:
    arrays: Arrays = {}
    for index, field in enumerate(encoder.fields):
        arrays[f"vocabulary.{index}"] = table_bytes(pa.table({"value": field.vocabulary}))
    for index, scale in enumerate(encoder.scales):
        arrays[f"scale.{index}"] = np.stack([scale.knots, scale.scores])
    for index, role in enumerate(encoder.vector_roles):
        arrays[f"projection.{index}"] = encoder.projections[role.name].table
    for index, side in enumerate(sides):
        arrays[f"side.{index}"] = table_bytes(side.values)
    return arrays


def json_bytes(description: BaseModel) -> NDArray[np.uint8]:
    return np.frombuffer(description.model_dump_json().encode(), np.uint8)


def table_of(data: NDArray[np.uint8]) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)  # the offsets in an untrusted file could point anywhere
    return table


def table_bytes(table: pa.Table) -> NDArray[np.uint8]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)
