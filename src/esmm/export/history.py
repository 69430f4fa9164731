"""A model's history as ONNX nodes. It can't change there, so its features are made in advance."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.export.columns import Columns
from esmm.export.graph import Graph, Value
from esmm.features.encoder import Field
from esmm.history.features import AGE, OUTDATED, WITHOUT_HISTORY
from esmm.history.history import History
from esmm.history.kernels import SHORTEST_GAP
from esmm.history.live_level import WAITS
from esmm.runtime import progress

MOST_PERIODS = 100_000  # earlier rows share the level of the earliest of these
LONGEST_WAIT = 100 * DAY  # for a conversion that was observed ahead of its time


def as_exported(history: History) -> History:
    """The history with all its events settled, or as trained if they are unlike training's."""
    if history.live is None:
        return history
    exported = history.forked(history.live.stream.lags)
    live = exported.started()
    stream = live.stream
    live.centring.score_until(np.inf, stream.read)
    stream.close(max(stream.clock, history.end))
    overall = stream.overall()
    if stream.settled_until > history.end and history.features.is_unlike_training(overall)[0]:
        progress.warn(
            "The observed events' volume or click rate is far from the training log's, so the "
            "exported model leaves them out."
        )
        return replace(history, live=None)
    return exported


def history_inputs(columns: Columns, history: History, times: Value) -> list[Value]:
    """Return the history features, [rows, width], and the levels, [rows, goals].

    `history` comes from `as_exported`.
    """
    graph, spec = columns.graph, history.features
    stream = history.stream
    ids = [_id_hashes(columns, history, index) for index in range(len(spec.columns))]
    blocks, outdated = [], [graph.Expand(np.float32(0), columns.shape)]
    for index, key in enumerate(spec.keys):
        hashes, entries = stream.tables[index + 1].contents()
        hashes, entries = (
            np.append(np.uint64(0), hashes),
            np.vstack([stream.tables[index + 1].empty, entries]),
        )
        places = graph.look_up(
            _key_hashes(graph, [ids[column] for column in key]),
            hashes.view(np.int64), np.arange(len(hashes)), 0,
        )  # fmt: skip
        blocks.append(graph.Gather(spec.of_entries(index, entries, stream.overall()), places))
        if index in spec.outdating_keys and history.live:
            shares = spec.outdated(entries, history.trained.tables[index + 1].read(hashes))
            outdated.append(graph.Gather(shares, places))

    low, high, mean, factor = np.array(spec.scaling[AGE], np.float32)
    gap = graph.Max(graph.Sub(times, float(spec.newest(stream.overall())[0])), 0.0)
    age = graph.Log(graph.cast(graph.Add(gap, float(SHORTEST_GAP)), np.float32))
    age = graph.Mul(graph.Sub(graph.Clip(age, low, high), mean), factor)
    first = {AGE: age, OUTDATED: graph.Max(*outdated)}
    leading = (graph.Unsqueeze(first.get(i, outdated[0]), [1]) for i in range(OUTDATED + 1))
    features = graph.Concat(*leading, *blocks, axis=1)
    is_later = graph.Unsqueeze(graph.Greater(times, float(stream.settled_until)), [1])
    features = graph.Where(is_later, features, spec.without_history)
    without, is_hidden = (
        graph.Gather(features, WITHOUT_HISTORY, axis=1),
        graph.Sign(graph.Gather(features, OUTDATED, axis=1)),
    )
    view = graph.cast(graph.Add(without, graph.Add(is_hidden, is_hidden)), np.int64)
    levels = graph.Add(
        _levels(graph, history, times, features), graph.Gather(spec.bias_table, view)
    )
    return [features, levels]


def _id_hashes(columns: Columns, history: History, index: int) -> Value:
    """Find each id among the known and the observed ones, and take its hash from a table."""
    encoder = columns.model.encoder
    field: Field = encoder.singles[encoder.id_columns[history.features.columns[index]]]
    if pieces := history.new_ids[index]:
        observed = pc.unique(pa.concat_arrays(pieces)).cast(field.vocabulary.type)
        observed = observed.filter(pc.invert(pc.is_in(observed, field.vocabulary)))
        field = replace(field, vocabulary=pa.concat_arrays([field.vocabulary, observed]))
    return columns.graph.Gather(field.known_hashes.view(np.int64), columns.codes(field))


def _key_hashes(graph: Graph, parts: list[Value]) -> Value:
    """As `esmm.history.stream.hashes_of`."""
    hashes = parts[0]
    for part in parts[1:]:
        is_missing = graph.Or(graph.Equal(hashes, 0), graph.Equal(part, 0))
        hashes = graph.Where(is_missing, 0, graph.BitwiseXor(hashes, part))
    return hashes


def _levels(graph: Graph, history: History, times: Value, features: Value) -> Value:
    level, is_missing = history.level, graph.IsNaN(times)
    periods = graph.Floor(graph.Div(graph.Where(is_missing, 0.0, times), float(level.width)))

    def by_period(first: int, table: NDArray[np.float64]) -> Value:
        index = graph.Clip(graph.Sub(periods, float(first)), 0.0, len(table) - 1.0)
        return graph.Gather(table.astype(np.float32), graph.cast(index, np.int64))

    last = int(level.series.periods[-1])
    trained = np.arange(max(level.series.periods[0], last - MOST_PERIODS), last + 1)
    earlier = by_period(trained[0], level.in_hindsight(trained * float(level.width)))
    levels = graph.Where(
        graph.Unsqueeze(graph.LessOrEqual(times, history.end), [1]),
        earlier,
        level.final.astype(np.float32),
    )
    if live := history.live:
        first = int(history.end // level.width)
        latest = (live.stream.settled_until + LONGEST_WAIT) // level.width
        changes = np.sum(np.divmod(live.level.cells.keys, WAITS), axis=0) + 1
        changes = np.union1d([first], changes[(changes > first) & (changes <= latest)])
        table = np.array([live.in_period(period) for period in changes.tolist()])
        later = by_period(first, table.repeat(np.diff(changes, append=changes[-1] + 1), axis=0))
        level_then, shift = (graph.Gather(later, index, axis=1) for index in (0, 1))
        later = graph.Add(level_then, graph.Mul(shift, graph.Gather(features, [OUTDATED], axis=1)))
        levels = graph.Where(graph.Unsqueeze(graph.Greater(times, history.end), [1]), later, levels)
    return levels
