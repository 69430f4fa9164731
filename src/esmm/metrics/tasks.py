"""The three tasks, each on the rows where it means something."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.metrics.measures import Chunks, Scored

TASKS = "ctr", "cvr", "ctcvr"
CHUNK = 1 << 16

Rates = NDArray[np.floating[Any]]


class Classes(NamedTuple):
    """Rows sorted into groups or slices."""

    of_row: NDArray[np.int32]
    names: Any  # a sequence, with an entry for each code


@dataclass(frozen=True)
class Outcomes:
    """Labels and scores, which may be memory maps. Conversions count where `maturity` is 1."""

    click: NDArray[np.bool_]
    conversion: NDArray[np.bool_]
    weight: NDArray[np.float32]
    pctr: Rates
    pcvr: Rates
    maturity: NDArray[np.float32] | None = None
    groups: Classes | None = None
    only: tuple[NDArray[np.int32], int] | None = None  # the rows whose slice is this
    first_slot: tuple[Rates, Rates] | None = None  # pCTR and pCVR there, if the slot matters

    @property
    def group_count(self) -> int:
        return len(self.groups.names) if self.groups else 0

    @property
    def has_fresh_rows(self) -> bool:
        return self.maturity is not None and bool(self.maturity.min(initial=1) < 1)

    def as_ranked(self) -> "Outcomes":
        """With only the scores that a ranking uses."""
        pctr, pcvr = self.first_slot or (self.pctr, self.pcvr)
        return replace(self, pctr=pctr, pcvr=pcvr, first_slot=None)

    def of(self, task: str) -> Chunks:
        def pieces() -> Iterator[Scored]:
            for at in chunks(len(self.click), CHUNK):
                rows = self._rows(task, at)
                label = (self.click if task == "ctr" else self.conversion)[rows]
                score = _score(task, self.pctr, self.pcvr, rows)
                first = _score(task, *self.first_slot, rows) if self.first_slot else None
                group = self.groups.of_row[rows] if self.groups else None
                yield Scored(label, score, self.weight[rows], group, first)

        return pieces

    def _rows(self, task: str, at: slice) -> slice | NDArray[np.int64]:
        counted = self.click[at] if task == "cvr" else np.ones_like(self.click[at])
        if task != "ctr" and self.maturity is not None:
            counted = counted & (self.maturity[at] == 1)
        if self.only:
            counted = counted & (self.only[0][at] == self.only[1])
        return at if counted.all() else at.start + np.flatnonzero(counted)


def _score(task: str, pctr: Rates, pcvr: Rates, rows: slice | NDArray[np.int64]) -> Rates:
    if task == "ctcvr":
        return np.asarray(pctr[rows] * pcvr[rows])
    return (pcvr if task == "cvr" else pctr)[rows]
