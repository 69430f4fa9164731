"""The time of the impression, which gives two id fields: the hour and the weekday.

No column is detected as this kind. `esmm.impressions` picks one among the log's times.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.text import Distinct
from esmm.data.parsing.times import DAY
from esmm.jit import kernel
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Role, Times, Values
from esmm.kinds.date import TimeKind
from esmm.kinds.graph import Graph, IdField, Value

_IDS = pa.array(["", *map(str, range(24))])  # a missing time, then the hours or the weekdays
_THURSDAY = 3  # 1970 began on one, and Monday is 0


class ImpressionTime(TimeKind):
    name = "time"
    aspects = ("hour", "weekday")
    fixed_ids = _IDS
    is_impression_time = True

    def read(self, column: Column, role: Role, now: Times) -> Values:
        hours, weekdays = _hours_and_weekdays(now)
        return Values(
            {"hour": Distinct(_IDS, hours), "weekday": Distinct(_IDS, weekdays)}, times=now
        )

    def unseen_limit(self, aspect: Aspect, known_ids: int) -> float | None:
        """A short training log lacks some weekdays, or even some hours."""
        return 0 if aspect == "hour" and known_ids >= 24 else 1

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return ", ".join(["time of the impression", *id_counts])

    def json_value(self, role: Role) -> JsonValue:
        description = "When it is shown, in ISO 8601 or Unix seconds."
        return JsonValue(["string", "number"], description, "2025-03-17T20:00:00")

    def onnx_codes(self, graph: Graph, raw: Value, field: IdField) -> Value:
        unit, period, shift = (3600, 24, 0) if field.aspect == "hour" else (DAY, 7, _THURSDAY)
        count = graph.cast(graph.Floor(graph.Div(raw, float(unit))), np.int64)
        position = graph.Add(graph.Mod(graph.Add(count, shift), period), 1)
        codes = field.index.codes(_IDS).astype(np.int64)
        return graph.Gather(codes, graph.Where(graph.IsNaN(raw), 0, position))

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        days = source.rng.random(len(source.missing)) * 7
        return np.where(source.missing, np.nan, (source.now + DAY * days).round())


@kernel
def _hours_and_weekdays(times: Times) -> NDArray[np.int32]:
    """Return both as positions in `_IDS`, [2, rows]."""
    positions = np.zeros((2, len(times)), np.int32)
    for row, time in enumerate(times):
        if abs(time) < 1e18:  # the time is not missing, and fits an int64
            positions[0, row] = int(np.floor(time / 3600)) % 24 + 1
            positions[1, row] = (int(np.floor(time / DAY)) + _THURSDAY) % 7 + 1
    return positions
