"""Choosing the history's keys, by how well their features explain the additive model's residuals.

Each candidate's features are made for a sample of the latest rows. Forward selection then adds the
key with the highest score statistic, given the keys that it already has.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset
from esmm.errors import SettingsError, suggest_names
from esmm.features.encoded import Rows, chunks, sampling_rng
from esmm.features.encoder import HIGH_CARDINALITY, Encoder
from esmm.history.events import Events, Lags
from esmm.history.features import FIRST_OF_KEYS, WITHOUT_HISTORY, HistoryFeatures
from esmm.history.stream import Stream
from esmm.settings import Settings
from esmm.training.statistics.tasks import Task

CANDIDATE_COLUMNS, PAIRED_COLUMNS = 10, 2  # the columns with the most values
ALWAYS_KEPT = 2  # so many of the largest columns, since their new ids have no other statistics
FEW_VALUES = 20
MOST_KEYS = 6
EVENT_ROWS = 400_000  # of the latest rows
# Among those, so many trials of each goal are scored. A large log can use a weaker key.
TRIALS, SHARE_OF_ROWS = (20_000, 60_000), 0.04
LEAST_Z_SCORE, LEAST_SHARE = 4, 0.01  # a key's gain, beside chance and beside the others' gains
RIDGE = 1e-3

Floats = NDArray[np.float64]
NamedKey = tuple[str, ...]


def named_keys(settings: Settings, encoder: Encoder) -> list[NamedKey]:
    """The keys of --history-key, in the model's spelling of their columns."""
    columns, keys = Names(encoder.id_columns), []
    for key in settings.history_key:
        for name in key:
            if not columns.find(name):
                raise SettingsError(
                    f"--history-key names {name!r}, which is not a feature with one id in each "
                    "row. Take a number as ids with --categorical. "
                    + suggest_names(name, columns.exact)
                )
        keys.append(tuple(sorted({columns.find(name) or name for name in key})))
    return list(dict.fromkeys(filter(None, keys)))


def with_keys(spec: HistoryFeatures, keys: Sequence[NamedKey]) -> HistoryFeatures:
    columns = list(dict.fromkeys(name for key in keys for name in key))
    indices = [tuple(map(columns.index, key)) for key in keys]
    return spec.replaced(columns=columns, keys=indices)


def chosen_keys(
    spec: HistoryFeatures,
    encoder: Encoder,
    tasks: Sequence[Task],
    expected: NDArray[np.float32],
    end: float,
    settings: Settings,
) -> HistoryFeatures:
    """Return `spec` with its keys. `expected` are the rates without the `hideable_fields`."""
    columns, hideable = _candidate_columns(encoder), hideable_fields(encoder)
    large = [name for name in columns if encoder.id_columns[name] in hideable]
    kept = list(
        dict.fromkeys([*((n,) for n in large[:ALWAYS_KEPT]), *named_keys(settings, encoder)])
    )
    pairs = [
        tuple(sorted(pair))
        for pair in combinations(columns, 2)
        if pair[0] in columns[:PAIRED_COLUMNS] and not spec.is_down_sampled
    ]
    candidates = list(dict.fromkeys([*kept, *((name,) for name in columns), *pairs]))
    if len(candidates) == len(kept):
        return _with_hidden(with_keys(spec, kept), encoder, hideable)
    spec, dataset = with_keys(spec, candidates), tasks[0].dataset
    latest = _latest_rows(dataset, end)
    samples = [
        _at_most(int(np.clip(SHARE_OF_ROWS * len(dataset), *TRIALS)), task.eligible(latest))
        for task in tasks
    ]
    rows = np.unique(np.concatenate(samples))
    features = _features(spec, encoder, tasks, expected, latest, rows, Lags(*settings.lag_seconds))
    if spec.is_down_sampled:
        features *= spec.survives_sampling()
    systems = [
        _normal_equations(features[rows.searchsorted(sample)], task, sample, expected)
        for task, sample in zip(tasks, samples, strict=True)
    ]
    blocks = [np.arange(block.start, block.stop) for block in spec.blocks]
    chosen, passed_over = _forward_selection(systems, blocks, len(kept))
    # A column that would have helped, and got no key, has only its target statistics.
    shown = {encoder.id_columns[candidates[i][0]] for i in passed_over if len(candidates[i]) == 1}
    hidden = [index for index in hideable if index not in shown]
    return _with_hidden(with_keys(spec, [candidates[index] for index in chosen]), encoder, hidden)


def _with_hidden(spec: HistoryFeatures, encoder: Encoder, fields: list[int]) -> HistoryFeatures:
    singles = {i: spec.columns[key[0]] for i, key in enumerate(spec.keys) if len(key) == 1}
    keys = [index for index, name in singles.items() if encoder.id_columns[name] in fields]
    return spec.replaced(hidden_fields=fields, outdating_keys=keys)


def hideable_fields(encoder: Encoder) -> list[int]:
    """The high-cardinality fields among the candidates for keys, and the largest of the others."""
    fields = [encoder.id_columns[name] for name in _candidate_columns(encoder)]
    sizes = [encoder.singles[index].size for index in fields]
    large = sum(size > HIGH_CARDINALITY for size in sizes)
    return sorted(fields[: max(large, sum(size > FEW_VALUES for size in sizes[:ALWAYS_KEPT]), 1)])


