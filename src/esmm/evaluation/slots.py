"""Puts all rows in the first slot, as a ranker sees them before any has been given a position."""

import numpy as np
import pyarrow as pa

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Column, Names
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder, Position
from esmm.kinds import Role, kind_of, read_values
from esmm.metrics.evaluation import Slot


def slot_of_rates(position: Position | None, log: Log) -> Slot | None:
    """Return the slot in which a model with `position` scores the rows of `log`."""
    if position is None:
        return None
    return "logged" if log.names.find(position.column) else "first"


def slot_column(encoder: Encoder, position: Position) -> str | None:
    """Return the column from which a model reads the slot: its own, or that of `position`.

    A model that was trained without --position may have that column as an ordinary feature.
    """
    if encoder.position:
        return encoder.position.column
    names = (role.name for role in encoder.roles if _can_hold_slots(role))
    return Names(names).find(position.column)


def at_first_slot(encoder: Encoder, encoded: Encoded, position: Position) -> Encoded:
    if encoder.position:
        return encoded._replace(slots=np.zeros_like(encoded.slots))
    [role] = [role for role in encoder.roles if role.name == slot_column(encoder, position)]
    first = Batch({role.name: Column(role.name, pa.array(position.slots[:1]))}, 0, 1)
    values = read_values([role], first)[role.name]
    codes, numbers = encoded.codes.copy(), encoded.numbers.copy()
    for index, field in enumerate(encoder.singles):
        if field.role == role:
            codes[:, index] = field.codes(values)
    for block in encoder.numeric_blocks:
        if block.role == role:
            numbers[:, block.columns] = block.normal_scores(values).T
    return encoded._replace(codes=codes, numbers=numbers)


def _can_hold_slots(role: Role) -> bool:
    kind = kind_of(role)
    return not (kind.is_time or kind.has_lists) and role.width == 1
