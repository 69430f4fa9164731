"""The update rule: how labelled rows that come after training enter a model's history."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY, Seconds
from esmm.features.encoded import Rows, chunks
from esmm.features.hashes import Hashes
from esmm.features.store import writable
from esmm.goals import trials_of
from esmm.history.events import Events
from esmm.history.history import LOCK, History
from esmm.history.replay import by_visibility
from esmm.history.rows import Changes, RowSet, Segment, hours_of, identified, stated_counts
from esmm.impressions.funnel import Labels
from esmm.runtime import progress
from esmm.runtime.files import Scratch

FURTHEST = 20 * 365 * DAY  # a row that is further than this from the training log has a wrong time


class LabelledRows(NamedTuple):
    """Rows that have been parsed and checked, so that adding them can't fail."""

    labels: Labels  # with the weights in the history's units
    hashes: Hashes  # of each row's content, or of its own id
    ids: Hashes  # [rows, key columns]
    expected: NDArray[np.float32]  # [rows, goals], the additive model's rates
    in_context: NDArray[np.float32]  # the same without the key ids
    new_ids: list[pa.Array]  # for each key column, the ids that its vocabulary lacks
    batch_ends: Rows | None  # as `identified` takes them
    may_be_pending: list[int]  # the goals whose trials count only as far as they have matured


class Observed(NamedTuple):
    """What became of some labelled rows."""

    new: int  # impressions that the history did not have
    updated: int  # impressions that it had, and that now have a click or a conversion
    repeated: int  # rows that added nothing
    too_old: int  # rows that were skipped, since they may have been counted and forgotten
    bad_time: int  # rows that were skipped, since their time is missing or decades away
    late: int  # of the new and updated rows, those older than the events that can be taken back

    def __str__(self) -> str:
        parts = {
            "new": self.new,
            "with a later click or conversion": self.updated,
            "skipped as counted before": self.repeated,
            "skipped as too old to be recognised": self.too_old,
            "skipped for a missing or impossible time": self.bad_time,
        }
        counts = ", ".join(f"{count:,} {what}" for what, count in parts.items() if count)
        late = f" ({self.late:,} came late)" * bool(self.late)
        return f"{sum(parts.values()):,} rows{': ' * bool(counts)}{counts}{late}"


def report_observed(observed: Observed, log_name: str) -> None:
    """Say what became of a log's rows. It is a warning if any may have been lost."""
    is_loss = observed.too_old or observed.bad_time
    (progress.warn if is_loss else progress.notice)(f"The history from {log_name} has {observed}.")


def has_bad_time(history: History, times: Seconds) -> NDArray[np.bool_]:
    return np.asarray(~(np.abs(times - history.end) <= FURTHEST))


def observe(
    history: History, trained: RowSet, rows: LabelledRows, scratch: Scratch | None = None
) -> Observed:
    """Add `rows` to `history`, in place. `trained` are the rows that the model was trained on."""
    with LOCK:
        events, observed = take_in(history, trained, rows, scratch)
        live = history.started()
        for piece in by_visibility(events, live.stream, scratch):
            live.add(piece)
    return observed


def take_in(
    history: History, trained: RowSet, rows: LabelledRows, scratch: Scratch | None
) -> tuple[Events, Observed]:
    """Record `rows` and add them to the level. The caller adds their events to the stream."""
    live, labels, goals = history.started(), rows.labels, history.level.goals
    live.stream.note_arrivals(labels.time)
    now, before, counts = live.stream.clock, live.rows, np.zeros(5, np.int64)
    changes, was_trained = (
        Changes.none(labels, scratch),
        writable(labels.time.shape, np.bool_, scratch),
    )
    for identities, outcomes, part in identified(rows.hashes, labels, rows.batch_ends, scratch):
        times, trained_bits = labels.time[part], trained.outcomes(identities)
        known, is_bad = trained_bits | before.outcomes(identities), has_bad_time(history, times)
        is_too_old = (known == 0) & ~is_bad & (trained.is_too_old(times) | before.is_too_old(times))
        stated = stated_counts(labels, part)
        counted = before.counts(identities, trained.counts(identities, 0 * stated))
        adds = changes.note(part, outcomes & ~known, stated - counted, is_bad | is_too_old)
        was_trained[part] = trained_bits > 0
        added = Segment(identities[adds], outcomes[adds], hours_of(times[adds]), stated[adds])
        live.rows = live.rows.plus(added, now=now)
        is_late = adds & (times + live.stream.lags.event <= live.stream.settled_until)
        kinds = adds & (known == 0), adds & (known > 0), is_too_old, is_bad, is_late
        counts += list(map(np.count_nonzero, kinds))

    def pieces() -> Iterator[Events]:
        for chunk in chunks(len(labels.time)):
            piece = labels.take(chunk)
            weights = changes.weights(labels, chunk)
            yield Events.of(goals, piece, weights, rows.in_context[chunk], rows.ids[chunk])
            rates, trials = (
                (rows.expected[chunk], rows.in_context[chunk]),
                weights[:, trials_of(goals)].clip(0),
            )
            since = live.stream.settled_until
            live.centring.add(piece.time, rows.hashes[chunk], rows.ids[chunk], trials, rates, since)
            if history.delays:  # training has allowed for its rows' pending conversions
                weights[was_trained[chunk]] = 0
            live.level.add(
                piece, weights, rows.expected[chunk], live.stream.lags,
                may_be_pending=rows.may_be_pending,
            )  # fmt: skip

    events = Events.written(pieces(), scratch)
    live.level.forget_old(now)
    history.note_new_ids(rows.new_ids)
    new, updated, too_old, bad_time, late = counts.tolist()
    repeated = len(labels.time) - new - updated - too_old - bad_time
    return events, Observed(new, updated, repeated, too_old, bad_time, late)
