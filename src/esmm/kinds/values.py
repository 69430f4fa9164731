"""The ids and amounts that each role gives. Fitting and encoding both read through this."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import numbered_ids, raw_ids, whole_ids
from esmm.data.parsing.lists import Lists, lists
from esmm.data.parsing.numbers import numbers, try_numbers
from esmm.data.parsing.text import Distinct
from esmm.data.parsing.times import DAY, EARLIEST, seconds
from esmm.jit import kernel
from esmm.kinds.roles import Role
from esmm.runtime.threads import for_each

Aspect = Literal["value", "hour", "weekday"]

CYCLIC = pa.array(["", *map(str, range(24))])  # the ids of hours and weekdays
_LARGEST = np.finfo(np.float32).max


class Values(NamedTuple):
    ids: dict[Aspect, pa.Array | Distinct]  # raw, or spelled already
    amounts: NDArray[np.float32] | None = None  # NaN where missing
    lists: Lists | None = None


def aspects(role: Role) -> tuple[Aspect, ...]:
    """The keys of `Values.ids`."""
    if role.kind == "time":
        return "hour", "weekday"
    return () if role.kind in ("number", "date") else ("value",)


def has_amounts(role: Role) -> bool:
    return role.kind in ("number", "whole", "date")


def is_shared(role: Role) -> bool:
    """Whether the values stay in their side table, and are not copied into each impression."""
    return role.kind == "list" and role.side is not None


def read_values(roles: Sequence[Role], batch: Batch) -> dict[str, Values]:
    now = np.full(len(batch), np.nan)
    for role in roles:
        if role.kind == "time":
            now = _times(role, batch)
    found = for_each(lambda role: _read(role, batch, now), roles, len(batch))
    return {role.name: values for role, values in zip(roles, found, strict=True)}


def _read(role: Role, batch: Batch, now: NDArray[np.float64]) -> Values:
    column = batch[role.name].in_seconds() if role.durations_in_seconds else batch[role.name]
    match role.kind:
        case "category":
            return Values({"value": raw_ids(column)})
        case "number":
            return Values({}, _single(numbers(column, role.decimal_comma)))
        case "whole" if role.numbered:
            ids, amounts = numbered_ids(column, role.decimal_comma)
            return Values({"value": ids}, _single(amounts))
        case "whole":
            amounts = numbers(column, role.decimal_comma)
            return Values({"value": whole_ids(column, amounts)}, _single(amounts))
        case "list":
            found = lists(
                column, commas=role.commas, weighted=role.weighted, separator=role.separator
            )
            return Values({"value": found.items}, lists=found)
        case "time":
            hours, weekdays = (Distinct(CYCLIC, own) for own in _hours_and_weekdays(now))
            return Values({"hour": hours, "weekday": weekdays})
        case "date":
            return Values({}, _single((now - _times(role, batch)) / DAY))


@kernel
def _hours_and_weekdays(times: NDArray[np.float64]) -> NDArray[np.int32]:
    """As places in `CYCLIC`. Monday is 0, and 1970 began on a Thursday."""
    places = np.zeros((2, len(times)), np.int32)
    for row, time in enumerate(times):
        if abs(time) < 1e18:  # no gap, and fit for an int64
            places[0, row] = int(np.floor(time / 3600)) % 24 + 1
            places[1, row] = (int(np.floor(time / DAY)) + 3) % 7 + 1
    return places


def _times(role: Role, batch: Batch) -> NDArray[np.float64]:
    column = batch[role.name]
    times = seconds(column, role.date_order)
    if not role.relative and np.count_nonzero(early := (times > 0) & (times < EARLIEST)):
        is_number = np.isfinite(try_numbers(column).values)
        column.refuse(
            early & is_number, "is no date, in a column of dates. Write it as 2024-02-13."
        )
    return times


@kernel
def _single(amounts: NDArray[np.float64]) -> NDArray[np.float32]:
    """In single precision, a column saved as float32 and as its digits is the same."""
    singles = np.empty(len(amounts), np.float32)
    for row, amount in enumerate(amounts):
        singles[row] = _LARGEST * np.sign(amount) if abs(amount) > _LARGEST else amount
    return singles
