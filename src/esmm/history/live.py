"""What a history has taken in since training."""

from dataclasses import dataclass, field

import numpy as np

from esmm.data.parsing.times import Seconds
from esmm.history.centring import Centring
from esmm.history.events import Events, Lags
from esmm.history.level import MOST_PERIODS, Floats
from esmm.history.live_level import LiveLevel
from esmm.history.rows import RowSet
from esmm.history.stream import Stream


@dataclass
class Live:
    stream: Stream
    level: LiveLevel
    centring: Centring
    rows: RowSet  # the rows observed since training
    _known: dict[int, Floats] = field(default_factory=dict)  # the results of `in_period`

    def copy(self, lags: Lags) -> "Live":
        level = LiveLevel(self.level.level, self.level.delays, self.level.cells)
        return Live(self.stream.copy(lags), level, self.centring.copy(), self.rows)

    def add(self, events: Events) -> None:
        """Add events to the stream, and settle its old ones if there are many."""
        stream, centring = self.stream, self.centring
        stream.add(events)
        earliest = float(events.visible(stream.lags).min())
        centring.forget_terms(earliest, stream.settled_until)
        self.forget_levels(earliest)
        if (until := stream.overdue()) is not None:
            rows = centring.unscored(until)
            entries = stream.settle(until, centring.sample.ids[rows], centring.sample.times[rows])
            centring.score(rows, entries)
            centring.forget_old(stream.settled_until)
        stream.drop_excess()

    def forget_levels(self, since: float) -> None:
        """Something has been added that is visible from `since` on."""
        first = since // self.level.level.width
        self._known = {period: known for period, known in self._known.items() if period <= first}

    def at(self, times: Seconds) -> Floats:
        """Do what `in_period` does for each row after the training log: [rows, 2, goals]."""
        if (times == times[0]).all():
            return self.in_period(int(times[0] // self.level.level.width))[None]
        distinct, index = np.unique(self.level.level.periods_of(times), return_inverse=True)
        return np.array([self.in_period(period) for period in distinct.tolist()])[index]

    def in_period(self, period: int) -> Floats:
        """Each goal's level, and then the shift for hidden ids, from the earlier periods."""
        if period not in self._known:
            if len(self._known) > 8 * MOST_PERIODS:
                self._known.clear()
            start = period * float(self.level.level.width)
            until = np.nextafter(start - self.stream.lags.event, -np.inf)
            self.centring.score_until(until, self.stream.read)
            level = self.level.in_period(period)
            self._known[period] = np.stack([level, self.centring.shifts(until, level)])
        return self._known[period]
