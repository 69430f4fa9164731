"""The feature kinds. Each says, in one file, how one sort of column becomes features.

To add a kind, subclass `Kind` (see base.py) and list it in `KINDS`. Other packages read a kind's
attributes. Only long vectors get special handling there, through `Role.length`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from esmm.data.parsing.columns import Batch, Column
from esmm.data.profiling.profile import ColumnProfile
from esmm.kinds.base import Aspect, Kind, Role, Values
from esmm.kinds.category import Category
from esmm.kinds.date import Date, looks_like_time
from esmm.kinds.id_list import IdList
from esmm.kinds.impression_time import ImpressionTime
from esmm.kinds.number import Number
from esmm.kinds.text import Text
from esmm.kinds.vector import LongVector, Vector
from esmm.kinds.whole_number import WholeNumber
from esmm.runtime.threads import for_each
from esmm.settings import DateOrder

__all__ = [
    "KINDS",
    "Aspect",
    "Kind",
    "Role",
    "Values",
    "is_shared",
    "kind_of",
    "looks_like_time",
    "read_values",
    "role_of",
    "stored_column",
]

# A column gets the first kind that detects it, so the more specific kinds come first.
KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (
        Vector(),
        Date(),
        Number(),
        Text(),
        IdList(),
        Category(),
        WholeNumber(),
        ImpressionTime(),
        LongVector(),
    )
}


def kind_of(role: Role) -> Kind:
    return KINDS[role.kind]


def role_of(
    name: str, profile: ColumnProfile, requested: str | None, date_order: DateOrder | None
) -> Role:
    """Decide how a column is read. `requested` names the kind that the user asked for, if any."""
    if requested is None:
        kind = next(kind for kind in KINDS.values() if kind.detect(name, profile))
    else:
        kind = next(kind for kind in KINDS.values() if kind.accepts(KINDS[requested], profile))
    settings = kind.configure(name, profile, date_order, requested=requested is not None)
    return Role(name=name, source=name, kind=kind.name, **settings)


def is_shared(role: Role) -> bool:
    """Whether the values stay in their side table, and are not copied into each impression."""
    return role.side is not None and KINDS[role.kind].has_lists


def read_values(roles: Sequence[Role], batch: Batch) -> dict[str, Values]:
    """Parse the columns of `roles`. Both fitting and encoding read a batch through this."""
    now = np.full(len(batch), np.nan)
    for role in roles:
        if (kind := KINDS[role.kind]).is_impression_time:
            now = kind.times(batch[role.name], role)

    def read(role: Role) -> Values:
        return KINDS[role.kind].read(_with_durations(batch[role.name], role), role, now)

    parsed = for_each(read, roles, len(batch))
    return {role.name: values for role, values in zip(roles, parsed, strict=True)}


def stored_column(column: Column, role: Role) -> pa.Array:
    """Parse a side table's column into the form in which a model keeps it."""
    return KINDS[role.kind].store(_with_durations(column, role), role)


def _with_durations(column: Column, role: Role) -> Column:
    return column.in_seconds() if role.durations_in_seconds else column