def _candidate_columns(encoder: Encoder) -> list[str]:
    sizes = {name: encoder.singles[index].size for name, index in encoder.id_columns.items()}
    return sorted(sizes, key=lambda name: -sizes[name])[:CANDIDATE_COLUMNS]


def _latest_rows(dataset: Dataset, end: float) -> Rows:
    times = dataset.labels.time
    sample = times[:: len(times) // EVENT_ROWS + 1]
    start = np.nanquantile(sample, max(0, 1 - EVENT_ROWS / len(times)), method="lower")
    rows, count = [], 0
    for chunk in reversed(list(chunks(len(times)))):  # one date may have far more rows than wanted
        if count < 2 * EVENT_ROWS:
            rows.append(
                chunk.start + np.flatnonzero((times[chunk] >= start) & (times[chunk] <= end))
            )
            count += len(rows[-1])
    return np.concatenate(rows[::-1])


def _at_most(count: int, rows: Rows) -> Rows:
    return rows[sampling_rng().random(len(rows)) * len(rows) < count]


def _features(
    spec: HistoryFeatures,
    encoder: Encoder,
    tasks: Sequence[Task],
    expected: NDArray[np.float32],
    latest: Rows,
    rows: Rows,
    lags: Lags,
) -> NDArray[np.float32]:
    """The features of `rows`, from the fresh history of the rows `latest`."""
    dataset, labels = tasks[0].dataset, tasks[0].dataset.labels.take(latest)
    ids = encoder.known_id_hashes(spec.columns, dataset.features.codes[latest])
    weights = labels.outcome_weights / np.float32(tasks[0].unit_weight)
    events = Events.of(dataset.goals, labels, weights, expected[latest], ids)
    places = latest.searchsorted(rows)
    order = labels.time[places].argsort()
    ids, times = ids[places[order]], labels.time[places[order]]
    stream = Stream(spec.keys, spec.outcomes, [0] * len(spec.columns), lags)
    stream.add(events)
    features = np.empty((len(rows), spec.width), np.float32)
    features[order] = spec.unscaled(stream.read_once(ids, times), times)
    return np.where(features[:, WITHOUT_HISTORY, None] > 0, np.nan, features)


def _normal_equations(
    features: NDArray[np.float32], task: Task, rows: Rows, expected: NDArray[np.float32]
) -> Floats:
    """The weighted Gram matrix of the features, with the working residual as a last column."""
    has_history = ~np.isnan(features[:, 0])
    features, rows = features[has_history], rows[has_history]
    (positive, weight, maturity), levels = task.discounted(rows), task.dataset.features.levels
    assert levels is not None
    rates = expected[rows, task.index].astype(float)
    logits = np.log(rates / (1 - rates + 1e-9)) + levels[rows, task.index]
    rates = maturity / (1 + np.exp(-logits))
    roots = np.sqrt(weight * rates * (1 - rates)) + 1e-9
    residuals = weight * (positive - rates) / roots
    # The additive model's logit takes the place of the flag, which is constant here.
    features[:, WITHOUT_HISTORY] = logits
    features -= (roots**2 / max(roots @ roots, 1e-30)).astype(np.float32) @ features
    residuals /= max(1, residuals.std()) if len(rows) else 1
    columns = np.column_stack(
        [features * roots[:, None].astype(np.float32), residuals.astype(np.float32)]
    )
    gram = (columns.T @ columns).astype(float)
    return np.asarray(gram + np.diag(RIDGE * gram.diagonal() + 1e-3))


def _forward_selection(
    systems: Sequence[Floats], blocks: Sequence[Rows], kept: int
) -> tuple[list[int], list[int]]:
    """Choose among `blocks` of features. The first `kept` of them are always chosen.

    Also returns the blocks that would have been chosen but for the limit.
    """

    def gain(block: Rows) -> float:
        """The score statistic, less its expectation for features that explain nothing."""
        total = sum(
            g[-1, block] @ np.linalg.solve(g[np.ix_(block, block)], g[block, -1]) for g in systems
        )
        return float(total) - len(block) * len(systems)

    def regress_out(block: Rows) -> None:
        for gram in systems:
            gram -= gram[:, block] @ np.linalg.solve(gram[np.ix_(block, block)], gram[block])

    regress_out(np.arange(FIRST_OF_KEYS))
    chosen, total = list(range(kept)), 0.0
    for index in chosen:
        total += gain(blocks[index])
        regress_out(blocks[index])
    while True:
        gains = {i: gain(block) for i, block in enumerate(blocks) if i not in chosen}
        by_chance = (LEAST_Z_SCORE * np.sqrt(2 * len(blocks[i]) * len(systems)) for i in gains)
        useful = [
            i
            for i, least in zip(gains, by_chance, strict=True)
            if gains[i] > max(least, LEAST_SHARE * total)
        ]
        if len(chosen) >= max(MOST_KEYS, kept + 2) or not (
            useful := useful if chosen else list(gains)
        ):
            return chosen, useful
        chosen.append(best := max(useful, key=gains.__getitem__))
        total += gains[best]
        regress_out(blocks[best])
