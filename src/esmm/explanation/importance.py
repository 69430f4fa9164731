"""Permutation importance: how much the log loss grows when a column's values are shuffled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from esmm.dataset.dataset import Dataset, Trials
from esmm.features.encoded import Encoded, Ragged, Rows, sample_of
from esmm.features.encoder import Field, Scale
from esmm.impressions.labels import Labeller
from esmm.model.model import Model
from esmm.model.new_logs import encode_labelled
from esmm.runtime import progress
from esmm.runtime.files import Scratch

SAMPLE_ROWS, SAMPLE_IDS = 20_000, 4_000_000


def scored_dataset(model: Model, labeller: Labeller, scratch: Scratch) -> Dataset:
    """Encode a labelled log with the history and request features that a frozen model gives it."""
    dataset = encode_labelled(model.encoder, model.sides, labeller, scratch)
    if model.history:
        dataset = model.history.on_disk(model.encoder, dataset, scratch)
    if model.request:
        features, _ = model.request.added_to(dataset.features, model.expectation, scratch)
        dataset = replace(dataset, features=features)
    return dataset


def permutation_importance(model: Model, dataset: Dataset) -> dict[str, dict[str, float]]:
    """For each goal's output, each column's rise in log loss as a share of it, largest first."""
    funnel, features = dataset.funnel, dataset.features
    most = min(SAMPLE_ROWS, SAMPLE_IDS / max(features.ids_per_row, 1))

    def settled_trials(goal: int, rows: Rows) -> Rows:
        rows = dataset.eligible(goal, rows)
        return rows.compress(dataset.maturity[rows, goal] == 1)

    importances = {}
    for index, goal in enumerate(dataset.goals):
        share = most / max(funnel.eligible(index), 1)
        rows = sample_of(len(dataset), partial(settled_trials, index), share)
        if (trials := dataset.trials(index, rows)).weight.any():
            by_column = _importances(model, features, rows, index, trials)
            importances[f"p{goal.rate}"] = dict(sorted(by_column, key=lambda pair: -pair[1]))
    return importances


def _importances(
    model: Model, features: Encoded, rows: Rows, goal: int, trials: Trials
) -> Iterator[tuple[str, float]]:
    def loss(column: str | None) -> float:
        mixed = _mixed(model, features, rows, others, column)
        return -trials.likelihood(model.score(mixed)[goal].astype(float))

    others = np.random.default_rng(0).permutation(rows)
    baseline, encoder = loss(None), model.encoder
    blocks: list[Field | Scale] = [*encoder.fields, *encoder.scales]
    names = dict.fromkeys(block.role.name for block in blocks)
    with progress.bar("Measuring permutation importance", len(names) * len(rows)) as advance:
        for name in names:
            yield name, loss(name) / baseline - 1
            advance(len(rows))


def _mixed(model: Model, encoded: Encoded, rows: Rows, others: Rows, column: str | None) -> Encoded:
    """Return `rows`, but with the values that the rows `others` have in `column`."""
    encoder = model.encoder

    def sources(parts: Sequence[Field | Scale]) -> Rows:
        """Return the row that each part takes its value from, [rows, parts]."""
        shuffled = np.array([part.role.name == column for part in parts], bool)
        return np.where(shuffled, others[:, None], rows[:, None])

    lists = []
    for fields, table in zip(encoder.list_tables.values(), encoded.lists, strict=True):
        records = sources(fields) if table.owners is None else table.owners[sources(fields)]
        bags = (records * len(fields) + np.arange(len(fields))).ravel()
        taken, _ = Ragged(1, table.codes, table.offsets, table.weights).take(bags)
        lists.append(taken._replace(fields=len(fields)))
    codes = np.take_along_axis(encoded.codes, sources(encoder.singles), axis=0)
    numbers = np.take_along_axis(encoded.numbers, sources(encoder.scales), axis=0)
    mixed = (
        encoded._replace(lists=[]).take(rows)._replace(codes=codes, numbers=numbers, lists=lists)
    )
    vectors = tuple(
        each._replace(owners=each.owners[others if role.name == column else rows])
        for role, each in zip(encoder.vector_roles, encoded.vectors, strict=True)
    )
    mixed = mixed._replace(vectors=vectors)
    of_column = _history_features_of(model, column)
    if mixed.history is not None and encoded.history is not None:
        mixed.history[:, of_column] = encoded.history[others][:, of_column]
    if (spec := model.request) and mixed.request is not None and encoded.request is not None:
        is_compared = [encoder.scales[index].role.name == column for index in spec.numbers]
        is_compared += [index in of_column for index in spec.history]
        shuffled = np.isin(spec.sources(), np.flatnonzero(is_compared))
        mixed.request[:, shuffled] = encoded.request[others][:, shuffled]
    return mixed


def _history_features_of(model: Model, column: str | None) -> list[int]:
    if model.history is None:
        return []
    spec = model.history.features
    return [
        feature
        for key, block in zip(spec.keys, spec.blocks, strict=True)
        if column in [spec.columns[index] for index in key]
        for feature in range(block.start, block.stop)
    ]
