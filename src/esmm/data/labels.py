"""Each row's click, conversion and weight, checked and counted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.data.columns import Batch, Column
from esmm.data.events import matched_rows
from esmm.data.log import Log
from esmm.data.numbers import try_numbers
from esmm.data.roles import Role
from esmm.data.schema import label_columns
from esmm.errors import DataError, SettingsError
from esmm.files import Scratch
from esmm.settings import Settings

LARGEST_WEIGHT = 1e15  # so that sums of weights stay finite in float32


class Labels(NamedTuple):
    click: NDArray[np.bool_]
    conversion: NDArray[np.bool_]  # never without its click
    weight: NDArray[np.float32]


@dataclass
class Funnel:
    rows: int = 0
    clicks: int = 0
    conversions: int = 0
    conversions_without_click: int = 0
    row_weight: float = 0
    click_weight: float = 0
    conversion_weight: float = 0

    @property
    def ctr(self) -> float:
        return self.click_weight / self.row_weight if self.row_weight else 0

    @property
    def cvr(self) -> float:
        return self.conversion_weight / self.click_weight if self.click_weight else 0

    def __str__(self) -> str:
        return (
            f"{self.rows:,} impressions, {self.clicks:,} clicks ({self.ctr:.2%}), "
            f"{self.conversions:,} conversions ({self.cvr:.2%} of clicks)"
        )


class Labeller:
    """Reads the labels of one pass over `log`, from its own columns or from event tables."""

    def __init__(self, log: Log, settings: Settings) -> None:
        self.log, self.settings, self.funnel = log, settings, Funnel()
        self.events: dict[str, NDArray[np.int64]] = {}
        remedies = {
            "click label": "Name the click label with --click, or its events with --clicks. ",
            "conversion label": "Name it with --conversion, or its events with --conversions. ",
            "row weight": "--weight names it. ",
        }
        wanted = label_columns(settings)
        found = [log.require(name, remedies[what]) for what, name in wanted.items()]
        if len(set(found)) < len(found):
            raise SettingsError("The click, the conversion and the weight need a column each.")
        self.columns = list(wanted.values())

    def check_first_rows(self) -> None:
        """Find a wrong label column now, and not after a pass over a large log."""
        for batch in self.log.batches(self.columns):
            for name in self.columns:
                if name != self.settings.weight:
                    _binary(batch[name])
            return

    def match_events(self, time: Role | None, scratch: Scratch) -> None:
        for label in ("click", "conversion"):
            if source := getattr(self.settings, f"{label}s"):
                if source.table is None:
                    raise SettingsError(f"The model's {label}s came from a table. Give {label}s=.")
                self.events[label] = matched_rows(self.log, time, source, self.settings, scratch)

    def read(self, batch: Batch) -> Labels:
        click, converted = self._label(batch, "click"), self._label(batch, "conversion")
        weight = np.ones(len(batch), np.float32)
        if self.settings.weight is not None:
            column = batch[self.settings.weight]
            values = try_numbers(column).values
            column.refuse(
                ~((values >= 0) & (values <= LARGEST_WEIGHT)),
                f"is not a weight. Give each row a number from 0 to {LARGEST_WEIGHT:g}.",
            )
            weight = values.astype(np.float32)
        conversion = converted & click

        funnel = self.funnel
        funnel.rows += len(batch)
        funnel.clicks += int(click.sum())
        funnel.conversions += int(conversion.sum())
        funnel.conversions_without_click += int((converted & ~click).sum())
        funnel.row_weight += float(weight.sum(dtype=np.float64))
        funnel.click_weight += float(weight[click].sum(dtype=np.float64))
        funnel.conversion_weight += float(weight[conversion].sum(dtype=np.float64))
        return Labels(click, conversion, weight)

    def report(self) -> None:
        if not self.funnel.rows:
            raise DataError(f"{self.log.name} has a header and no rows.")
        if stray := self.funnel.conversions_without_click:
            progress.notice(
                f"{self.log.name}: {stray:,} conversions have no click. ESMM can't express them, "
                "so they count as impressions with neither."
            )

    def _label(self, batch: Batch, label: str) -> NDArray[np.bool_]:
        if label not in self.events:
            return _binary(batch[getattr(self.settings, label)])
        rows = self.events[label]
        first, end = np.searchsorted(rows, [batch.start, batch.start + len(batch)])
        marked = np.zeros(len(batch), bool)
        marked[rows[first:end] - batch.start] = True
        return marked


def _binary(column: Column) -> NDArray[np.bool_]:
    values = try_numbers(column).values
    column.refuse((values != 0) & (values != 1), "is not a label. Use 0 and 1, or true and false.")
    return np.asarray(values == 1)
